//! Metrics for each running job: its usage and its limits.

use super::metric_set::{Labels, MetricSet, levels};
use jobfence_node::RunningJob;
use jobfence_types::Reading;

type Figure<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const LIMITS: [Figure<RunningJob>; 7] = [
    ("cpus", "The job's CPUs, or its CPU quota.", |job| Some(job.cpus())),
    ("memory_limit_bytes", "The job's memory limit.", |it| {
        Some(it.job.requested.memory_bytes.0 as f64)
    }),
    ("processes_limit", "The job's limit on processes and threads.", |it| {
        Some(it.job.requested.pids.into())
    }),
    ("elapsed_seconds", "Time that counts against the job's time limit.", |it| {
        Some(it.job.elapsed_seconds)
    }),
    ("time_limit_seconds", "The job's time limit.", |it| it.job.requested.time_limit_seconds),
    ("gpus", "Cards of which the job has all or part.", |it| {
        Some(it.allocation.gpus.len() as f64).filter(|n| *n > 0.0)
    }),
    ("gpu_memory_limit_bytes", "The memory of the job's GPU share, slices or whole cards.", |it| {
        Some(it.allocation.gpu_memory()?.0 as f64)
    }),
];

const READINGS: [Figure<Reading>; 8] = [
    ("cpu_seconds_total", "CPU time.", |now| Some(now.cpu_seconds)),
    ("cpu_throttled_seconds_total", "Time for which the CPU quota throttled the job.", |now| {
        Some(now.throttled_seconds)
    }),
    ("oom_kills_total", "Processes that the kernel killed for memory.", |now| {
        Some(now.oom_kills as f64)
    }),
    ("processes", "Processes and threads.", |now| Some(now.pids.into())),
    ("io_read_bytes_total", "Bytes read from storage.", |now| Some(now.io_read_bytes as f64)),
    ("io_write_bytes_total", "Bytes written to storage.", |now| Some(now.io_write_bytes as f64)),
    ("gpu_memory_bytes", "GPU memory that the job uses, also on a shared card.", |now| {
        Some(now.gpu_memory_bytes? as f64)
    }),
    ("gpu_utilization_ratio", "The part of the time in which the job's GPU kernels ran.", |now| {
        now.gpu_utilization
    }),
];

pub fn add(metrics: &mut MetricSet, jobs: &[RunningJob]) {
    // The label is `jobid` because Prometheus sets `job` itself.
    let labels =
        |it: &RunningJob| Labels::default().with("jobid", it.job.id).with("user", &it.job.user);
    let jobs: Vec<_> = jobs.iter().map(|job| (labels(job), job)).collect();
    let info = |(labels, RunningJob { job, .. }): &(Labels, &RunningJob)| {
        let labels = labels.with("name", &job.name).with("partition", &job.queue.partition);
        (labels.with("account", job.queue.account.as_deref().unwrap_or_default()), 1.0)
    };
    metrics.add("jobfence_job_info", "Each job that holds resources.", jobs.iter().map(info));
    let cards = jobs.iter().flat_map(|(labels, job)| {
        job.allocation
            .gpus
            .iter()
            .map(|gpu| (labels.with("gpu", gpu.minor).with("uuid", &gpu.uuid), 1.0))
    });
    metrics.add("jobfence_job_gpu_info", "The cards that the job is on.", cards);
    let help = "How strongly each limit is held: 0 none, 1 watched, 2 kernel, 3 hardware.";
    // Of a job that borrows its cgroups we know only the GPUs.
    let (borrowing, own): (Vec<_>, Vec<_>) =
        jobs.iter().cloned().partition(|(_, it)| it.job.requested.borrows_cgroups);
    let with = |figure: &str| {
        if figure.starts_with("gpu") || figure == "elapsed_seconds" { &jobs } else { &own }
    };
    let on_gpu = borrowing.iter().map(|(labels, job)| {
        (labels.with("resource", "gpu"), f64::from(job.enforcement.gpu as u8))
    });
    metrics.add(
        "jobfence_job_enforcement_level",
        help,
        own.iter().flat_map(|(labels, job)| levels(labels, job.enforcement)).chain(on_gpu),
    );
    for (name, help, value) in LIMITS {
        metrics.add_each(&format!("jobfence_job_{name}"), help, with(name), |job| value(job));
    }
    for (name, help, value) in READINGS {
        metrics.add_each(&format!("jobfence_job_{name}"), help, with(name), |job| {
            value(job.reading.as_ref()?)
        });
    }
    let readings = || own.iter().filter_map(|(labels, job)| Some((labels, job.reading.as_ref()?)));
    let memory = readings().flat_map(|(labels, now)| {
        let kinds = [
            ("anonymous", Some(now.anonymous_bytes)),
            ("shared", Some(now.shared_bytes)),
            ("cache", Some(now.cache_bytes)),
            ("swap", Some(now.swap_bytes)),
            ("kernel", now.kernel_bytes),
            ("socket", now.socket_bytes),
            ("huge_pages", now.huge_pages_bytes),
        ];
        kinds
            .into_iter()
            .filter_map(|(kind, bytes)| Some((labels.with("kind", kind), bytes? as f64)))
    });
    metrics.add("jobfence_job_memory_bytes", "The job's memory, by kind.", memory);
    let pressure = readings().flat_map(|(labels, now)| {
        now.pressure_seconds
            .iter()
            .map(|(resource, seconds)| (labels.with("resource", resource), *seconds))
    });
    metrics.add(
        "jobfence_job_pressure_seconds_total",
        "Time in which some process waited for a resource.",
        pressure,
    );
}
