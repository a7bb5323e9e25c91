//! Finds other nodes' addresses. Dynamic and cloud nodes have theirs only in slurmctld.

use std::collections::BTreeMap;

use anyhow::ensure;
use tokio::sync::Mutex;

use super::agent::Agent;
use jobfence_slurm_proto::conf::Endpoint;
use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{NodeAddresses, Text};

const MAX_HOST_NAME: usize = 64;
/// One query to slurmctld at a time, since any user's request can cause one.
static ASKING: Mutex<()> = Mutex::const_new(());

impl Agent {
    /// Takes each from slurmctld's `token`, or else from `slurm.conf`, or else asks slurmctld. Omits unknown nodes.
    pub async fn addresses_of(&self, names: &[String], token: &Text) -> BTreeMap<String, Endpoint> {
        let (site, mut found) = (self.settings.site(), BTreeMap::new());
        let log = |error: anyhow::Error| {
            tracing::debug!("cannot learn other nodes' addresses: {error:#}")
        };
        if !token.is_empty() {
            found = self.read_addresses(token).await.map_err(log).unwrap_or_default();
        }
        let mut missing = Vec::new();
        for name in names {
            match site.nodes.get(name) {
                _ if found.contains_key(name) => {}
                Some(listed) => drop(found.insert(name.clone(), listed.clone())),
                None if name.len() > MAX_HOST_NAME => {}
                None => missing.push(&**name),
            }
        }
        if !missing.is_empty() {
            let ask = async {
                let _turn = tokio::time::timeout(site.message_timeout / 2, ASKING.lock()).await?;
                let query =
                    NodeAddresses { nodes: missing.join(",").into(), ..NodeAddresses::default() };
                let reply = self.controllers.ask(&site.contact, kind::ADDRESSES, &query).await?;
                self.read_addresses(&reply.read(kind::ADDRESSES_REPLY)?).await
            };
            found.extend(ask.await.map_err(log).unwrap_or_default());
        }
        found
    }

    async fn read_addresses(&self, token: &Text) -> anyhow::Result<BTreeMap<String, Endpoint>> {
        let site = self.settings.site();
        let (signer, nodes) = site.authenticator().decode_addresses(token).await?;
        ensure!(site.is_privileged(signer), "they are signed by uid {signer}");
        let endpoint = |address: std::net::SocketAddr| Endpoint {
            host: address.ip().to_string(),
            port: address.port(),
        };
        Ok(nodes.into_iter().map(|(name, address)| (name, endpoint(address))).collect())
    }
}
