//! Prometheus counters and histograms, accumulated since the daemon started.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::proto::MetricFamily;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
};

use jobfence_types::{Cause, Level, Report, State, Xids};

const SHORT: [f64; 13] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 300.0];
const LONG: [f64; 10] =
    [0.1, 1.0, 10.0, 60.0, 300.0, 1800.0, 3600.0, 14_400.0, 86_400.0, 604_800.0];
const ENDINGS: [State; 7] = [
    State::Completed,
    State::Failed,
    State::Cancelled,
    State::Timeout,
    State::OutOfMemory,
    State::NodeFail,
    State::Preempted,
];

pub struct Counters {
    registry: Registry,
    endings: IntCounterVec,
    watchdog_kills: IntCounterVec,
    repairs: IntCounter,
    wait: Histogram,
    launch: Histogram,
    hooks: HistogramVec,
    /// XID error counts by GPU UUID.
    pub xids: BTreeMap<String, Xids>,
}

impl Counters {
    pub fn new() -> prometheus::Result<Self> {
        let histogram =
            |name, help, buckets: &[f64]| HistogramOpts::new(name, help).buckets(buckets.to_vec());
        let counters = Self {
            registry: Registry::new_custom(Some("jobfence".to_owned()), None)?,
            endings: IntCounterVec::new(
                Opts::new("jobs_ended_total", "Attempts that have ended."),
                &["state"],
            )?,
            watchdog_kills: IntCounterVec::new(
                Opts::new(
                    "watchdog_kills_total",
                    "Jobs killed for passing a limit that sampling holds.",
                ),
                &["resource"],
            )?,
            repairs: IntCounter::new(
                "limits_repaired_total",
                "Limits that had been changed from outside.",
            )?,
            wait: Histogram::with_opts(histogram(
                "queue_wait_seconds",
                "From submission to first start.",
                &LONG,
            ))?,
            launch: Histogram::with_opts(histogram(
                "launch_seconds",
                "From start to command, less the Prolog.",
                &SHORT,
            ))?,
            hooks: HistogramVec::new(
                histogram("hook_seconds", "How long the root hooks ran.", &SHORT),
                &["hook"],
            )?,
            xids: BTreeMap::new(),
        };
        counters.registry.register(Box::new(counters.endings.clone()))?;
        counters.registry.register(Box::new(counters.watchdog_kills.clone()))?;
        counters.registry.register(Box::new(counters.repairs.clone()))?;
        counters.registry.register(Box::new(counters.wait.clone()))?;
        counters.registry.register(Box::new(counters.launch.clone()))?;
        counters.registry.register(Box::new(counters.hooks.clone()))?;
        // Create every series at 0: Prometheus sees no increase in a counter that first appears at 1.
        for state in ENDINGS {
            counters.endings.with_label_values(&[state.to_string()]);
        }
        for resource in ["memory", "pids", "gpu"] {
            counters.watchdog_kills.with_label_values(&[resource]);
        }
        for hook in ["prolog", "epilog", "health_check", "notify"] {
            counters.hooks.with_label_values(&[hook]);
        }
        Ok(counters)
    }

    pub fn gather(&self) -> Vec<MetricFamily> {
        self.registry.gather()
    }

    pub fn count_hook(&self, hook: &str, took: Duration) {
        self.hooks.with_label_values(&[hook]).observe(took.as_secs_f64());
    }

    pub fn count_repairs(&self, count: usize) {
        self.repairs.inc_by(count as u64);
    }

    /// Updates the counters from the difference between two reports of a job.
    pub fn count(&self, old: &Report, new: &Report) {
        if let Some(at) = new.started_at.filter(|_| old.started_at.is_none() && new.attempt == 1) {
            self.wait.observe(at.duration_since(new.submitted_at).as_secs_f64().max(0.0));
        }
        let (was, is) = (old.timings, new.timings);
        for (histogram, was, is) in [
            (&self.launch, was.launch_seconds, is.launch_seconds),
            (&self.hooks.with_label_values(&["prolog"]), was.prolog_seconds, is.prolog_seconds),
            (&self.hooks.with_label_values(&["epilog"]), was.epilog_seconds, is.epilog_seconds),
        ] {
            is.filter(|_| was.is_none()).into_iter().for_each(|seconds| histogram.observe(seconds));
        }
        self.count_repairs(new.limits_repaired.saturating_sub(old.limits_repaired) as usize);
        if !new.verdict.state.has_ended() {
            return;
        }
        self.endings.with_label_values(&[new.verdict.state.to_string()]).inc();
        let resource = match new.verdict.cause {
            Some(Cause::GpuMemoryLimit) => "gpu",
            Some(Cause::MemoryLimit) if new.enforcement.memory == Level::Watched => "memory",
            Some(Cause::ProcessLimit) if new.enforcement.pids == Level::Watched => "pids",
            _ => return,
        };
        self.watchdog_kills.with_label_values(&[resource]).inc();
    }

    /// Merges a job's XID counts into the GPU's, which were `before` at the job's first reading. All jobs on a GPU
    /// see the same errors, so this takes the maximum and not the sum.
    pub fn count_xids(&mut self, uuid: &str, before: Xids, seen: Xids) {
        let all = self.xids.entry(uuid.to_owned()).or_default();
        let counts = (
            all.fatal.max(before.fatal + seen.fatal),
            all.harmless.max(before.harmless + seen.harmless),
        );
        if counts != (all.fatal, all.harmless) {
            *all = Xids { fatal: counts.0, harmless: counts.1, last: seen.last };
        }
    }
}
