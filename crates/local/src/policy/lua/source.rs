//! Reads the policy script, and handles its encoding and shebang line.

use anyhow::Context;

use super::super::protocol::Script;
use jobfence_types::config::{ensure_was_trusted, read_bytes};
use jobfence_types::document;

pub fn read(script: &Script) -> anyhow::Result<Vec<u8>> {
    let (bytes, file) = read_bytes(&script.path).context("cannot read it")?;
    if let Some(admin) = script.admin {
        ensure_was_trusted(&script.path, &file.context("it is not a file")?, admin)?;
    }
    // Lua treats a script as bytes, so Latin-1 or GBK needs no decoding, and any line ending works.
    let mut text = document::transcode(&bytes)?;
    // Skip a shebang line, as Lua does for files. Commenting it out keeps the line numbers.
    if text.starts_with(b"#") {
        text.splice(..0, *b"--");
    }
    Ok(text)
}
