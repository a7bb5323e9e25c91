//! The keys of `scontrol update JobId=`, and the change that they ask for.

use std::str::FromStr;

use anyhow::{Context, ensure};

use super::keywords::{Pair, find};
use crate::slurm::moment::Moment;
use crate::slurm::view::pick::JobSelector;
use jobfence_types::{JobChange, Span, State, Summary, TimeLimit};

#[derive(Default)]
pub struct JobUpdate {
    pub picks: Vec<JobSelector>,
    change: JobChange,
    /// Seconds to add to each job's own time limit.
    more_time: Option<f64>,
}

type Setter = fn(&mut JobUpdate, &str) -> anyhow::Result<()>;

const JOB_KEYS: &[(&str, Setter)] = &[
    ("JobId", |job, text| JobSelector::list(text).map(|picks| job.picks.extend(picks))),
    ("TimeLimit", |job, text| match text.split_at_checked(1) {
        Some(("+", more)) => shift(job, more, 1.0),
        Some(("-", less)) if less != "1" => shift(job, less, -1.0),
        _ => set(&mut job.change.time, text),
    }),
    ("TimeLimit+", |job, text| shift(job, text, 1.0)),
    ("TimeLimit-", |job, text| shift(job, text, -1.0)),
    ("JobName", |job, text| set(&mut job.change.name, text)),
    ("Name", |job, text| set(&mut job.change.name, text)),
    ("Comment", |job, text| set(&mut job.change.comment, text)),
    ("Partition", |job, text| set(&mut job.change.partition, text)),
    ("Account", |job, text| set(&mut job.change.account, text)),
    ("QOS", |job, text| set(&mut job.change.qos, text)),
    ("Nice", |job, text| set(&mut job.change.nice, text)),
    ("Dependency", |job, text| set(&mut job.change.dependency, text)),
    ("Licenses", |job, text| set(&mut job.change.licenses, text)),
    ("StartTime", begin),
    ("EligibleTime", begin),
    ("Requeue", |job, text| {
        ensure!(["0", "1"].contains(&text), "write 0 or 1");
        job.change.requeue = Some(text == "1");
        Ok(())
    }),
    ("MinMemoryNode", |job, text| set(&mut job.change.mem, text)),
    ("MinMemoryCPU", |job, text| set(&mut job.change.mem_per_cpu, text)),
    ("CPUsPerTask", |job, text| set(&mut job.change.cpus_per_task, text)),
    ("NumTasks", |job, text| set(&mut job.change.ntasks, text)),
    ("Gres", |job, text| set(&mut job.change.gres, text)),
    ("TresPerNode", |job, text| set(&mut job.change.gres, text)),
    ("ArrayTaskThrottle", |job, text| set(&mut job.change.array_limit, text)),
];

fn set<T: FromStr<Err: Into<anyhow::Error>>>(
    place: &mut Option<T>,
    text: &str,
) -> anyhow::Result<()> {
    *place = Some(text.parse().map_err(Into::into)?);
    Ok(())
}

fn begin(job: &mut JobUpdate, text: &str) -> anyhow::Result<()> {
    job.change.begin = Some(text.parse::<Moment>()?.0);
    Ok(())
}

fn shift(job: &mut JobUpdate, text: &str, sign: f64) -> anyhow::Result<()> {
    let seconds = text.parse::<TimeLimit>()?.as_seconds().context("write a length of time")?;
    job.more_time = Some(sign * seconds);
    Ok(())
}

impl JobUpdate {
    pub fn read(pairs: &[Pair]) -> anyhow::Result<Self> {
        let mut update = Self::default();
        for (key, value) in pairs {
            let set = find(JOB_KEYS, key).with_context(|| {
                let keys: Vec<_> = JOB_KEYS.iter().skip(1).map(|(key, _)| *key).collect();
                format!(
                    "Update of this parameter is not supported: {key}; write one of {}",
                    keys.join(", ")
                )
            })?;
            set(&mut update, value).with_context(|| format!("invalid {key}"))?;
        }
        ensure!(
            update.more_time.is_some() || update.change != JobChange::default(),
            "No changes specified"
        );
        Ok(update)
    }

    pub fn change_for(&self, job: &Summary) -> anyhow::Result<JobChange> {
        let Some(more) = self.more_time else { return Ok(self.change.clone()) };
        let old = job.requested.time_limit_seconds.context("it has no time limit to change")?;
        let new = TimeLimit::from_seconds(Some(old + more).filter(|new| *new > 0.0));
        ensure!(new.0.is_some(), "its time limit is only {}", Span::coarse(old));
        Ok(JobChange { time: Some(new), ..self.change.clone() })
    }

    /// Whether to update this task of an array. A started task can change only its time limit, name and comment.
    pub fn suits(&self, job: &Summary) -> bool {
        let lasting = JobChange { time: None, name: None, comment: None, ..self.change.clone() };
        job.state == State::Pending || (!job.state.has_ended() && lasting == JobChange::default())
    }
}
