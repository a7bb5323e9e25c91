//! Converts a verdict to the wait status that srun and slurmctld expect.

use jobfence_slurm_proto::wire::numbers::code;
use jobfence_types::{Cause, State, Verdict};

pub fn wait_status(verdict: &Verdict) -> u32 {
    match (verdict.state, verdict.signal, verdict.exit_code) {
        (State::OutOfMemory, ..) => code::OUT_OF_MEMORY,
        (_, Some(signal), _) => signal.0.cast_unsigned(),
        // No task ran, or a plugin failed after it. Report exit code 1.
        (_, _, None | Some(0)) if verdict.cause == Some(Cause::Launch) => 1 << 8,
        (_, _, Some(exit_code)) => u32::from(exit_code) << 8,
        (State::Completed, ..) => 0,
        _ => libc::SIGKILL.cast_unsigned(),
    }
}
