//! Measures the CPUs, memory, pids and disks that this host can offer to jobs.

use std::collections::BTreeMap;
use std::fs;

use nix::unistd::Pid;

use super::cgroup::{Cgroup, Result, hierarchy_root, parse, read_file, unless_gone};
use super::controllers::Controller;
use super::node_memory::MemInfo;
use super::{Site, can_mount, disk_scratch_offer, numa};
use jobfence_sys as sys;
use jobfence_types::config::{self, Config};
use jobfence_types::{Bytes, CpuRequest, CpuSet, Gpu, GpuOffer, Invalid, Offer};

const MIN_RESERVE: Bytes = Bytes::mib(128);

/// A physical core and its hardware threads.
#[derive(Clone, Debug, PartialEq)]
pub struct Core {
    pub cpus: CpuSet,
    pub numa_node: u32,
}

pub struct Host {
    /// The cores that jobs may have.
    pub cores: Vec<Core>,
    /// Excludes the huge page pools.
    pub total_memory: Bytes,
    /// The size of the huge page pools, which ordinary allocations cannot use.
    pub huge_pages: Bytes,
    /// The memory on NUMA nodes that have no CPU.
    pub memory_without_cpus: Bytes,
    /// Whether `memory_without_cpus` is the GPUs' HBM, and so is excluded from the total.
    has_gpu_nodes: bool,
    /// The `memory.max` of the cgroup that holds all jobs.
    pub memory_ceiling: Bytes,
    /// The cgroup above ours with the lowest memory limit, and that limit.
    pub(super) container: Option<(Cgroup, Bytes)>,
    /// The memory available to jobs, after subtracting the node's reserve.
    pub job_memory: Bytes,
    /// Processes and threads for all jobs together.
    pub job_pids: u32,
    pub offer: Offer,
}

impl Host {
    pub fn inspect(config: &Config, site: &Site) -> anyhow::Result<Self> {
        let cpus = job_cpus(config, site)?;
        let container = enclosing_limits(site, "memory.max").min_by_key(|(_, limit)| *limit);
        let container = container.map(|(cgroup, limit)| (cgroup, Bytes(limit)));
        let found = MemInfo::read()?;
        let (total_memory, reserve, job_memory) = divide_memory(config, &found, container.as_ref());
        if job_memory.0 == 0 {
            let problem =
                format!("{reserve} leaves jobs none of this node's {total_memory}; keep back less");
            return Err(Invalid::new("node.reserved_memory", problem).into());
        }
        let system_pids = sysctl("pid_max")?.min(sysctl("threads-max")?);
        let pids = enclosing_limits(site, "pids.max")
            .filter_map(|(_, limit)| u32::try_from(limit).ok())
            .fold(system_pids, u32::min);
        let job_pids = pids / 4 * 3;
        let (jobs, cores) = (&config.jobs, cores_of(&cpus)?);
        let offer = Offer {
            gpus: GpuOffer::default(),
            memory: job_memory,
            swap: found.swap,
            max_pids: max_pids(jobs, job_pids),
            limits_io: site.controllers.has(Controller::Io),
            threads_per_core: cores.iter().map(|core| core.cpus.count()).max().unwrap_or(1),
            default_cpu: CpuRequest::Cores { count: 1 },
            default_memory_per_cpu: memory_per_cpu(jobs, job_memory, &cpus),
            default_pids_per_cpu: pids_per_cpu(jobs, job_pids, &cpus),
            default_kill_wait: jobs.kill_wait,
            max_kill_wait: jobs.max_kill_wait,
            disk_scratch: disk_scratch_offer(&config.isolation, Bytes(0)),
            has_namespaces: can_mount(),
            isolates_all_pids: config.isolation.pids,
            cpus,
        };
        Ok(Self {
            cores,
            total_memory,
            huge_pages: found.huge_pages,
            memory_without_cpus: numa::memory_without_cpus()?,
            has_gpu_nodes: false,
            memory_ceiling: ceiling_over(job_memory, reserve),
            container,
            job_memory,
            job_pids,
            offer,
        })
    }

    /// Records whether any GPU is a NUMA node. If so, measure memory again: the driver onlines HBM when a card starts.
    pub fn detect_gpu_numa_nodes(&mut self, cards: &[Gpu]) -> bool {
        self.has_gpu_nodes = cards.iter().any(|gpu| gpu.numa_node.is_some());
        self.has_gpu_nodes
    }

    /// The HBM that the kernel counts as system memory, and that we exclude.
    pub fn gpu_memory(&self) -> Bytes {
        if self.has_gpu_nodes { self.memory_without_cpus } else { Bytes(0) }
    }

    /// Measures memory again, to pick up changes to swap and huge pages. Running jobs may use up to `held`.
    pub fn measure_memory(&mut self, config: &Config, held: Bytes) -> Result<()> {
        let mut found = MemInfo::read()?;
        if self.has_gpu_nodes {
            self.memory_without_cpus = numa::memory_without_cpus()?;
            found.total.0 = found.total.0.saturating_sub(self.memory_without_cpus.0);
        }
        let (total, reserve, for_jobs) = divide_memory(config, &found, self.container.as_ref());
        (self.total_memory, self.job_memory, self.huge_pages) = (total, for_jobs, found.huge_pages);
        (self.offer.memory, self.offer.swap) = (for_jobs, found.swap);
        // A ceiling below the sum of the running jobs' limits could OOM-kill a job that is within its own limit.
        let for_running = ceiling_over(Bytes::mib(held.0.div_ceil(1 << 20)), reserve);
        self.memory_ceiling =
            ceiling_over(for_jobs, reserve).max(for_running.min(self.memory_ceiling));
        self.set_job_rules(&config.jobs);
        Ok(())
    }

    /// Caps `memory` at what jobs could use if the huge pages were released.
    pub fn promisable(&self, memory: Bytes) -> Bytes {
        memory.min(Bytes(self.job_memory.0 + self.huge_pages.0))
    }

    /// The part of the node's memory reserve that is meant for tmpfs files, such as those in `/run`.
    pub fn own_shared_memory(&self) -> Bytes {
        Bytes((self.total_memory.0 - self.job_memory.0) / 4)
    }

    pub fn set_job_rules(&mut self, jobs: &config::Jobs) {
        let offer = &mut self.offer;
        offer.max_pids = max_pids(jobs, self.job_pids);
        offer.default_memory_per_cpu = memory_per_cpu(jobs, self.job_memory, &offer.cpus);
        offer.default_pids_per_cpu = pids_per_cpu(jobs, self.job_pids, &offer.cpus);
        (offer.default_kill_wait, offer.max_kill_wait) = (jobs.kill_wait, jobs.max_kill_wait);
    }
}

/// Whether `promised` exceeds `usable` by over 5%. Less is tolerated: it matters only if all jobs fill their
/// limits at once. On a drained node the threshold is 2.5%, so that the drain does not flap.
pub fn is_overpromised(promised: Bytes, usable: Bytes, is_drained: bool) -> bool {
    promised.0.saturating_sub(usable.0) > promised.0 / if is_drained { 40 } else { 20 }
}

/// Returns the total memory without huge pages, the node's reserve, and the memory left for jobs.
fn divide_memory(
    config: &Config,
    found: &MemInfo,
    container: Option<&(Cgroup, Bytes)>,
) -> (Bytes, Bytes, Bytes) {
    let ordinary = Bytes(found.total.0.saturating_sub(found.huge_pages.0));
    let total = container.map_or(ordinary, |(_, limit)| ordinary.min(*limit));
    let default_reserve = Bytes(total.0 / 20).max(Bytes::mib(512)).min(Bytes(total.0 / 4));
    let unpromised = Bytes(total.0.saturating_sub(config.node.promised_memory.0));
    let reserve =
        config.node.reserved_memory.unwrap_or(default_reserve.min(unpromised.max(MIN_RESERVE)));
    // Whole MiB, so that the kernel's rounding to pages changes nothing.
    (total, reserve, Bytes::mib(total.0.saturating_sub(reserve.0) >> 20))
}

/// The limit of the cgroup of all jobs. It exceeds the sum of their limits, since that cgroup is also charged for
/// the cgroups themselves, relays, and memory that ended jobs left. If it filled first, a job's overrun
/// would look like a node-wide shortage, and the OOM killer could pick any job.
fn ceiling_over(limits: Bytes, reserve: Bytes) -> Bytes {
    Bytes(limits.0 + Bytes::mib((reserve.0 / 2) >> 20).0)
}

fn max_pids(jobs: &config::Jobs, job_pids: u32) -> u32 {
    jobs.max_pids.map_or(job_pids / 3, |most| most.get().min(job_pids))
}

fn pids_per_cpu(jobs: &config::Jobs, job_pids: u32, cpus: &CpuSet) -> u32 {
    // Half is left over, for a controller that gives one CPU to several jobs.
    let part = if jobs.divides_pids { job_pids / 2 / cpus.count().max(1) } else { 0 };
    jobs.default_pids_per_cpu.get().max(part)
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

pub fn cores_of(cpus: &CpuSet) -> Result<Vec<Core>> {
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

/// The limits in `file` of our cgroup and its ancestors, as a container or systemd slice sets. Skips `max`.
fn enclosing_limits(site: &Site, file: &str) -> impl Iterator<Item = (Cgroup, u64)> {
    let ancestors = site.path().or(hierarchy_root()).into_iter().flat_map(|path| path.ancestors());
    let cgroups = ancestors.map(|path| Cgroup(path.to_owned()));
    cgroups.filter_map(move |cgroup| cgroup.number(file).ok().map(|limit| (cgroup, limit)))
}

fn sysctl(name: &str) -> Result<u32> {
    let path = format!("/proc/sys/kernel/{name}");
    parse(Some(&read_file(&path)?), path)
}

/// The major and minor number of each block device whose size is not 0.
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
