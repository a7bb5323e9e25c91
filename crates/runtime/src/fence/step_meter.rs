//! Measures the resource usage of each task of a step.

use std::time::{Duration, Instant};

use super::cgroup::{Result, unless_gone};
use super::meter::{exact_memory, peak_or_current};
use super::processes::{self, Memory, Status};
use super::{Controller, Fence, Process, Scope};
use jobfence_sys::Reaped;
use jobfence_types::{Bytes, Spread, TasksReport};

/// How often the tasks' virtual sizes are read, since that takes a file for each process.
const VIRTUAL_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
struct Figures {
    user: u64,
    system: u64,
    peak: u64,
    read: u64,
    written: u64,
    /// Read and written by system calls.
    transferred: (u64, u64),
    virtual_peak: u64,
    major_faults: u64,
}

/// The job's use of its GPUs since the step's start.
struct GpuFigures {
    peak: Bytes,
    /// The job's sum of utilisation readings, in percent, and their count: at the start, and now.
    busy: [(f64, f64); 2],
    cards: u32,
}

pub struct StepMeter {
    scopes: Vec<Scope>,
    /// Each task's figures that no cgroup counter records.
    tasks: Vec<Figures>,
    exact_due: Instant,
    /// Whether the last sample left out a task, because its exact reading was not due.
    pub is_behind: bool,
    virtual_due: Instant,
    gpus: Option<GpuFigures>,
}

impl StepMeter {
    /// `scopes` has one for each task.
    pub fn new(scopes: Vec<Scope>) -> Self {
        let (tasks, now) = (vec![Figures::default(); scopes.len()], Instant::now());
        Self { tasks, scopes, exact_due: now, is_behind: false, virtual_due: now, gpus: None }
    }

    /// `held` and `busy` are the whole job's, which has this many `cards`.
    pub fn count_gpus(&mut self, held: Bytes, busy: (f64, f64), cards: u32) {
        let gpus = self.gpus.get_or_insert(GpuFigures { peak: held, busy: [busy; 2], cards });
        (gpus.peak, gpus.busy[1]) = (gpus.peak.max(held), busy);
    }

    /// `transferred` is from `syscall_io`.
    pub fn count_reaped(&mut self, task: u32, child: &Reaped, transferred: (u64, u64)) {
        let Some(figures) = self.tasks.get_mut(task as usize) else { return };
        (figures.transferred, figures.major_faults) = (transferred, child.major_faults);
        (figures.read, figures.written) = (child.read.0, child.written.0);
        // This stands only without a cgroup.
        figures.user = u64::try_from(child.cpu.as_micros()).unwrap_or(u64::MAX);
        if processes::exceeds_launch_rss(child.largest_resident) {
            figures.peak = figures.peak.max(child.largest_resident.0);
        }
    }

    /// Returns the largest process, if the step uses more than `limit` and there is no memory controller.
    pub fn sample(&mut self, fence: &Fence, limit: Option<Bytes>) -> Result<Option<Process>> {
        let (now, mut all) = (Instant::now(), Vec::new());
        let may_be_exact = now >= self.exact_due;
        self.is_behind = false;
        if now >= self.virtual_due {
            self.virtual_due = now + VIRTUAL_EVERY;
            self.sample_virtual(fence)?;
        }
        for (&scope, figures) in self.scopes.iter().zip(&mut self.tasks) {
            if let Some(cgroup) = fence.cgroup(scope).filter(|_| fence.plan.has(Controller::Memory))
            {
                figures.peak =
                    figures.peak.max(peak_or_current(&cgroup, "memory")?.unwrap_or_default().0);
                continue;
            }
            let members = Status::read_all(fence.members(scope)?)?;
            let resident = match &members[..] {
                [only] => only.memory,
                _ if may_be_exact => exact_memory(&members),
                [] => Memory::default(),
                _ => {
                    self.is_behind = true;
                    Memory::default()
                }
            };
            figures.peak = figures.peak.max(resident.held().0 + resident.cache);
            all.extend(members);
        }
        if may_be_exact {
            self.exact_due = now + now.elapsed() * 10;
        }
        let is_over = limit.is_some_and(|limit| {
            Memory::sum(all.iter().map(|member| member.memory)).held() > limit
                && exact_memory(&all).held() > limit
        });
        let largest = all.iter().max_by_key(|member| member.memory.held());
        Ok(largest.filter(|_| is_over).map(|member| Process::of(member.pid)))
    }

    fn sample_virtual(&mut self, fence: &Fence) -> Result<()> {
        for (&scope, figures) in self.scopes.iter().zip(&mut self.tasks) {
            let sizes = fence.members(scope)?.into_iter().filter_map(processes::stat);
            figures.virtual_peak =
                figures.virtual_peak.max(sizes.map(|it| it.vsize).fold(0, u64::saturating_add));
        }
        Ok(())
    }

    pub fn report(&mut self, fence: &Fence) -> Result<TasksReport> {
        (self.virtual_due, self.exact_due) = (Instant::now(), Instant::now());
        self.sample(fence, None)?;
        let mut tasks = self.tasks.clone();
        for (&scope, figures) in self.scopes.iter().zip(&mut tasks) {
            let Some(cgroup) = fence.cgroup(scope) else { continue };
            let time =
                |key| unless_gone(cgroup.counter("cpu.stat", key)).map(Option::unwrap_or_default);
            (figures.user, figures.system) = (time("user_usec")?, time("system_usec")?);
            for pid in fence.members(scope)? {
                let (stored, (read, written)) =
                    (processes::storage_io(pid), processes::syscall_io(pid));
                (figures.read, figures.written) =
                    (figures.read + stored.0, figures.written + stored.1);
                figures.transferred =
                    (figures.transferred.0 + read, figures.transferred.1 + written);
                figures.major_faults += processes::stat(pid).map_or(0, |it| it.majflt + it.cmajflt);
            }
        }
        let utilization = |GpuFigures { busy: [then, now], cards, .. }: &GpuFigures| {
            let mean = (now.1 > then.1).then(|| (now.0 - then.0) / (now.1 - then.1))?;
            Some((mean * f64::from(*cards)).round() / 100.0)
        };
        let spread = |figure: fn(&Figures) -> u64| Spread::of(tasks.iter().map(figure));
        Ok(TasksReport {
            user_microseconds: spread(|task| task.user).total,
            system_microseconds: spread(|task| task.system).total,
            cpu_microseconds: spread(|task| task.user + task.system),
            memory_peak_bytes: spread(|task| task.peak),
            io_read_bytes: spread(|task| task.read),
            io_write_bytes: spread(|task| task.written),
            syscall_read_bytes: spread(|task| task.transferred.0),
            syscall_write_bytes: spread(|task| task.transferred.1),
            virtual_peak_bytes: spread(|task| task.virtual_peak),
            major_faults: spread(|task| task.major_faults),
            gpu_memory_peak_bytes: self.gpus.as_ref().map(|gpus| gpus.peak.0),
            gpu_utilization: self.gpus.as_ref().and_then(utilization),
            ..self.blank_report()
        })
    }

    pub fn blank_report(&self) -> TasksReport {
        TasksReport {
            count: u32::try_from(self.tasks.len()).unwrap_or(u32::MAX),
            ..TasksReport::default()
        }
    }
}
