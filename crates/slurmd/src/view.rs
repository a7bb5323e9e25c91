//! The node as Slurm sees it.

use std::sync::Arc;

use nix::unistd::Pid;

use super::gres::{self, GresOrder, Inventory};
use super::site::Site;
use super::topology::{Topology, union};
use jobfence_node::Device;
use jobfence_slurm_proto::conf::Resource;

/// A snapshot of the node's Slurm configuration, topology and GRES. Each request uses a single snapshot.
pub struct View {
    pub site: Arc<Site>,
    pub topology: Topology,
    pub gres: Inventory,
}

impl View {
    /// A dynamic node whose `--conf` names no GPU offers all that it has, if the cluster counts GPUs.
    pub fn new(mut site: Site, topology: Topology, devices: Vec<Device>, order: GresOrder) -> Self {
        let adds_gpus = site.settings.has_word("GresTypes", "gpu")
            && !devices.is_empty()
            && site.counted.iter().all(|resource| resource.name != "gpu");
        if let Some(line) = site.dynamic_line.as_mut().filter(|_| adds_gpus) {
            let all =
                Vec::from_iter(line.words("Gres").map(str::to_owned).chain(gres::count(&devices)));
            line.pairs.retain(|(key, _)| !key.eq_ignore_ascii_case("Gres"));
            line.pairs.push(("Gres".to_owned(), all.join(",")));
            site.counted = Resource::counted(line);
        }
        Self {
            gres: Inventory::new(&site, &topology, devices, order),
            site: Arc::new(site),
            topology,
        }
    }

    /// Moves the daemon's threads to the specialised cores or, with `SlurmdOffSpec`, off them. Its children follow.
    pub fn move_to_reserved_cores(&self) -> std::io::Result<()> {
        let (site, topology) = (&self.site, &self.topology);
        let count = usize::from(site.shape.sockets) * usize::from(site.shape.cores_per_socket);
        let mut cpus =
            topology.cpus_of(count, &Vec::from_iter(site.reserved_cores.iter().map(usize::from)));
        if !cpus.is_empty() && site.settings.has_word("TaskPluginParam", "SlurmdOffSpec") {
            cpus = union(&topology.cores).without(&cpus);
        }
        if cpus.is_empty() {
            return Ok(());
        }
        for thread in std::fs::read_dir("/proc/self/task")? {
            let id =
                thread?.file_name().to_string_lossy().parse().map_err(std::io::Error::other)?;
            match jobfence_sys::set_affinity(Pid::from_raw(id), Some(&cpus)) {
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                moved => moved?,
            }
        }
        Ok(())
    }
}
