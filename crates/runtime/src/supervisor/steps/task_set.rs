//! A step of several tasks, which a controller has requested. Each task is a `Step` in `Steps::others`.

use std::os::unix::net::UnixStream;
use std::time::Instant;

use super::step::Step;
use crate::fence::{Scope, StepMeter};
use crate::launch::HelperProcess;
use jobfence_types::{Bytes, Report, State, StepReport, TaskSet, TasksReport};

/// A controller's code that serves a step: it gets `TaskSet::relay`, and one attach connection for each task.
/// It runs as the user, in a fork that the user cannot trace.
pub type Relay = fn(&serde_json::Value, Vec<UnixStream>) -> anyhow::Result<()>;

pub struct Set {
    /// The step as a whole. It has no process, and collects the tasks' failures and their worst exit status.
    pub whole: Step,
    /// The request, until the job is ready to start it.
    pub waiting: Option<Box<TaskSet>>,
    pub memory: Option<Bytes>,
    pub oom_kills_all: bool,
    pub meter: StepMeter,
    pub relay: Option<HelperProcess>,
    /// The final report, held from when the step's processes are gone until its relay finishes.
    pub ending: Option<StepReport>,
    /// When the last task ended, and the number of GPU readings at that time.
    pub emptied_at: Option<(Instant, u64)>,
    /// When its leftover processes first got SIGKILL.
    pub killed_at: Option<Instant>,
    pub weight: usize,
    pub relay_due: Option<Instant>,
    pub pid: Option<i32>,
}

impl Set {
    pub fn new(task_set: Box<TaskSet>) -> Self {
        Self {
            whole: Step::unstarted(task_set.id, task_set.name.clone(), None),
            memory: task_set.memory,
            oom_kills_all: task_set.oom_kills_all,
            meter: StepMeter::new(task_set.id, task_set.tasks.len()),
            weight: task_set.weight(),
            emptied_at: None,
            killed_at: None,
            waiting: Some(task_set),
            relay: None,
            ending: None,
            relay_due: None,
            pid: None,
        }
    }

    pub fn scope(&self) -> Scope {
        self.whole.own_scope()
    }

    pub fn judge(&mut self, tasks: TasksReport, job: &mut Report) -> StepReport {
        StepReport { tasks: Some(tasks), pid: self.pid, ..self.whole.judge(job) }
    }

    pub fn running_report(&self, state: State) -> StepReport {
        StepReport {
            pid: self.pid,
            tasks: Some(self.meter.blank_report()),
            ..self.whole.running_report(state)
        }
    }
}
