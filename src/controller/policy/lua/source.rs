//! Reading the script, as people save it.

use anyhow::Context;

use super::super::protocol::Script;
use crate::config::{ensure_was_trusted, read_bytes};
use crate::job::document;

pub fn read(script: &Script) -> anyhow::Result<Vec<u8>> {
    let (bytes, file) = read_bytes(&script.path).context("cannot read it")?;
    if let Some(admin) = script.admin {
        ensure_was_trusted(&script.path, &file.context("it is not a file")?, admin)?;
    }
    // To Lua a script is bytes, so one in Latin-1 or GBK needs no decoding, and any line ending will do.
    let mut text = document::transcode(&bytes)?;
    // As Lua does for files. A comment keeps the lines' numbers.
    if text.starts_with(b"#") {
        text.splice(..0, *b"--");
    }
    Ok(text)
}
