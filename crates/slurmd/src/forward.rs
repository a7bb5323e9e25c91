//! Forwards a request to the other nodes that its header lists.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::agent::Agent;
use super::link::{self, Reply};
use super::requests::Request;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{Address, Header, LaunchAnswer, Relayed};

const MAX_WAIT: Duration = Duration::from_secs(120);

impl Agent {
    /// Contacts each node directly, without a tree, and only nodes of the cluster. Each connection takes one of `turns`.
    pub async fn forward(&self, request: &Request, turns: &Semaphore) -> Vec<Relayed> {
        let Some(forwarding) = &request.header.forwarding else { return Vec::new() };
        let site = self.settings.site();
        // A user's list is held to the cluster's size, since a few bytes can name many nodes.
        let most =
            site.settings.number("MaxNodeCount").ok().flatten().unwrap_or(0).max(site.nodes.len());
        let most = if request.is_privileged { u16::MAX.into() } else { most };
        let names = hostlist::expand_at_most(&forwarding.nodes.lossy(), most).unwrap_or_default();
        let addresses = self.addresses_of(&names, &forwarding.address_token).await;
        // Finish early enough for this node's reply to arrive before the sender's timeout.
        let allowed = Duration::from_millis(forwarding.timeout_ms.into())
            .min(MAX_WAIT)
            .max(site.message_timeout);
        let deadline = Instant::now() + allowed * 9 / 10;
        let frame = Header { origin: Address(Some(request.origin)), ..request.header.clone() }
            .frame(&request.body);
        let ask = async |name: String| {
            let turn = tokio::time::timeout_at(deadline, turns.acquire()).await;
            let timeout = deadline.saturating_duration_since(Instant::now());
            let reply = match addresses.get(&name).filter(|_| turn.is_ok()) {
                Some(node) => {
                    link::exchange((&*node.host, node.port), &frame, timeout).await.ok().flatten()
                }
                None => None,
            };
            // Strip the text from a slurmd's launch reply: srun accepts it only in a direct reply.
            let bare = |reply: Reply| {
                reply
                    .read(kind::LAUNCH_ANSWER)
                    .map_or(reply, |answer: LaunchAnswer| Reply::code(answer.code))
            };
            match reply.map(bare) {
                Some(Reply { kind, body, .. }) => {
                    Relayed { error: code::OK, kind, node: name.into(), body }
                }
                None => Relayed {
                    error: code::CANNOT_CONNECT,
                    kind: kind::UNREACHABLE,
                    node: name.into(),
                    body: Vec::new(),
                },
            }
        };
        join_all(names.into_iter().map(&ask)).await
    }
}
