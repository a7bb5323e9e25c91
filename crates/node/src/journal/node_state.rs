//! Node state in the journal: drains, withdrawn GPUs, and the MIG slices that jobfence created.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::{Result, params};

use super::{Journal, Json, commit_with_event};
use crate::status::Drain;
use jobfence_types::{Event, Happening, Spot};

impl Journal {
    pub fn set_drains(&mut self, drains: &[Drain], what: Happening) -> Result<Event> {
        let change = self.0.transaction()?;
        change.execute("DELETE FROM drain", [])?;
        for drain in drains {
            change.execute("INSERT INTO drain VALUES (?)", [Json(drain)])?;
        }
        commit_with_event(change, what)
    }

    /// Withdraws a GPU from service, or restores it if `reason` is `None`.
    pub fn set_withdrawn(
        &mut self,
        uuid: &str,
        reason: Option<&str>,
        boot_id: &str,
    ) -> Result<Event> {
        let change = self.0.transaction()?;
        change.execute(
            "DELETE FROM withdrawn_gpus WHERE uuid = ? OR boot_id != ?",
            [uuid, boot_id],
        )?;
        if let Some(reason) = reason {
            change
                .execute("INSERT INTO withdrawn_gpus VALUES (?, ?, ?)", [uuid, boot_id, reason])?;
        }
        commit_with_event(
            change,
            Happening::Gpu { uuid: uuid.to_owned(), withdrawn: reason.map(str::to_owned) },
        )
    }

    /// The GPUs withdrawn during this boot: the reason for each, by UUID.
    pub fn withdrawn(&self, boot_id: &str) -> Result<BTreeMap<String, String>> {
        let mut query =
            self.0.prepare("SELECT uuid, reason FROM withdrawn_gpus WHERE boot_id = ?")?;
        query.query_map([boot_id], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
    }

    pub fn set_own_slices(&mut self, spots: &BTreeSet<Spot>, boot_id: &str) -> Result<()> {
        let change = self.0.transaction()?;
        change.execute("DELETE FROM own_slices", [])?;
        for spot in spots {
            change
                .prepare_cached("INSERT INTO own_slices VALUES (?, ?, ?, ?)")?
                .execute(params![spot.gpu, spot.profile_id, spot.start, boot_id])?;
        }
        change.commit()
    }

    pub fn own_slices(&self, boot_id: &str) -> Result<BTreeSet<Spot>> {
        let mut query =
            self.0.prepare("SELECT gpu, profile_id, start FROM own_slices WHERE boot_id = ?")?;
        let spot = |row: &rusqlite::Row| {
            Ok(Spot { gpu: row.get(0)?, profile_id: row.get(1)?, start: row.get(2)? })
        };
        query.query_map([boot_id], spot)?.collect()
    }

    pub fn drains(&self) -> Result<Vec<Drain>> {
        let mut query = self.0.prepare("SELECT body FROM drain ORDER BY rowid")?;
        query.query_map([], |row| Ok(row.get::<_, Json<_>>(0)?.0))?.collect()
    }
}
