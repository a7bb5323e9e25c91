//! Reports a step's end along the tree of its nodes. In a wide step, a slurmd waits a minute for the nodes below it.

use super::agent::Agent;
use super::link;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{StepComplete, Text, Version, encode};
use jobfence_types::Uid;

/// The width of the tree along which a step's end is reported.
const WIDTH: usize = 7;

/// A node's parent, and the number of nodes below it. The nodes are numbered depth first, in the smallest complete
/// tree that holds them. Fewer nodes than `width` have no tree.
pub fn place_in_tree(index: usize, count: usize, width: usize) -> (Option<usize>, usize) {
    if count < width || index >= count || width == 0 {
        return (None, 0);
    }
    let (mut parent, mut top, mut size) = (None, 0, 1);
    while size < count {
        size = size * width + 1;
    }
    while top != index {
        size = (size - 1) / width;
        (parent, top) = (Some(top), index - (index - top - 1) % size);
    }
    (parent, size.min(count - index) - 1)
}

/// The name of this node's parent among a step's nodes. `None` reports to slurmctld.
pub fn parent_in(nodes: &Text, own: &str) -> Option<String> {
    let mut names = hostlist::expand(&nodes.lossy()).ok()?;
    let index = place_in_tree(names.iter().position(|name| name == own)?, names.len(), WIDTH).0?;
    Some(names.swap_remove(index))
}

impl Agent {
    /// Sends it to this node's parent. If there is none, or that does not take it, sends it to slurmctld.
    pub async fn report_step_end(&self, message: &StepComplete) -> anyhow::Result<u32> {
        let find = async || {
            self.jobs
                .find(message.step.job)?
                .entry
                .lock()
                .await
                .record
                .parent_for(message.step.step)
        };
        if let Some(parent) = find().await {
            match self.tell_node(parent, message).await {
                Ok(()) => return Ok(code::OK),
                Err(error) => tracing::debug!(
                    job = message.step.job,
                    "a step's end goes straight to slurmctld: {error:#}"
                ),
            }
        }
        self.tell(kind::STEP_COMPLETE, message).await
    }

    async fn tell_node(&self, name: String, message: &StepComplete) -> anyhow::Result<()> {
        let site = self.settings.site();
        let address =
            self.addresses_of(std::slice::from_ref(&name), &Text::default()).await.remove(&name);
        let address = address.ok_or_else(|| anyhow::anyhow!("{name} has no address"))?;
        // The layout is the same in every version, and the parent may run any.
        let frame = site
            .authenticator()
            .frame(
                Version::OLDEST,
                kind::STEP_COMPLETE,
                &encode(Version::OLDEST, message),
                Uid::ROOT,
            )
            .await?;
        let reply =
            link::exchange((&*address.host, address.port), &frame, site.message_timeout / 2)
                .await?;
        anyhow::ensure!(
            reply.and_then(|it| it.as_code()) == Some(code::OK),
            "{name} does not take it"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tree_is_numbered_depth_first() {
        let parents = |count, indices: &[usize]| {
            Vec::from_iter(indices.iter().map(|index| place_in_tree(*index, count, WIDTH).0))
        };
        assert_eq!(parents(6, &[0, 5]), [None, None]);
        assert_eq!(parents(8, &[0, 1, 7]), [None, Some(0), Some(0)]);
        assert_eq!(parents(20, &[1, 2, 8, 9, 10, 19]), [0, 1, 1, 0, 9, 17].map(Some));
        assert_eq!(parents(60, &[2, 3, 9, 10, 58, 59]), [1, 2, 2, 1, 0, 58].map(Some));
        assert_eq!([0, 1, 2, 3, 8].map(|index| place_in_tree(index, 9, 2).1), [8, 6, 2, 0, 0]);
        assert_eq!(place_in_tree(2, 4, 1), (Some(1), 1));
    }
}
