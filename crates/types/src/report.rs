//! A job's report and summary: its state, reason, allocation and usage.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::output::OutputNames;
use super::{
    BorrowedCgroup, Bytes, Cause, CpuSet, CpuShare, Efficiency, Enforcement, Gpu, GpuFault, JobId,
    JobRef, MailType, OsText, PendingReason, QueueAttributes, Request, RequestKey, Signal, Slice,
    State, StepId, TasksReport, Timings, Uid, Usage, Verdict,
};

/// How a job that was ended on request returns to the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Comeback)]
pub enum RequeueMode {
    Waiting,
    Held,
}

/// Where a started job runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Allocation {
    #[schema(value_type = String)]
    pub cpus: CpuSet,
    /// Whether no other job runs on these CPUs.
    pub exclusive: bool,
    #[serde(default)]
    pub gpus: Vec<Gpu>,
    /// If not empty, the job has only these MIG slices of its `gpus`.
    #[serde(default)]
    pub slices: Vec<Slice>,
    /// The limit of a share.
    pub gpu_memory_bytes: Option<u64>,
    /// Whether the share has an MPS daemon of its own.
    #[serde(default)]
    pub mps: bool,
    /// The job's cgroup directory; null where the host gave us none.
    pub cgroup: Option<OsText>,
}

impl Allocation {
    /// The job's CPU count: its exclusive CPUs, or its quota.
    pub fn cpus_of(&self, request: &Request) -> CpuShare {
        request
            .cpu
            .share()
            .filter(|_| !self.exclusive)
            .unwrap_or(CpuShare::whole(self.cpus.count()))
    }

    /// The GPU memory of the job's share, slices or whole cards.
    pub fn gpu_memory(&self) -> Option<Bytes> {
        let whole = self.gpus.iter().map(|gpu| gpu.memory_bytes.0).reduce(u64::saturating_add);
        self.gpu_memory_limit().or(whole.map(Bytes))
    }

    /// `None` unless the job has a share or slices.
    pub fn gpu_memory_limit(&self) -> Option<Bytes> {
        self.gpu_memory_bytes.map(Bytes).or(Slice::memory_of(&self.slices))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StepReport {
    pub id: StepId,
    pub name: String,
    /// The first process of its first task.
    pub pid: Option<i32>,
    #[serde(flatten)]
    pub verdict: Verdict,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
    /// How many tasks `srun` asked for.
    pub task_count: Option<u32>,
    /// How many of the job's CPUs it took; null if it has all of them.
    pub cpu_count: Option<u32>,
    /// The usage of the step's tasks. Absent for a job's own command, whose usage is the job's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tasks: Option<TasksReport>,
}

/// All that a job's owner may know about it. It never holds the environment or the script.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub id: JobId,
    /// Counts from 1.
    pub attempt: u32,
    pub name: String,
    pub user: String,
    pub uid: Uid,
    #[serde(flatten)]
    pub verdict: Verdict,
    /// Other things worth knowing, a sentence each.
    pub notes: Vec<String>,
    pub requested: Request,
    pub usage: Usage,
    pub efficiency: Efficiency,
    #[serde(default)]
    pub timings: Timings,
    pub enforcement: Enforcement,
    pub allocation: Option<Allocation>,
    /// The TCP ports that the node has chosen for this attempt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<u16>,
    #[serde(default)]
    pub gpu_faults: Vec<GpuFault>,
    /// How its Prolog or Epilog failed. Each drains the node.
    #[serde(default)]
    pub hook_failures: Vec<String>,
    /// Whether its cgroups could not be made, which is never the user's fault. Under Slurm it drains the node.
    #[serde(default)]
    pub fence_failed: bool,
    /// A process that has long outlived SIGKILL. It drains the node until it is gone.
    pub unkillable_pid: Option<i32>,
    /// How often a limit had been changed from outside, and was put back.
    #[serde(default)]
    pub limits_repaired: u32,
    /// Whether it waits for `release`.
    #[serde(default)]
    pub held: bool,
    /// As in the spec; a cancel makes it false.
    pub requeue: Option<bool>,
    /// Set from `requeue` until this attempt has ended.
    #[serde(rename = "comeback")]
    pub requeue_mode: Option<RequeueMode>,
    #[serde(default)]
    pub queue: QueueAttributes,
    /// Null once it has ended, and under Slurm.
    #[serde(rename = "standing")]
    pub pending_reason: Option<PendingReason>,
    /// Who cancelled it, if anyone did.
    pub cancelled_by: Option<Uid>,
    /// The `Idempotency-Key` of each of the latest requests that changed it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub applied_requests: Vec<RequestKey>,
    pub chdir: Option<OsText>,
    pub script_path: Option<OsText>,
    pub mail_type: Option<MailType>,
    pub mail_user: Option<String>,
    pub steps: Vec<StepReport>,
    /// The usage of the ssh logins that the job has adopted, as one task. Absent if it had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logins: Option<Box<TasksReport>>,
    /// Under Kubernetes, the claim's containers. Once the job has failed, those that were killed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub borrowed_cgroups: Vec<BorrowedCgroup>,
    /// Null for a job whose output goes to a client.
    pub output: Option<OsText>,
    pub error: Option<OsText>,
    #[schema(value_type = String, format = DateTime)]
    pub submitted_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
}

/// What any user of the node may know about a job.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    pub id: JobId,
    pub name: String,
    pub user: String,
    pub uid: Uid,
    pub state: State,
    pub requested: Request,
    pub elapsed_seconds: f64,
    #[serde(default)]
    pub attempt: u32,
    #[serde(default)]
    pub held: bool,
    pub exit_code: Option<u8>,
    #[schema(value_type = Option<i32>)]
    pub signal: Option<Signal>,
    pub cause: Option<Cause>,
    #[serde(default)]
    pub queue: QueueAttributes,
    /// Null once it has ended, in events, and under Slurm.
    #[serde(rename = "standing")]
    pub pending_reason: Option<PendingReason>,
    /// The CPUs that it has or had for itself.
    #[schema(value_type = Option<String>)]
    pub own_cpus: Option<CpuSet>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub submitted_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub started_at: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
}

impl Summary {
    pub fn reference(&self) -> JobRef {
        JobRef::of(self.id, self.queue.array)
    }
}

impl Report {
    pub fn reference(&self) -> JobRef {
        JobRef::of(self.id, self.queue.array)
    }

    /// The summary as other users may see it.
    pub fn public_summary(&self) -> Summary {
        let mut summary = self.summary();
        summary.queue.key = None;
        // A held job's reason may quote its Prolog.
        summary
            .pending_reason
            .iter_mut()
            .filter(|_| self.held)
            .for_each(|it| "the job is held".clone_into(&mut it.reason));
        summary
    }

    pub fn summary(&self) -> Summary {
        Summary {
            id: self.id,
            name: self.name.clone(),
            user: self.user.clone(),
            uid: self.uid,
            state: self.verdict.state,
            requested: self.requested.clone(),
            elapsed_seconds: self.usage.elapsed_seconds,
            attempt: self.attempt,
            held: self.held,
            exit_code: self.verdict.exit_code,
            signal: self.verdict.signal,
            cause: self.verdict.cause,
            queue: self.queue.clone(),
            pending_reason: self.pending_reason.clone(),
            own_cpus: self
                .allocation
                .as_ref()
                .filter(|got| got.exclusive)
                .map(|got| got.cpus.clone()),
            submitted_at: Some(self.submitted_at),
            started_at: self.started_at,
            ended_at: self.ended_at,
        }
    }

    /// A job that has just been submitted.
    pub fn new(id: JobId, name: String, user: String, uid: Uid, requested: Request) -> Self {
        Self {
            id,
            attempt: 1,
            name,
            user,
            uid,
            verdict: Verdict::ongoing(State::Pending, "the job has not started"),
            notes: Vec::new(),
            requested,
            usage: Usage::default(),
            efficiency: Efficiency::default(),
            timings: Timings::default(),
            enforcement: Enforcement::default(),
            allocation: None,
            ports: Vec::new(),
            gpu_faults: Vec::new(),
            hook_failures: Vec::new(),
            fence_failed: false,
            unkillable_pid: None,
            limits_repaired: 0,
            held: false,
            requeue: None,
            requeue_mode: None,
            queue: QueueAttributes::default(),
            pending_reason: None,
            cancelled_by: None,
            applied_requests: Vec::new(),
            chdir: None,
            script_path: None,
            mail_type: None,
            mail_user: None,
            steps: Vec::new(),
            logins: None,
            borrowed_cgroups: Vec::new(),
            output: None,
            error: None,
            submitted_at: Timestamp::now(),
            started_at: None,
            ended_at: None,
        }
    }

    /// Resets the report to pending, dropping everything from the run except the notes.
    pub fn unstarted(self) -> Self {
        Self {
            attempt: self.attempt,
            notes: self.notes,
            limits_repaired: self.limits_repaired,
            held: self.held,
            requeue: self.requeue,
            queue: self.queue,
            applied_requests: self.applied_requests,
            chdir: self.chdir,
            script_path: self.script_path,
            mail_type: self.mail_type,
            mail_user: self.mail_user,
            output: self.output,
            error: self.error,
            submitted_at: self.submitted_at,
            ..Self::new(self.id, self.name, self.user, self.uid, self.requested)
        }
    }

    /// The report with which an ended job returns to the queue.
    pub fn next_attempt(&self) -> Self {
        let mut next = Self { attempt: self.attempt.saturating_add(1), ..self.clone().unstarted() };
        next.queue.now = false;
        next.note(self.attempt_note());
        next
    }

    /// Whether this attempt was ended by a request to run the job again.
    pub fn was_requeued(&self) -> bool {
        self.verdict.cause == Some(Cause::Cancel) && self.requeue_mode.is_some()
    }

    pub fn attempt_note(&self) -> String {
        format!("attempt {} ended as {}: {}", self.attempt, self.verdict.state, self.verdict.reason)
    }

    pub fn into_held(self) -> Self {
        let who = if self.queue.held_by_admin { "root runs " } else { "" };
        let reason = format!("the job is held until {who}`jobfence release {}`", self.reference());
        Self { held: true, verdict: Verdict::ongoing(State::Pending, reason), ..self }
    }

    pub fn step(&self, id: StepId) -> Option<&StepReport> {
        self.steps.iter().find(|step| step.id == id)
    }

    /// Adds a note, unless the report already has it.
    pub fn note(&mut self, note: impl Into<String>) {
        const MAX_ENTRIES: usize = 16;
        let note = note.into();
        if self.notes.len() < MAX_ENTRIES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

impl<'a> OutputNames<'a> {
    pub fn of(job: &'a Report, node: &'a str) -> Self {
        let (name, user) = (&job.name, &job.user);
        let array = job.queue.array.map(|task| (task.job.0, task.index));
        Self { job: job.id.0, name, user, node, array, step: None, node_index: 0, task: 0 }
    }
}

/// Keys kept per job. A client retries within a second of the daemon's restart, so few other changes intervene.
const MAX_KEYS_KEPT: usize = 32;

impl Report {
    /// Whether its supervisor has nothing to poll, and so reads its usage only when asked.
    pub fn is_read_on_demand(&self) -> bool {
        !self.enforcement.needs_sampling()
            && self.allocation.as_ref().is_some_and(|got| got.gpus.is_empty())
    }

    pub fn has_applied(&self, key: &RequestKey) -> bool {
        self.applied_requests.contains(key)
    }

    /// The key is kept in the report, so that it is stored atomically with the change itself.
    pub fn mark_applied(&mut self, key: Option<RequestKey>) {
        self.applied_requests.extend(key);
        let surplus = self.applied_requests.len().saturating_sub(MAX_KEYS_KEPT);
        self.applied_requests.drain(..surplus);
    }
}

impl Report {
    /// Whether the usage is a sound basis for advice. A later attempt may have resumed from a checkpoint, an array's
    /// other tasks or a controller's other nodes may need more, and a run with `hindrances` may have skipped work.
    pub fn is_whole_run(&self) -> bool {
        self.verdict.state == State::Completed
            && self.attempt == 1
            && self.queue.array.is_none()
            && !self.requested.assigned
            && self.usage.hindrances(&self.requested).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_keys_are_kept_into_the_next_attempt() {
        let (key, mut job) =
            (|number: usize| number.to_string().parse::<RequestKey>().unwrap(), Report::sample());
        (0..=MAX_KEYS_KEPT).for_each(|number| job.mark_applied(Some(key(number))));
        let job = job.unstarted();
        assert_eq!([0, 1, MAX_KEYS_KEPT].map(|it| job.has_applied(&key(it))), [false, true, true]);
    }
}
