//! What the journal keeps of each prepared claim.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::resource_claim::{Allocated, ClaimName};
use jobfence_node::{AssignedGpus, Node, StateEntry};
use jobfence_types::JobId;

const PREFIX: &str = "claim/";
pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub claim: ClaimName,
    /// The first to use it, which names its jobs.
    pub pod: String,
    /// The uid of each pod whose containers have started, by name.
    pub pods: BTreeMap<String, String>,
    pub devices: Vec<Allocated>,
    pub gpus: AssignedGpus,
    pub wants_mps: bool,
    /// A claim gets another job when a container starts after its last one has ended.
    pub job: Option<JobId>,
    /// The jobs of whose end the pods have yet to be told.
    pub unreported: Vec<JobId>,
}

impl Record {
    pub async fn all(node: &Node) -> anyhow::Result<Vec<Self>> {
        let state = node.controller_state().await?;
        let read = |(key, text): (&String, &String)| {
            let record: Self =
                serde_json::from_str(text).with_context(|| format!("the journal's {key}"))?;
            ensure!(record.version == VERSION, "the journal's {key} is from a later release");
            Ok(record)
        };
        state.iter().filter(|(key, _)| key.starts_with(PREFIX)).map(read).collect()
    }

    pub async fn find(node: &Node, uid: &str) -> anyhow::Result<Option<Self>> {
        Ok(Self::all(node).await?.into_iter().find(|record| record.claim.uid == uid))
    }

    fn key(&self) -> String {
        format!("{PREFIX}{}", self.claim.uid)
    }

    pub fn entry(&self) -> StateEntry {
        (self.key(), Some(serde_json::json!(self).to_string()))
    }

    pub async fn save(&self, node: &Node) -> anyhow::Result<()> {
        Ok(node.set_controller_state(vec![self.entry()]).await?)
    }

    pub async fn delete(&self, node: &Node) -> anyhow::Result<()> {
        Ok(node.set_controller_state(vec![(self.key(), None)]).await?)
    }

    pub fn is_share(&self) -> bool {
        matches!(self.gpus, AssignedGpus::Share(..))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_is_read() {
        let record: Record =
            serde_json::from_str(include_str!("../../../tests/formats/claim-1.json")).unwrap();
        assert_eq!(
            (record.job, &record.gpus),
            (Some(JobId(7)), &AssignedGpus::Share("GPU-a".into(), 10112))
        );
        assert_eq!((&*record.devices[0].device, &*record.pods["train"]), ("gpu-0", "5f0c"));
    }
}
