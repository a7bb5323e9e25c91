//! The Kubernetes controller: a DRA driver. Each prepared ResourceClaim is a job that has only GPUs, and borrows the
//! cgroups of the claim's containers.

mod api;
mod cdi;
mod claims;
mod devices;
mod events;
mod hook;
mod inspection;
mod kubeconfig;
mod kubelet;
mod publisher;
mod records;
mod resource_claim;
mod sockets;

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;

pub use hook::{ROLE as HOOK_ROLE, run_as_role as run_hook};
pub use inspection::inspect;

use api::Api;
use claims::Claims;
use jobfence_node::{self as node, Accepted, Caller, Controller, Node};
use jobfence_types::config::Config;
use jobfence_types::{JobChange, Report, Spec};

pub struct Kubernetes {
    claims: Arc<Claims>,
    config: Config,
}

impl Kubernetes {
    /// Needs no answer from the API server.
    pub async fn start(node: Node, config: Config) -> anyhow::Result<Self> {
        ensure!(node.has_cgroups().await?, "Kubernetes needs cgroup v2; see `jobfence doctor`");
        if let Some(id) = node.unassigned_job().await? {
            bail!(
                "job {id} of the local controller has not ended; go back to that controller until it has"
            );
        }
        let cdi = cdi::Writer {
            program: std::env::current_exe().context("cannot find this program")?,
            hook_socket: sockets::hook(&config.kubernetes.kubelet_dir),
            allowed_devices: config.gpu.allowed_devices.clone(),
        };
        let claims = Claims::new(node, Api::new(&config)?, cdi, &config.socket);
        Ok(Self { claims: Arc::new(claims), config })
    }
}

#[async_trait]
impl Controller for Kubernetes {
    async fn run(&self) -> anyhow::Result<()> {
        let (claims, directory) = (&self.claims, &self.config.kubernetes.kubelet_dir);
        // Waits for the first scan.
        claims.node.devices().await?;
        tokio::select! {
            result = hook::serve(claims, directory) => result,
            result = kubelet::serve(claims, directory) => result,
            result = publisher::keep_published(&claims.node, &claims.api) => result,
            result = claims.keep_reporting() => result,
            result = claims.keep_releasing_deleted() => result,
        }
    }

    async fn submit(&self, _: Caller, _: Spec, _: bool) -> node::Result<Accepted> {
        Err(not_ours())
    }

    async fn change(
        &self,
        _: Caller,
        _: Vec<Report>,
        _: JobChange,
    ) -> node::Result<node::Outcomes> {
        Err(not_ours())
    }
}

fn not_ours() -> node::Error {
    node::Error::Conflict("Kubernetes decides what runs on this node; use kubectl".to_owned())
}
