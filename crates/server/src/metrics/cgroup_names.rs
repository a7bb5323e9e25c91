//! Exports the job metrics under cgroup_exporter's names too, so that existing dashboards work.

use super::metric_set::{Labels, MetricSet};
use jobfence_node::RunningJob;
use jobfence_runtime::fence::hierarchy_root;
use jobfence_types::Reading;

type Figure = (&'static str, fn(&RunningJob, &Reading) -> Option<f64>);

const FIGURES: [Figure; 13] = [
    ("cpu_total_seconds", |_, now| Some(now.cpu_seconds)),
    ("cpu_user_seconds", |_, now| Some((now.cpu_seconds - now.system_seconds?).max(0.0))),
    ("cpu_system_seconds", |_, now| now.system_seconds),
    ("cpus", |job, _| Some(job.cpus())),
    ("memory_rss_bytes", |_, now| Some(now.anonymous_bytes as f64)),
    ("memory_shmem_bytes", |_, now| Some(now.shared_bytes as f64)),
    ("memory_cache_bytes", |_, now| Some((now.cache_bytes + now.shared_bytes) as f64)),
    ("memory_used_bytes", |_, now| Some((now.held_bytes() + now.cache_bytes) as f64)),
    ("memory_total_bytes", |it, _| Some(it.job.requested.memory_bytes.0 as f64)),
    ("memory_fail_count", |_, now| Some(now.oom_kills as f64)),
    ("memsw_used_bytes", |_, now| Some(now.swap_bytes as f64)),
    ("memsw_total_bytes", |it, _| Some(it.job.requested.swap_bytes.0 as f64)),
    ("uid", |it, _| Some(it.job.uid.0.into())),
];
const HELP: &str = "As cgroup_exporter names it.";

pub fn add(metrics: &mut MetricSet, jobs: &[RunningJob]) {
    let labelled = |job: &RunningJob| {
        let path =
            job.allocation.cgroup.as_ref()?.as_path().strip_prefix(hierarchy_root()?).ok()?;
        Some(
            Labels::default()
                .with("cgroup", format!("/{}", path.display()))
                .with("jobid", job.job.id),
        )
    };
    let own = jobs.iter().filter(|it| !it.job.requested.borrows_cgroups);
    let jobs: Vec<_> = own.filter_map(|job| Some((labelled(job)?, job))).collect();
    for (name, value) in FIGURES {
        metrics.add_each(&format!("cgroup_{name}"), HELP, &jobs, |job| {
            value(job, job.reading.as_ref()?)
        });
    }
    let owners = jobs
        .iter()
        .map(|(labels, it)| (labels.with("uid", it.job.uid).with("username", &it.job.user), 1.0));
    metrics.add("cgroup_info", HELP, owners);
    let cpus = jobs.iter().map(|(labels, job)| {
        let cpus: Vec<String> = job.allocation.cpus.iter().map(|cpu| cpu.to_string()).collect();
        (labels.with_unescaped("cpus", cpus.join(",")), 1.0)
    });
    metrics.add("cgroup_cpu_info", HELP, cpus);
}
