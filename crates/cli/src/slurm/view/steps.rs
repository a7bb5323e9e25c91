//! Slurm's names for a job's steps. In a batch job our step 0 is Slurm's `batch`, and our step 1 is Slurm's 0.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;

use super::notation::whole_seconds;
use jobfence_types::{Report, StepId, StepReport};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepName {
    Batch,
    /// The shell or command of `salloc`.
    Interactive,
    /// Accepted because scripts ask for it. Our jobs have no such step.
    Extern,
    Number(u32),
}

/// False for a job from `srun`, and for one whose output goes to its client.
pub fn is_batch(job: &Report) -> bool {
    job.output.is_some() && job.step(StepId::MAIN).is_none_or(|main| main.task_count.is_none())
}

impl StepName {
    pub fn of(job: &Report, step: StepId) -> Self {
        let is_salloc = job.requested.slurm_style
            && job.step(StepId::MAIN).is_some_and(|main| main.task_count.is_none());
        let first = if is_batch(job) { Self::Batch } else { Self::Interactive };
        step.0.checked_sub((is_batch(job) || is_salloc).into()).map_or(first, Self::Number)
    }

    pub fn find(self, job: &Report) -> Option<&StepReport> {
        job.steps.iter().find(|step| Self::of(job, step.id) == self)
    }
}

impl FromStr for StepName {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "batch" => Ok(Self::Batch),
            "interactive" => Ok(Self::Interactive),
            "extern" => Ok(Self::Extern),
            _ => text.parse().map(Self::Number),
        }
    }
}

impl fmt::Display for StepName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Batch => f.write_str("batch"),
            Self::Interactive => f.write_str("interactive"),
            Self::Extern => f.write_str("extern"),
            Self::Number(number) => number.fmt(f),
        }
    }
}

#[derive(Clone)]
pub struct Step {
    pub name: StepName,
    /// `batch`, or the step's name, which defaults to its program.
    pub title: String,
    pub report: StepReport,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub elapsed_seconds: Option<u64>,
    /// Whether the report's `tasks` are up to date, as they are once it has ended.
    pub is_measured: bool,
}

impl Step {
    pub fn all_of(job: &Report) -> Vec<Self> {
        let mut steps: Vec<_> = job.steps.iter().map(|step| Self::new(job, step)).collect();
        steps.sort_by_key(|step| step.report.id);
        steps
    }

    fn new(job: &Report, step: &StepReport) -> Self {
        let name = StepName::of(job, step.id);
        let title =
            if matches!(name, StepName::Number(_)) { step.name.clone() } else { name.to_string() };
        let (started_at, ended_at, elapsed) = if step.id == StepId::MAIN {
            (job.started_at, job.ended_at, Some(job.usage.elapsed_seconds))
        } else {
            let until = step.ended_at.or(job.ended_at).unwrap_or_else(Timestamp::now);
            let elapsed = step.started_at.map(|start| until.duration_since(start).as_secs_f64());
            (step.started_at, step.ended_at, elapsed)
        };
        let elapsed_seconds = elapsed.map(whole_seconds);
        Self {
            name,
            title,
            report: step.clone(),
            started_at,
            ended_at,
            elapsed_seconds,
            is_measured: step.verdict.state.has_ended(),
        }
    }

    pub fn tasks(&self) -> u32 {
        self.report.task_count.or(self.report.tasks.as_ref().map(|tasks| tasks.count)).unwrap_or(1)
    }
}
