//! A job's queue attributes, its pending reason, and the changes that are allowed after submission.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::licences::Licences;
use super::value::{Count, optional_count, text_value};
use super::{ArrayTask, Bytes, Constraint, Dependency, Gres, JobId, OpenMode, Spec, TimeLimit};

pub const DEFAULT_PARTITION: &str = "main";

text_value!(Licences, "matlab:8", "NAME[:COUNT], with commas between.", Licences::to_string);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[schema(as = Ticket)]
pub struct QueueAttributes {
    pub partition: String,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub comment: Option<String>,
    /// Shown only to the job's owner and to root.
    pub key: Option<String>,
    pub nice: i32,
    pub array: Option<ArrayTask>,
    pub dependency: Option<Dependency>,
    pub kill_on_invalid_dep: bool,
    pub licenses: Option<Licences>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub begin: Option<Timestamp>,
    /// Whether the job is refused if it cannot start at once.
    pub now: bool,
    /// Whether only root may release it.
    pub held_by_admin: bool,
    /// Its new place in line, if it was queued again on request.
    pub requeued: Option<Requeued>,
    pub ntasks: Option<u32>,
    pub cpus_per_task: Option<u32>,
    /// The mode that the submitter chose, if any. The job's steps inherit it.
    pub open_mode: Option<OpenMode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub constraint: Option<Constraint>,
    /// The job that waits for this one, if it was submitted from there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<JobId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Requeued {
    /// The most recently submitted job at the time of the requeue.
    pub behind: JobId,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
}

impl Default for QueueAttributes {
    fn default() -> Self {
        Self::of(&Spec::default())
    }
}

impl QueueAttributes {
    pub fn of(spec: &Spec) -> Self {
        Self {
            partition: spec.partition.clone().unwrap_or_else(|| DEFAULT_PARTITION.to_owned()),
            account: spec.account.clone(),
            qos: spec.qos.clone(),
            comment: spec.comment.clone(),
            key: spec.key.clone(),
            nice: spec.nice.unwrap_or_default(),
            array: None,
            dependency: spec.dependency.clone().filter(|asked| !asked.terms.is_empty()),
            kill_on_invalid_dep: spec.kill_on_invalid_dep,
            licenses: spec.licenses.clone().filter(|asked| !asked.0.is_empty()),
            begin: spec.begin,
            now: spec.now,
            held_by_admin: false,
            requeued: None,
            ntasks: spec.ntasks,
            cpus_per_task: spec.cpus_per_task,
            open_mode: spec.open_mode(),
            constraint: spec.constraint.clone(),
            parent: spec.parent,
        }
    }
}

/// Where a job that has not ended stands in the local queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(as = Standing)]
pub struct PendingReason {
    /// Higher goes first.
    pub priority: i64,
    /// Slurm's reason code: `Resources`, `Priority`, `Dependency`, … `None` once the job has started.
    pub code: String,
    /// The same in a sentence; empty once it has started.
    pub reason: String,
    /// The terms of the job's dependency that are not yet met.
    pub unmet: Option<Dependency>,
    /// When the jobs in its way will have reached their time limits. Null where that is unknown.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expected_start: Option<Timestamp>,
}

/// Fields that are left out stay as they are. Once a job has started, only `time`, `name` and `comment` may change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobChange {
    pub time: Option<TimeLimit>,
    pub comment: Option<String>,
    pub name: Option<String>,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    pub nice: Option<i32>,
    pub dependency: Option<Dependency>,
    pub licenses: Option<Licences>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub begin: Option<Timestamp>,
    pub requeue: Option<bool>,
    pub mem: Option<Bytes>,
    pub mem_per_cpu: Option<Bytes>,
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub cpus_per_task: Option<u32>,
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub ntasks: Option<u32>,
    pub gres: Option<Gres>,
    /// The job starts only if at most this many tasks of its array then run; 0 is no limit.
    #[serde(deserialize_with = "optional_count")]
    #[schema(value_type = Option<Count>)]
    pub array_limit: Option<u32>,
}

impl JobChange {
    pub fn apply_to(self, mut spec: Spec) -> Spec {
        // A new choice of memory, CPUs or GPUs replaces the whole of the old one.
        if self.mem.is_some() || self.mem_per_cpu.is_some() {
            (spec.mem, spec.mem_per_cpu) = (self.mem, self.mem_per_cpu);
        }
        if self.cpus_per_task.is_some() {
            (spec.cpus_per_task, spec.cpu_list, spec.cpus) = (self.cpus_per_task, None, None);
        }
        if self.gres.is_some() {
            (spec.gres, spec.gpus, spec.gpu_mem) = (self.gres, None, None);
            spec.gpu_list.clear();
        }
        Spec {
            time: self.time.or(spec.time),
            comment: self.comment.or(spec.comment).filter(|comment| !comment.is_empty()),
            name: self.name.or(spec.name),
            partition: self.partition.or(spec.partition),
            account: self.account.or(spec.account),
            qos: self.qos.or(spec.qos),
            nice: self.nice.or(spec.nice),
            dependency: self.dependency.or(spec.dependency),
            licenses: self.licenses.or(spec.licenses),
            begin: self.begin.or(spec.begin),
            requeue: self.requeue.or(spec.requeue),
            ntasks: self.ntasks.or(spec.ntasks),
            ..spec
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn licences_add_up() {
        let read = |text: &str| text.parse::<Licences>().map(|found| found.to_string());
        assert_eq!(read("stata, matlab:8,matlab*2,none:0").unwrap(), "matlab:10,stata:1");
        assert!(read("matlab:many").is_err() && read(":2").is_err());
    }
}
