//! Replaces slurmd, under an unmodified slurmctld. No Slurm type leaves this crate.
//!
//! `server` authenticates each request and `requests` handles it, which for a job means changing its entry in
//! `records`. `reconcile` then brings the node, and then slurmctld, into line with that record.

mod accounting;
mod addresses;
mod admission;
mod agent;
mod allocation;
mod batch;
mod binding;
mod completions;
mod configless;
mod controllers;
mod drains;
mod energy;
mod files;
mod forward;
mod gres;
mod helper;
mod inspection;
mod lacking;
mod launch;
mod link;
mod local_socket;
mod lock;
mod memory_binding;
mod mpi;
mod oci;
mod orders;
mod pam;
mod plugins;
mod port;
mod power;
mod progress;
mod queries;
mod reconcile;
mod records;
mod refusal;
mod registering;
mod registrar;
mod registration;
mod relay;
mod requests;
mod rlimits;
mod sack;
mod sbcast;
mod server;
mod settings;
mod signals;
mod site;
mod srun;
mod step_messages;
mod step_sockets;
mod step_tree;
mod topology;
mod transfers;
mod unsupported;
mod variables;
mod view;
mod wait_status;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use tokio::net::{TcpListener, UnixListener};

pub use inspection::{AT_THE_SWITCH, Inspection, hardware, version};
pub use relay::relay;

use agent::Agent;
use files::Files;
use jobfence_node::{self as node, Accepted, Caller, Controller, Gap, Node};
use jobfence_slurm_proto::sack::SOCKET as SACK_SOCKET;
use jobfence_types::config::Config;
use jobfence_types::{JobChange, Report, Spec};
use site::Site;

/// Runs the helper that `args` name. `None` if they name none of this crate's.
pub fn run_role(args: &[OsString]) -> Option<anyhow::Result<u8>> {
    let (role, rest) = args.split_first()?;
    let done = match (role.to_str()?, rest) {
        (pam::ROLE, [action, user]) => {
            pam::run_as_role(&action.to_string_lossy(), &user.to_string_lossy())
        }
        (plugins::ROLE, [request]) => plugins::run_as_role(&request.to_string_lossy()),
        (mpi::PMIX_ROLE, []) => mpi::run_pmix_helper(),
        (transfers::writer::ROLE, []) => transfers::writer::run_as_role(),
        (oci::ROLE, [request, command @ ..]) => {
            return Some(oci::run_as_role(&request.to_string_lossy(), command));
        }
        _ => return None,
    };
    Some(done.map(|()| 0))
}

pub struct Setup {
    files: Files,
}

impl Setup {
    /// Adds Slurm's settings to `config`. A configless node that has no earlier files waits for slurmctld.
    pub fn read(config: &mut Config) -> anyhow::Result<Self> {
        let files = Files::for_daemon(config)?;
        files.site.ensure_supported()?;
        *config = files.site.apply_to(&files.own_config);
        Ok(Self { files })
    }

    pub async fn start(self, node: Node) -> anyhow::Result<Slurm> {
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
        let site = &self.files.site;
        let listener = TcpListener::bind((&*site.listen.host, site.listen.port)).await;
        let listener = listener.with_context(|| {
            format!("cannot listen on {}; is slurmd still running?", site.listen)
        })?;
        ensure!(
            step_sockets::count_slurmds_steps(site) == 0,
            "jobs that slurmd started still run here; start slurmd again, drain the node, and wait for them"
        );
        // The port is ours, so no slurmd of this name uses the sockets and files that follow.
        self.files.cache.iter().try_for_each(configless::Cache::link_for_commands)?;
        let sack =
            site.authentication.serves_sack.then(|| local_socket::bind(SACK_SOCKET.as_ref()));
        let sack = sack.transpose().with_context(|| format!("cannot listen on {SACK_SOCKET}"))?;
        let pid_file = site.own_path("SlurmdPidFile").unwrap_or("/run/slurmd.pid".into());
        let chores = [
            self.files.remember(),
            step_sockets::prepare_spool(site).context("SlurmdSpoolDir"),
            write_pid(&pid_file, site)
                .with_context(|| format!("SlurmdPidFile {}", pid_file.display())),
        ];
        let gaps = site.gaps.iter().map(Gap::to_string);
        for problem in
            gaps.chain(chores.into_iter().filter_map(Result::err).map(|it| format!("{it:#}")))
        {
            tracing::warn!("{problem}");
        }
        let agent = Agent::new(node, self.files).await?;
        Ok(Slurm { agent: Arc::new(agent), listeners: Some((listener, sack)).into() })
    }
}

fn write_pid(path: &Path, site: &Site) -> anyhow::Result<()> {
    jobfence_types::config::ensure_trusted(&path.with_file_name(""), site.slurm_user)?;
    // By a rename, so that no link in that place is followed.
    let mut file = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o644))
        .tempfile_in(path.with_file_name(""))?;
    writeln!(file, "{}", std::process::id())?;
    Ok(file.persist(path).map(drop)?)
}

pub struct Slurm {
    agent: Arc<Agent>,
    /// Slurm's port and the sack socket. `None` once `run` has taken them.
    listeners: std::sync::Mutex<Option<(TcpListener, Option<UnixListener>)>>,
}

#[async_trait]
impl Controller for Slurm {
    async fn run(&self) -> anyhow::Result<()> {
        let agent = &self.agent;
        let (listener, sack) =
            lock::lock(&self.listeners).take().context("it is running already")?;
        // Requests stay in the listen backlog until the GPU scan has defined the GPU indices.
        agent.settings.scan().await?;
        tokio::select! {
            result = agent.reconcile_jobs() => result,
            result = agent.keep_registered() => result,
            result = agent.keep_drains_mirrored() => result,
            result = agent.energy.keep_reading(|| agent.settings.site().measures_energy()) => result,
            result = agent.serve_sack(sack) => result,
            result = agent.serve(listener) => {
                agent.settings.plugins.stop().await;
                result
            }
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

    async fn change(
        &self,
        caller: Caller,
        jobs: Vec<Report>,
        change: JobChange,
    ) -> node::Result<node::Outcomes> {
        let limit =
            change.time.filter(|_| JobChange { time: None, ..change } == JobChange::default());
        let limit = limit
            .ok_or_else(|| node::Error::Conflict("the job is Slurm's; use scontrol".to_owned()))?;
        let mut outcomes = node::Outcomes::default();
        for job in jobs {
            outcomes.0.insert(
                job.id,
                self.agent.node.set_time_limit(job.id, limit, caller.is_admin()).await,
            );
        }
        Ok(outcomes)
    }
}
