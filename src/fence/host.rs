//! What this machine has to give.

use std::collections::BTreeMap;
use std::fs;

use nix::unistd::Pid;

use super::cgroup::{Cgroup, Result, field, hierarchy_root, parse, read_file, unless_gone};
use super::controllers::Controller;
use super::{Site, can_mount, disk_scratch_offer};
use crate::config::{self, Config};
use crate::job::{Bytes, CpuRequest, CpuSet, GpuOffer, Invalid, Offer};
use crate::sys;

const LEAST_RESERVE: Bytes = Bytes::mib(128);

/// A physical core and its hardware threads.
#[derive(Clone, Debug, PartialEq)]
pub struct Core {
    pub cpus: CpuSet,
    pub numa_node: u32,
}

pub struct Host {
    /// The cores that jobs may have.
    pub cores: Vec<Core>,
    pub total_memory: Bytes,
    /// What is left for jobs once the node has kept its part.
    pub job_memory: Bytes,
    /// Processes and threads for all jobs together.
    pub job_pids: u32,
    pub offer: Offer,
}

impl Host {
    pub fn inspect(config: &Config, site: &Site) -> anyhow::Result<Self> {
        let cpus = job_cpus(config, site)?;
        let total_memory =
            enclosing_limit(site, "memory.max").map(Bytes).fold(meminfo("MemTotal:")?, Bytes::min);
        let default_reserve =
            Bytes(total_memory.0 / 20).max(Bytes::mib(512)).min(Bytes(total_memory.0 / 4));
        let unpromised = Bytes(total_memory.0.saturating_sub(config.node.promised_memory.0));
        let reserve = config
            .node
            .reserved_memory
            .unwrap_or(default_reserve.min(unpromised.max(LEAST_RESERVE)));
        // Whole MiB, so that the kernel's rounding to pages changes nothing.
        let job_memory = Bytes::mib(total_memory.0.saturating_sub(reserve.0) >> 20);
        if job_memory.0 == 0 {
            let problem =
                format!("{reserve} leaves jobs none of this node's {total_memory}; keep back less");
            return Err(Invalid::new("node.reserved_memory", problem).into());
        }
        let system_pids = sysctl("pid_max")?.min(sysctl("threads-max")?);
        let pids = enclosing_limit(site, "pids.max")
            .filter_map(|limit| u32::try_from(limit).ok())
            .fold(system_pids, u32::min);
        let job_pids = pids / 4 * 3;
        let jobs = &config.jobs;
        let offer = Offer {
            gpus: GpuOffer::default(),
            memory: job_memory,
            swap: swap_total()?,
            max_pids: max_pids(jobs, job_pids),
            limits_io: site.controllers.has(Controller::Io),
            default_cpu: CpuRequest::Cores { count: 1 },
            default_memory_per_cpu: memory_per_cpu(jobs, job_memory, &cpus),
            default_pids_per_cpu: jobs.default_pids_per_cpu.get(),
            default_kill_wait: jobs.kill_wait,
            max_kill_wait: jobs.max_kill_wait,
            disk_scratch: disk_scratch_offer(&config.isolation, Bytes(0)),
            has_namespaces: can_mount(),
            isolates_all_pids: config.isolation.pids,
            cpus,
        };
        Ok(Self { cores: cores_of(&offer.cpus)?, total_memory, job_memory, job_pids, offer })
    }

    pub fn set_job_rules(&mut self, jobs: &config::Jobs) {
        let offer = &mut self.offer;
        offer.max_pids = max_pids(jobs, self.job_pids);
        offer.default_memory_per_cpu = memory_per_cpu(jobs, self.job_memory, &offer.cpus);
        offer.default_pids_per_cpu = jobs.default_pids_per_cpu.get();
        (offer.default_kill_wait, offer.max_kill_wait) = (jobs.kill_wait, jobs.max_kill_wait);
    }
}

fn max_pids(jobs: &config::Jobs, job_pids: u32) -> u32 {
    jobs.max_pids.map_or(job_pids / 3, |most| most.get().min(job_pids))
}

fn memory_per_cpu(jobs: &config::Jobs, job_memory: Bytes, cpus: &CpuSet) -> Bytes {
    jobs.default_mem_per_cpu.unwrap_or(Bytes(job_memory.0.div_ceil(cpus.count().max(1).into())))
}

fn job_cpus(config: &Config, site: &Site) -> anyhow::Result<CpuSet> {
    let usable = match &site.root {
        Some(root) if site.controllers.has(Controller::Cpuset) => {
            root.number("cpuset.cpus.effective")?
        }
        _ => sys::affinity(Pid::this())?,
    };
    match &config.node.cpus {
        None => Ok(usable),
        Some(cpus) if !cpus.is_empty() && cpus.is_subset(&usable) => Ok(cpus.clone()),
        Some(cpus) => Err(Invalid::new(
            "node.cpus",
            format!("\"{cpus}\" is not among this node's CPUs ({usable})"),
        )
        .into()),
    }
}

fn cores_of(cpus: &CpuSet) -> Result<Vec<Core>> {
    let mut cores = BTreeMap::new();
    for cpu in cpus.iter() {
        let directory = format!("/sys/devices/system/cpu/cpu{cpu}");
        let path = format!("{directory}/topology/thread_siblings_list");
        // Sandboxes may hide the topology; each CPU then counts as a core of node 0.
        let siblings = unless_gone(read_file(&path))?.unwrap_or_else(|| cpu.to_string());
        let siblings = parse::<CpuSet>(Some(&siblings), path)?.within(cpus);
        cores.entry(siblings).or_insert_with(|| {
            let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
            entries
                .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
                .next()
                .unwrap_or(0)
        });
    }
    Ok(cores.into_iter().map(|(cpus, numa_node)| Core { cpus, numa_node }).collect())
}

/// The limits that a container or a slice sets above us. `max` does not parse, and so drops out.
fn enclosing_limit(site: &Site, file: &str) -> impl Iterator<Item = u64> {
    let ancestors = site.path().or(hierarchy_root()).into_iter().flat_map(|path| path.ancestors());
    ancestors.filter_map(move |path| Cgroup(path.to_owned()).number(file).ok())
}

fn meminfo(key: &str) -> Result<Bytes> {
    let path = "/proc/meminfo";
    parse::<u64>(field(&read_file(path)?, key), path).map(|kib| Bytes(kib * 1024))
}

pub(super) fn swap_total() -> Result<Bytes> {
    meminfo("SwapTotal:")
}

fn sysctl(name: &str) -> Result<u32> {
    let path = format!("/proc/sys/kernel/{name}");
    parse(Some(&read_file(&path)?), path)
}

/// The major and minor number of each disk that holds data.
pub(super) fn disks() -> Result<Vec<(u64, u64)>> {
    let entries = fs::read_dir("/sys/block")
        .map_err(|cause| super::Error::new("list", "/sys/block", cause))?;
    let mut disks = Vec::new();
    for path in entries.flatten().map(|entry| entry.path()) {
        // Hidden disks, such as the paths of a multipath NVMe drive, have no number.
        let number = unless_gone(read_file(path.join("dev")))?.unwrap_or_default();
        if let Some((major, minor)) = number.split_once(':')
            && read_file(path.join("size"))? != "0"
        {
            disks.push((parse(Some(major), &path)?, parse(Some(minor), &path)?));
        }
    }
    Ok(disks)
}
