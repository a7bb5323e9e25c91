//! `jobfence daemon`: puts the node, its controller and the API together.

use anyhow::{Context, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};

use crate::api::{self, Socket, TlsListener};
use crate::config::Config;
use crate::controller::Choice;
use crate::controller::policy::Policy;
use crate::fence::{Host, Tree};
use crate::job::Signal;
use crate::metrics::Exporter;
use crate::node::{Node, StateDir};
use crate::{check, sys};

/// Not -1000: if the node has nothing else left to kill, it should not hang instead.
const OOM_SHELTER: &str = "-999";

pub fn run(mut config: Config) -> anyhow::Result<()> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .init();
    let choice = Choice::read(&mut config)?;
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    std::env::set_current_dir("/")?;
    // Supervisors are ours to reap, whatever our parent did with SIGCHLD.
    sys::reset_signal(Signal(libc::SIGCHLD))?;
    // Each running job takes a few descriptors.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    config.ensure_trusted()?;
    Policy::configured(&config.policy).iter().try_for_each(Policy::check)?;
    let exporter = Exporter::bind(&config.metrics)?;
    let tree = Tree::claim(&config)?;
    let checked = match check::shortfall(&tree.site, config.minimum_level) {
        Some(shortfall) => Err(anyhow::anyhow!(shortfall)),
        None => Host::inspect(&config, &tree.site).and_then(|host| {
            let state_dir = StateDir::claim(&config.state_dir)?;
            Ok((host, state_dir, TlsListener::bind(&config.api)?, Socket::bind(&config.socket)?))
        }),
    };
    let (host, state_dir, tls, socket) = checked.inspect_err(|_| tree.abandon())?;
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", OOM_SHELTER) {
        tracing::warn!(
            "the daemon and its supervisors are not sheltered from the OOM killer: {error}"
        );
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served =
        runtime.block_on(serve(config, choice, tree, host, state_dir, &socket, (tls, exporter)));
    socket.remove().context("cannot remove the socket")?;
    served
}

async fn serve(
    config: Config,
    choice: Choice,
    tree: Tree,
    host: Host,
    state_dir: StateDir,
    socket: &Socket,
    (tls, exporter): (Option<TlsListener>, Exporter),
) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (levels, cpus, memory) =
        (tree.site.best_enforcement(&config.isolation), host.offer.cpus.clone(), host.job_memory);
    let node = Node::open(config.clone(), tree, host, state_dir)?;
    let controller = match choice.build(node.clone()).await {
        Ok(controller) => controller,
        Err(error) => return node.close().await.map_err(Into::into).and(Err(error)),
    };
    exporter.start(&node)?;
    tracing::info!(socket = ?config.socket, %cpus, "ready: jobs share {memory}, held at {levels}");
    tokio::select! {
        error = api::serve(socket, tls, node.clone(), controller.clone(), config.api) => bail!("the API stopped: {error}"),
        result = controller.run() => result.context("the controller stopped")?,
        error = node.keep_house() => bail!("the node stopped: {error}"),
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; running jobs go on");
    Ok(node.close().await?)
}
