//! Derives a step's final state and reason from its failures and exit status.

use crate::fence::{Breach, OomKill, Process};
use crate::launch::LaunchError;
use jobfence_sys::Exit;
use jobfence_types::{Bytes, Cause, Request, Signal, Span, State, Usage, Verdict};

/// An event that decides a step's verdict, whatever its exit status. The first failure wins:
/// a job that loses a worker to its memory limit and then hangs did not die of its time limit.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Oom(OomKill),
    Breach(Breach),
    TimeLimit(Span),
    Cancel(String),
    Launch(LaunchError),
    Fault(String),
    Gpu(String),
    Prolog(String),
    /// The step hit its own memory limit, which is below the job's.
    StepMemory(Option<Process>, Bytes),
    /// Ended on purpose, by a controller or by the supervisor's idle or disk check.
    Ordered(Cause, String),
}

pub struct Facts<'a> {
    pub name: &'a str,
    pub failure: Option<&'a Failure>,
    pub exit: Option<Exit>,
    /// The last interrupt signal that the step's client reported.
    pub interrupt: Option<Signal>,
    /// The grace period, if it expired and SIGKILL was sent.
    pub expired_grace: Option<Span>,
    pub request: &'a Request,
    pub usage: &'a Usage,
    /// The size of the job's share or slices.
    pub gpu_limit: Option<Bytes>,
}

pub fn judge(facts: &Facts) -> Verdict {
    let (exit_code, signal) = match facts.exit {
        Some(Exit::Code(code)) => (Some(code), None),
        Some(Exit::Signal(signal)) => (None, Some(signal)),
        None => (None, None),
    };
    let (cause, reason) =
        facts.failure.map_or_else(|| own_ending(facts), |failure| explain(failure, facts));
    let mut verdict = Verdict { exit_code, signal, ..Verdict::ended(cause, reason) };
    if cause == Cause::Exit && exit_code == Some(0) {
        verdict.state = State::Completed;
    } else if matches!(cause, Cause::Exit | Cause::Signal | Cause::TimeLimit) {
        for hindrance in facts.usage.hindrances(facts.request) {
            verdict.reason += &format!("; {hindrance}");
        }
    }
    Verdict { reason: shorten(verdict.reason), ..verdict }
}

fn own_ending(facts: &Facts) -> (Cause, String) {
    let name = facts.name;
    let (cause, exit) = match facts.exit {
        Some(Exit::Signal(signal)) if facts.interrupt == Some(signal) => {
            return (Cause::Interrupt, format!("{name} was interrupted by its user with {signal}"));
        }
        Some(exit @ Exit::Signal(_)) => (Cause::Signal, exit),
        Some(exit @ Exit::Code(_)) => (Cause::Exit, exit),
        None => return (Cause::NodeFault, format!("the launch of {name} was cut short")),
    };
    // Mention the GPU peak: an allocation refused by MPS, the driver or a slice shows only as the program's failure.
    let on_gpu = facts.gpu_limit.zip(facts.usage.gpu.as_ref()).filter(|_| exit != Exit::Code(0));
    let on_gpu = on_gpu.map(|(limit, gpu)| match gpu.memory_peak_bytes {
        // A refusal can end the program before the first reading.
        Bytes(0) => format!(" (no GPU memory was seen in use, of the job's {limit} limit)"),
        peak => format!(" (GPU memory peaked at {peak} of the job's {limit} limit)"),
    });
    let ending = format!("{name} {exit}{}", on_gpu.unwrap_or_default());
    let (request, usage) = (facts.request, facts.usage);
    let (limit_cause, limit) = if usage.pids_limit_hit {
        (
            Cause::ProcessLimit,
            format!("the job hit its limit of {} processes and threads", request.pids),
        )
    } else if !usage.scratch_limit_hit {
        return (cause, ending);
    } else if request.tmp_bytes.0 > 0 && usage.scratch_disk_peak_bytes.0 > 0 {
        (Cause::ScratchLimit, format!("the job filled its {} of scratch space", request.tmp_bytes))
    } else {
        (
            Cause::ScratchLimit,
            format!("the job filled its /dev/shm, which is its {} of memory", request.memory_bytes),
        )
    };
    match exit {
        Exit::Code(0) => (cause, format!("{ending}, though {limit}")),
        _ => (limit_cause, format!("{ending} after {limit}")),
    }
}

/// Describes any large part of the peak that no process's own size would show, such as tmpfs files.
fn makeup(usage: &Usage, peak: Bytes) -> String {
    let (scratch, shared) = (usage.scratch_memory_peak_bytes, usage.shared_peak_bytes);
    if scratch.0 > peak.0 / 4 {
        format!(", {scratch} of it scratch files in /dev/shm")
    } else if shared.0 > peak.0 / 2 {
        format!(", {shared} of it shared memory or tmpfs files")
    } else {
        kernel_makeup(usage, peak)
    }
}

fn kernel_makeup(usage: &Usage, peak: Bytes) -> String {
    let kinds = [
        (usage.kernel_peak_bytes, "kernel memory, as for tmpfs files, pipes or page tables"),
        (usage.socket_peak_bytes, "socket buffers"),
        (usage.huge_pages_peak_bytes, "huge pages"),
    ];
    let measured =
        kinds.into_iter().filter_map(|(bytes, kind)| Some((Bytes(bytes?).min(peak), kind)));
    let large = measured.filter(|(bytes, _)| bytes.0 > peak.0 / 4);
    large.map(|(bytes, kind)| format!(", {bytes} of it {kind}")).collect()
}

pub fn explain(failure: &Failure, facts: &Facts) -> (Cause, String) {
    let (limit, peak) = (facts.request.memory_bytes, facts.usage.memory_peak_bytes);
    let killed = facts
        .expired_grace
        .map(|grace| format!(", and was killed {grace} after SIGTERM"))
        .unwrap_or_default();
    match failure {
        Failure::Oom(OomKill { victim, at_job_limit }) => {
            let victim = named(victim);
            if !at_job_limit {
                let within = format!("the job was within its {limit} limit (peak {peak})");
                return (
                    Cause::NodeMemory,
                    format!("{victim} was killed because the node ran out of memory; {within}"),
                );
            }
            let detail = makeup(facts.usage, peak);
            (
                Cause::MemoryLimit,
                format!(
                    "{victim} was killed at the job's {limit} memory limit (peak {peak}{detail})"
                ),
            )
        }
        Failure::Breach(Breach::Memory { largest, held }) => (
            Cause::MemoryLimit,
            format!(
                "{largest} was killed when the job passed its {limit} memory limit (peak {held}{})",
                makeup(facts.usage, *held)
            ),
        ),
        Failure::Breach(Breach::GpuMemory { largest, held, limit }) => (
            Cause::GpuMemoryLimit,
            format!(
                "{largest} was killed when the job held {held} of GPU memory, over its {limit} limit"
            ),
        ),
        Failure::Breach(Breach::Pids { count }) => {
            let limit = facts.request.pids;
            (
                Cause::ProcessLimit,
                format!(
                    "the job was killed with {count} processes and threads, over its limit of {limit}"
                ),
            )
        }
        Failure::TimeLimit(limit) => {
            (Cause::TimeLimit, format!("the job reached its {limit} time limit{killed}"))
        }
        Failure::StepMemory(victim, limit) => (
            Cause::MemoryLimit,
            format!("{} was killed at the step's {limit} memory limit", named(victim)),
        ),
        Failure::Ordered(cause, reason) => (*cause, format!("{reason}{killed}")),
        Failure::Gpu(reason) => (Cause::GpuFault, reason.clone()),
        Failure::Prolog(reason) => (Cause::Prolog, reason.clone()),
        Failure::Cancel(reason) => (Cause::Cancel, format!("{reason}{killed}")),
        Failure::Launch(LaunchError { reason, user_code: Some(_) }) => {
            (Cause::Launch, reason.clone())
        }
        Failure::Launch(LaunchError { reason, .. }) | Failure::Fault(reason) => {
            (Cause::NodeFault, reason.clone())
        }
    }
}

fn named(victim: &Option<Process>) -> String {
    victim.as_ref().map_or("a process".to_owned(), ToString::to_string)
}

/// Cuts the middle out of a long reason: a path in it can be long, and the cause comes after the path.
pub fn shorten(reason: String) -> String {
    const KEPT_AT_EACH_END: usize = 200;
    let characters: Vec<char> = reason.chars().collect();
    match characters.len().checked_sub(KEPT_AT_EACH_END).filter(|tail| *tail > KEPT_AT_EACH_END) {
        Some(tail) => {
            characters[..KEPT_AT_EACH_END].iter().chain(&['…']).chain(&characters[tail..]).collect()
        }
        None => reason,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use jobfence_types::Report;
    use proptest::prelude::*;

    fn verdict(failure: Option<Failure>, exit: Exit, pids_limit_hit: bool) -> Verdict {
        let Report { requested, usage, .. } = Report::sample();
        judge(&Facts {
            name: "python",
            failure: failure.as_ref(),
            exit: Some(exit),
            interrupt: Some(Signal(libc::SIGINT)),
            expired_grace: None,
            request: &requested,
            usage: &Usage { pids_limit_hit, ..usage },
            gpu_limit: None,
        })
    }

    fn exits() -> impl Strategy<Value = Exit> {
        prop_oneof![
            Just(Exit::Code(0)),
            any::<u8>().prop_map(Exit::Code),
            (1..65).prop_map(|n| Exit::Signal(Signal(n)))
        ]
    }

    #[test]
    fn the_nodes_shortage_is_not_the_jobs() {
        let kill = |at_job_limit| {
            verdict(
                Some(Failure::Oom(OomKill { victim: None, at_job_limit })),
                Exit::Code(0),
                false,
            )
        };
        assert_eq!(
            kill(true).reason,
            "a process was killed at the job's 64 MiB memory limit (peak 64 MiB)"
        );
        assert_eq!(
            (kill(false).state, kill(false).cause),
            (State::NodeFail, Some(Cause::NodeMemory))
        );
    }

    #[test]
    fn a_long_reason_keeps_its_cause() {
        let reason = shorten(format!("cannot open {}: denied", "é".repeat(4000)));
        assert!(reason.chars().count() == 401 && reason.ends_with(": denied"));
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn no_exit_status_hides_failure(exit in exits(), hit: bool) {
            let cases = [
                (Failure::Oom(OomKill { victim: None, at_job_limit: true }), State::OutOfMemory),
                (Failure::TimeLimit(Span::seconds(1)), State::Timeout),
                (Failure::Cancel("cancelled".into()), State::Cancelled),
                (Failure::Fault("broken".into()), State::NodeFail),
            ];
            for (failure, state) in cases {
                prop_assert_eq!(verdict(Some(failure), exit, hit).state, state);
            }
        }

        #[test]
        fn no_exit_status_invents_failure(exit in exits(), hit: bool) {
            let expected = match exit {
                Exit::Code(0) => State::Completed,
                Exit::Signal(Signal(libc::SIGINT)) => State::Cancelled,
                _ => State::Failed,
            };
            prop_assert_eq!(verdict(None, exit, hit).state, expected);
        }
    }
}
