//! The node's GPUs: the last scan, the MIG slices, and what a job can get of them.

mod devices;
mod grants;
mod slices;
mod status;

use std::time::{Duration, Instant};

use tokio::sync::{oneshot, watch};

use super::Result;
use super::inventory::Inventory;
use super::mig_manager::MigManager;
use jobfence_gpu::{Done, NvmlOperation};
use jobfence_types::config;

/// Snapshots trigger a GPU scan at most this often.
const MIN_SCAN_PAUSE: Duration = Duration::from_secs(1);
const MAX_SCAN_PAUSE: Duration = Duration::from_secs(45);

pub struct Gpus {
    config: config::Gpu,
    pub inventory: Inventory,
    pub mig_manager: MigManager,
    mode_change: Option<ModeChange>,
    /// When the next scan is due, if one has been requested.
    pub scan_due: watch::Sender<Option<Instant>>,
    /// When the metrics were last scraped.
    scraped_at: Option<Instant>,
}

struct ModeChange {
    operation: NvmlOperation,
    result: Option<Done>,
    answer: oneshot::Sender<Result<()>>,
}

impl Gpus {
    pub fn new(config: config::Gpu) -> Self {
        Self {
            config,
            inventory: Inventory::default(),
            mig_manager: MigManager::default(),
            mode_change: None,
            scan_due: watch::Sender::default(),
            scraped_at: None,
        }
    }

    /// Returns the start time and the withdrawn cards to skip. The first scan skips none, so that all are listed.
    pub fn begin_scan(&self) -> (Instant, Vec<String>) {
        let withdrawn =
            self.inventory.withdrawn.keys().filter(|_| self.inventory.has_been_scanned());
        (Instant::now(), withdrawn.cloned().collect())
    }

    pub fn want_scan(&self, at: Instant) {
        self.scan_due.send_if_modified(|due| {
            let is_sooner = due.is_none_or(|due| at < due);
            *due = if is_sooner { Some(at) } else { *due };
            is_sooner
        });
    }

    /// Whether there has been a scan or, with `freshly`, a fresh scan. Requests a scan if a fresh one is missing.
    pub fn are_known(&self, freshly: bool) -> bool {
        let knows =
            if freshly { self.inventory.is_fresh() } else { self.inventory.has_been_scanned() };
        if freshly && !knows {
            self.want_scan(Instant::now());
        }
        knows
    }

    /// Schedules a scan in time for the next scrape, assuming a steady interval.
    pub fn note_scrape(&mut self) {
        let now = Instant::now();
        let pace = self.scraped_at.replace(now).map(|then| now - then).unwrap_or_default();
        if !self.inventory.all().is_empty() {
            self.want_scan(now + (pace * 3 / 4).clamp(MIN_SCAN_PAUSE, MAX_SCAN_PAUSE));
        }
    }
}
