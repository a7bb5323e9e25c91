//! Signs and verifies tokens for the node's commands, which hold no key under `auth/slurm`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, OnceCell};

use super::agent::Agent;
use super::local_socket;
use jobfence_node::find_account_with_groups;
use jobfence_runtime::launch::{Account, Who};
use jobfence_slurm_proto::jwt::{Context, Identity};
use jobfence_slurm_proto::sack::Request;
use jobfence_slurm_proto::wire::numbers::code;
use jobfence_slurm_proto::wire::{Version, encode};
use jobfence_types::Uid;

const FRESH_FOR: Duration = Duration::from_secs(30);

/// Recent lookups, so that a user's requests start one helper process between them.
#[derive(Default)]
struct Accounts(Mutex<BTreeMap<Uid, (Instant, Arc<Lookup>)>>);
type Lookup = OnceCell<Option<Account>>;

impl Accounts {
    /// `None` for a user whom this node does not know. slurmctld may know them.
    async fn identity(&self, uid: Uid) -> anyhow::Result<Option<Identity>> {
        let mut known = self.0.lock().await;
        known.retain(|_, (since, _)| since.elapsed() < FRESH_FOR);
        let lookup = known.entry(uid).or_insert_with(|| (Instant::now(), Arc::default())).1.clone();
        drop(known);
        let who = Who::Id(uid);
        let account = lookup.get_or_try_init(|| find_account_with_groups(&who)).await?;
        Ok(account.as_ref().map(|account| Identity {
            name: account.name.clone(),
            gecos: String::new(),
            dir: account.home.to_string(),
            shell: account.shell.to_string(),
            gids: account.groups().to_vec(),
        }))
    }
}

impl Agent {
    pub async fn serve_sack(
        self: &Arc<Self>,
        listener: Option<UnixListener>,
    ) -> anyhow::Result<()> {
        let Some(listener) = listener else { return std::future::pending().await };
        let accounts = Arc::new(Accounts::default());
        local_socket::serve(listener, |stream, peer| {
            self.clone().answer_sack(stream, peer, accounts.clone())
        })
        .await
    }

    async fn answer_sack(
        self: Arc<Self>,
        mut stream: UnixStream,
        peer: (Uid, u32),
        accounts: Arc<Accounts>,
    ) -> anyhow::Result<()> {
        let (request, site) = (Request::receive(&mut stream).await?, self.settings.site());
        let key = site.authentication.key.as_ref().context("the site has left auth/slurm")?;
        let reply = match request {
            Request::Create { reader, payload } => {
                let id = if site.authentication.sends_identities {
                    accounts.identity(peer.0).await?
                } else {
                    None
                };
                encode(Version::ANY, &key.sign_for(peer, id, &payload, reader)?)
            }
            Request::Verify(token) => {
                let verified =
                    key.keys.verify(token.bytes(), &[Context::Auth, Context::Sack], peer.0);
                encode(Version::ANY, &verified.map_or(code::BAD_TOKEN, |_| code::OK))
            }
        };
        Ok(stream.write_all(&reply).await?)
    }
}
