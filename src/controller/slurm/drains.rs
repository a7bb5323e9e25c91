//! Keeping the node's drains and Slurm's view of them alike. An admin's own drain in Slurm is never touched.

use std::time::Duration;

use anyhow::Context;

use super::agent::Agent;
use super::records::drain_memo;
use super::wire::numbers::{code, kind, node_state};
use super::wire::{NodeQuery, NodeState, NodeUpdate};
use crate::job::Uid;
use crate::node::DrainCause;

/// Slurm does not tell a node that it has been resumed.
const ASK_EVERY: Duration = Duration::from_secs(5);
const LONGEST_REASON: usize = 400;

impl Agent {
    pub async fn keep_drains_mirrored(&self) -> anyhow::Result<()> {
        let (mut changes, mut has_failed) = (self.node.changes(), false);
        loop {
            changes.mark_unchanged();
            let devices = self.node.known_devices().await?;
            if !devices.iter().map(|device| device.uuid()).eq(&self.view().gres.surveyed) {
                self.survey().await?;
                self.registration_wanted.notify_one();
            }
            let mirrored = self.mirror_drains().await;
            if let (Err(error), false) =
                (&mirrored, std::mem::replace(&mut has_failed, mirrored.is_err()))
            {
                tracing::warn!("Slurm does not know of the node's drain yet: {error:#}");
            }
            let is_settled = mirrored.is_ok_and(|is_drained| !is_drained);
            tokio::select! {
                changed = changes.changed() => changed.context("the node has stopped")?,
                () = tokio::time::sleep(ASK_EVERY), if !is_settled => {}
            }
            // Changes come in bursts, and each look may cost the controller a request.
            tokio::time::sleep(ASK_EVERY / 25).await;
        }
    }

    /// A job that arrives may be the first sign that an admin has resumed the node.
    pub async fn catch_up_on_drains(&self) {
        let is_drained = self.told_drain.try_lock().map_or(true, |told| told.is_some());
        if is_drained
            && !matches!(
                tokio::time::timeout(self.site().message_timeout / 4, self.mirror_drains()).await,
                Ok(Ok(_))
            )
        {
            tracing::debug!("cannot learn whether the node is still drained");
        }
    }

    /// Unless the node is drained already.
    pub async fn drain_once(&self, reason: String) -> anyhow::Result<()> {
        if self.node.status().await?.drains.is_empty() {
            self.node.drain(Uid::ROOT, reason, false).await?;
        }
        Ok(())
    }

    /// Why the node should take no job, and whether it is down. Slurm cannot do without a single GPU.
    async fn own_drain(&self) -> anyhow::Result<Option<(String, bool)>> {
        let drain = self
            .node
            .status()
            .await?
            .drain
            .map(|drain| (drain.reason, drain.cause == DrainCause::Down));
        let (view, devices) = (self.view(), self.node.known_devices().await?);
        let mut offered = devices
            .iter()
            .filter(|device| view.gres.gpus.iter().any(|gpu| gpu.device.uuid() == device.uuid()));
        let failed_gpu = offered.find_map(|device| {
            let minor = device.gpu.minor;
            Some((
                format!(
                    "{}; `jobfence gpus --restore {minor}` puts it back",
                    device.withdrawn.as_ref()?
                ),
                false,
            ))
        });
        let signed = |(reason, is_down)| {
            (format!("jobfence: {reason}").chars().take(LONGEST_REASON).collect(), is_down)
        };
        Ok(drain.or(failed_gpu).map(signed))
    }

    /// Returns whether the node has a drain of its own.
    pub async fn mirror_drains(&self) -> anyhow::Result<bool> {
        let mut told = self.told_drain.lock().await;
        let mut wanted = self.own_drain().await?;
        if wanted.is_none() && told.is_none() {
            return Ok(false);
        }
        let site = self.site();
        let reply =
            self.controllers.ask(&site, kind::NODE_QUERY, &NodeQuery::of(&site.name)).await?;
        // With PrivateData=nodes too, root may ask.
        let known: NodeState = reply.read(kind::NODE_STATE)?;
        let is_down = known.state & node_state::BASE == node_state::DOWN;
        let is_drained = known.state & node_state::DRAIN != 0;
        let is_ours = told.as_ref().is_some_and(|reason| known.gives_reason(reason));
        if told.is_some() && !is_drained && !is_down {
            tracing::info!("the node has been resumed in Slurm");
            self.node.lift_lasting_drains().await?;
            wanted = self.own_drain().await?;
        }
        let now_told = match &wanted {
            // Someone else's drain stands, and ours is told once that ends.
            _ if is_drained && !is_ours => None,
            Some((reason, sets_down)) => {
                if !is_drained || told.as_ref() != Some(reason) {
                    self.update_node(node_state::DRAIN, Some(reason)).await?;
                }
                if *sets_down && !is_down {
                    self.update_node(node_state::DOWN, Some(reason)).await?;
                }
                Some(reason.clone())
            }
            None => {
                if is_ours {
                    self.update_node(node_state::RESUME, None).await?;
                    self.registration_wanted.notify_one();
                }
                None
            }
        };
        if *told != now_told {
            self.node.set_memos(vec![drain_memo(now_told.as_ref())?]).await?;
            *told = now_told;
        }
        Ok(wanted.is_some())
    }

    async fn update_node(&self, state: u32, reason: Option<&str>) -> anyhow::Result<()> {
        let result = self
            .tell(kind::NODE_UPDATE, &NodeUpdate::new(&self.site().name, state, reason))
            .await?;
        if result != code::OK {
            tracing::warn!(
                ?reason,
                "slurmctld answers a change of the node's state with code {result}"
            );
        }
        Ok(())
    }
}
