//! Measures the energy of the node's CPUs and memory with RAPL's counters, for `AcctGatherEnergyType=rapl`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;

use super::lock::lock;
use jobfence_slurm_proto::wire::Energy;

pub const POWERCAP: &str = "/sys/class/powercap";
/// A counter wraps after several minutes at full power.
const READ_EVERY: Duration = Duration::from_secs(30);

struct Counter {
    microjoules: u64,
    wraps_at: u64,
}

/// The packages and their memory. Other zones, such as `core`, are parts of a package.
fn read_counters(root: &Path) -> BTreeMap<PathBuf, Counter> {
    let read_zone = |zone: PathBuf| {
        let read = |file| Some(std::fs::read_to_string(zone.join(file)).ok()?.trim().to_owned());
        // `intel-rapl-mmio` repeats a package. AMD's zones are named `intel-rapl` too.
        zone.file_name()?.to_str()?.strip_prefix("intel-rapl:")?;
        read("name").filter(|name| name.starts_with("package") || name == "dram")?;
        let counter = Counter {
            microjoules: read("energy_uj")?.parse().ok()?,
            wraps_at: read("max_energy_range_uj")?.parse().ok()?,
        };
        Some((zone, counter))
    };
    std::fs::read_dir(root)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| read_zone(entry.path()))
        .collect()
}

pub fn has_counters() -> bool {
    !read_counters(POWERCAP.as_ref()).is_empty()
}

struct Total {
    counters: BTreeMap<PathBuf, Counter>,
    microjoules: u64,
    watts: u64,
    began: Timestamp,
    read_at: Timestamp,
}

/// Counts from its first reading. Without counters it has no figures.
#[derive(Default)]
pub struct EnergyMeter(Mutex<Option<Total>>);

/// A reading that a later one can be compared with, unless the daemon has restarted between them.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
pub struct Mark {
    began: Timestamp,
    microjoules: u64,
}

impl EnergyMeter {
    pub async fn keep_reading(&self, is_wanted: impl Fn() -> bool) -> anyhow::Result<()> {
        loop {
            if is_wanted() {
                self.read(POWERCAP.as_ref(), Timestamp::now());
            }
            tokio::time::sleep(READ_EVERY).await;
        }
    }

    fn read(&self, root: &Path, now: Timestamp) -> Option<Mark> {
        let counters = Some(read_counters(root)).filter(|found| !found.is_empty())?;
        let mut total = lock(&self.0);
        let total = total.get_or_insert(Total {
            counters: BTreeMap::new(),
            microjoules: 0,
            watts: 0,
            began: now,
            read_at: now,
        });
        let used = |(zone, new): (_, &Counter)| {
            let old = total.counters.get(zone)?.microjoules;
            Some(
                new.microjoules
                    .checked_sub(old)
                    .unwrap_or(new.wraps_at.saturating_sub(old) + new.microjoules),
            )
        };
        let used: u64 = counters.iter().filter_map(used).sum();
        let elapsed = u64::try_from(now.duration_since(total.read_at).as_micros()).unwrap_or(0);
        // Over less than a second the counters are too coarse.
        if elapsed >= 1_000_000 {
            total.watts = used / elapsed;
        }
        (total.counters, total.microjoules, total.read_at) =
            (counters, total.microjoules + used, now);
        Some(Mark { began: total.began, microjoules: total.microjoules })
    }

    /// `None` unless `keep_reading` has found counters.
    pub fn mark(&self) -> Option<Mark> {
        let is_measuring = lock(&self.0).is_some();
        is_measuring.then(|| self.read(POWERCAP.as_ref(), Timestamp::now()))?
    }

    pub fn joules_since(&self, earlier: Mark) -> Option<u64> {
        let now = self.mark().filter(|now| now.began == earlier.began)?;
        Some(now.microjoules.saturating_sub(earlier.microjoules) / 1_000_000)
    }

    pub fn reading(&self) -> Energy {
        let Some(Total { microjoules, watts, began, read_at, .. }) = &*lock(&self.0) else {
            return Energy::default();
        };
        let (joules, seconds) =
            (microjoules / 1_000_000, (read_at.as_second() - began.as_second()).unsigned_abs());
        let small = |watts: u64| u32::try_from(watts).unwrap_or(u32::MAX);
        Energy {
            mean_watts: small(joules / seconds.max(1)),
            used: joules,
            watts: small(*watts),
            polled: read_at.as_second(),
            started: began.as_second(),
            ..Energy::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_packages_and_memory_across_a_wrap() {
        let (root, meter) = (tempfile::tempdir().unwrap(), EnergyMeter::default());
        let read_at = |second, joules: [u64; 4]| {
            let zones = [
                ("intel-rapl:0", "package-0"),
                ("intel-rapl:0:0", "core"),
                ("intel-rapl:0:1", "dram"),
                ("intel-rapl-mmio:0", "package-0"),
            ];
            for ((zone, name), joules) in zones.into_iter().zip(joules) {
                std::fs::create_dir_all(root.path().join(zone)).unwrap();
                for (file, text) in [
                    ("name", name),
                    ("energy_uj", &format!("{joules}000000")),
                    ("max_energy_range_uj", "1000000000"),
                ] {
                    std::fs::write(root.path().join(zone).join(file), format!("{text}\n")).unwrap();
                }
            }
            meter.read(root.path(), Timestamp::from_second(second).unwrap());
            let Energy { used, watts, mean_watts, .. } = meter.reading();
            (used, watts, mean_watts)
        };
        assert_eq!(read_at(0, [900, 1, 10, 1]), (0, 0, 0));
        assert_eq!(read_at(10, [100, 90, 30, 90]), (220, 22, 22));
        assert_eq!(read_at(20, [170, 99, 40, 99]), (300, 8, 15));
    }
}
