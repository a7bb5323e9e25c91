//! What `sacct` can print of a job and of a step.

use jiff::Timestamp;

use crate::slurm::view::columns::Cell;
use crate::slurm::view::entry::Entry;
use crate::slurm::view::notation::{Units, clock, fine_clock, moment_or, whole_seconds};
use crate::slurm::view::states::{self, ExitCode};
use crate::slurm::view::steps::Step;
use crate::slurm::view::tool::CLUSTER_NAME;
use crate::submitted::shell_line;
use jobfence_types::{Bytes, Report, Spread, State, StepId, TasksReport, Usage};

/// It costs a request for each job.
pub const SUBMIT_LINE: &str = "SubmitLine";

pub struct Row<'a> {
    pub entry: &'a Entry,
    /// `None` in the job's own row.
    pub step: Option<&'a Step>,
    pub units: Units,
}

/// `None` leaves the cell empty.
type Value = fn(&Row) -> Option<Cell>;

pub struct Field {
    pub name: &'static str,
    /// Negative for a column that is aligned to the left.
    pub width: i16,
    /// `None` for a field that Slurm records and we do not.
    pub value: Option<Value>,
}

const fn field(name: &'static str, width: i16, value: Value) -> Field {
    Field { name, width, value: Some(value) }
}

const fn unmeasured(name: &'static str, width: i16) -> Field {
    Field { name, width, value: None }
}

/// The order matters: an abbreviated name means the first field that starts with it.
pub const FIELDS: &[Field] = &[
    field("JobID", -12, |row| text(row.with_step(row.entry.label()))),
    field("JobIDRaw", -12, |row| text(row.with_step(row.entry.raw_id()))),
    field("JobName", 10, |row| free(row.step.map_or(&row.entry.job.name, |step| &step.title))),
    field("Account", 10, |row| free(row.entry.job.queue.account.as_ref()?)),
    field("Partition", 10, |row| free(&row.job()?.job.queue.partition)),
    field("QOS", 10, |row| free(row.job()?.job.queue.qos.as_ref()?)),
    field("User", 9, |row| free(&row.job()?.job.user)),
    field("UID", 6, |row| count(row.job()?.job.uid.0)),
    field("Group", 9, |row| free(row.job()?.group()?.0)),
    field("GID", 6, |row| count(row.job()?.group()?.1)),
    field("Cluster", 10, |_| text(CLUSTER_NAME)),
    field("Comment", 14, |row| free(row.job()?.job.queue.comment.as_ref()?)),
    field("Priority", 10, |row| {
        count(row.job().filter(|it| it.job.pending_reason.is_some())?.priority())
    }),
    field("Start", 19, |row| {
        moment(row.start(), if row.end().is_some() { "None" } else { "Unknown" })
    }),
    field("State", 10, |row| text(row.state())),
    field("Submit", 19, |row| {
        moment(row.step.map_or(row.entry.job.submitted_at, |_| row.start()), "Unknown")
    }),
    field("Elapsed", 10, |row| length(row.elapsed()?)),
    field("ElapsedRaw", 10, |row| count(row.elapsed()?)),
    field("Eligible", 19, |row| {
        moment(row.step.map_or(row.entry.eligible_at(), |_| row.start()), "Unknown")
    }),
    field("End", 19, |row| moment(row.end(), "Unknown")),
    field("Planned", 10, |row| length(row.job()?.waited_seconds())),
    field("Suspended", 10, |row| length(whole_seconds(row.usage()?.suspended_seconds))),
    field("Timelimit", 10, |row| {
        text(row.job()?.limit_seconds().map_or("UNLIMITED".into(), clock))
    }),
    field("TimelimitRaw", 10, |row| {
        row.job()?.limit_seconds().map_or(text("UNLIMITED"), |limit| count(limit.div_ceil(60)))
    }),
    field("ExitCode", 8, |row| {
        let of_job = ExitCode::accounted(&row.entry.job);
        text(row.step.map_or(of_job, |step| ExitCode::of_step(&step.report.verdict)))
    }),
    field("DerivedExitCode", 15, |row| text(row.job()?.derived_exit_code()?)),
    field("Restarts", 8, |row| count(row.job()?.restarts())),
    field("Reason", 22, |row| text(states::reason(&row.job()?.job))),
    field("SystemComment", 15, |row| {
        let verdict = row.step.map_or(&row.report()?.verdict, |step| &step.report.verdict);
        free(Some(&verdict.reason).filter(|_| verdict.state.has_ended())?)
    }),
    field("AllocCPUS", 10, |row| count(row.allocated_cpus())),
    field("AllocNodes", 10, |row| text(u8::from(row.entry.has_started()))),
    field("AllocTRES", 10, |row| {
        let mut tres = row.entry.has_started().then(|| row.entry.tres(row.units))?;
        if row.step.is_some() {
            tres = tres.without("billing").without("cpu");
            tres.0.push(("cpu", row.allocated_cpus().to_string()));
        }
        text(tres.sorted())
    }),
    field("NCPUS", 10, |row| count(row.allocated_cpus())),
    field("NNodes", 8, |_| count(1)),
    field("NodeList", 15, |row| {
        text(if row.entry.has_started() { &row.entry.node } else { "None assigned" })
    }),
    field("NTasks", 8, |row| count(row.step?.tasks())),
    field("ReqCPUS", 8, |row| count(row.entry.cpus())),
    field("ReqMem", 10, |row| text(row.units.asked(row.job()?.memory()))),
    field("ReqNodes", 8, |_| count(1)),
    field("ReqTRES", 10, |row| text(row.job()?.tres(row.units).sorted())),
    field("Licenses", 10, |row| free(row.job()?.job.queue.licenses.as_ref()?.to_string())),
    field("CPUTime", 10, |row| length(row.reserved_cpu_seconds()?)),
    field("CPUTimeRAW", 10, |row| count(row.reserved_cpu_seconds()?)),
    field("TotalCPU", 10, |row| text(fine_clock(row.cpu_seconds()?))),
    field("UserCPU", 10, |row| text(fine_clock(row.tasks()?.user_microseconds as f64 / 1e6))),
    field("SystemCPU", 10, |row| text(fine_clock(row.tasks()?.system_microseconds as f64 / 1e6))),
    field("AveCPU", 10, |row| {
        length(whole_seconds(row.cpu_seconds()? / f64::from(row.step?.tasks())))
    }),
    field("MaxDiskRead", 12, |row| row.most(row.read()?)),
    field("MaxDiskWrite", 12, |row| row.most(row.written()?)),
    field("MaxRSS", 10, |row| row.most(row.memory()?)),
    field("MaxRSSNode", 10, |row| row.memory().and(text(&row.entry.node))),
    field("MaxRSSTask", 10, |row| count(row.memory()?.most_task)),
    field("AveRSS", 10, |row| row.mean(row.memory()?)),
    field("AveDiskRead", 14, |row| row.mean(row.read()?)),
    field("AveDiskWrite", 14, |row| row.mean(row.written()?)),
    field("TRESUsageInMax", 14, |row| row.tres_usage(|spread| spread.most)),
    field("TRESUsageInTot", 14, |row| row.tres_usage(|spread| spread.total)),
    field("WorkDir", 20, |row| free(row.job()?.path(|job| &job.chdir)?)),
    field("StdOut", 20, |row| free(row.job()?.path(|job| &job.output)?)),
    field("StdErr", 20, |row| free(row.job()?.path(|job| &job.error)?)),
    field("Constraints", 19, |row| free(row.job()?.job.queue.constraint.as_ref()?.to_string())),
    field(SUBMIT_LINE, 20, |row| free(shell_line(&row.job()?.submitted.as_ref()?.submit_line))),
    field("Pids", 20, |row| {
        text(Vec::from_iter(row.tasks()?.pids.iter().map(i32::to_string)).join(","))
    }),
    // Always empty, since our jobs have no such attributes.
    field("AdminComment", 15, |_| None),
    field("Reservation", 20, |_| None),
    field("WCKey", 10, |_| None),
    unmeasured("AveCPUFreq", 10),
    unmeasured("AvePages", 10),
    unmeasured("AveVMSize", 10),
    unmeasured("ConsumedEnergy", 14),
    unmeasured("ConsumedEnergyRaw", 17),
    unmeasured("Flags", 19),
    unmeasured("MaxPages", 8),
    unmeasured("MaxVMSize", 10),
    unmeasured("MaxVMSizeNode", 14),
    unmeasured("MinCPU", 10),
    unmeasured("StdIn", 20),
    unmeasured("TRESUsageInAve", 14),
    unmeasured("TRESUsageOutTot", 15),
];

fn text(text: impl ToString) -> Option<Cell> {
    Some(text.to_string().into())
}

fn free(text: impl AsRef<str>) -> Option<Cell> {
    Some(Cell::free(text))
}

fn count(count: impl Into<i128>) -> Option<Cell> {
    Some(Cell::count(count).whole())
}

fn length(seconds: u64) -> Option<Cell> {
    Some(Cell::from(clock(seconds)).whole())
}

fn moment(at: Option<Timestamp>, otherwise: &str) -> Option<Cell> {
    text(moment_or(at, otherwise))
}

impl Row<'_> {
    /// The job, but only in its own row. For the fields that a step's row leaves empty.
    fn job(&self) -> Option<&Entry> {
        self.step.is_none().then_some(self.entry)
    }

    fn report(&self) -> Option<&Report> {
        self.entry.report.as_deref()
    }

    fn with_step(&self, id: impl std::fmt::Display) -> String {
        self.step.map_or(id.to_string(), |step| format!("{id}.{}", step.name))
    }

    fn state(&self) -> String {
        match (self.step, self.entry.job.state, self.report().and_then(|job| job.cancelled_by)) {
            (Some(step), ..) => states::of_step(&step.report.verdict).to_string(),
            (None, ..) if self.report().is_some_and(Report::was_requeued) => "REQUEUED".to_owned(),
            (None, State::Cancelled, Some(uid)) => format!("CANCELLED by {uid}"),
            (None, state, _) => states::accounted(state).to_string(),
        }
    }

    fn start(&self) -> Option<Timestamp> {
        self.step.map_or(self.entry.job.started_at, |step| step.started_at)
    }

    fn end(&self) -> Option<Timestamp> {
        self.step.map_or(self.entry.job.ended_at, |step| step.ended_at)
    }

    fn elapsed(&self) -> Option<u64> {
        self.step.map_or(Some(self.entry.elapsed_seconds()), |step| step.elapsed_seconds)
    }

    fn allocated_cpus(&self) -> u32 {
        let of_job = if self.entry.has_started() { self.entry.cpus() } else { 0 };
        self.step.and_then(|step| step.report.cpu_count).unwrap_or(of_job)
    }

    fn reserved_cpu_seconds(&self) -> Option<u64> {
        self.elapsed()?.checked_mul(self.allocated_cpus().into())
    }

    /// The job is measured as a whole, so its first step's row shows all of it.
    fn usage(&self) -> Option<&Usage> {
        let is_whole = self.step.is_none_or(|step| step.report.id == StepId::MAIN);
        self.report().filter(|_| is_whole).map(|job| &job.usage)
    }

    /// The step's own usage, if it was measured separately.
    fn tasks(&self) -> Option<&TasksReport> {
        self.step.filter(|step| step.is_measured)?.report.tasks.as_ref()
    }

    fn cpu_seconds(&self) -> Option<f64> {
        let own = self.tasks().map(|tasks| tasks.cpu_microseconds.total as f64 / 1e6);
        own.or(self.usage().map(|usage| usage.cpu_seconds))
    }

    /// Slurm gives these figures in the rows of steps only.
    fn spread(
        &self,
        own: fn(&TasksReport) -> Spread,
        whole: fn(&Usage) -> Bytes,
    ) -> Option<Spread> {
        let of_job = || Some(Spread::of([whole(self.usage()?).0].into_iter()));
        self.step.and(self.tasks().map(own).or_else(of_job))
    }

    fn memory(&self) -> Option<Spread> {
        self.spread(|tasks| tasks.memory_peak_bytes, |usage| usage.memory_peak_bytes)
            // A step that ended before its first sample has no figure.
            .filter(|peak| peak.most > 0)
    }

    fn read(&self) -> Option<Spread> {
        self.spread(|tasks| tasks.io_read_bytes, |usage| usage.io_read_bytes)
    }

    fn written(&self) -> Option<Spread> {
        self.spread(|tasks| tasks.io_write_bytes, |usage| usage.io_write_bytes)
    }

    fn most(&self, spread: Spread) -> Option<Cell> {
        text(self.units.measured(Bytes(spread.most)))
    }

    fn mean(&self, spread: Spread) -> Option<Cell> {
        text(self.units.measured(Bytes(spread.total.checked_div(self.step?.tasks().into())?)))
    }

    fn tres_usage(&self, choose: fn(Spread) -> u64) -> Option<Cell> {
        self.step?;
        let memory = self.memory().map(|peak| self.units.measured(Bytes(choose(peak))));
        let memory = memory.map(|peak| format!("mem={peak}")).unwrap_or_default();
        let own_cpu = self.tasks().map(|tasks| choose(tasks.cpu_microseconds) / 1_000_000);
        let cpu = clock(own_cpu.or(self.cpu_seconds().map(whole_seconds))?);
        let gpu = self.usage().and_then(|usage| usage.gpu.as_ref()).map(|gpu| {
            let busy = gpu.utilization.map(|part| format!("gres/gpuutil={:.0},", part * 100.0));
            let peak = self.units.measured(gpu.memory_peak_bytes);
            format!("gres/gpumem={peak},{}", busy.unwrap_or_default())
        });
        text(format!("cpu={cpu},{}{memory}", gpu.unwrap_or_default()).trim_end_matches(','))
    }
}
