//! Saves the latest job id and event cursor in `serials.json`, so that neither is reused if the journal is lost
//! or rolled back. The file lags the journal by up to one maintenance interval.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Journal, last_serial};

/// Far more ids or cursors than can be issued in one maintenance interval.
const LEAP: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Serials {
    pub job: u64,
    pub cursor: u64,
}

fn serials_path(journal: &Path) -> PathBuf {
    journal.with_file_name("serials.json")
}

impl Serials {
    pub fn of(journal: &Journal) -> rusqlite::Result<Self> {
        let (job, cursor) = (last_serial(&journal.0, "jobs")?, last_serial(&journal.0, "events")?);
        Ok(Self { job, cursor })
    }

    /// Reads `serials.json`. An unreadable file is treated as missing, and is rewritten later.
    pub fn saved_serials(journal: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(serials_path(journal)).ok()?).ok()
    }

    pub fn note(self, journal: &Path) -> io::Result<()> {
        let (path, draft) = (serials_path(journal), serials_path(journal).with_extension("new"));
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(&serde_json::to_vec(&self)?)?;
        file.sync_all()?;
        fs::rename(draft, path)
    }

    pub fn is_behind(self, other: Self) -> bool {
        self.max(other) != self
    }

    pub fn max(self, other: Self) -> Self {
        Self { job: self.job.max(other.job), cursor: self.cursor.max(other.cursor) }
    }

    /// Advances these last known values past any that the lost journal can have issued.
    pub fn leap(self) -> Self {
        Self { job: self.job.saturating_add(LEAP), cursor: self.cursor.saturating_add(LEAP) }
    }
}
