//! Reloads the configuration file, and lists the keys that changed.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use toml::{Table, Value};
use utoipa::ToSchema;

use super::Config;

/// The tables that `apply_reloadable_tables` copies.
const LIVE_TABLES: [&str; 7] = ["hooks", "idle", "jobs", "journal", "log", "policy", "queue"];

/// The keys whose values in the file differ from the daemon's.
#[derive(Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Changes {
    /// The changed keys that have taken effect.
    pub applied: Vec<String>,
    /// These keep their old values until the daemon is restarted.
    pub need_restart: Vec<String>,
}

impl Config {
    /// Rereads the configuration file. This can block on a hung file system.
    pub fn read_again(&self) -> anyhow::Result<Self> {
        let Some((path, source)) = &self.file else {
            ensure!(!self.is_from_stdin, "it came from stdin, which cannot be read again");
            return Self::load(None);
        };
        let can_reopen = !std::os::unix::fs::FileTypeExt::is_fifo(&source.file_type());
        ensure!(can_reopen, "it came from a pipe, which cannot be read again");
        Self::load(Some(path))
    }

    /// Copies from `new` the tables that can change without a restart.
    pub fn apply_reloadable_tables(&mut self, new: &Self) {
        let Self { hooks, idle, jobs, journal, log, policy, queue, .. } = new.clone();
        *self = Self { hooks, idle, jobs, journal, log, policy, queue, ..self.clone() };
        for table in LIVE_TABLES {
            copy_entry(&mut self.written, Some(&new.written), table);
        }
    }

    pub fn changes_in(&self, new: &Self) -> anyhow::Result<Changes> {
        let now = normalized(self.written.clone()).context("the settings in force are invalid")?;
        let mut changes = Changes { applied: Vec::new(), need_restart: Vec::new() };
        for (name, inner) in BTreeSet::from_iter(keys(&self.written).chain(keys(&new.written))) {
            let mut trial = self.written.clone();
            match (inner, trial.entry(name).or_insert(Table::new().into())) {
                (Some(key), Value::Table(table)) => {
                    copy_entry(table, new.written.get(name).and_then(Value::as_table), key)
                }
                _ => copy_entry(&mut trial, Some(&new.written), name),
            }
            // Spelling out a default, or writing "60s" for "1m", does not count as a change.
            if normalized(trial).is_ok_and(|then| then == now) {
                continue;
            }
            let is_live = LIVE_TABLES.contains(&name);
            let list = if is_live { &mut changes.applied } else { &mut changes.need_restart };
            list.push(inner.map_or_else(|| name.to_owned(), |key| format!("{name}.{key}")));
        }
        Ok(changes)
    }
}

/// Lists `(key, None)` for each top-level key, and `(table, Some(key))` for each key in a table.
fn keys(file: &Table) -> impl Iterator<Item = (&str, Option<&str>)> {
    file.iter().flat_map(|(name, value)| match value.as_table() {
        Some(table) => table.keys().map(|key| (name.as_str(), Some(key.as_str()))).collect(),
        None => vec![(name.as_str(), None)],
    })
}

fn copy_entry(to: &mut Table, from: Option<&Table>, key: &str) {
    match from.and_then(|table| table.get(key)) {
        Some(value) => to.insert(key.to_owned(), value.clone()),
        None => to.remove(key),
    };
}

fn normalized(file: Table) -> Result<String, toml::de::Error> {
    Ok(format!("{:?}", file.try_into::<Config>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(text: &str) -> Config {
        Config { written: text.parse().unwrap(), ..Config::parse(text).unwrap() }
    }

    #[test]
    fn only_keys_that_mean_something_new_are_named() {
        let mut old = written("[jobs]\nkill_wait = '1m'\nmax_pids = 9\n[gpu]\nmps = false");
        let new = written(
            "socket = '/a'\ncontroller = 'local'\njobs.kill_wait = '60s'\nqueue.licenses.a = 1",
        );
        let changes = old.changes_in(&new).unwrap();
        assert_eq!(changes.applied, ["jobs.max_pids", "queue.licenses"]);
        assert_eq!(changes.need_restart, ["gpu.mps", "socket"]);

        old.apply_reloadable_tables(&new);
        assert_eq!(old.changes_in(&new).unwrap(), Changes { applied: Vec::new(), ..changes });
        assert_eq!((old.jobs.max_pids, old.gpu.mps), (None, false));
    }

    #[test]
    fn each_table_that_is_called_live_is_taken_over() {
        let new = written(
            "hooks.timeout = 1\nidle.grace = 1\njobs.max_pids = 1\njournal.keep_jobs = 1
            log.level = 'warn'\npolicy.memory = '9M'\nqueue.max_array_size = 1",
        );
        assert!(new.written.keys().eq(LIVE_TABLES));
        let mut old = Config::default();
        old.apply_reloadable_tables(&new);
        assert_eq!(format!("{old:?}"), format!("{new:?}"));
    }
}
