//! Maps Slurm's core numbers to the kernel's CPU numbers.

use std::collections::BTreeMap;

use jobfence_runtime::fence::{Core, cores_of};
use jobfence_slurm_proto::conf::Shape;
use jobfence_types::CpuSet;

#[derive(Clone)]
pub struct Topology {
    /// Ordered by socket, which is how Slurm numbers cores.
    pub cores: Vec<CpuSet>,
    pub sockets: Vec<CpuSet>,
    pub numa_nodes: Vec<CpuSet>,
    /// The kernel's number for each of `numa_nodes`.
    pub numa_ids: Vec<u16>,
}

/// What counts as a socket, by `SlurmdParameters`.
#[derive(Clone, Copy, PartialEq)]
pub enum Socket {
    Package,
    NumaNode,
    L3Cache,
}

impl Socket {
    /// The same for all cores of one socket. A sandbox may hide it, and all cores then count as one socket.
    fn of(self, core: &Core) -> Option<String> {
        let directory = format!("/sys/devices/system/cpu/cpu{}", core.cpus.iter().next()?);
        let read = |file: &str| std::fs::read_to_string(format!("{directory}/{file}")).ok();
        match self {
            Self::Package => read("topology/physical_package_id"),
            Self::NumaNode => Some(core.numa_node.to_string()),
            Self::L3Cache => {
                let is_third = |index: &u8| {
                    read(&format!("cache/index{index}/level")).is_some_and(|it| it.trim() == "3")
                };
                let cache = (0..8)
                    .find(is_third)
                    .and_then(|index| read(&format!("cache/index{index}/shared_cpu_list")));
                cache.or_else(|| Self::Package.of(core))
            }
        }
    }
}

pub fn union<'a>(sets: impl IntoIterator<Item = &'a CpuSet>) -> CpuSet {
    sets.into_iter().flat_map(CpuSet::iter).collect()
}

impl Topology {
    pub fn read(cpus: &CpuSet, socket: Socket) -> anyhow::Result<Self> {
        Ok(Self::new(cores_of(cpus)?, |core| socket.of(core)))
    }

    pub fn new<K: Ord>(cores: Vec<Core>, socket_of: impl Fn(&Core) -> K) -> Self {
        let (mut sockets, mut numa) = (BTreeMap::<K, Vec<_>>::new(), BTreeMap::<_, CpuSet>::new());
        for core in cores {
            numa.entry(u16::try_from(core.numa_node).unwrap_or(0)).or_default().add(&core.cpus);
            sockets.entry(socket_of(&core)).or_default().push(core.cpus);
        }
        let mut sockets = Vec::from_iter(sockets.into_values());
        sockets.iter_mut().for_each(|cores| cores.sort());
        sockets.sort();
        let (numa_ids, numa_nodes) = numa.into_iter().unzip();
        Self {
            sockets: sockets.iter().map(union).collect(),
            cores: sockets.concat(),
            numa_nodes,
            numa_ids,
        }
    }

    /// All CPU numbers, ordered by core.
    pub fn threads(&self) -> impl Iterator<Item = u16> + Clone + '_ {
        self.cores.iter().flat_map(|core| core.iter().collect::<Vec<_>>())
    }

    pub fn shape(&self) -> Shape {
        let count = |number: usize| u16::try_from(number).unwrap_or(u16::MAX).max(1);
        let (sockets, cores, cpus) =
            (count(self.sockets.len()), count(self.cores.len()), count(self.threads().count()));
        Shape {
            cpus,
            boards: 1,
            sockets,
            cores_per_socket: (cores / sockets).max(1),
            threads_per_core: cpus / cores,
        }
    }

    /// The CPUs of Slurm's cores. If Slurm counts more cores than exist, each maps to one thread, wrapping around.
    pub fn cpus_of(&self, slurms_cores: usize, chosen: &[usize]) -> CpuSet {
        if slurms_cores <= self.cores.len() {
            return union(chosen.iter().filter_map(|core| self.cores.get(*core)));
        }
        let threads: Vec<u16> = self.threads().collect();
        chosen
            .iter()
            .filter_map(|core| threads.get(core.checked_rem(threads.len())?))
            .copied()
            .collect()
    }

    /// The cores of each configured socket that has one of these CPUs. Slurm accepts only whole sockets.
    pub fn cores_near(&self, cpus: &CpuSet, shape: Shape) -> Option<String> {
        let width = usize::from(shape.cores_per_socket);
        let near = (0..usize::from(shape.sockets))
            .map(|socket| socket * width..(socket + 1) * width)
            .filter(|cores| {
                self.cpus_of(usize::from(shape.sockets) * width, &cores.clone().collect::<Vec<_>>())
                    .overlaps(cpus)
            });
        let near: CpuSet = near.flatten().filter_map(|core| u16::try_from(core).ok()).collect();
        (!near.is_empty()).then(|| near.to_string())
    }
}

#[cfg(test)]
impl Topology {
    /// 2 sockets of 2 cores of 2 threads, numbered as on some servers: sockets alternate, and siblings come last.
    pub fn sample() -> Self {
        Self::new(Self::sample_cores(), |core| core.numa_node)
    }

    fn sample_cores() -> Vec<Core> {
        let cores = [("3,7", 1), ("1,5", 1), ("0,4", 0), ("2,6", 0)];
        cores.map(|(cpus, numa_node)| Core { cpus: cpus.parse().unwrap(), numa_node }).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_numa_node_can_count_as_a_socket() {
        let sockets = |socket_of: &dyn Fn(&Core) -> Option<String>| {
            Topology::new(Topology::sample_cores(), socket_of).shape().sockets
        };
        assert_eq!([sockets(&|_| None), sockets(&|core| Socket::NumaNode.of(core))], [1, 2]);
    }

    #[test]
    fn a_core_number_follows_the_topology() {
        let machine = Topology::sample();
        let cpus = |cores, chosen: &[usize]| machine.cpus_of(cores, chosen).to_string();
        assert_eq!(
            [cpus(4, &[1]), cpus(4, &[2]), cpus(8, &[1, 2]), cpus(40, &[8, 39])],
            ["2,6", "1,5", "2,4", "0,7"]
        );
        assert_eq!(
            machine.shape(),
            Shape { cpus: 8, boards: 1, sockets: 2, cores_per_socket: 2, threads_per_core: 2 }
        );
        assert_eq!(machine.cores_near(&"5".parse().unwrap(), machine.shape()).unwrap(), "2-3");
    }
}
