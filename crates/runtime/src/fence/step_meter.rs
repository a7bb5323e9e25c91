//! Measures the resource usage of each task of a step.

use std::time::Instant;

use super::cgroup::{Result, unless_gone};
use super::meter::{exact_memory, peak_or_current};
use super::processes::{self, Memory, Status};
use super::{Controller, Fence, Process, Scope};
use jobfence_sys::Reaped;
use jobfence_types::{Bytes, Spread, TasksReport};

#[derive(Clone, Default)]
struct Figures {
    user: u64,
    system: u64,
    peak: u64,
    read: u64,
    written: u64,
}

pub struct StepMeter {
    scopes: Vec<Scope>,
    /// Each task's figures that no cgroup counter records.
    tasks: Vec<Figures>,
    exact_due: Instant,
}

impl StepMeter {
    /// `scopes` has one for each task.
    pub fn new(scopes: Vec<Scope>) -> Self {
        Self { tasks: vec![Figures::default(); scopes.len()], scopes, exact_due: Instant::now() }
    }

    pub fn count_reaped(&mut self, task: u32, child: &Reaped) {
        let Some(figures) = self.tasks.get_mut(task as usize) else { return };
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
                _ => Memory::default(),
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

    pub fn report(&mut self, fence: &Fence) -> Result<TasksReport> {
        self.sample(fence, None)?;
        let mut tasks = self.tasks.clone();
        for (&scope, figures) in self.scopes.iter().zip(&mut tasks) {
            let Some(cgroup) = fence.cgroup(scope) else { continue };
            let time =
                |key| unless_gone(cgroup.counter("cpu.stat", key)).map(Option::unwrap_or_default);
            (figures.user, figures.system) = (time("user_usec")?, time("system_usec")?);
            for (read, written) in fence.members(scope)?.into_iter().map(processes::storage_io) {
                figures.read += read;
                figures.written += written;
            }
        }
        let spread = |figure: fn(&Figures) -> u64| Spread::of(tasks.iter().map(figure));
        Ok(TasksReport {
            user_microseconds: spread(|task| task.user).total,
            system_microseconds: spread(|task| task.system).total,
            cpu_microseconds: spread(|task| task.user + task.system),
            memory_peak_bytes: spread(|task| task.peak),
            io_read_bytes: spread(|task| task.read),
            io_write_bytes: spread(|task| task.written),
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
