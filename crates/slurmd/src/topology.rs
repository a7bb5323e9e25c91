//! Maps Slurm's core numbers to the kernel's CPU numbers.

use std::collections::BTreeMap;

use jobfence_node::Status;
use jobfence_slurm_proto::conf::Shape;
use jobfence_types::CpuSet;

#[derive(Clone)]
pub struct Topology {
    /// Ordered by socket, which is how Slurm numbers cores.
    pub cores: Vec<CpuSet>,
    pub sockets: Vec<CpuSet>,
    pub numa_nodes: Vec<CpuSet>,
}

pub fn union<'a>(sets: impl IntoIterator<Item = &'a CpuSet>) -> CpuSet {
    sets.into_iter().flat_map(CpuSet::iter).collect()
}

impl Topology {
    pub fn of(node: &Status) -> Self {
        // A sandbox may hide the package id. All cores then count as one socket.
        let package = |core: &CpuSet| {
            let path = format!(
                "/sys/devices/system/cpu/cpu{}/topology/physical_package_id",
                core.iter().next()?
            );
            std::fs::read_to_string(path).ok()
        };
        let mut packages: BTreeMap<_, Vec<CpuSet>> = BTreeMap::new();
        for core in node.numa_nodes.iter().flat_map(|numa| &numa.cores) {
            packages.entry(package(core)).or_default().push(core.clone());
        }
        Self::new(
            packages.into_values().collect(),
            node.numa_nodes.iter().map(|numa| union(&numa.cores)).collect(),
        )
    }

    pub fn new(mut sockets: Vec<Vec<CpuSet>>, numa_nodes: Vec<CpuSet>) -> Self {
        sockets.iter_mut().for_each(|cores| cores.sort());
        sockets.sort();
        Self { sockets: sockets.iter().map(union).collect(), cores: sockets.concat(), numa_nodes }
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
        let cores = |lists: [&str; 2]| lists.map(|list| list.parse().unwrap()).to_vec();
        Self::new(vec![cores(["3,7", "1,5"]), cores(["0,4", "2,6"])], cores(["0,2,4,6", "1,3,5,7"]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
