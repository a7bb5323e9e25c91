//! A job, or the waiting tasks of an array, with the figures that Slurm's commands give for it.

use std::collections::HashMap;
use std::rc::Rc;

use jiff::{SignedDuration, Timestamp};
use nix::unistd::{Group, User};

use super::notation::{NULL, Tres, Units, whole_seconds};
use super::states::{self, ExitCode};
use super::steps::{StepName, is_batch};
use jobfence_types::{
    Array, Bytes, CpuShare, JobId, OsText, Report, ShareSize, State, Submitted, Summary, Term,
};

#[derive(Clone)]
pub struct Entry {
    pub job: Summary,
    /// Present if reports were requested, and the caller is the job's owner or root.
    pub report: Option<Box<Report>>,
    /// The array indices, if this entry stands for several tasks. `job` is then the first of them.
    pub folded: Option<Array>,
    pub node: Rc<str>,
    /// Present only where it is asked for.
    pub submitted: Option<Rc<Submitted>>,
}

/// Merges the pending tasks of an array that have the same reason and attributes into one entry.
pub fn fold(entries: Vec<Entry>) -> Vec<Entry> {
    let mut groups: Vec<(Entry, Vec<u32>)> = Vec::new();
    let mut places: HashMap<_, usize> = HashMap::new();
    for entry in entries {
        let job = &entry.job;
        let Some(task) =
            job.queue.array.filter(|_| job.state == State::Pending && job.attempt <= 1)
        else {
            groups.push((entry, Vec::new()));
            continue;
        };
        // These two reasons count as the same, since only the first task in line has "Resources".
        let reason =
            Some(states::reason(job)).filter(|it| !["Resources", "Priority"].contains(&&**it));
        let shown = (job.name.clone(), job.queue.partition.clone(), entry.limit_seconds());
        let likeness = (task.job, reason, shown, entry.cpus(), job.requested.memory_bytes.0);
        let place = *places.entry(likeness).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((_, indices)) => indices.push(task.index),
            None => groups.push((entry, vec![task.index])),
        }
    }
    let join = |(entry, indices): (Entry, Vec<u32>)| {
        let limit = entry.job.queue.array.and_then(|task| task.limit);
        let folded = Array::new(indices, limit).filter(|tasks| tasks.indices().len() > 1);
        Entry { folded, ..entry }
    };
    groups.into_iter().map(join).collect()
}

impl Entry {
    /// `12`, `12_3` or `12_[4-9%2]`.
    pub fn label(&self) -> String {
        let reference = self.job.reference();
        self.folded
            .as_ref()
            .map_or(reference.to_string(), |tasks| format!("{}_[{tasks}]", reference.job))
    }

    pub fn raw_id(&self) -> JobId {
        if self.folded.is_some() { self.job.reference().job } else { self.job.id }
    }

    pub fn task_ids(&self) -> Option<String> {
        let own = || self.job.queue.array.map(|task| task.index.to_string());
        self.folded.as_ref().map(Array::to_string).or_else(own)
    }

    pub fn has_started(&self) -> bool {
        self.job.started_at.is_some()
    }

    /// Empty until the job has started.
    pub fn node_list(&self) -> &str {
        if self.has_started() { &self.node } else { "" }
    }

    /// Part of a CPU counts as one.
    pub fn cpus(&self) -> u32 {
        let asked = || self.job.requested.cpu.share().map_or(0, CpuShare::cpus_needed);
        self.job.own_cpus.as_ref().map_or_else(asked, |own| own.count())
    }

    pub fn tasks(&self) -> u32 {
        self.job.queue.ntasks.unwrap_or(1)
    }

    pub fn cpus_per_task(&self) -> u32 {
        self.job.queue.cpus_per_task.unwrap_or(1)
    }

    /// 0 while the job is held, and once it has ended.
    pub fn priority(&self) -> i64 {
        self.job.pending_reason.as_ref().filter(|_| !self.job.held).map_or(0, |at| at.priority)
    }

    pub fn restarts(&self) -> u32 {
        self.job.attempt.saturating_sub(1)
    }

    pub fn elapsed_seconds(&self) -> u64 {
        whole_seconds(self.job.elapsed_seconds)
    }

    pub fn limit_seconds(&self) -> Option<u64> {
        self.job.requested.time_limit_seconds.map(|seconds| whole_seconds(seconds.ceil()))
    }

    pub fn seconds_left(&self) -> Option<u64> {
        self.limit_seconds().map(|limit| limit.saturating_sub(self.elapsed_seconds()))
    }

    pub fn waited_seconds(&self) -> u64 {
        let until = self.job.started_at.or(self.job.ended_at).unwrap_or_else(Timestamp::now);
        let waited = self.job.submitted_at.map(|since| until.duration_since(since).as_secs_f64());
        waited.map_or(0, whole_seconds)
    }

    pub fn eligible_at(&self) -> Option<Timestamp> {
        let is_kept = self.job.held || self.job.pending_reason.iter().any(|at| at.unmet.is_some());
        self.job.queue.begin.max(self.job.submitted_at).filter(|_| self.has_started() || !is_kept)
    }

    /// When it started, or is expected to.
    pub fn start(&self) -> Option<Timestamp> {
        let expected = self.job.pending_reason.as_ref().and_then(|at| at.expected_start);
        let begin = self.job.queue.begin.filter(|begin| *begin > Timestamp::now());
        self.job.started_at.or(self.job.ended_at).or(expected).or(begin)
    }

    /// When it ended, or will have reached its time limit.
    pub fn end(&self) -> Option<Timestamp> {
        self.job.ended_at.or_else(|| {
            let (start, limit) = (self.start()?, self.job.requested.time_limit_seconds?);
            let by_start =
                start.checked_add(SignedDuration::try_from_secs_f64(limit).ok()?).ok()?;
            // The job's clock stops while it is suspended, which delays its end.
            let lost =
                Timestamp::now().duration_since(start).as_secs_f64() - self.job.elapsed_seconds;
            by_start
                .checked_add(SignedDuration::try_from_secs_f64(lost.max(0.0).floor()).ok()?)
                .ok()
        })
    }

    pub fn dependency(&self) -> String {
        let unmet =
            self.job.pending_reason.as_ref().and_then(|at| Some((at.unmet.as_ref()?, &at.code)));
        let Some((unmet, code)) = unmet.filter(|(unmet, _)| !unmet.terms.is_empty()) else {
            return NULL.to_owned();
        };
        let mark = if code == "DependencyNeverSatisfied" { "failed" } else { "unfulfilled" };
        let terms: Vec<_> =
            unmet.terms.iter().map(|term: &Term| format!("{term}({mark})")).collect();
        terms.join(if unmet.needs_one { "?" } else { "," })
    }

    fn gpu_resource(&self, units: Units) -> Option<(&'static str, String)> {
        let asked = &self.job.requested;
        Some(match asked.gpu_share.map(|share| share.size) {
            None => ("gres/gpu", asked.gpus.as_ref()?.count.to_string()),
            Some(ShareSize::Memory { bytes }) => ("gres/gpumem", units.asked(bytes)),
            Some(ShareSize::Fraction { parts, of: 100 }) => ("gres/mps", parts.to_string()),
            Some(ShareSize::Fraction { parts, .. }) => ("gres/shard", parts.to_string()),
        })
    }

    /// The GPU request as a GRES, such as `gres/gpu:a100:2`.
    pub fn gres(&self) -> Option<String> {
        let (asked, (name, count)) = (&self.job.requested, self.gpu_resource(Units::Fitting)?);
        let typed = asked.gpus.as_ref().filter(|_| asked.gpu_share.is_none());
        Some(format!("{name}:{}", typed.map_or(count, ToString::to_string)))
    }

    pub fn memory(&self) -> Bytes {
        self.job.requested.memory_bytes
    }

    pub fn tres(&self, units: Units) -> Tres {
        let cpus = self.cpus().to_string();
        let own = [
            ("cpu", cpus.clone()),
            ("mem", units.asked(self.memory())),
            ("node", "1".to_owned()),
            ("billing", cpus),
        ];
        Tres(own.into_iter().chain(self.gpu_resource(units)).collect())
    }

    /// The user's primary group: its name and number.
    pub fn group(&self) -> Option<(String, u32)> {
        let gid = User::from_uid(self.job.uid.0.into()).ok()??.gid;
        let name = Group::from_gid(gid).ok()?.map_or(gid.to_string(), |group| group.name);
        Some((name, gid.as_raw()))
    }

    pub fn path(&self, choose: fn(&Report) -> &Option<OsText>) -> Option<String> {
        choose(self.report.as_ref()?).as_ref().map(OsText::to_string)
    }

    pub fn is_batch(&self) -> Option<bool> {
        self.report.as_deref().map(is_batch)
    }

    pub fn may_requeue(&self) -> Option<bool> {
        self.report.as_deref().map(|job| job.requeue.unwrap_or(is_batch(job)))
    }

    /// The highest exit code of the job's steps, other than the batch step.
    pub fn derived_exit_code(&self) -> Option<ExitCode> {
        let job = self.report.as_deref()?;
        let steps = job.steps.iter().filter(|step| StepName::of(job, step.id) != StepName::Batch);
        Some(steps.map(|step| ExitCode::of_step(&step.verdict)).max().unwrap_or_default())
    }
}
