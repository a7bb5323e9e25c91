//! The transfers of `sbcast` that are under way. A restart of the daemon fails them.

pub mod writer;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Mutex;
use std::time::Instant;

use tokio::net::UnixStream;

use crate::lock::lock;
use jobfence_runtime::launch::Account;
use jobfence_types::{OsText, Uid};
use writer::IDLE_TIMEOUT;

/// For each of the two tables. Beyond that, the user's oldest entry gives way.
const MAX_PER_USER: usize = 256;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub uid: Uid,
    pub job: u32,
    pub step: u32,
    pub path: OsString,
}

impl Key {
    /// Where the libraries of the program at `path` go.
    pub fn library_directory(&self) -> OsText {
        OsText(OsString::from_iter([self.path.clone(), "_libs".into()]))
    }
}

pub struct Table<T>(Mutex<BTreeMap<Key, (Instant, T)>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Table<T> {
    pub fn insert(&self, key: Key, value: T) {
        let mut table = lock(&self.0);
        table.retain(|_, (used, _)| used.elapsed() < IDLE_TIMEOUT);
        let own = Vec::from_iter(
            table
                .iter()
                .filter(|(other, _)| other.uid == key.uid)
                .map(|(other, (used, _))| (*used, other)),
        );
        if let Some(oldest) = own
            .iter()
            .min()
            .filter(|_| own.len() >= MAX_PER_USER)
            .map(|(_, other)| (*other).clone())
        {
            table.remove(&oldest);
        }
        table.insert(key, (Instant::now(), value));
    }

    pub fn take(&self, key: &Key) -> Option<T> {
        lock(&self.0).remove(key).map(|(_, value)| value)
    }
}

pub struct Writer {
    pub socket: UnixStream,
    /// Killed with this, if it is in no job.
    pub _process: Option<tokio::process::Child>,
}

#[derive(Default)]
pub struct Transfers {
    /// Each file's writer, between its blocks.
    pub writers: Table<Writer>,
    /// The programs whose libraries follow, with the account that their credential has proved.
    pub programs: Table<Account>,
}

impl Transfers {
    /// For the step's `LD_LIBRARY_PATH`.
    pub fn library_directories(&self, uid: Uid, job: u32, step: u32) -> Vec<OsText> {
        let programs = lock(&self.programs.0);
        programs
            .keys()
            .filter(|key| (key.uid, key.job, key.step) == (uid, job, step))
            .map(Key::library_directory)
            .collect()
    }

    /// Each of the job's writers then exits.
    pub fn end(&self, job: u32) {
        lock(&self.writers.0).retain(|key, _| key.job != job);
        lock(&self.programs.0).retain(|key, _| key.job != job);
    }
}
