//! Samples a job's resource usage, and detects when it exceeds a limit that the kernel does not enforce.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::cgroup::{Cgroup, Error, Result, field, unless_gone};
use super::memory_files::MemoryFiles;
use super::memory_stat::{MemoryStat, pressure_seconds, stall_seconds};
use super::node_memory::MemInfo;
use super::processes::{self, Memory, Status};
use super::{Controller, Fence, FencePlan, Process, Scope, huge_pages};
use jobfence_sys::{self as sys, Reaped};
use jobfence_types::{Bytes, Reading, Usage};

/// How fast a job is assumed to fill memory: the nearer its limit, the sooner the next sample.
const FILL_BYTES_PER_SECOND: f64 = 4e9;
const MIN_WATCH: Duration = Duration::from_millis(5);
const MAX_WATCH: Duration = Duration::from_millis(100);
/// At level `kernel`, samples only break the peak down by memory type, so they can be infrequent.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_BUSY_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// For a job whose memory has stopped growing, and for one that sleeps.
const MAX_STEADY_POLL_INTERVAL: Duration = Duration::from_secs(30);
const MAX_IDLE_POLL_INTERVAL: Duration = Duration::from_secs(60);
/// Where samples do more: they give the peak itself before Linux 5.19, and hold the huge pages of a node with a pool.
const MAX_NEEDED_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The interval of the checks that visit every thread.
const SCAN_EVERY: Duration = Duration::from_millis(50);
/// The interval between checks for a huge page pool, and the shortest window for `busy_cpus_peak`.
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum Breach {
    Memory { largest: Process, held: Bytes },
    GpuMemory { largest: Process, held: Bytes, limit: Bytes },
    Pids { count: u32 },
}

pub struct Meter {
    pub due: Instant,
    /// CPU time at the last sample.
    pub cpu: Duration,
    /// Whether a thread's affinity had to be reset to the job's CPUs.
    pub strayed: bool,
    peaks: Usage,
    /// Memory use at the last sample.
    memory: Memory,
    /// `memory.stat` at the last sample, if the job has the memory controller.
    stat: Option<MemoryStat>,
    huge_pages: Option<u64>,
    /// Whether the node has a huge page pool, and when that was last checked.
    huge_page_pool: Option<(bool, Instant)>,
    /// The starts of the current and the previous window for `busy_cpus_peak`, and the CPU time at each.
    cpu_marks: [(Instant, Duration); 2],
    pids: u32,
    pub held: Bytes,
    began: Instant,
    last_busy: Instant,
    /// The memory peak when it last rose by more than a sixteenth, and when that was.
    last_growth: (Bytes, Instant),
    pin_due: Instant,
    exact_due: Instant,
    /// Whether the last sample saw a possible peak, and put off the exact reading.
    is_behind: bool,
    files: Option<MemoryFiles>,
    files_due: Instant,
    file_bytes: u64,
    scratch_bytes: u64,
    zombies_due: Instant,
    zombies: BTreeSet<Pid>,
    reaped_cpu: Duration,
    reaped_io: (u64, u64),
    largest_resident: Bytes,
}

impl Meter {
    pub fn new(plan: &FencePlan, now: Instant) -> Self {
        Self {
            due: now,
            cpu: Duration::ZERO,
            strayed: false,
            peaks: Usage::default(),
            memory: Memory::default(),
            stat: None,
            huge_pages: None,
            huge_page_pool: None,
            cpu_marks: [(now, Duration::ZERO); 2],
            pids: 0,
            held: Bytes(0),
            began: now,
            last_busy: now,
            last_growth: (Bytes(0), now),
            pin_due: now,
            exact_due: now,
            is_behind: false,
            files: (!plan.has(Controller::Memory)).then(|| MemoryFiles::from_now(plan)),
            files_due: now,
            file_bytes: 0,
            scratch_bytes: 0,
            zombies_due: now,
            zombies: BTreeSet::new(),
            reaped_cpu: Duration::ZERO,
            reaped_io: (0, 0),
            largest_resident: Bytes(0),
        }
    }

    /// Delays the first sample: a command that has just started has used nothing yet, and may exit before then.
    pub fn delay_first_sample(&mut self, fence: &Fence, now: Instant) {
        self.due = now + self.interval(fence, now).min(MIN_POLL_INTERVAL);
    }

    pub fn count_reaped(&mut self, child: &Reaped) {
        self.reaped_cpu += child.cpu;
        self.reaped_io = (self.reaped_io.0 + child.read.0, self.reaped_io.1 + child.written.0);
        self.largest_resident = self.largest_resident.max(child.largest_resident);
    }

    pub fn sample(&mut self, fence: &Fence) -> Result<Option<Breach>> {
        let now = Instant::now();
        let mut breach = None;
        let cpu = self.read_cpu(fence)?;
        self.record_busy_cpus(now, cpu);
        // A job that used no CPU time has not grown. Only a cgroup's CPU clock is precise enough to show that.
        if std::mem::take(&mut self.is_behind) || cpu > self.cpu || fence.work().is_none() {
            self.cpu = cpu;
            self.last_busy = now;
            breach = self.read_memory_and_pids(fence)?.or(self.watch_huge_pages(fence, now)?);
            if self.peaks.memory_peak_bytes.0 > self.last_growth.0.0 / 16 * 17 {
                self.last_growth = (self.peaks.memory_peak_bytes, now);
            }
            if now >= self.pin_due {
                self.strayed |= fence.pin(false)?;
                self.pin_due = now + SCAN_EVERY;
            }
        }
        // However many processes a job has, watching it takes at most a fifth of a CPU.
        self.due =
            now + self.interval(fence, now).max((now.elapsed() * 5).min(MAX_BUSY_POLL_INTERVAL));
        Ok(breach)
    }

    /// Call when the kernel reports that the job is at its memory limit. After an OOM kill it would be too
    /// late to see which type of memory filled the limit.
    pub fn sample_at_limit(&mut self, fence: &Fence) -> Result<()> {
        self.read_kernel_peaks(fence).map(drop)
    }

    /// Usage so far. The caller adds the times and the OOM kills.
    pub fn usage(&mut self, fence: &Fence) -> Result<Usage> {
        let cpu = self.read_cpu(fence)?;
        let mut usage = self.read_kernel_peaks(fence)?;
        let has_outgrown = processes::exceeds_launch_rss(self.largest_resident);
        usage.process_peak_bytes = has_outgrown.then_some(self.largest_resident.0);
        if !fence.plan.has(Controller::Memory) && has_outgrown {
            usage.memory_peak_bytes = usage.memory_peak_bytes.max(self.largest_resident);
        }
        // A spike between two samples shows in the total peak and in a process's peak RSS, but in no
        // per-type peak. The amount that both confirm is assumed to have been anonymous memory.
        let others =
            [usage.kernel_peak_bytes, usage.socket_peak_bytes, usage.huge_pages_peak_bytes];
        let explained = usage.cache_peak_bytes.0
            + usage.shared_peak_bytes.0
            + others.into_iter().flatten().sum::<u64>();
        let unexplained = Bytes(usage.memory_peak_bytes.0.saturating_sub(explained));
        if usage.anonymous_peak_bytes.0 > 0 || has_outgrown {
            usage.anonymous_peak_bytes =
                usage.anonymous_peak_bytes.max(unexplained.min(self.largest_resident));
        }

        let live = fence.members(Scope::Job)?.into_iter().map(processes::storage_io);
        let (read, written) = live.fold(self.reaped_io, |sum, io| (sum.0 + io.0, sum.1 + io.1));
        usage.io_read_bytes = Bytes(read);
        usage.io_write_bytes = Bytes(written);
        usage.cpu_seconds = cpu.as_micros() as f64 / 1e6;
        // A job that never hit its limit can only have stalled on a node-wide memory shortage.
        if let (Some(work), Some(stat)) = (fence.work(), self.stat)
            && work.counter("memory.events", "max")? > 0
        {
            usage.memory_stall_seconds = stall_seconds(&work, stat.refaulted, read);
            usage.memory_refault_bytes = Some(stat.refaulted);
        }
        Ok(usage)
    }

    /// The current usage figures. As with `usage`, the caller adds the rest.
    pub fn reading(&mut self, fence: &Fence) -> Result<Reading> {
        let usage = self.usage(fence)?;
        let Memory { anonymous, shared, cache, swap } = self.memory;
        let mut reading = Reading {
            cpu_seconds: usage.cpu_seconds,
            anonymous_bytes: anonymous,
            shared_bytes: shared,
            cache_bytes: cache,
            swap_bytes: swap,
            kernel_bytes: self.stat.map(|stat| stat.kernel),
            socket_bytes: self.stat.map(|stat| stat.socket),
            huge_pages_bytes: self.huge_pages,
            pids: self.pids,
            io_read_bytes: usage.io_read_bytes.0,
            io_write_bytes: usage.io_write_bytes.0,
            ..Reading::default()
        };
        let (Some(job), Some(work)) = (&fence.plan.cgroup, fence.work()) else {
            return Ok(reading);
        };
        let seconds = |micros: Option<&str>| Some(micros?.parse::<u64>().ok()? as f64 / 1e6);
        reading.system_seconds = seconds(field(&work.read("cpu.stat")?, "system_usec"));
        reading.throttled_seconds =
            seconds(field(&job.read("cpu.stat")?, "throttled_usec")).unwrap_or_default();
        for resource in ["cpu", "memory", "io"] {
            let waited = pressure_seconds(&work, resource);
            reading.pressure_seconds.extend(waited.map(|total| (resource.to_owned(), total)));
        }
        Ok(reading)
    }

    fn interval(&self, fence: &Fence, now: Instant) -> Duration {
        let idle = now.duration_since(self.last_busy);
        if !fence.plan.enforcement().needs_sampling() {
            let busy = (now.duration_since(self.began) / 4)
                .clamp(MIN_POLL_INTERVAL, MAX_BUSY_POLL_INTERVAL);
            if self.peaks.memory_peak_sampled
                || self.huge_page_pool.is_some_and(|(has_pool, _)| has_pool)
            {
                return busy.max(idle / 2).min(MAX_NEEDED_POLL_INTERVAL);
            }
            let steady = (now.duration_since(self.last_growth.1) / 2).min(MAX_STEADY_POLL_INTERVAL);
            return busy.max(steady).max(idle).min(MAX_IDLE_POLL_INTERVAL);
        }
        let headroom = fence.plan.request.memory_bytes.0.saturating_sub(self.held.0);
        let to_fill = Duration::from_secs_f64(headroom as f64 / FILL_BYTES_PER_SECOND);
        // Fork and CPU overruns need no memory, so memory headroom alone must not lengthen the interval.
        to_fill.clamp(MIN_WATCH, MAX_WATCH / 4).max(idle / 200).min(MAX_WATCH)
    }

    pub fn read_cpu(&self, fence: &Fence) -> Result<Duration> {
        let cpu = match fence.work() {
            Some(work) => Duration::from_micros(work.counter("cpu.stat", "usage_usec")?),
            None => {
                self.reaped_cpu
                    + fence.members(Scope::Job)?.into_iter().map(processes::cpu_time).sum()
            }
        };
        Ok(cpu.max(self.cpu))
    }

    fn read_memory_and_pids(&mut self, fence: &Fence) -> Result<Option<Breach>> {
        self.read_kernel_peaks(fence)?;
        let [watch_memory, watch_pids] =
            [Controller::Memory, Controller::Pids].map(|one| !fence.plan.has(one));
        if !watch_memory && !watch_pids {
            return Ok(None);
        }
        let members = Status::read_all(fence.members(Scope::Job)?)?;
        if watch_pids {
            let threads: u32 = members.iter().map(|member| member.threads).sum();
            let count = threads + self.count_zombies(&members)?;
            (self.pids, self.peaks.pids_peak) = (threads, self.peaks.pids_peak.max(count));
            if count > fence.plan.request.pids {
                self.peaks.pids_limit_hit = true;
                return Ok(Some(Breach::Pids { count }));
            }
        }
        let request = &fence.plan.request;
        let limit = Bytes(request.memory_bytes.0 + request.swap_bytes.0);
        Ok(if watch_memory { self.watch_memory(fence, &members, limit) } else { None })
    }

    /// The age of the latest mark that is at least a second old, and the CPU time then.
    pub fn recent_cpu_mark(&self, now: Instant) -> Option<(Duration, Duration)> {
        let aged = self.cpu_marks.map(|(then, cpu)| (now.duration_since(then), cpu));
        aged.into_iter().find(|(age, _)| *age >= SECOND)
    }

    fn record_busy_cpus(&mut self, now: Instant, cpu: Duration) {
        let (then, cpu_then) = self.cpu_marks[0];
        if now >= then + SECOND {
            let busy = cpu.saturating_sub(cpu_then).div_duration_f64(now - then);
            let peak = self.peaks.busy_cpus_peak.get_or_insert(0.0);
            *peak = peak.max((busy * 100.0).round() / 100.0);
            self.cpu_marks = [(now, cpu), (then, cpu_then)];
        }
    }

    /// Counts the job's huge pages against its memory limit, in addition to the memory of the last sample.
    fn watch_huge_pages(&mut self, fence: &Fence, now: Instant) -> Result<Option<Breach>> {
        if self.huge_page_pool.is_none_or(|(_, then)| now >= then + SECOND) {
            self.huge_page_pool = Some((MemInfo::read()?.huge_pages.0 > 0, now));
        }
        let mapped = match self.huge_page_pool {
            Some((true, _)) => huge_pages::mapped_by(&fence.members(Scope::Job)?),
            _ => None,
        };
        self.huge_pages = mapped.as_ref().map(|mapped| mapped.bytes.0);
        let Some(mapped) = mapped else { return Ok(None) };
        let ordinary = match self.stat {
            Some(stat) => stat.anonymous + stat.shared + stat.kernel + stat.socket,
            None => exact_memory(&Status::read_all(fence.members(Scope::Job)?)?).held().0,
        };
        let (held, request) = (Bytes(ordinary + mapped.bytes.0), &fence.plan.request);
        self.peaks.huge_pages_peak_bytes = self.peaks.huge_pages_peak_bytes.max(self.huge_pages);
        self.peaks.memory_peak_bytes = self.peaks.memory_peak_bytes.max(held);
        Ok((held.0 > request.memory_bytes.0 + request.swap_bytes.0)
            .then(|| Breach::Memory { largest: Process::of(mapped.largest), held }))
    }

    /// Counts zombies, which have left their cgroup but still hold a pid. Only a zombie found by two scans in a row
    /// is sure to have existed at the same time as the members that were listed between the scans.
    fn count_zombies(&mut self, members: &[Status]) -> Result<u32> {
        let now = Instant::now();
        if now < self.zombies_due {
            return Ok(0);
        }
        let mut zombies = processes::family(vec![Pid::this()])?;
        for member in members {
            zombies.remove(&member.pid);
        }
        zombies.retain(|pid| processes::stat(*pid).is_some_and(|stat| stat.state == 'Z'));
        let lasting = zombies.intersection(&self.zombies).count();
        (self.zombies, self.zombies_due) = (zombies, now + SCAN_EVERY);
        Ok(u32::try_from(lasting).unwrap_or(u32::MAX / 2))
    }

    fn watch_memory(&mut self, fence: &Fence, members: &[Status], limit: Bytes) -> Option<Breach> {
        let now = Instant::now();
        // Measure the files again before a kill, since some may have been deleted since the last scan.
        let resident = Memory::sum(members.iter().map(|member| member.memory));
        if let Some(files) = &self.files
            && (now >= self.files_due
                || resident.with_files(self.file_bytes + self.scratch_bytes).held() > limit)
        {
            self.file_bytes = files.written_by(
                members.iter().map(|member| member.pid),
                fence.scratch.as_ref().map(|scratch| scratch.memory_device),
            );
            self.files_due = now + SCAN_EVERY.max(now.elapsed() * 20);
        }
        let mut memory = resident.with_files(self.file_bytes + self.scratch_bytes);
        (self.memory, self.held) = (memory, memory.held());
        // The RSS sum counts a shared page once for each process. The PSS sum is exact but slow,
        // so it is read before any kill, and otherwise only occasionally for a new peak.
        if members.len() > 1 {
            let new_peak = self.held.0 + memory.cache > self.peaks.memory_peak_bytes.0;
            if self.held <= limit && !(new_peak && now >= self.exact_due) {
                self.is_behind = new_peak;
                return None;
            }
            memory = exact_memory(members).with_files(self.file_bytes + self.scratch_bytes);
            if memory.held() > limit {
                // Read again: a process that exits during a pass inflates the PSS of those read after it.
                memory = exact_memory(members).with_files(self.file_bytes + self.scratch_bytes);
            }
            self.exact_due = now + now.elapsed() * 10;
        }
        self.record(memory, memory.anonymous + memory.shared + memory.cache);
        let largest = members.iter().max_by_key(|member| member.memory.held())?;
        (memory.held() > limit)
            .then(|| Breach::Memory { largest: Process::of(largest.pid), held: memory.held() })
    }

    fn read_kernel_peaks(&mut self, fence: &Fence) -> Result<Usage> {
        self.peaks.memory_peak_sampled = true;
        if let Some(scratch) = &fence.scratch {
            self.scratch_bytes = scratch
                .sample(&mut self.peaks)
                .map_err(|cause| Error::new("measure the job's", "scratch", cause))?;
        }
        if let Some(work) = fence.work_with(Controller::Memory) {
            let stat = MemoryStat::read(&work)?;
            let (total, exact) = peak_or_current(&work, "memory")?.unwrap_or_default();
            let (swap, _) = peak_or_current(&work, "memory.swap")?.unwrap_or_default();
            let MemoryStat { anonymous, shared, cache, .. } = stat;
            self.record(Memory { anonymous, shared, cache, swap }, total);
            self.stat = Some(stat);
            let peaks = &mut self.peaks;
            peaks.memory_peak_sampled = !exact || peaks.huge_pages_peak_bytes.is_some();
            for (peak, now) in [
                (&mut peaks.working_cache_peak_bytes, stat.working_cache),
                (&mut peaks.kernel_peak_bytes, stat.kernel),
                (&mut peaks.socket_peak_bytes, stat.socket),
            ] {
                *peak = Some(now).max(*peak);
            }
        }
        if let Some(work) = fence.work_with(Controller::Pids) {
            let (count, _) = peak_or_current(&work, "pids")?.unwrap_or_default();
            let count = u32::try_from(count).unwrap_or(u32::MAX).min(fence.plan.request.pids);
            (self.pids, self.peaks.pids_peak) =
                (work.number("pids.current")?, self.peaks.pids_peak.max(count));
            self.peaks.pids_limit_hit = work.counter("pids.events", "max")? > 0;
        }
        Ok(self.peaks.clone())
    }

    fn record(&mut self, memory: Memory, total: u64) {
        self.memory = memory;
        let peaks = &mut self.peaks;
        for (peak, now) in [
            (&mut peaks.memory_peak_bytes, total),
            (&mut peaks.anonymous_peak_bytes, memory.anonymous),
            (&mut peaks.shared_peak_bytes, memory.shared),
            (&mut peaks.cache_peak_bytes, memory.cache),
            (&mut peaks.swap_peak_bytes, memory.swap),
        ] {
            peak.0 = peak.0.max(now);
        }
    }
}

pub(super) fn exact_memory(members: &[Status]) -> Memory {
    let pids: BTreeSet<_> = members.iter().map(|member| member.pid).collect();
    let borrows = |member: &Status| {
        pids.contains(&member.parent) && sys::share_memory(member.pid, member.parent)
    };
    Memory::sum(members.iter().filter(|member| !borrows(member)).map(Status::proportional_memory))
}

/// `<prefix>.peak` and `true` or, on kernels without that file, `<prefix>.current` and `false`.
pub(super) fn peak_or_current(cgroup: &Cgroup, prefix: &str) -> Result<Option<(u64, bool)>> {
    match unless_gone(cgroup.number(&format!("{prefix}.peak")))? {
        Some(peak) => Ok(Some((peak, true))),
        None => {
            Ok(unless_gone(cgroup.number(&format!("{prefix}.current")))?.map(|now| (now, false)))
        }
    }
}
