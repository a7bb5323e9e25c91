//! `jobfence slurmd -C`, `-G` and `-V`.

use jobfence_cli::SlurmdQuery;
use jobfence_node::Inventory;
use jobfence_runtime::fence::{Host, Site};
use jobfence_slurmd::{self as slurmd, Inspection};
use jobfence_types::config::Config;

pub fn answer(mut config: Config, query: SlurmdQuery) -> anyhow::Result<String> {
    if let SlurmdQuery::Version = query {
        return Ok(slurmd::version());
    }
    let site = Site::find_private();
    let (inventory, host) =
        (Inventory::scan_once(&config.gpu, &site), Host::inspect(&config, &site));
    site.remove()?;
    let (inventory, mut host) = (inventory?, host?);
    let devices = inventory.devices(|_, _| true);
    if let SlurmdQuery::Gres = query {
        return Inspection::read(&mut config)?.gres(devices);
    }
    host.detect_gpu_numa_nodes(&inventory.cards());
    slurmd::hardware(&config, &devices, host.gpu_memory().0 >> 20)
}
