//! Replaces slurmd, under an unmodified slurmctld. No Slurm type leaves this crate.
//!
//! `server` authenticates each request and `requests` handles it, which for a job means changing its entry in
//! `records`. `reconcile` then brings the node, and then slurmctld, into line with that record.

mod accounting;
mod admission;
mod agent;
mod allocation;
mod batch;
mod binding;
mod completions;
mod drains;
mod forward;
mod gres;
mod lacking;
mod launch;
mod link;
mod orders;
mod progress;
mod reconcile;
mod records;
mod refusal;
mod registrar;
mod registration;
mod relay;
mod requests;
mod server;
mod settings;
mod signals;
mod site;
mod srun;
mod topology;
mod unsupported;
mod variables;
mod view;

use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use tokio::net::TcpListener;

pub use relay::relay;

use agent::Agent;
use jobfence_node::{self as node, Accepted, Caller, Controller, Gap, Node};
use jobfence_slurm_proto::wire::Version;
use jobfence_types::config::Config;
use jobfence_types::{JobChange, Report, Spec, Uid};
use site::{Site, plugin_gaps};
use unsupported::Unsupported;

pub struct Setup {
    site: Site,
    plugins: Vec<Gap>,
    /// The configuration without Slurm's settings, so that Slurm's files can be read and applied again.
    own_config: Config,
}

impl Setup {
    pub fn read(config: &mut Config) -> anyhow::Result<Self> {
        let (site, own_config) = (Site::load(config)?, config.clone());
        *config = site.apply_to(config);
        Ok(Self { plugins: plugin_gaps(&site.plugstack), site, own_config })
    }

    pub fn gaps(&self) -> Vec<Gap> {
        [&self.site.gaps[..], &self.plugins].concat()
    }

    pub fn probe(&self) -> anyhow::Result<String> {
        let Site { name, cluster, listen, .. } = &self.site;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(self.site.authenticator().encode_token(&[], Uid::ROOT))?;
        Ok(format!(
            "node {name} of the cluster {cluster}, on {listen}, speaking Slurm {}; munged answers",
            Version::NEWEST.release()
        ))
    }

    pub async fn start(self, node: Node) -> anyhow::Result<Slurm> {
        self.site.ensure_supported()?;
        ensure!(nix::unistd::geteuid().is_root(), "only root can stand in for slurmd");
        ensure!(
            node.has_cgroups().await?,
            "Slurm's jobs need a cgroup v2 hierarchy; see `jobfence doctor`"
        );
        if let Some(id) = node.unassigned_job().await? {
            bail!(
                "job {id} of the local controller has not ended; go back to that controller until it has"
            );
        }
        let listen = &self.site.listen;
        let listener = TcpListener::bind((&*listen.host, listen.port)).await;
        let listener = listener
            .with_context(|| format!("cannot listen on {listen}; is slurmd still running?"))?;
        for gap in self.gaps() {
            tracing::warn!("{gap}");
        }
        let unsupported = Unsupported::new(&self.plugins);
        let agent = Agent::new(node, self.site, self.own_config, unsupported).await?;
        Ok(Slurm { agent: Arc::new(agent), listener: Some(listener).into() })
    }
}

pub struct Slurm {
    agent: Arc<Agent>,
    /// `None` once `run` has taken the listener.
    listener: std::sync::Mutex<Option<TcpListener>>,
}

#[async_trait]
impl Controller for Slurm {
    async fn run(&self) -> anyhow::Result<()> {
        let agent = &self.agent;
        let listener = records::lock(&self.listener).take().context("it is running already")?;
        // Requests stay in the listen backlog until the GPU scan has defined the GPU indices.
        agent.settings.scan().await?;
        tokio::select! {
            result = agent.reconcile_jobs() => result,
            result = agent.keep_registered() => result,
            result = agent.keep_drains_mirrored() => result,
            result = agent.serve(listener) => result,
        }
    }

    async fn stop(&self) {
        self.agent.shutdown.notify_one();
        // Wait for only half of srun's timeout, which leaves the other half for the next daemon to start.
        tokio::time::sleep(self.agent.settings.site().message_timeout / 2).await;
    }

    async fn reconfigure(&self, config: Config) -> anyhow::Result<Config> {
        let applied = self.agent.settings.reconfigure(Some(config)).await?;
        self.agent.registrar.wanted.notify_one();
        Ok(applied)
    }

    async fn submit(&self, _: Caller, _: Spec, _: bool) -> node::Result<Accepted> {
        Err(node::Error::Conflict(
            "Slurm decides what runs on this node; use sbatch or srun".to_owned(),
        ))
    }

    async fn change(&self, caller: Caller, job: Report, change: JobChange) -> node::Result<Report> {
        match change.time.filter(|_| JobChange { time: None, ..change } == JobChange::default()) {
            Some(limit) => self.agent.node.set_time_limit(job.id, limit, caller.is_admin()).await,
            None => Err(node::Error::Conflict("the job is Slurm's; use scontrol".to_owned())),
        }
    }
}
