//! Which free cores a job gets.

use std::collections::BTreeMap;

use crate::fence::Core;
use crate::job::CpuSet;

/// Whole cores with at least `count` CPUs, on as few NUMA nodes as can hold them. Among nodes
/// that fit, the fullest is taken, which keeps the emptier ones for larger jobs.
pub fn place(free: &[&Core], count: u32) -> Option<CpuSet> {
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
    fn a_small_job_leaves_the_empty_node_whole() {
        let cores = [(0, 0), (1, 0), (3, 1)]
            .map(|(cpu, numa_node)| Core { cpus: [cpu].into_iter().collect(), numa_node });
        assert_eq!(place(&cores.each_ref(), 1).unwrap().to_string(), "3");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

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
