//! What `squeue` can print of a job and of a step.

use std::ops::Deref;

use crate::slurm::view::columns::{Cell, Field, field, private};
use crate::slurm::view::entry::Entry;
use crate::slurm::view::notation::{NULL, Units, moment_or, or_null, short_clock};
use crate::slurm::view::states::{self, ExitCode};
use crate::slurm::view::steps::Step;
use crate::slurm::view::tool::CLUSTER_NAME;
use jobfence_types::{Bytes, State};

const NOT_APPLICABLE: &str = "N/A";

pub struct JobRow {
    pub entry: Entry,
    pub units: Units,
}

impl Deref for JobRow {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.entry
    }
}

pub const JOB_FIELDS: &[Field<JobRow>] = &[
    field("i JobArrayId", "JOBID", |row| Cell::ranked(place(row), row.label())),
    field("A JobId", "JOBID", |row| Cell::count(row.raw_id().0)),
    field("F ArrayJobId", "ARRAY_JOB_ID", |row| Cell::count(row.job.reference().job.0)),
    field("K ArrayTaskId", "ARRAY_TASK_ID", |row| {
        Cell::ranked(row.job.reference().index.unwrap_or(0), if_any(row.task_ids()))
    }),
    field("j Name", "NAME", |row| Cell::free(&row.job.name)),
    field("k Comment", "COMMENT", |row| Cell::free(or_null(row.job.queue.comment.as_ref()))),
    field("u UserName", "USER", |row| Cell::free(&row.job.user)),
    field("U UserId", "UID", |row| Cell::count(row.job.uid.0)),
    field("g GroupName", "GROUP", |row| Cell::free(or_null(row.group().map(|group| group.0)))),
    field("G GroupId", "GROUP", |row| or_null(row.group().map(|group| group.1)).into()),
    field("a Account", "ACCOUNT", |row| Cell::free(or_null(row.job.queue.account.as_ref()))),
    field("P Partition", "PARTITION", |row| Cell::free(&row.job.queue.partition)),
    field("q QOS", "QOS", |row| Cell::free(or_null(row.job.queue.qos.as_ref()))),
    field("t StateCompact", "ST", |row| states::code(row.job.state).into()),
    field("T State", "STATE", |row| row.job.state.to_string().into()),
    field("r Reason", "REASON", |row| states::reason(&row.job).into()),
    field("R ReasonList", "NODELIST(REASON)", |row| match row.job.state {
        State::Pending | State::Failed | State::Timeout | State::OutOfMemory => {
            format!("({})", states::reason(&row.job)).into()
        }
        _ => row.node_list().into(),
    }),
    field("exit_code", "EXIT_CODE", |row| ExitCode::of_job(&row.job).to_string().into()),
    field("E Dependency", "DEPENDENCY", |row| row.dependency().into()),
    field("Q PriorityLong", "PRIORITY", |row| Cell::count(row.priority())),
    field("p Priority", "PRIORITY", |row| {
        let of_most = row.priority() as f64 / f64::from(u32::MAX);
        Cell::ranked(row.priority(), format!("{of_most:.14}"))
    }),
    field("y Nice", "NICE", |row| Cell::count(row.job.queue.nice)),
    field("RestartCnt", "RESTART_COUNT", |row| Cell::count(row.restarts())),
    field("M TimeUsed", "TIME", |row| length(row.elapsed_seconds())),
    field("l TimeLimit", "TIME_LIMIT", |row| limit(row.limit_seconds())),
    field("L TimeLeft", "TIME_LEFT", |row| limit(row.seconds_left())),
    field("PendingTime", "PENDING_TIME", |row| Cell::count(row.waited_seconds())),
    field("V SubmitTime", "SUBMIT_TIME", |row| moment(row.job.submitted_at)),
    field("EligibleTime", "ELIGIBLE_TIME", |row| moment(row.eligible_at())),
    field("AccrueTime", "ACCRUE_TIME", |row| moment(row.eligible_at())),
    field("S StartTime", "START_TIME", |row| moment(row.start())),
    field("e EndTime", "END_TIME", |row| {
        moment_or(row.end(), if row.has_started() { "NONE" } else { NOT_APPLICABLE }).into()
    }),
    field("C NumCPUs", "CPUS", |row| Cell::count(row.cpus())),
    field("MaxCPUs", "MAX_CPUS", |row| Cell::count(row.cpus())),
    field("c MinCPUs", "MIN_CPUS", |row| Cell::count(row.cpus_per_task())),
    field("cpus-per-task CPUsPerTask", "CPUS_PER_TASK", |row| Cell::count(row.cpus_per_task())),
    field("NumTasks", "TASKS", |row| Cell::count(row.tasks())),
    field("m MinMemory", "MIN_MEMORY", |row| size(row, row.memory())),
    field("d MinTmpDisk", "MIN_TMP_DISK", |row| size(row, row.job.requested.tmp_bytes)),
    field("b tres-per-node gres", "TRES_PER_NODE", |row| if_any(row.gres()).into()),
    field("tres-alloc tres", "TRES_ALLOC", |row| row.tres(row.units).to_string().into()),
    field("tres-per-task", "TRES_PER_TASK", |row| {
        if_any(row.job.queue.cpus_per_task.map(|cpus| format!("cpu={cpus}"))).into()
    }),
    field("W Licenses", "LICENSES", |row| Cell::free(or_null(row.job.queue.licenses.as_ref()))),
    field("N NodeList", "NODELIST", |row| row.node_list().into()),
    field("B BatchHost", "EXEC_HOST", |row| {
        if row.has_started() { &row.node } else { "n/a" }.into()
    }),
    field("Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    field("D NumNodes", "NODES", |_| "1".into()),
    field("MaxNodes", "MAX_NODES", |_| "1".into()),
    private("Z WorkDir", "WORK_DIR", |row| Cell::free(or_null(row.path(|job| &job.chdir)))),
    private("StdOut", "STDOUT", |row| Cell::free(or_null(row.path(|job| &job.output)))),
    private("StdErr", "STDERR", |row| Cell::free(or_null(row.path(|job| &job.error)))),
    field("f Feature", "FEATURES", |row| Cell::free(or_null(row.job.queue.constraint.as_ref()))),
    private("BatchFlag", "BATCH_FLAG", |row| or_null(row.is_batch().map(u8::from)).into()),
    private("Requeue", "REQUEUE", |row| or_null(row.may_requeue().map(u8::from)).into()),
    private("DerivedEC", "DERIVED_EC", |row| or_null(row.derived_exit_code()).into()),
    // Our jobs lack the attributes after Command, so those show what Slurm does for a job that did not set them.
    private("o Command", "COMMAND", |row| Cell::free(or_null(row.path(|job| &job.script_path)))),
    field("v Reservation", "RESERVATION", |_| NULL.into()),
    field("w WCKey", "WCKEY", |_| NULL.into()),
    field("Y SchedNodes", "SCHEDNODES", |_| NULL.into()),
    field("n ReqNodes", "REQ_NODES", |_| "".into()),
    field("x ExcNodes", "EXC_NODES", |_| "".into()),
    field("h OverSubscribe", "OVER_SUBSCRIBE", |_| "OK".into()),
    field("O Contiguous", "CONTIGUOUS", |_| "0".into()),
    field("X CoreSpec", "CORE_SPEC", |_| NOT_APPLICABLE.into()),
    field("tres-per-job", "TRES_PER_JOB", |_| NOT_APPLICABLE.into()),
    field("H Sockets", "SOCKETS_PER_NODE", |_| "*".into()),
    field("I Cores", "CORES_PER_SOCKET", |_| "*".into()),
    field("J Threads", "THREADS_PER_CORE", |_| "*".into()),
    field("z SCT", "S:C:T", |_| "*:*:*".into()),
];

pub const STEP_FIELDS: &[Field<(Entry, Step)>] = &[
    field("i StepId", "STEPID", |(entry, step)| {
        Cell::ranked(place(entry), format!("{}.{}", entry.label(), step.name))
    }),
    field("j StepName", "NAME", |(_, step)| Cell::free(&step.title)),
    field("A NumTasks", "TASKS", |(_, step)| Cell::count(step.tasks())),
    field("M TimeUsed", "TIME", |(_, step)| {
        step.elapsed_seconds.map_or(NOT_APPLICABLE.into(), length)
    }),
    field("S StartTime", "START_TIME", |(_, step)| moment(step.started_at)),
    field("l TimeLimit", "TIME_LIMIT", |_| limit(None)),
    field("N Nodes", "NODELIST", |(entry, _)| entry.node_list().into()),
    field("P Partition", "PARTITION", |(entry, _)| Cell::free(&entry.job.queue.partition)),
    field("u UserName", "USER", |(entry, _)| Cell::free(&entry.job.user)),
    field("U UserId", "UID", |(entry, _)| Cell::count(entry.job.uid.0)),
];

/// Sort key: by id, and within an array by index.
fn place(entry: &Entry) -> i128 {
    let reference = entry.job.reference();
    (i128::from(reference.job.0) << 32) + i128::from(reference.index.unwrap_or(0))
}

fn if_any(text: Option<String>) -> String {
    text.unwrap_or_else(|| NOT_APPLICABLE.to_owned())
}

fn moment(at: Option<jiff::Timestamp>) -> Cell {
    moment_or(at, NOT_APPLICABLE).into()
}

fn length(seconds: u64) -> Cell {
    Cell::ranked(seconds, short_clock(seconds))
}

fn limit(seconds: Option<u64>) -> Cell {
    seconds.map_or(Cell::ranked(u64::MAX, "UNLIMITED"), |seconds| length(seconds).whole())
}

fn size(row: &JobRow, size: Bytes) -> Cell {
    Cell::ranked(size.0, row.units.asked(size))
}
