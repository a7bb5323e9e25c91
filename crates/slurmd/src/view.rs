//! The node as Slurm sees it.

use std::sync::Arc;

use super::gres::Inventory;
use super::site::Site;
use super::topology::Topology;

/// A snapshot of the node's Slurm configuration, topology and GRES. Each request uses a single snapshot.
pub struct View {
    pub site: Arc<Site>,
    pub topology: Topology,
    pub gres: Inventory,
}
