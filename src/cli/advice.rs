//! What to ask for next time, from what a job asked for and used.

use crate::job::{Bytes, Cause, Report, Span, State};

/// Below this, start-up is most of a run, and its averages say little.
const TELLING_SECONDS: f64 = 30.0;
/// Less is not worth anyone's edit.
const WORTH_SAVING: Bytes = Bytes::mib(256);

/// Rounded up to a size that people write.
fn size(bytes: u64) -> String {
    let mib = bytes.div_ceil(1 << 20).max(1);
    if mib > 2048 {
        format!("{}G", mib.div_ceil(1024))
    } else {
        format!("{}M", mib.next_multiple_of(64))
    }
}

fn with_margin(peak: Bytes) -> u64 {
    peak.0.saturating_add(peak.0 / 4)
}

/// In minutes, which `jobfence` and `sbatch` read alike.
fn time(seconds: f64) -> String {
    let minutes = Span::coarse(seconds.ceil()).0.as_secs().div_ceil(60).max(1);
    let rounded = minutes.next_multiple_of(if minutes > 60 { 30 } else { 1 });
    format!("{}:{:02}:00", rounded / 60, rounded % 60)
}

/// A job that was cut short gets advice on that alone, since its figures are not those of a whole run.
pub fn advice(job: &Report) -> Vec<String> {
    let (asked, usage) = (&job.requested, &job.usage);
    let gpu_limit = job.allocation.as_ref().and_then(|got| got.gpu_memory());
    let twice = |bytes: Bytes| size(bytes.0.saturating_mul(2));
    let more = match job.verdict.cause {
        _ if job.verdict.state == State::Completed => return savings(job),
        Some(Cause::MemoryLimit) => {
            format!("--mem {}: it needs more than it had", twice(asked.memory_bytes))
        }
        Some(Cause::GpuMemoryLimit) => {
            format!("--gpu-mem {}: it needs more than it had", twice(gpu_limit.unwrap_or_default()))
        }
        Some(Cause::TimeLimit) => format!(
            "--time {}: it needs longer than it had",
            time(usage.elapsed_seconds.floor() * 2.0)
        ),
        Some(Cause::ProcessLimit) => {
            format!("--pids {}, if it is meant to start so many", asked.pids.saturating_mul(2))
        }
        Some(Cause::ScratchLimit) if usage.scratch_disk_peak_bytes.0 > 0 => format!(
            "--tmp {}: it needs more room on disk, which this reserves",
            twice(asked.tmp_bytes.max(usage.scratch_disk_peak_bytes))
        ),
        _ => return Vec::new(),
    };
    vec![more]
}

fn savings(job: &Report) -> Vec<String> {
    let (asked, usage, mut lines) = (&job.requested, &job.usage, Vec::new());
    let (peak, is_telling) = (usage.held_peak(), usage.elapsed_seconds >= TELLING_SECONDS);
    if with_margin(peak).saturating_add(WORTH_SAVING.0) <= asked.memory_bytes.0
        && peak.0 < asked.memory_bytes.0 / 2
    {
        lines.push(format!("--mem {}: it held {peak} at most", size(with_margin(peak))));
    }
    let (cpus, busy) = (
        asked.cpu.share().map_or(0.0, |share| share.as_f64()),
        usage.busy_cpus().unwrap_or_default(),
    );
    let enough = (busy * 1.25).ceil().max(1.0);
    if is_telling && enough <= cpus / 2.0 {
        lines.push(format!("-c {enough}: it kept {busy:.1} CPUs busy on average"));
    }
    if asked.time_limit_seconds.is_none_or(|limit| limit > (usage.elapsed_seconds * 4.0).max(600.0))
        && is_telling
    {
        lines.push(format!(
            "--time {}: a job with a short limit can start sooner",
            time(usage.elapsed_seconds * 2.0)
        ));
    }
    let gpu = usage.gpu.as_ref().filter(|gpu| is_telling && gpu.unwatched_seconds == 0.0);
    if let Some((gpu, had)) = gpu.zip(job.allocation.as_ref().and_then(|got| got.gpu_memory())) {
        let peak = gpu.memory_peak_bytes;
        let is_one = asked.gpus.as_ref().is_some_and(|gpus| gpus.count == 1);
        if gpu.utilization == Some(0.0) && peak < Bytes::mib(128) {
            lines.push("no GPU: it did not use the one that it had".to_owned());
        } else if is_one
            && with_margin(peak) < had.0 / 2
            && gpu.utilization.is_some_and(|busy| busy < 0.5)
        {
            lines.push(format!(
                "--gpu-mem {}: it held {peak} at most, and others could share the card",
                size(with_margin(peak))
            ));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::{CpuRequest, Gpu, GpuUsage, Usage, Verdict};

    fn completed(mib: u64, cpus_busy: f64, seconds: f64) -> Report {
        let mut job = Report::sample();
        job.verdict = Verdict { state: State::Completed, ..Verdict::ended(Cause::Exit, "") };
        (job.requested.memory_bytes, job.requested.cpu) =
            (Bytes::mib(16_384), CpuRequest::Cores { count: 8 });
        job.requested.time_limit_seconds = Some(7200.0);
        job.usage = Usage {
            memory_peak_bytes: Bytes::mib(16_384),
            anonymous_peak_bytes: Bytes::mib(mib),
            cpu_seconds: cpus_busy * seconds,
            elapsed_seconds: seconds,
            ..Usage::default()
        };
        job
    }

    fn options(job: &Report) -> Vec<String> {
        advice(job).iter().map(|line| line.split(": ").next().unwrap().to_owned()).collect()
    }

    #[test]
    fn a_job_is_told_only_of_what_is_worth_changing() {
        assert_eq!(options(&completed(3000, 1.9, 600.0)), ["--mem 4G", "-c 3", "--time 0:20:00"]);
        assert_eq!(options(&completed(100, 0.0, 0.0)), ["--mem 128M"]);
        assert!(advice(&completed(12_000, 6.0, 5000.0)).is_empty());
        let mut job = completed(12_000, 6.0, 5000.0);
        job.requested.gpus = "1".parse().ok();
        job.allocation.as_mut().unwrap().gpus = vec![Gpu::sample(0, "A30", "")];
        for (mib, utilization, expected) in
            [(2, 0.0, &["no GPU"][..]), (200, 0.2, &["--gpu-mem 256M"]), (200, 0.9, &[])]
        {
            job.usage.gpu = Some(GpuUsage {
                memory_peak_bytes: Bytes::mib(mib),
                utilization: Some(utilization),
                unwatched_seconds: 0.0,
            });
            assert_eq!(options(&job), expected);
        }
    }

    #[test]
    fn a_job_that_was_cut_short_is_not_told_to_shrink() {
        let after = |cause| {
            options(&Report { verdict: Verdict::ended(cause, ""), ..completed(100, 0.1, 7200.3) })
        };
        assert_eq!(
            [after(Cause::TimeLimit), after(Cause::MemoryLimit)],
            [["--time 4:00:00"], ["--mem 32G"]]
        );
        assert!(after(Cause::Cancel).is_empty() && after(Cause::NodeMemory).is_empty());
    }
}
