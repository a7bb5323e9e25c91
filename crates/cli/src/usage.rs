//! `jobfence usage`: what each user's jobs held and used over a period.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::args::UsageArgs;
use super::client::{Client, ListParams};
use super::jobs::uid_of;
use super::render::{self, Output};
use jobfence_server::api::AttemptQuery;
use jobfence_types::{JobId, Report, State};

const HOUR: f64 = 3600.0;
const GIB: f64 = (1u64 << 30) as f64;

#[derive(Clone, Copy, Default, Serialize)]
struct Hours {
    held: f64,
    used: f64,
    wasted: f64,
}

impl Hours {
    /// `part` is the fraction of `held` that was used. If it is unknown, nothing counts as wasted.
    fn add(&mut self, held: f64, part: Option<f64>) {
        let used = held * part.unwrap_or(1.0).clamp(0.0, 1.0);
        *self = Self {
            held: self.held + held,
            used: self.used + used,
            wasted: self.wasted + held - used,
        };
    }
}

#[derive(Default, Serialize)]
struct Sums {
    #[serde(skip)]
    counted: BTreeSet<JobId>,
    /// A job with several attempts counts once.
    jobs: u32,
    /// Jobs that ended in the period, other than as COMPLETED or CANCELLED.
    failed_jobs: u32,
    cpu_hours: Hours,
    /// Each job is taken to have used its peak throughout.
    memory_gib_hours: Hours,
    gpu_hours: Hours,
}

#[derive(Serialize)]
struct Statement {
    since: Timestamp,
    until: Timestamp,
    users: BTreeMap<String, Sums>,
    total: Sums,
}

impl Sums {
    fn add(&mut self, job: &Report, hours: f64, has_ended: bool) {
        let Some(got) = &job.allocation else { return };
        let (usage, asked) = (&job.usage, &job.requested);
        self.jobs += u32::from(self.counted.insert(job.id));
        self.failed_jobs += u32::from(
            has_ended && !matches!(job.verdict.state, State::Completed | State::Cancelled),
        );
        let cpus = got.cpus_of(asked).as_f64();
        let busy = usage.busy_cpus().map(|busy| busy / cpus);
        if !asked.borrows_cgroups {
            self.cpu_hours.add(cpus * hours, busy);
            self.memory_gib_hours
                .add(asked.memory_bytes.0 as f64 / GIB * hours, job.efficiency.memory);
        }
        let card = got.gpus.first().map(|gpu| gpu.memory_bytes.0 as f64);
        let part = got.gpu_memory_limit().zip(card).map(|(limit, card)| limit.0 as f64 / card);
        self.gpu_hours.add(
            part.unwrap_or(got.gpus.len() as f64) * hours,
            usage.gpu.as_ref().and_then(|gpu| gpu.utilization),
        );
    }
}

/// The job's start time, recomputed from its end and run time if the system clock was changed in between.
fn start_of(job: &Report) -> Option<Timestamp> {
    let (dated, usage) = (job.started_at?, &job.usage);
    let seen_at = job.ended_at.or((job.verdict.state == State::Running).then(Timestamp::now));
    let ran = Duration::try_from_secs_f64(usage.elapsed_seconds + usage.suspended_seconds).ok();
    let reckoned = seen_at.zip(ran).and_then(|(at, ran)| at.checked_sub(ran).ok());
    // Differences under an hour are ignored: hooks and clean-up are not in the run time, and cause small ones.
    Some(reckoned.filter(|at| at.duration_since(dated).as_secs_f64().abs() > HOUR).unwrap_or(dated))
}

impl Statement {
    /// A job that extends beyond the period counts only for the overlap, at its average usage.
    fn add(&mut self, job: &Report, is_last_attempt: bool) {
        let Some(started_at) = start_of(job).filter(|at| *at <= self.until) else { return };
        let end = job.ended_at.map_or(self.until, |at| at.min(self.until));
        let seconds = end.duration_since(started_at.max(self.since)).as_secs_f64();
        if seconds >= 0.0 {
            for sums in [self.users.entry(job.user.clone()).or_default(), &mut self.total] {
                sums.add(job, seconds / HOUR, is_last_attempt && job.ended_at == Some(end));
            }
        }
    }

    fn render(&self) -> String {
        let hours = |hours: Hours| {
            let share = (hours.held > 0.0).then(|| {
                format!("{:.1} ({:.0}%)", hours.wasted, hours.wasted / hours.held * 100.0)
            });
            [format!("{:.1}", hours.held), share.unwrap_or_else(|| "-".to_owned())]
        };
        let row = |(user, sums): (&str, &Sums)| {
            let [[a, b], [c, d], [e, f]] =
                [sums.cpu_hours, sums.memory_gib_hours, sums.gpu_hours].map(hours);
            [user.to_owned(), sums.jobs.to_string(), sums.failed_jobs.to_string(), a, b, c, d, e, f]
        };
        let header = [
            "USER",
            "JOBS",
            "FAILED",
            "CPU-HOURS",
            "WASTED",
            "GIB-HOURS",
            "WASTED",
            "GPU-HOURS",
            "WASTED",
        ];
        let total = (self.users.len() != 1).then_some(("(all)", &self.total));
        let rows =
            self.users.iter().map(|(user, sums)| (user.as_str(), sums)).chain(total).map(row);
        let table = render::table([header.map(str::to_owned)].into_iter().chain(rows));
        format!("From {} to {}\n\n{table}", render::time(self.since), render::time(self.until))
    }
}

pub fn usage(
    UsageArgs { since, until, user }: UsageArgs,
    client: &Client,
    out: Output,
) -> anyhow::Result<()> {
    let until = until.map_or_else(Timestamp::now, |until| until.min(Timestamp::now()));
    anyhow::ensure!(
        since < until,
        "--since must be before the period's end, {}",
        render::time(until)
    );
    let wanted = ListParams {
        all: true,
        since: Some(since),
        uid: user.map(uid_of).transpose()?,
        ..ListParams::default()
    };
    let mut statement = Statement { since, until, users: BTreeMap::new(), total: Sums::default() };
    let mut latest = BTreeMap::new();
    for job in client.reports(&wanted)? {
        // The list has stale usage for a running job, so fetch its current report.
        let is_running = job.started_at.is_some() && job.ended_at.is_none();
        let job = if is_running { client.report(job.id)? } else { job };
        latest.insert(job.id, job.attempt);
        statement.add(&job, true);
    }
    for earlier in client.attempts(AttemptQuery {
        since: Some(since),
        uid: wanted.uid,
        job: None,
        after: None,
    })? {
        // Skip an attempt that ended after the first list was fetched, since it is already counted.
        if latest.get(&earlier.id) != Some(&earlier.attempt) {
            statement.add(&earlier, false);
        }
    }
    out.show(&statement, Statement::render)
}

#[cfg(test)]
mod tests {
    use super::*;
    use jobfence_types::{Bytes, CpuRequest, Gpu, GpuUsage};

    #[test]
    fn a_job_counts_for_its_part_of_the_period() {
        let hour = |hour: i64| Timestamp::from_second(hour * 3600).unwrap();
        let mut job =
            Report { started_at: Some(hour(1)), ended_at: Some(hour(11)), ..Report::sample() };
        (job.requested.cpu, job.requested.memory_bytes) =
            (CpuRequest::Cores { count: 4 }, Bytes::mib(2048));
        (job.usage.elapsed_seconds, job.usage.cpu_seconds, job.efficiency.memory) =
            (36_000.0, 36_000.0, Some(0.5));
        job.usage.gpu = Some(GpuUsage { utilization: Some(0.1), ..GpuUsage::default() });
        let got = job.allocation.as_mut().unwrap();
        (got.cpus, got.gpus) = ("0-3".parse().unwrap(), vec![Gpu::sample(0, "A30", "")]);
        got.gpu_memory_bytes = Some(Bytes::mib(512).0);
        let row = |since, until| {
            let mut statement = Statement {
                since: hour(since),
                until: hour(until),
                users: BTreeMap::new(),
                total: Sums::default(),
            };
            statement.add(&job, true);
            statement
                .render()
                .lines()
                .last()
                .unwrap()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(row(0, 20), "alice 1 1 40.0 30.0 (75%) 20.0 10.0 (50%) 5.0 4.5 (90%)");
        assert_eq!(row(5, 7), "alice 1 0 8.0 6.0 (75%) 4.0 2.0 (50%) 1.0 0.9 (90%)");
        assert_eq!([row(12, 20), row(-5, 0)], ["(all) 0 0 0.0 - 0.0 - 0.0 -"; 2]);
    }
}
