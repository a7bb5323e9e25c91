//! Finds values in the text of the kernel's files, and says which file an error is about.

use std::io;
use std::path::PathBuf;

/// A failed operation, with its path and the kernel's error.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", path.display())]
pub struct Error {
    action: String,
    path: PathBuf,
    pub(super) cause: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn new(
        action: impl Into<String>,
        path: impl Into<PathBuf>,
        cause: io::Error,
    ) -> Self {
        Self { action: action.into(), path: path.into(), cause }
    }

    /// The file, its cgroup or its process does not exist, or no longer does.
    pub(super) fn is_gone(&self) -> bool {
        matches!(self.cause.raw_os_error(), Some(libc::ENOENT | libc::ENODEV | libc::ESRCH))
    }
}

/// Maps an error for which `is_gone` holds to `None`.
pub(super) fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_gone() => Ok(None),
        result => result.map(Some),
    }
}

pub(super) fn parse<T: std::str::FromStr>(
    text: Option<&str>,
    path: impl Into<PathBuf>,
) -> Result<T> {
    text.and_then(|text| text.parse().ok())
        .ok_or_else(|| Error::new("understand", path, io::Error::other(format!("found {text:?}"))))
}

/// The first word after `key` in a file of `key value` lines.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        (words.next() == Some(key)).then(|| words.next())?
    })
}
