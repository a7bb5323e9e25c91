//! Sample values and settings for the unit tests of every crate.
#![allow(clippy::unwrap_used)]

use proptest::test_runner::{Config, RngSeed};

use crate::{Bytes, Gpu, Level, Report};

/// Property tests try the same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

impl Report {
    pub fn sample() -> Self {
        serde_json::from_str(include_str!("../../../tests/formats/report-1.json")).unwrap()
    }
}

impl Gpu {
    pub fn sample(minor: u32, name: &str, near_cpus: &str) -> Self {
        Self {
            uuid: format!("GPU-{minor}"),
            name: name.to_owned(),
            minor,
            index: Some(minor),
            pci_address: format!("0000:{minor:02x}:00.0"),
            memory_bytes: Bytes::mib(1024),
            usable_memory_bytes: Bytes::mib(1000),
            near_cpus: near_cpus.parse().unwrap(),
            numa_node: None,
            nvlink_peers: Vec::new(),
            share_level: Level::Watched,
        }
    }
}
