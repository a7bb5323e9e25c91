//! The outcome file, in which a supervisor stores its job's final report: one JSON line, then padding.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use jobfence_sys::Channel;
use jobfence_types::Report;

const VERSION: u32 = 1;
/// Allocated before the launch, so that the final report can be written even if the disk is full.
const RESERVED_BYTES: usize = 32 * 1024;

#[derive(Serialize, Deserialize)]
struct Record<R> {
    version: u32,
    report: Option<R>,
    #[serde(default)]
    awaits_epilog: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// No supervisor has marked the file. Within one boot, that proves that the job never ran.
    Untouched,
    Begun,
    /// The job has its verdict, but its Epilog may not have run.
    Judged(Box<Report>),
    Ended(Box<Report>),
}

pub struct OutcomeFile(File);

impl OutcomeFile {
    /// Reserves the space, and keeps whatever an earlier supervisor wrote.
    pub fn reserve(path: &Path) -> io::Result<Self> {
        let mut file =
            File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        if file.metadata()?.len() == 0 {
            file.write_all(&[0; RESERVED_BYTES])?;
        }
        Ok(Self(file))
    }

    pub fn read(path: &Path) -> io::Result<Outcome> {
        match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Outcome::Untouched),
            bytes => Ok(parse(&bytes?)),
        }
    }

    pub(super) fn mark_begun(&self) -> io::Result<()> {
        self.write(None, false)
    }

    pub(super) fn record(&self, report: &Report, awaits_epilog: bool) -> io::Result<()> {
        self.write(Some(report), awaits_epilog)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    fn write(&self, report: Option<&Report>, awaits_epilog: bool) -> io::Result<()> {
        self.0
            .write_all_at(&Channel::encode(&Record { version: VERSION, report, awaits_epilog })?, 0)
    }
}

fn parse(bytes: &[u8]) -> Outcome {
    let line = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
    match serde_json::from_slice::<Record<Report>>(line) {
        Ok(Record { version: VERSION, report: Some(report), awaits_epilog }) => {
            (if awaits_epilog { Outcome::Judged } else { Outcome::Ended })(Box::new(report))
        }
        _ if bytes.iter().all(|byte| *byte == 0) => Outcome::Untouched,
        // A write torn by a power failure does not count as a final report.
        _ => Outcome::Begun,
    }
}

impl From<File> for OutcomeFile {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl AsFd for OutcomeFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_untouched_begun_torn_and_ended_apart() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("outcome");
        let read = || OutcomeFile::read(&path).unwrap();
        assert_eq!(read(), Outcome::Untouched);
        let file = OutcomeFile::reserve(&path).unwrap();
        assert_eq!(read(), Outcome::Untouched);
        file.mark_begun().unwrap();
        assert_eq!(read(), Outcome::Begun);
        file.record(&Report::sample(), true).unwrap();
        assert_eq!(read(), Outcome::Judged(Box::new(Report::sample())));
        file.record(&Report::sample(), false).unwrap();
        OutcomeFile::reserve(&path).unwrap();
        assert_eq!(read(), Outcome::Ended(Box::new(Report::sample())));
        file.0.write_all_at(&[0; 512], 0).unwrap();
        assert_eq!(read(), Outcome::Begun);
    }

    #[test]
    fn reads_version_1() {
        let report: serde_json::Value =
            serde_json::from_str(include_str!("../../../../tests/formats/report-1.json")).unwrap();
        let file = format!("{{\"version\":1,\"report\":{report}}}\n\0\0");
        assert_eq!(parse(file.as_bytes()), Outcome::Ended(Box::new(Report::sample())));
    }
}
