//! Chooses free cores and GPUs for a job, by NUMA and NVLink topology.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jobfence_runtime::fence::Core;
use jobfence_types::{CpuSet, Gpu};

/// Chooses GPUs that are joined by NVLink or, failing that, are local to the same CPUs. Prefers groups with `cpus`
/// free local CPUs, and then the smallest group that is large enough. The result is in PCI order, as CUDA
/// numbers them.
pub fn choose_gpus(free: &[&Gpu], count: u32, free_cpus: &CpuSet, cpus: u32) -> Option<Vec<Gpu>> {
    let count = count as usize;
    let mut groups: BTreeMap<&CpuSet, Vec<&Gpu>> = BTreeMap::new();
    for gpu in free {
        groups.entry(&gpu.near_cpus).or_default().push(gpu);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(near, gpus)| {
        (gpus.len() < count, near.within(free_cpus).count() < cpus, gpus.len().abs_diff(count))
    });
    let ranked: Vec<&Gpu> = groups.into_iter().flat_map(|(_, gpus)| gpus).collect();
    let links = |some: &[&Gpu], others: &[&Gpu]| -> usize {
        some.iter().flat_map(|gpu| others.iter().map(|other| gpu.links_to(other))).sum()
    };
    // Maximize links within the set, then minimize links to other free GPUs, which keeps linked pairs for other jobs.
    let choices = ranked.iter().map(|first| best_linked(first, &ranked, count));
    let mut chosen = choices
        .min_by_key(|choice| (Reverse(links(choice, choice)), links(choice, &ranked)))
        .filter(|choice| choice.len() == count)?;
    chosen.sort_by_key(|gpu| &gpu.pci_address);
    Some(chosen.into_iter().cloned().collect())
}

/// Greedy search from `first`: keeps adding the card with most links to those chosen. Ties go by `ranked` order.
fn best_linked<'a>(first: &'a Gpu, ranked: &[&'a Gpu], count: usize) -> Vec<&'a Gpu> {
    let mut chosen = vec![first];
    while chosen.len() < count {
        let others = ranked.iter().filter(|gpu| !chosen.contains(gpu));
        let links = |gpu: &Gpu| chosen.iter().map(|own| own.links_to(gpu)).sum::<usize>();
        let Some(next) = others.min_by_key(|gpu| Reverse(links(gpu))) else { break };
        chosen.push(next);
    }
    chosen
}

/// Like `place`, near the GPUs if enough cores are free there.
pub fn place_near(free: &[&Core], count: u32, gpus: &[Gpu]) -> Option<CpuSet> {
    let is_near = |core: &&Core| gpus.iter().any(|gpu| gpu.near_cpus.overlaps(&core.cpus));
    place(&free.iter().copied().filter(is_near).collect::<Vec<_>>(), count)
        .or_else(|| place(free, count))
}

/// Whole cores with at least `count` CPUs, on as few NUMA nodes as can hold them. Among nodes
/// that fit, the fullest is taken, which keeps the emptier ones for larger jobs.
fn place(free: &[&Core], count: u32) -> Option<CpuSet> {
    let mut nodes: BTreeMap<u32, Vec<&Core>> = BTreeMap::new();
    for core in free {
        nodes.entry(core.numa_node).or_default().push(core);
    }
    let size = |cores: &[&Core]| cores.iter().map(|core| core.cpus.count()).sum::<u32>();
    let mut chosen = CpuSet::default();
    while chosen.count() < count {
        let missing = count - chosen.count();
        let fitting = nodes
            .iter()
            .filter(|(_, cores)| size(cores) >= missing)
            .min_by_key(|(_, cores)| size(cores));
        let next = *fitting.or_else(|| nodes.iter().max_by_key(|(_, cores)| size(cores)))?.0;
        for core in nodes.remove(&next)? {
            if chosen.count() < count {
                chosen.add(&core.cpus);
            }
        }
    }
    Some(chosen)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeSet;

    /// Up to 12 cores of one or two threads, on up to four NUMA nodes.
    pub fn machines() -> impl Strategy<Value = Vec<Core>> {
        prop::collection::vec((0u32..4, any::<bool>()), 1..12).prop_map(|cores| {
            let core = |(first, (numa_node, smt))| Core {
                cpus: [first, if smt { first + 100 } else { first }].into_iter().collect(),
                numa_node,
            };
            (0..).zip(cores).map(core).collect()
        })
    }

    #[test]
    fn gpus_come_from_one_side_that_has_cores_free() {
        let gpus = [(0, "0-1"), (1, "2-3"), (2, "2-3")]
            .map(|(minor, near)| Gpu::sample(minor, "A30", near));
        let minors = |count, free: &str| {
            let chosen = choose_gpus(&gpus.each_ref(), count, &free.parse().unwrap(), 1)?;
            Some(chosen.iter().map(|gpu| gpu.minor).collect::<Vec<_>>())
        };
        assert_eq!(
            [minors(1, "0-3"), minors(1, "3"), minors(2, "0")],
            [Some(vec![0]), Some(vec![1]), Some(vec![1, 2])]
        );
        assert_eq!([minors(3, "0"), minors(4, "0")], [Some(vec![0, 1, 2]), None]);
    }

    #[test]
    fn a_pair_is_a_bridged_one_and_a_single_card_breaks_none() {
        let mut gpus = [0, 1, 2, 3].map(|minor| Gpu::sample(minor, "A100", "0-1"));
        for (one, other) in [(0, 2), (2, 0), (1, 3), (3, 1)] {
            gpus[one].nvlink_peers = vec![gpus[other].pci_address.clone(); 12];
        }
        let minors = |count, free: &[usize]| {
            let free: Vec<&Gpu> = free.iter().map(|index| &gpus[*index]).collect();
            let chosen = choose_gpus(&free, count, &"0-1".parse().unwrap(), 1).unwrap();
            chosen.iter().map(|gpu| gpu.minor).collect::<Vec<_>>()
        };
        assert_eq!([minors(2, &[0, 1, 2, 3]), minors(2, &[0, 1, 3])], [[0, 2], [1, 3]]);
        assert_eq!(minors(1, &[0, 2, 3]), [3]);
    }

    #[test]
    fn a_small_job_leaves_the_empty_node_whole() {
        let cores = [(0, 0), (1, 0), (3, 1)]
            .map(|(cpu, numa_node)| Core { cpus: [cpu].into_iter().collect(), numa_node });
        assert_eq!(place(&cores.each_ref(), 1).unwrap().to_string(), "3");
    }

    proptest! {
        #![proptest_config(jobfence_types::testing::seeded())]

        #[test]
        fn gives_whole_cores_on_the_fewest_nodes(cores in machines(), count in 1u32..20) {
            let cpus_on = |nodes: u32| -> u32 {
                cores.iter().filter(|core| nodes >> core.numa_node & 1 == 1).map(|core| core.cpus.count()).sum()
            };
            let fewest = (0..16).filter(|nodes| cpus_on(*nodes) >= count).map(|nodes| nodes.count_ones() as usize).min();
            let placed = place(&cores.iter().collect::<Vec<_>>(), count);
            prop_assert_eq!(placed.is_some(), fewest.is_some());
            if let Some(cpus) = placed {
                let used: Vec<&Core> = cores.iter().filter(|core| core.cpus.overlaps(&cpus)).collect();
                prop_assert!(used.iter().all(|core| core.cpus.is_subset(&cpus)));
                prop_assert!((count..count + 2).contains(&cpus.count()));
                prop_assert_eq!(Some(used.iter().map(|core| core.numa_node).collect::<BTreeSet<_>>().len()), fewest);
            }
        }
    }
}
