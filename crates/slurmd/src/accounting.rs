//! Converts a step's exit status and usage to the forms that `sacct` and `sstat` show.

use super::records::Step;
use jobfence_slurm_proto::wire::numbers::code;
use jobfence_slurm_proto::wire::{Accounting, Figures, Resource};
use jobfence_types::{Cause, Spread, State, TasksReport, Verdict};

const UNMEASURED: u64 = u64::MAX;

pub fn wait_status(verdict: &Verdict) -> u32 {
    match (verdict.state, verdict.signal, verdict.exit_code) {
        (State::OutOfMemory, ..) => code::OUT_OF_MEMORY,
        (_, Some(signal), _) => signal.0.cast_unsigned(),
        (_, _, Some(exit_code)) => u32::from(exit_code) << 8,
        (State::Completed, ..) => 0,
        // The launch failed, so no task ran. Report exit code 1.
        _ if verdict.cause == Some(Cause::Launch) => 1 << 8,
        _ => libc::SIGKILL.cast_unsigned(),
    }
}

pub fn record(tasks: &TasksReport, step: &Step, resources: &[Resource]) -> Accounting {
    let cpu = tasks.cpu_microseconds;
    let milliseconds =
        Spread { least: cpu.least / 1000, most: cpu.most / 1000, total: cpu.total / 1000, ..cpu };
    let figures = |measured: &[(u32, Spread)]| {
        let column = |figure: &dyn Fn(&Spread) -> u64| {
            let of_id = |Resource { id, .. }: &Resource| {
                measured
                    .iter()
                    .find(|(known, _)| known == id)
                    .map_or(UNMEASURED, |(_, spread)| figure(spread))
            };
            resources.iter().map(of_id).collect()
        };
        let node = |_: &Spread| step.srun.as_ref().map_or(0, |srun| srun.node_index.into());
        let rank = |task: u32| {
            step.srun
                .as_ref()
                .and_then(|srun| srun.ranks.get(task as usize))
                .map_or(0, |rank| u64::from(*rank))
        };
        Figures {
            most: column(&|spread| spread.most),
            most_node: column(&node),
            most_task: column(&|spread| rank(spread.most_task)),
            least: column(&|spread| spread.least),
            least_node: column(&node),
            least_task: column(&|spread| rank(spread.least_task)),
            total: column(&|spread| spread.total),
        }
    };
    let fraction = |microseconds: u64| u32::try_from(microseconds % 1_000_000).unwrap_or(0);
    Accounting {
        user_seconds: tasks.user_microseconds / 1_000_000,
        user_microseconds: fraction(tasks.user_microseconds),
        system_seconds: tasks.system_microseconds / 1_000_000,
        system_microseconds: fraction(tasks.system_microseconds),
        inward: figures(&[
            (Resource::CPU, milliseconds),
            (Resource::MEMORY, tasks.memory_peak_bytes),
            (Resource::DISK, tasks.io_read_bytes),
        ]),
        outward: figures(&[(Resource::DISK, tasks.io_write_bytes)]),
        ..Accounting::for_resources(resources.to_vec())
    }
}
