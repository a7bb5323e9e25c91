//! Suggests resource options for the next run, from what a job requested and used.

use jobfence_types::{Bytes, Cause, CpuRequest, Report, Span, State};

/// In a shorter run, start-up dominates and the averages mean little.
const MIN_REPRESENTATIVE_SECONDS: f64 = 30.0;
/// The smallest memory saving that is worth suggesting.
const WORTH_SAVING: Bytes = Bytes::mib(256);

/// Formats a size for `--mem` and similar options, rounded up to 64 MiB, or above 2 GiB to whole GiB.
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

/// Formats a time limit in whole minutes, as `H:MM:00`, which `jobfence` and `sbatch` parse alike.
fn time(seconds: f64) -> String {
    let minutes = Span::coarse(seconds.ceil()).0.as_secs().div_ceil(60).max(1);
    let rounded = minutes.next_multiple_of(if minutes > 60 { 30 } else { 1 });
    format!("{}:{:02}:00", rounded / 60, rounded % 60)
}

/// A job that hit a limit gets advice on that limit only, since its usage is not that of a whole run.
pub fn advice(job: &Report) -> Vec<String> {
    let (asked, usage) = (&job.requested, &job.usage);
    let twice = |bytes: Bytes| size(bytes.0.saturating_mul(2));
    let more_memory = |why: &str| format!("--mem {}: {why}", twice(asked.memory_bytes));
    let is_stalled = usage.is_stalled_on_memory(asked);
    let is_completed = job.verdict.state == State::Completed;
    let in_files = usage.shared_peak_bytes.max(usage.scratch_memory_peak_bytes);
    let more = match job.verdict.cause {
        cause if is_stalled && (is_completed || cause == Some(Cause::TimeLimit)) => {
            more_memory("it was stalled on memory")
        }
        // The job may have been waiting for disk space, so more time would not help.
        Some(Cause::TimeLimit) if !usage.full_file_systems.is_empty() => return Vec::new(),
        _ if is_completed => return savings(job),
        Some(Cause::MemoryLimit) if in_files.0 > asked.memory_bytes.0 / 4 => more_memory(
            "files in /dev/shm or another tmpfs count as memory; those in $TMPDIR do not",
        ),
        Some(Cause::MemoryLimit) => more_memory("it needs more than it had"),
        Some(Cause::TimeLimit) => format!(
            "--time {}: it needs longer than it had",
            time(usage.elapsed_seconds.floor() * 2.0)
        ),
        // Slurm's own commands have none of the following options, or give them another meaning.
        _ if asked.assigned => return Vec::new(),
        Some(Cause::GpuMemoryLimit) => {
            let limit = job.allocation.as_ref().and_then(|got| got.gpu_memory());
            format!("--gpu-mem {}: it needs more than it had", twice(limit.unwrap_or_default()))
        }
        Some(Cause::ProcessLimit) => {
            format!("--pids {}, if it is meant to start so many", asked.pids.saturating_mul(2))
        }
        Some(Cause::ScratchLimit)
            if usage.scratch_memory_peak_bytes.0 > asked.memory_bytes.0 / 2 =>
        {
            more_memory("it filled /dev/shm, which is memory")
        }
        Some(Cause::ScratchLimit) if asked.tmp_bytes.0 > 0 => {
            format!("--tmp {}: it filled its scratch", twice(asked.tmp_bytes))
        }
        Some(Cause::ScratchLimit) if usage.scratch_disk_peak_bytes.0 > 0 => format!(
            "--tmp {}: that reserves the space, but discards what the job leaves in /tmp",
            twice(usage.scratch_disk_peak_bytes)
        ),
        _ => return Vec::new(),
    };
    vec![more]
}

/// Suggests smaller requests. The same run must still complete if all suggestions are applied together.
fn savings(job: &Report) -> Vec<String> {
    let (asked, usage) = (&job.requested, &job.usage);
    if !job.is_whole_run() {
        return Vec::new();
    }
    let is_telling = usage.elapsed_seconds >= MIN_REPRESENTATIVE_SECONDS;
    let fewer_cpus = fewer_cpus(job).filter(|_| is_telling);
    let less_gpu = less_gpu(job).filter(|_| is_telling);
    let less_memory = usage.memory_needed().filter(|needed| {
        with_margin(*needed).saturating_add(WORTH_SAVING.0) <= asked.memory_bytes.0
            && needed.0 < asked.memory_bytes.0 / 2
    });
    let memory = match less_memory {
        Some(needed) => Some(format!("--mem {}: it needed {needed}", size(with_margin(needed)))),
        None => fewer_cpus.as_ref().map(|_| {
            let mib = asked.memory_bytes.0.div_ceil(1 << 20);
            format!("--mem {mib}M: as much as it had, since the default shrinks with the CPUs")
        }),
    };
    let is_generous = asked
        .time_limit_seconds
        .is_none_or(|limit| limit > (usage.elapsed_seconds * 4.0).max(600.0));
    // With fewer CPUs or only part of a GPU, the run time cannot be predicted.
    let shorter =
        (is_telling && is_generous && fewer_cpus.is_none() && less_gpu.is_none()).then(|| {
            format!(
                "--time {}: a job with a short limit can start sooner",
                time(usage.elapsed_seconds * 2.0)
            )
        });
    [memory, fewer_cpus, less_gpu, shorter].into_iter().flatten().collect()
}

/// Uses the peak CPU use, since the average would starve a job that is parallel only part of the time.
fn fewer_cpus(job: &Report) -> Option<String> {
    let CpuRequest::Cores { count } = job.requested.cpu else { return None };
    let busy = job.usage.busy_cpus_peak?.max(job.usage.busy_cpus()?);
    let enough = (busy * 1.25).ceil().max(1.0);
    // `-c` is for each task, and the default process limit shrinks with it.
    let is_one_task = job.queue.ntasks.is_none_or(|tasks| tasks == 1)
        && job.steps.iter().all(|step| step.task_count.is_none_or(|tasks| tasks == 1));
    let pids_left = f64::from(job.requested.pids) * enough / f64::from(count);
    let keeps_its_processes = f64::from(job.usage.pids_peak) * 1.25 <= pids_left;
    (is_one_task && keeps_its_processes && enough <= f64::from(count) / 2.0)
        .then(|| format!("-c {enough}: it kept {busy:.1} CPUs busy at most"))
}

fn less_gpu(job: &Report) -> Option<String> {
    let gpu = job.usage.gpu.as_ref().filter(|gpu| gpu.unwatched_seconds == 0.0)?;
    let (had, peak) = (job.allocation.as_ref()?.gpu_memory()?, gpu.memory_peak_bytes);
    if gpu.utilization == Some(0.0) && peak < Bytes::mib(128) {
        return Some("no GPU: it did not use the one that it had".to_owned());
    }
    let is_one = job.requested.gpus.as_ref().is_some_and(|gpus| gpus.count == 1);
    let could_share = is_one
        && peak.0 > 0
        && with_margin(peak) < had.0 / 2
        && gpu.utilization.is_some_and(|busy| busy < 0.5);
    (could_share && !job.requested.assigned).then(|| {
        format!(
            "--gpu-mem {}: it held {peak} at most, and others could share the card",
            size(with_margin(peak))
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use jobfence_types::{Gpu, GpuUsage, Usage, Verdict};

    fn completed(mib: u64, cpus_busy: f64, seconds: f64) -> Report {
        let mut job = Report::sample();
        job.verdict = Verdict { state: State::Completed, ..Verdict::ended(Cause::Exit, "") };
        (job.requested.memory_bytes, job.requested.cpu) =
            (Bytes::mib(16_384), CpuRequest::Cores { count: 8 });
        job.requested.time_limit_seconds = Some(7200.0);
        job.usage = Usage {
            memory_peak_bytes: Bytes::mib(16_384),
            anonymous_peak_bytes: Bytes::mib(mib),
            cache_peak_bytes: Bytes::mib(16_384 - mib),
            working_cache_peak_bytes: Some(0),
            busy_cpus_peak: Some(cpus_busy),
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
        assert_eq!(options(&completed(3000, 1.9, 600.0)), ["--mem 4G", "-c 3"]);
        assert_eq!(options(&completed(12_000, 6.0, 600.0)), ["--time 0:20:00"]);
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
    fn less_memory_leaves_room_for_mapped_files_and_unsampled_spikes() {
        let mut job = completed(100, 6.0, 5000.0);
        job.usage.working_cache_peak_bytes = Some(Bytes::mib(3000).0);
        assert_eq!(options(&job), ["--mem 4G"]);
        (job.usage.cache_peak_bytes, job.usage.memory_peak_bytes) = (Bytes(0), Bytes::mib(6000));
        assert_eq!(options(&job), ["--mem 8G"]);
        // Page cache that filled later hides the spike in the total peak.
        job.usage.cache_peak_bytes = job.usage.memory_peak_bytes;
        job.usage.working_cache_peak_bytes = Some(0);
        job.usage.process_peak_bytes = Some(Bytes::mib(3000).0);
        assert_eq!(options(&job), ["--mem 4G"]);
        job.requested.assigned = true;
        assert!(options(&job).is_empty());
    }

    #[test]
    fn fewer_cpus_cost_the_job_no_speed_memory_or_processes() {
        let job = completed(12_000, 1.0, 5000.0);
        assert_eq!(options(&job), ["--mem 16384M", "-c 2"]);
        let changes: [fn(&mut Report); 3] = [
            |job| job.usage.busy_cpus_peak = Some(7.5),
            |job| job.usage.pids_peak = job.requested.pids / 2,
            |job| job.queue.ntasks = Some(8),
        ];
        for change in changes {
            let mut changed = job.clone();
            change(&mut changed);
            assert!(advice(&changed).is_empty(), "{:?}", advice(&changed));
        }
    }

    #[test]
    fn a_run_that_shows_too_little_gets_no_advice() {
        let mut resumed = completed(100, 1.0, 600.0);
        resumed.attempt = 2;
        let mut unsampled = completed(0, 0.0, 0.0);
        unsampled.usage = Usage::default();
        assert!(advice(&resumed).is_empty() && advice(&unsampled).is_empty());
    }

    #[test]
    fn a_stalled_job_is_told_to_ask_for_memory_and_not_time() {
        let mut job = completed(100, 0.1, 7200.0);
        job.usage.memory_refault_bytes = Some(1 << 40);
        for stalled in [Some(6000.0), None] {
            job.usage.memory_stall_seconds = stalled;
            assert_eq!(options(&job), ["--mem 32G"]);
            let timed_out = Report { verdict: Verdict::ended(Cause::TimeLimit, ""), ..job.clone() };
            assert_eq!(options(&timed_out), ["--mem 32G"]);
        }
    }

    #[test]
    fn no_option_is_advised_that_would_not_help() {
        let mut job = completed(100, 0.1, 60.0);
        job.usage.scratch_memory_peak_bytes = job.requested.memory_bytes;
        for cause in [Cause::MemoryLimit, Cause::ScratchLimit] {
            job.verdict = Verdict::ended(cause, "");
            assert_eq!(options(&job), ["--mem 32G"]);
        }
        job.requested.assigned = true;
        for cause in [Cause::ProcessLimit, Cause::GpuMemoryLimit, Cause::ScratchLimit] {
            job.verdict = Verdict::ended(cause, "");
            assert!(advice(&job).is_empty());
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
