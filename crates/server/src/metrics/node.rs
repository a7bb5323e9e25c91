//! Node metrics: state, queue lengths, and allocated and used resources.

use std::collections::BTreeSet;

use super::metric_set::{Labels, MetricSet, levels};
use jobfence_node::{NodeState, RunningJob, Snapshot};
use jobfence_types::{Reading, printable};

const STATES: [NodeState; 5] =
    [NodeState::Idle, NodeState::Mixed, NodeState::Draining, NodeState::Drained, NodeState::Down];
/// Caps the number of drain series: a Prolog that always fails adds one drain per job.
const MAX_DRAINS: usize = 8;

pub fn add(
    metrics: &mut MetricSet,
    Snapshot { status, jobs, backlogs, minimum, gpus, .. }: &Snapshot,
) {
    let none = Labels::default();
    let info = none.with("node", &status.name).with("version", &status.version);
    metrics.add("jobfence_node_info", "The node's name, and the daemon's release.", [(info, 1.0)]);
    let states = STATES.map(|state| (none.with("state", state), f64::from(state == status.state)));
    metrics.add("jobfence_node_state", "1 for the state that it is in.", states);
    let drain = |drain: &jobfence_node::Drain| {
        (drain.cause, printable(&drain.reason).chars().take(160).collect::<String>())
    };
    let drains: BTreeSet<_> = status.drains.iter().take(MAX_DRAINS).map(drain).collect();
    let drains = drains
        .into_iter()
        .map(|(cause, reason)| (none.with("cause", cause).with("reason", reason), 1.0));
    metrics.add(
        "jobfence_node_drain_info",
        "Each reason for which the node starts no job.",
        drains,
    );
    metrics.add(
        "jobfence_node_enforcement_level",
        "The strongest level that a job can get.",
        levels(&none, status.enforcement),
    );
    metrics.add(
        "jobfence_node_minimum_level",
        "The lowest level that the configuration accepts.",
        levels(&none, *minimum),
    );

    // Uses `fold` because `sum` of an empty iterator is -0.0.
    let used = |figure: fn(&Reading) -> f64| {
        jobs.iter().flat_map(|job| &job.reading).map(figure).fold(0.0, |a, b| a + b)
    };
    let figures = [
        ("jobs", "Jobs that hold resources.", status.running_jobs as f64),
        ("cpus", "CPUs for jobs.", status.cpus.count().into()),
        (
            "cpus_allocated",
            "Jobs' own CPUs and quotas together.",
            jobs.iter().map(RunningJob::cpus).fold(0.0, |a, b| a + b),
        ),
        ("cpus_used", "CPUs that jobs keep busy.", used(|now| now.cpus_busy)),
        ("memory_bytes", "Memory for jobs.", status.memory_bytes as f64),
        (
            "memory_allocated_bytes",
            "The sum of the jobs' memory limits.",
            status.allocated_memory_bytes() as f64,
        ),
        (
            "memory_withheld_bytes",
            "Memory for jobs that is in use, but by no running job.",
            status.withheld_memory_bytes as f64,
        ),
        (
            "memory_used_bytes",
            "Memory that jobs use, without cache.",
            used(|now| now.held_bytes() as f64),
        ),
        ("gpus", "The node's GPUs.", gpus.gpus.len() as f64),
        (
            "gpus_allocated",
            "Cards with a job on them.",
            gpus.gpus.iter().filter(|card| !card.holders.is_empty()).count() as f64,
        ),
    ];
    for (name, help, value) in figures {
        metrics.add_one(&format!("jobfence_node_{name}"), help, value);
    }

    let backlogs: Vec<_> =
        backlogs.iter().map(|(name, backlog)| (none.with("partition", name), backlog)).collect();
    let lengths = backlogs.iter().flat_map(|(labels, backlog)| {
        [("waiting", backlog.waiting), ("held", backlog.held)]
            .map(|(state, count)| (labels.with("state", state), count.into()))
    });
    metrics.add("jobfence_queue_jobs", "Jobs that have not started.", lengths);
    let help = "The age of the oldest job that waits and is not held.";
    metrics.add_each("jobfence_queue_longest_wait_seconds", help, &backlogs, |it| {
        Some(it.longest_wait.as_secs_f64())
    });
}
