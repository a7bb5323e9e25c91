//! Divides a step's CPUs and GPUs among its tasks on this node.

use anyhow::{Context, bail, ensure};

use super::topology::{Topology, union};
use jobfence_slurm_proto::wire::numbers::{bind, distribution};
use jobfence_types::CpuSet;

pub struct CpuBinding<'a> {
    pub flags: u16,
    /// The list of a `map_*` or `mask_*` binding.
    pub list: &'a str,
    pub cpus_per_task: usize,
    pub distribution: u32,
}

impl CpuBinding<'_> {
    /// The binding type to use. If none is requested, tasks are bound only if they fill the step's CPUs exactly.
    pub fn kind(&self, topology: &Topology, step: &CpuSet, tasks: usize) -> u16 {
        let asked = [
            bind::NOTHING,
            bind::MAP,
            bind::MASKS,
            bind::NUMA_MAP,
            bind::NUMA_MASKS,
            bind::NUMA_RANK,
            bind::THREADS,
            bind::CORES,
            bind::SOCKETS,
            bind::NUMA_NODES,
        ];
        let touched = |units: &[CpuSet]| units.iter().filter(|unit| unit.overlaps(step)).count();
        let exact = [
            (step.count() as usize, bind::THREADS),
            (touched(&topology.cores), bind::CORES),
            (touched(&topology.sockets), bind::SOCKETS),
        ];
        let fitting = exact
            .into_iter()
            .find(|(count, _)| *count == tasks * self.cpus_per_task)
            .map(|(_, kind)| kind);
        asked.into_iter().find(|flag| self.flags & flag != 0).or(fitting).unwrap_or(bind::NOTHING)
    }

    pub fn divide(
        &self,
        topology: &Topology,
        step: &CpuSet,
        tasks: usize,
    ) -> anyhow::Result<Vec<CpuSet>> {
        let kind = self.kind(topology, step, tasks);
        let limit = topology.threads().max().unwrap_or(0);
        let entries = |list, are_masks| entries(list, are_masks, limit);
        let numa = |nodes: CpuSet| {
            union(nodes.iter().filter_map(|node| topology.numa_nodes.get(usize::from(node))))
        };
        let choices: Vec<CpuSet> = match kind {
            bind::NOTHING => vec![step.clone()],
            bind::MAP | bind::MASKS => entries(self.list, kind == bind::MASKS)?,
            bind::NUMA_MAP | bind::NUMA_MASKS => {
                entries(self.list, kind == bind::NUMA_MASKS)?.into_iter().map(numa).collect()
            }
            bind::NUMA_RANK => {
                topology.numa_nodes.iter().filter(|node| node.overlaps(step)).cloned().collect()
            }
            _ => self.in_blocks(kind, topology, step, tasks),
        };
        let within = |choice: &CpuSet| {
            ensure!(
                choice.overlaps(step),
                "--cpu-bind names CPUs {choice}, but the step has {step} on this node"
            );
            Ok(choice.within(step))
        };
        choices.iter().cycle().take(tasks).map(within).collect()
    }

    /// Gives each task the next CPUs in order, widened to whole cores, sockets or NUMA nodes according to `kind`.
    fn in_blocks(
        &self,
        kind: u16,
        topology: &Topology,
        step: &CpuSet,
        tasks: usize,
    ) -> Vec<CpuSet> {
        let cores: Vec<CpuSet> = topology
            .cores
            .iter()
            .map(|core| core.within(step))
            .filter(|core| !core.is_empty())
            .collect();
        let has_core_each = kind != bind::THREADS && cores.len() >= tasks * self.cpus_per_task;
        let threads_taken = if has_core_each || self.flags & bind::ONE_THREAD_PER_CORE != 0 {
            1
        } else {
            usize::MAX
        };
        let of_socket = |socket: &CpuSet| {
            let own = cores.iter().filter(|core| core.overlaps(socket));
            let threads: Vec<Vec<u16>> =
                own.map(|core| core.iter().take(threads_taken).collect()).collect();
            self.distribute(&threads, distribution::CORES_SHIFT)
        };
        let sockets: Vec<Vec<u16>> = topology.sockets.iter().map(of_socket).collect();
        let order = self.distribute(&sockets, distribution::SOCKETS_SHIFT);
        let units = match kind {
            bind::CORES if self.flags & bind::ONE_THREAD_PER_CORE == 0 => &topology.cores[..],
            bind::SOCKETS => &topology.sockets,
            bind::NUMA_NODES => &topology.numa_nodes,
            _ => &[],
        };
        let block = |task: usize| {
            let first = (task * self.cpus_per_task).checked_rem(order.len()).unwrap_or(0);
            let own: CpuSet = order
                .iter()
                .cycle()
                .skip(first)
                .take(self.cpus_per_task.min(order.len()))
                .copied()
                .collect();
            union(units.iter().filter(|unit| unit.overlaps(&own)).chain([&own]))
        };
        (0..tasks).map(block).collect()
    }

    /// Puts the CPUs of several sockets or cores in the order in which tasks take them.
    fn distribute(&self, units: &[Vec<u16>], shift: u32) -> Vec<u16> {
        let per_turn = match self.distribution >> shift & 0xf {
            distribution::CYCLIC => self.cpus_per_task.max(1),
            distribution::FULLY_CYCLIC => 1,
            _ => return units.concat(),
        };
        let mut turns: Vec<_> =
            units.iter().flat_map(|unit| unit.chunks(per_turn).enumerate()).collect();
        // Chunks too small for a task go last, so that no other task straddles two sockets or cores.
        turns.sort_by_key(|(turn, cpus)| (cpus.len() < per_turn, *turn));
        turns.into_iter().flat_map(|(_, cpus)| cpus).copied().collect()
    }
}

/// Reads `1,3*2` or, as masks, `0x3,c*2`. Each entry becomes a set of numbers.
/// A mask's bits above `highest` are dropped.
pub fn entries(list: &str, are_masks: bool, highest: u16) -> anyhow::Result<Vec<CpuSet>> {
    const MAX_ENTRIES: usize = 4096;
    let mut all = Vec::new();
    for entry in list.split(',').take(MAX_ENTRIES) {
        let (value, times) = entry.split_once('*').unwrap_or((entry, "1"));
        let hexadecimal = value.strip_prefix("0x").or(value.strip_prefix("0X"));
        let numbers = match (are_masks, hexadecimal) {
            (true, digits) => from_mask(digits.unwrap_or(value), highest),
            (false, Some(digits)) => {
                u16::from_str_radix(digits, 16).ok().map(|number| [number].into_iter().collect())
            }
            (false, None) => value.parse().ok().map(|number: u16| [number].into_iter().collect()),
        };
        let (numbers, times) = numbers
            .zip(times.parse::<usize>().ok().filter(|times| *times > 0))
            .context("a binding's map or mask is not a list of numbers")?;
        all.extend(std::iter::repeat_n(numbers, times.min(MAX_ENTRIES.saturating_sub(all.len()))));
    }
    Ok(all)
}

fn from_mask(digits: &str, highest: u16) -> Option<CpuSet> {
    let mut numbers = Vec::new();
    for (digit, first) in digits.chars().rev().zip((0..=highest).step_by(4)) {
        let value = digit.to_digit(16)?;
        numbers.extend((0..4).filter(|bit| value >> bit & 1 == 1).map(|bit| first + bit));
    }
    Some(numbers.into_iter().collect())
}

pub fn to_mask(cpus: &CpuSet) -> String {
    let mut digits = vec![0u32; usize::from(cpus.iter().last().unwrap_or(0) / 4) + 1];
    cpus.iter().for_each(|cpu| digits[usize::from(cpu / 4)] |= 1 << (cpu % 4));
    digits.iter().rev().fold("0x".to_owned(), |mask, digit| format!("{mask}{digit:X}"))
}

/// Each task's GPUs, as indices into the step's. `near` is each GPU's CPU affinity, and `cpus` each task's CPUs.
pub fn divide_gpus(
    binding: &str,
    near: &[CpuSet],
    cpus: &[CpuSet],
) -> anyhow::Result<Vec<Vec<usize>>> {
    let rule = binding
        .split('+')
        .find_map(|part| part.strip_prefix("gres/gpu:"))
        .filter(|_| !near.is_empty())
        .unwrap_or("none");
    let rule = rule.trim_start_matches("verbose").trim_start_matches(',');
    let (name, argument) = rule.split_once(':').unwrap_or((rule, "1"));
    let count = || {
        argument
            .parse::<std::num::NonZeroU16>()
            .map(|count| usize::from(count.get()))
            .context("--gpu-bind needs a count")
    };
    let all = 0..near.len();
    let listed = if ["map_gpu", "mask_gpu"].contains(&name) {
        entries(argument, name == "mask_gpu", u8::MAX.into())?
    } else {
        Vec::new()
    };
    let of_task = |(task, cpus): (usize, &CpuSet)| {
        let own: Vec<usize> = match name {
            "none" | "" => all.clone().collect(),
            "per_task" => {
                let each = count()?;
                (0..each.min(near.len())).map(|nth| (task * each + nth) % near.len()).collect()
            }
            "single" => vec![task / count()? % near.len()],
            "closest" => {
                Some(all.clone().filter(|gpu| near[*gpu].overlaps(cpus)).collect::<Vec<_>>())
                    .filter(|closest| !closest.is_empty())
                    .unwrap_or_else(|| all.clone().collect())
            }
            "map_gpu" | "mask_gpu" => listed
                .iter()
                .cycle()
                .nth(task)
                .into_iter()
                .flat_map(CpuSet::iter)
                .map(usize::from)
                .collect(),
            _ => bail!("--gpu-bind={name} is not supported"),
        };
        ensure!(
            own.iter().all(|gpu| all.contains(gpu)),
            "--gpu-bind names a GPU beyond the {} that the step has on this node",
            near.len()
        );
        Ok(own)
    };
    cpus.iter().enumerate().map(of_task).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn divide(
        flags: u16,
        list: &str,
        step: &str,
        tasks: usize,
        cpus_per_task: usize,
    ) -> anyhow::Result<Vec<CpuSet>> {
        CpuBinding { flags, list, cpus_per_task, distribution: 0 }.divide(
            &Topology::sample(),
            &step.parse().unwrap(),
            tasks,
        )
    }

    #[test]
    fn cpus_are_divided_as_asked() {
        let cases = [
            (0, "", 4, 2, "0,4 2,6 1,5 3,7"),
            (0, "", 4, 1, "0,4 2,6 1,5 3,7"),
            (0, "", 3, 1, "0-7 0-7 0-7"),
            (bind::THREADS, "", 3, 1, "0 4 2"),
            (bind::CORES, "", 2, 1, "0,4 2,6"),
            (bind::CORES | bind::ONE_THREAD_PER_CORE, "", 2, 2, "0,2 1,3"),
            (bind::SOCKETS, "", 2, 4, "0,2,4,6 1,3,5,7"),
            (bind::MAP, "3,0x5*2", 4, 1, "3 5 5 3"),
            (bind::MASKS, "0x3,F0", 2, 1, "0-1 4-7"),
            (bind::NUMA_MAP, "1", 1, 1, "1,3,5,7"),
        ];
        for (flags, list, tasks, each, expected) in cases {
            let sets: Vec<String> = divide(flags, list, "0-7", tasks, each)
                .unwrap()
                .iter()
                .map(CpuSet::to_string)
                .collect();
            assert_eq!(sets.join(" "), expected, "{flags:#x}");
        }
        assert!(divide(bind::MAP, "1", "0,4", 1, 1).is_err());
        assert_eq!(to_mask(&"0,4-7".parse().unwrap()), "0xF1");
    }

    #[test]
    fn tasks_are_distributed_over_sockets_and_cores_as_asked() {
        // The sockets are 0,4 2,6 and 1,5 3,7.
        let cases = [
            ("block:block", 0x22, 1, "0 4 2 6 1 5 3 7"),
            ("block:cyclic", 0x12, 1, "0 1 4 5 2 3 6 7"),
            ("block:cyclic", 0x12, 2, "0,4 1,5 2,6 3,7"),
            ("block:cyclic", 0x12, 3, "0,2,4 1,3,5"),
            ("block:fcyclic", 0x32, 2, "0-1 4-5 2-3 6-7"),
            ("block:block:cyclic", 0x122, 1, "0 2 4 6 1 3 5 7"),
            ("block:cyclic:fcyclic", 0x312, 2, "0,2 1,3 4,6 5,7"),
        ];
        for (name, distribution, cpus_per_task, expected) in cases {
            let binding =
                CpuBinding { flags: bind::THREADS, list: "", cpus_per_task, distribution };
            let sets = binding.divide(&Topology::sample(), &(0..8).collect(), 8 / cpus_per_task);
            let sets: Vec<String> = sets.unwrap().iter().map(CpuSet::to_string).collect();
            assert_eq!(sets.join(" "), expected, "{name}");
        }
    }

    #[test]
    fn gpus_are_divided_as_asked() {
        let sets = |lists: &[&str]| {
            lists.iter().map(|list| list.parse().unwrap()).collect::<Vec<CpuSet>>()
        };
        let gpus = |rule| {
            format!(
                "{:?}",
                divide_gpus(rule, &sets(&["0", "0", "1", "1"]), &sets(&["1", "0"])).ok()
            )
        };
        assert_eq!(gpus("gres/gpu:verbose,per_task:2"), "Some([[0, 1], [2, 3]])");
        assert_eq!(gpus("gres/nic:closest+gres/gpu:closest"), "Some([[2, 3], [0, 1]])");
        assert_eq!(
            [gpus("gres/gpu:single:2"), gpus("gres/gpu:mask_gpu:0x9,2")],
            ["Some([[0], [0]])", "Some([[0, 3], [1]])"]
        );
        assert_eq!([gpus("gres/gpu:map_gpu:4"), gpus("gres/gpu:per_task:0")], ["None", "None"]);
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn every_task_gets_some_of_the_steps_cpus(flags: u16, list in "[0-9x,*a]{0,9}", mask in 1u8.., tasks in 1usize..20, each in 1usize..9) {
            let step = from_mask(&format!("{mask:x}"), 7).unwrap();
            if let Ok(sets) = divide(flags, &list, &step.to_string(), tasks, each) {
                prop_assert!(sets.len() == tasks && sets.iter().all(|set| !set.is_empty() && set.is_subset(&step)));
            }
        }
    }
}
