//! Builds the GRES list that the node registers. Credentials identify a GPU by its index in that list.

use serde::{Deserialize, Serialize};

use super::site::Site;
use super::topology::Topology;
use jobfence_node::Device;
use jobfence_slurm_proto::conf::Resource;
use jobfence_slurm_proto::wire::numbers::gres_flag;
use jobfence_slurm_proto::wire::{GresList, GresRecord, Short, Text, Version};
use jobfence_types::CpuSet;

/// The GRES types that are shares of one GPU.
pub const SHARED: [&str; 2] = ["mps", "shard"];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GresOrder {
    /// The order of NVML, and so of `nvidia-smi -i`.
    PciAddress,
    Minor,
}

pub struct Offered {
    pub device: Device,
    model: Option<String>,
    cores: Option<String>,
    /// The GPU's number of units of each `SHARED` type.
    pub units: [u64; 2],
}

#[derive(Default)]
pub struct Inventory {
    pub gpus: Vec<Offered>,
    /// The UUIDs of all devices in the last scan, whether offered to Slurm or not.
    pub scanned: Vec<String>,
}

fn named<'a>(
    resources: &'a [Resource],
    name: &'a str,
) -> impl Iterator<Item = &'a Resource> + Clone {
    resources.iter().filter(move |resource| resource.name.eq_ignore_ascii_case(name))
}

/// The full type name, such as `nvidia_h100_80gb_hbm3_1g.10gb`. Slurm accepts any substring of it as a type.
fn full_model(device: &Device) -> String {
    let profile =
        device.slice.as_ref().map(|slice| format!("_{}", slice.profile)).unwrap_or_default();
    format!("{}{profile}", device.gpu.name.replace(' ', "_")).to_lowercase()
}

/// The devices as items of `Gres=`, such as `gpu:nvidia_h100_80gb_hbm3:8`.
pub fn count(devices: &[Device]) -> impl Iterator<Item = String> + use<> {
    let mut counts = std::collections::BTreeMap::<String, u32>::new();
    devices.iter().for_each(|device| *counts.entry(full_model(device)).or_default() += 1);
    counts.into_iter().map(|(model, count)| format!("gpu:{model}:{count}"))
}

/// The variables beside `CUDA_VISIBLE_DEVICES` that number a job's GPUs. Without `Flags` or `AutoDetect`, all do.
pub fn vendor_variables(site: &Site) -> impl Iterator<Item = &'static str> {
    let lines = named(&site.placed, "gpu");
    let has_chosen = site.detects_gpus
        || lines.clone().flat_map(|line| &line.flags).any(|flag| flag.ends_with("_env"));
    let all = [
        ("opencl_env", "GPU_DEVICE_ORDINAL"),
        ("amd_gpu_env", "ROCR_VISIBLE_DEVICES"),
        ("intel_gpu_env", "ZE_AFFINITY_MASK"),
    ];
    let is_set = move |flag| !has_chosen || lines.clone().any(|line| line.has_flag(flag));
    all.into_iter().filter(move |(flag, _)| is_set(flag)).map(|(_, name)| name)
}

fn is_file_of(file: &str, device: &Device) -> bool {
    file.rsplit('/').next() == Some(&format!("nvidia{}", device.gpu.minor))
}

impl Inventory {
    /// `devices` must be sorted by minor number.
    pub fn new(site: &Site, topology: &Topology, devices: Vec<Device>, order: GresOrder) -> Self {
        let scanned = devices.iter().map(|device| device.uuid().to_owned()).collect();
        let lines = named(&site.placed, "gpu").filter(|line| !line.files.is_empty());
        let mut wanted: Vec<Resource> = named(&site.counted, "gpu").cloned().collect();
        let mut gpus = Vec::new();
        for device in devices {
            let line =
                lines.clone().find(|line| line.files.iter().any(|file| is_file_of(file, &device)));
            let (model, written) = (
                full_model(&device),
                line.and_then(|line| line.model.clone()).filter(|_| device.slice.is_none()),
            );
            if line.is_none() && lines.clone().next().is_some() && !site.detects_gpus {
                continue;
            }
            let fits = |entry: &&mut Resource| {
                entry.count > Some(0)
                    && match (&entry.model, &written) {
                        (None, _) => true,
                        (Some(kind), Some(written)) => kind.eq_ignore_ascii_case(written),
                        (Some(kind), None) => model.contains(&kind.to_lowercase()),
                    }
            };
            // Prefer the longest type, so that `a10` does not match an A100, nor `h100` a MIG slice.
            let Some(entry) = wanted
                .iter_mut()
                .filter(fits)
                .max_by_key(|entry| entry.model.as_ref().map(String::len))
            else {
                continue;
            };
            entry.count = entry.count.map(|count| count - 1);
            let cores = line.and_then(|line| line.cores.clone());
            let cores = cores.or_else(|| {
                topology.cores_near(&device.gpu.near_cpus, site.shape).filter(|_| site.detects_gpus)
            });
            gpus.push(Offered {
                model: entry.model.clone().or(written),
                cores,
                units: [0; 2],
                device,
            });
        }
        // slurmctld keeps each index's type and cores until it is reconfigured, so if GPUs differ in those,
        // the order must match slurmd's. Without `AutoDetect`, that is the order of the device files.
        let are_alike = gpus.is_sorted_by(|a, b| (&a.model, &a.cores) == (&b.model, &b.cores));
        if order == GresOrder::PciAddress && (site.detects_gpus || are_alike) {
            gpus.sort_by_key(|offered| offered.device.gpu.pci_address.clone());
        }
        for (kind, name) in SHARED.into_iter().enumerate() {
            share_out(site, name, &mut gpus, kind);
        }
        Self { gpus, scanned }
    }

    /// The number of NVLinks from `own` to each listed GPU, with -1 for itself. `None` if no GPU has NVLinks.
    fn links_of(&self, own: &Device) -> Option<String> {
        let devices = || self.gpus.iter().map(|offered| &offered.device);
        let count = |other: &Device| match (&own.slice, &other.slice) {
            _ if other.uuid() == own.uuid() => "-1".to_owned(),
            (None, None) => own.gpu.links_to(&other.gpu).to_string(),
            _ => "0".to_owned(),
        };
        devices()
            .any(|device| !device.gpu.nvlink_peers.is_empty())
            .then(|| devices().map(count).collect::<Vec<_>>().join(","))
    }

    pub fn registration(&self, version: Version, site: &Site, cpus: u16) -> GresList {
        let record = |name: &str, amount, flags, model: Option<&String>, cores: Option<&String>| {
            GresRecord {
                amount,
                cpu_count: cpus.into(),
                flags: flags | model.map_or(0, |_| gres_flag::HAS_MODEL),
                model: model.map(Text::from).unwrap_or_default(),
                near_cores: cores.map(Text::from).unwrap_or_default(),
                ..GresRecord::named(name)
            }
        };
        let mut records = Vec::new();
        for Offered { model, cores, units, device } in &self.gpus {
            // Later releases reject a GPU that is near some sockets, but neither one nor all. It then has no affinity.
            let width = u32::from(site.shape.cores_per_socket);
            let is_accepted = |list: &&String| {
                let count = list.parse::<CpuSet>().map_or(0, |it| it.count());
                version == Version::V42
                    || count <= width
                    || count == width * u32::from(site.shape.sockets)
            };
            let (model, cores) = (model.as_ref(), cores.as_ref().filter(is_accepted));
            let flags = gres_flag::HAS_FILE | gres_flag::SETS_CUDA_VARIABLES;
            let links = self.links_of(device).map(Text::from).unwrap_or_default();
            records.push(GresRecord { links, ..record("gpu", 1, flags, model, cores) });
            for (kind, name) in SHARED
                .into_iter()
                .enumerate()
                .filter(|(_, name)| named(&site.counted, name).next().is_some())
            {
                let on_all = named(&site.placed, name).any(|line| line.has_flag("all_sharing"));
                let flags = gres_flag::HAS_FILE
                    | gres_flag::SHARES_A_GPU
                    | if on_all { 0 } else { gres_flag::ONE_GPU_AT_A_TIME };
                records.push(record(name, units[kind], flags, model, cores));
            }
        }
        let is_other =
            |resource: &&Resource| resource.name != "gpu" && !SHARED.contains(&&*resource.name);
        let unplaced =
            site.counted.iter().filter(|entry| named(&site.placed, &entry.name).next().is_none());
        for other in site.placed.iter().chain(unplaced).filter(is_other) {
            let amount = other.count.unwrap_or(other.files.len().max(1) as u64);
            let flags =
                if other.files.is_empty() { gres_flag::COUNT_ONLY } else { gres_flag::HAS_FILE };
            records.push(record(
                &other.name,
                amount,
                flags,
                other.model.as_ref(),
                other.cores.as_ref(),
            ));
        }
        GresList { version: version.number(), records: Short(records) }
    }
}

/// Divides each `mps` or `shard` count evenly among the cards that its line names, or else all cards of its type.
fn share_out(site: &Site, name: &str, gpus: &mut [Offered], kind: usize) {
    let placed = named(&site.placed, name).filter(|line| line.count.is_some());
    let has_lines = placed.clone().next().is_some();
    for line in placed.chain(named(&site.counted, name).filter(|_| !has_lines)) {
        let is_meant = |gpu: &&mut Offered| {
            gpu.device.slice.is_none()
                && match &line.files[..] {
                    [] => line.model.is_none() || line.model == gpu.model,
                    files => files.iter().any(|file| is_file_of(file, &gpu.device)),
                }
        };
        let (cards, mut left) =
            (gpus.iter_mut().filter(is_meant).collect::<Vec<_>>(), line.count.unwrap_or(0));
        for (cards_left, gpu) in (1..=cards.len() as u64).rev().zip(cards) {
            let units = left / cards_left;
            (gpu.units[kind], left) = (gpu.units[kind].saturating_add(units), left - units);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::site::tests::site;
    use jobfence_types::Gpu;

    fn offered(gres: &str, gres_conf: &str) -> Vec<String> {
        let main = format!("SlurmctldHost=a\nNodeName=n1 Gres={gres}");
        let site =
            site("n1", &[("slurm.conf", main.as_bytes()), ("gres.conf", gres_conf.as_bytes())])
                .unwrap();
        let devices =
            [(0, "NVIDIA A100"), (1, "NVIDIA A10"), (2, "NVIDIA A100")].map(|(minor, name)| {
                Device {
                    gpu: Gpu::sample(minor, name, ""),
                    slice: None,
                    withdrawn: None,
                    fabric_obstacle: None,
                }
            });
        let inventory =
            Inventory::new(&site, &Topology::sample(), devices.into(), GresOrder::PciAddress);
        inventory
            .gpus
            .iter()
            .map(|gpu| {
                format!(
                    "{} {} {:?}",
                    gpu.device.gpu.minor,
                    gpu.model.as_deref().unwrap_or("-"),
                    gpu.units
                )
            })
            .collect()
    }

    #[test]
    fn gpus_get_their_types_and_units_from_both_files() {
        assert_eq!(
            offered("gpu:a10:1,gpu:a100:2,mps:301", "AutoDetect=nvml"),
            ["0 a100 [100, 0]", "1 a10 [100, 0]", "2 a100 [101, 0]"]
        );
        assert_eq!(offered("gpu:2,shard:8", ""), ["0 - [0, 4]", "1 - [0, 4]"]);
        let placed = "NodeName=n2 Name=gpu File=/dev/nvidia0\nName=gpu Type=big File=/dev/nvidia[1-2]\nName=mps Count=50 File=/dev/nvidia2";
        assert_eq!(offered("gpu:big:2,mps:50", placed), ["1 big [0, 0]", "2 big [50, 0]"]);
    }
}
