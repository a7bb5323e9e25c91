//! Converts a step's usage to the form that `sacct` and `sstat` show.

use super::agent::Agent;
use super::lock::lock;
use super::records::{Run, Step};
use jobfence_slurm_proto::wire::{Accounting, Figures, Resource};
use jobfence_types::{Report, Spread, TasksReport};

const UNMEASURED: u64 = u64::MAX;

/// The extern step's usage, which is that of the job's ssh logins.
pub fn logins(job: &Report) -> TasksReport {
    job.logins.as_deref().cloned().unwrap_or(TasksReport { count: 1, ..TasksReport::default() })
}

impl Agent {
    /// `step` is `None` for the extern step.
    pub fn accounting(&self, tasks: &TasksReport, run: &Run, step: Option<&Step>) -> Accounting {
        let began = step.map_or(run.energy, |step| step.energy);
        let joules = began.and_then(|mark| self.energy.joules_since(mark));
        let srun = step.and_then(|step| step.srun.as_ref());
        let node =
            srun.map_or(if step.is_some() { 0 } else { run.position }, |srun| srun.node_index);
        let ranks = srun.map_or(&[][..], |srun| &srun.ranks);
        record(tasks, (node, ranks), joules, &lock(&self.registrar.resources))
    }
}

/// A figure of the whole step, which goes to its first task.
fn of_step(figure: u64) -> Spread {
    Spread { least: figure, most: figure, total: figure, ..Spread::default() }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn record(
    tasks: &TasksReport,
    (node, ranks): (u32, &[u32]),
    joules: Option<u64>,
    resources: &[Resource],
) -> Accounting {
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
        let node = |_: &Spread| node.into();
        let rank = |task: u32| ranks.get(task as usize).map_or(0, |rank| u64::from(*rank));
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
    // Slurm counts what system calls moved. A supervisor from an earlier release measures only the disks' part.
    let larger = |calls: Spread, disks: Spread| if calls.total == 0 { disks } else { calls };
    let gres = |name: &str| {
        Some(
            resources
                .iter()
                .find(|it| it.kind.bytes() == b"gres" && it.name.bytes() == name.as_bytes())?
                .id,
        )
    };
    let whole = [
        Some(Resource::ENERGY).zip(joules),
        gres("gpumem").zip(tasks.gpu_memory_peak_bytes),
        gres("gpuutil").zip(tasks.gpu_utilization.map(|part| (part * 100.0).round() as u64)),
    ];
    let mut inward = vec![
        (Resource::CPU, milliseconds),
        (Resource::MEMORY, tasks.memory_peak_bytes),
        (Resource::DISK, larger(tasks.syscall_read_bytes, tasks.io_read_bytes)),
        (Resource::VIRTUAL_MEMORY, tasks.virtual_peak_bytes),
        (Resource::PAGE_FAULTS, tasks.major_faults),
    ];
    inward.extend(whole.into_iter().flatten().map(|(id, figure)| (id, of_step(figure))));
    let fraction = |microseconds: u64| u32::try_from(microseconds % 1_000_000).unwrap_or(0);
    Accounting {
        user_seconds: tasks.user_microseconds / 1_000_000,
        user_microseconds: fraction(tasks.user_microseconds),
        system_seconds: tasks.system_microseconds / 1_000_000,
        system_microseconds: fraction(tasks.system_microseconds),
        energy: joules.unwrap_or(0),
        inward: figures(&inward),
        outward: figures(&[(
            Resource::DISK,
            larger(tasks.syscall_write_bytes, tasks.io_write_bytes),
        )]),
        ..Accounting::for_resources(resources.to_vec())
    }
}
