//! The node's GPU inventory, built from the GPU scans so far.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::mig_manager::Fit;
use crate::assignment::Device;
use jobfence_gpu::mig::{Instance, Mig, Room};
use jobfence_gpu::{Card, GpuScan, Sensors};
use jobfence_types::{Bytes, CardOffer, Gpu, GpuOffer, Slice, SliceOffer, config};

/// A GPU is allocated only if the last scan is at most this old.
const FRESH_FOR: Duration = Duration::from_secs(3);

pub struct Known {
    pub card: Card,
    /// Why the card was absent from the last scan, if it was.
    missing: Option<String>,
    released_at: Option<Instant>,
}

#[derive(Default)]
pub struct Inventory {
    /// Cards by UUID. A card that goes missing stays listed, but is not allocated.
    known: BTreeMap<String, Known>,
    /// Reasons by UUID, for the cards that have failed under a job.
    pub withdrawn: BTreeMap<String, String>,
    /// The UUID of a card whose MIG mode is being changed.
    pub changing: Option<String>,
    pub library: Option<PathBuf>,
    pub mps_control: Option<PathBuf>,
    pub driver_version: Option<String>,
    pub problem: Option<String>,
    /// Whether a scan is in progress and has been flagged as slow.
    pub is_slow: bool,
    /// When the last scan began and ended.
    scanned: Option<(Instant, Instant)>,
}

impl Inventory {
    pub fn update(&mut self, scan: Result<GpuScan, String>, began: Instant) {
        let (cards, problem) = match scan {
            Ok(scan) => {
                self.driver_version = Some(scan.driver_version);
                self.library = Some(scan.library);
                self.mps_control = scan.mps_control;
                (scan.cards, Some(scan.failures.join("; ")).filter(|text| !text.is_empty()))
            }
            Err(problem) => (Vec::new(), Some(problem)),
        };
        for known in self.known.values_mut() {
            known.missing =
                Some(problem.clone().unwrap_or_else(|| "the driver no longer lists it".to_owned()));
        }
        for mut card in cards {
            let usable = &mut card.gpu.usable_memory_bytes;
            usable.0 = usable.0.saturating_sub(card.in_use.tolerated_memory().0);
            let released_at = self.known.get(&card.gpu.uuid).and_then(|known| known.released_at);
            self.known.insert(card.gpu.uuid.clone(), Known { card, missing: None, released_at });
        }
        self.problem = problem;
        self.is_slow = false;
        self.scanned = Some((began, Instant::now()));
    }

    pub fn release(&mut self, uuid: &str) {
        if let Some(known) = self.known.get_mut(uuid) {
            known.released_at = Some(Instant::now());
        }
    }

    pub fn age(&self) -> Option<Duration> {
        self.scanned.map(|(began, _)| began.elapsed())
    }

    /// The card's sensor values. A card absent from the last scan has none, and counts as unhealthy.
    pub fn sensors(&self, known: &Known) -> Sensors {
        let sensors = known
            .missing
            .as_ref()
            .map_or_else(|| known.card.sensors.clone(), |_| Sensors::default());
        Sensors {
            is_healthy: sensors.is_healthy && !self.withdrawn.contains_key(&known.card.gpu.uuid),
            ..sensors
        }
    }

    pub fn has_been_scanned(&self) -> bool {
        self.scanned.is_some()
    }

    /// Whether the last scan is recent, and began after the latest release of any GPU.
    pub fn is_fresh(&self) -> bool {
        self.scanned.is_some_and(|(began, ended)| {
            ended.elapsed() < FRESH_FOR
                && self.known.values().all(|known| known.released_at < Some(began))
        })
    }

    /// All cards, sorted by device minor number.
    pub fn all(&self) -> Vec<&Known> {
        let mut all: Vec<&Known> = self.known.values().collect();
        all.sort_by_key(|known| known.card.gpu.minor);
        all
    }

    /// Whole GPUs, and those MIG slices that `is_listed`.
    pub fn devices(&self, is_listed: impl Fn(&Known, &Slice) -> bool) -> Vec<Device> {
        let mut devices = Vec::new();
        for known in self.all() {
            let device = |slice| Device {
                gpu: known.card.gpu.clone(),
                slice,
                withdrawn: self.withdrawn.get(&known.card.gpu.uuid).cloned(),
                fabric_obstacle: known.card.fabric.obstacle(),
            };
            let Some(mig) = &known.card.mig else {
                devices.push(device(None));
                continue;
            };
            let mut slices =
                Vec::from_iter(mig.instances.iter().filter_map(|instance| instance.slice.clone()));
            slices.retain(|slice| is_listed(known, slice));
            slices.sort_by_key(|slice| slice.spot.start);
            devices.extend(slices.into_iter().map(Some).map(device));
        }
        devices
    }

    pub fn cards(&self) -> Vec<Gpu> {
        self.all().into_iter().map(|known| known.card.gpu.clone()).collect()
    }

    /// `name` is a UUID or a minor number.
    pub fn find(&self, name: &str) -> Option<&Known> {
        self.known
            .get(name)
            .or_else(|| self.known.values().find(|known| name.parse() == Ok(known.card.gpu.minor)))
    }

    /// Whether the card was released after the last scan began, so that the usage seen may be an ended job's.
    fn is_outdated(&self, known: &Known) -> bool {
        known.released_at > self.scanned.map(|(began, _)| began)
    }

    /// Why a GPU cannot be allocated to a new job, if it cannot.
    pub fn obstacle(&self, known: &Known) -> Option<String> {
        let uuid = &known.card.gpu.uuid;
        let withdrawn = self
            .withdrawn
            .get(uuid)
            .map(|reason| format!("{reason}; `jobfence gpus --restore` puts it back"));
        let changing = self
            .changing
            .as_ref()
            .filter(|card| *card == uuid)
            .map(|_| "its MIG mode is being changed".to_owned());
        withdrawn
            .or(changing)
            .or(known.missing.clone())
            .or_else(|| known.card.obstacle().filter(|_| !self.is_outdated(known)))
    }

    /// Why a slice that no job holds cannot be allocated, if it cannot.
    pub fn slice_obstacle(&self, known: &Known, instance: &Instance) -> Option<String> {
        match instance.slice {
            None => Some("it has no compute instance, or several".to_owned()),
            Some(_) => instance.in_use.obstacle().filter(|_| !self.is_outdated(known)),
        }
    }

    /// The GPU configuration for a supervisor, with the NVML library path that the scan found.
    pub fn with_nvml_path(&self, config: &config::Gpu) -> config::Gpu {
        let nvml_library = self.library.as_ref().unwrap_or(&config.nvml_library).clone();
        config::Gpu { nvml_library, ..config.clone() }
    }

    /// What jobs can request of the GPUs. Unless `creates_slices` is set, only existing slices count.
    pub fn offer(&self, config: &config::Gpu, creates_slices: bool) -> GpuOffer {
        let card = |known: &Known| {
            let Card { gpu, mig, .. } = &known.card;
            let layout = if creates_slices { config.layout_of(gpu) } else { Some(&[][..]) };
            CardOffer {
                gpu: gpu.clone(),
                slices: mig.as_ref().map(|mig| slices_on_offer(&gpu.uuid, mig, layout)),
            }
        };
        GpuOffer {
            cards: self.all().into_iter().map(card).collect(),
            card_count: u32::try_from(self.known.len()).unwrap_or(u32::MAX),
            limited_by: self.problem.clone(),
            shards_per_gpu: config.shards_per_gpu.get(),
            minimum_level: config.minimum_level,
            mps_memory: self.mps_control.as_ref().map_or(Bytes(0), |_| config.mps_memory),
        }
    }
}

fn slices_on_offer(gpu: &str, mig: &Mig, layout: Option<&[String]>) -> Vec<SliceOffer> {
    let fixed: Option<Vec<_>> = layout.map(|layout| {
        let there =
            mig.instances.iter().filter_map(|instance| Some(instance.slice.as_ref()?.spot.clone()));
        there.chain(Fit::of(gpu, mig, layout).missing.unwrap_or_default()).collect()
    });
    let mut offers = Vec::new();
    for profile in &mig.profiles {
        let count = match &fixed {
            Some(spots) => spots.iter().map(|spot| u32::from(spot.profile_id == profile.id)).sum(),
            None => Room::new(mig, []).capacity(profile),
        };
        offers.extend((count > 0).then(|| SliceOffer {
            profile: profile.name.clone(),
            memory: profile.memory,
            count,
        }));
    }
    offers.sort_by_key(|offer| (offer.memory, offer.profile.clone()));
    offers
}
