//! How the ranks of an MPI program find each other.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mpi {
    /// PMI-1 and PMI-2, for MPICH and its relatives.
    Pmi2,
    /// For Open MPI.
    Pmix,
}

impl Mpi {
    /// As `--mpi` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pmi2 => "pmi2",
            Self::Pmix => "pmix",
        }
    }
}

/// All ranks of a step with PMIx, as one node sees them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PmixWorld {
    pub namespace: String,
    /// Each node's name and ranks.
    pub nodes: Vec<(String, Vec<u32>)>,
    pub own_node: usize,
}

impl PmixWorld {
    /// `step` is `JOB.STEP`.
    pub fn new(step: &str, nodes: Vec<(String, Vec<u32>)>, own_node: usize) -> Self {
        Self { namespace: format!("slurm.pmix.{step}"), nodes, own_node }
    }

    pub fn size(&self) -> usize {
        self.nodes.iter().map(|(_, ranks)| ranks.len()).sum()
    }

    pub fn name_of(&self, node: usize) -> &str {
        self.nodes.get(node).map_or("", |(name, _)| name)
    }

    pub fn own_ranks(&self) -> &[u32] {
        self.nodes.get(self.own_node).map_or(&[], |(_, ranks)| ranks)
    }

    /// The nodes that have any of the sorted `ranks`. `None` stands for all ranks.
    pub fn nodes_of(&self, ranks: Option<&[u32]>) -> Vec<usize> {
        let is_meant = |rank| ranks.is_none_or(|ranks| ranks.binary_search(rank).is_ok());
        let numbered = self.nodes.iter().enumerate();
        numbered.filter(|(_, (_, own))| own.iter().any(is_meant)).map(|(node, _)| node).collect()
    }
}
