//! `jobfence daemon`: starts the node, its controller and the API.

use std::sync::Arc;

use anyhow::{Context, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{self, SignalKind, signal};

use crate::check;
use crate::controller::Choice;
use crate::detach;
use crate::log::{Log, Sink};
use crate::service::{self, Reloader};
use jobfence_node::{Node, StateDir};
use jobfence_runtime::fence::{Host, Tree};
use jobfence_server::api::{self, Api, Socket, TlsListener};
use jobfence_server::metrics::Exporter;
use jobfence_sys as sys;
use jobfence_types::Signal;
use jobfence_types::config::{Config, LogFormat};

/// The daemon's `oom_score_adj`. Not -1000, so that a node with nothing else to OOM-kill does not hang.
const DAEMON_OOM_SCORE_ADJ: &str = "-999";

/// What the daemon is started with.
struct Setup {
    /// The configuration as read from our own file.
    own_config: Config,
    /// `own_config` plus the settings from the controller's files.
    config: Config,
    choice: Choice,
    log: Log,
}

pub fn run(config: Config) -> anyhow::Result<u8> {
    if config.slurm.flags.detaches && !detach::is_the_copy() {
        return detach::start_copy();
    }
    let (format, log) = (config.log.format, Log::start(Sink::open(&config.log)?)?);
    let mut is_detached = false;
    match start(config, log, &mut is_detached) {
        // A plain text line would break a JSON log's parser, and a detached daemon has no stderr.
        Err(error) if format == LogFormat::Json || is_detached => {
            tracing::error!("{error:#}");
            Ok(1)
        }
        result => result.map(|()| 0),
    }
}

fn start(own_config: Config, log: Log, is_detached: &mut bool) -> anyhow::Result<()> {
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let mut config = own_config.clone();
    let choice = Choice::read(&mut config)?;
    let detaches = config.slurm.flags.detaches;
    let sink = Sink::open(&config.log);
    log.switch_to(if detaches {
        sink.context("in the background the log needs journald, or -L in a directory that other users cannot write; or use -D")?
    } else {
        sink?
    })?;
    std::env::set_current_dir("/")?;
    // Reset SIGCHLD, which our parent may have ignored: we must reap the supervisors.
    sys::reset_signal(Signal(libc::SIGCHLD))?;
    // Each running job takes a few descriptors.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    service::check_config(&config)?;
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
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", DAEMON_OOM_SCORE_ADJ) {
        tracing::warn!(
            "the daemon and its supervisors are not sheltered from the OOM killer: {error}"
        );
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let setup = Setup { own_config, config, choice, log };
    let served = runtime.block_on(serve(
        setup,
        tree,
        host,
        state_dir,
        &socket,
        (tls, exporter),
        is_detached,
    ));
    socket.remove().context("cannot remove the socket")?;
    served
}

async fn serve(
    Setup { own_config, config, choice, log }: Setup,
    tree: Tree,
    host: Host,
    state_dir: StateDir,
    socket: &Socket,
    (tls, exporter): (Option<TlsListener>, Exporter),
    is_detached: &mut bool,
) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangup = signal(SignalKind::hangup())?;
    let (levels, cpus, memory) =
        (tree.site.best_enforcement(&config.isolation), host.offer.cpus.clone(), host.job_memory);
    let node = Node::open(config.clone(), tree, host, state_dir)?;
    let controller = match choice.build(node.clone()).await {
        Ok(controller) => controller,
        Err(error) => return node.close().await.map_err(Into::into).and(Err(error)),
    };
    exporter.start(&node)?;
    let reloader = Reloader::new(own_config, node.clone(), controller.clone(), log);
    tokio::spawn(reload_on(hangup, reloader.clone()));
    let reload = Arc::new(move || reloader.reload());
    let api = Api { node: node.clone(), controller: controller.clone(), reload };
    let status = format!("jobs share {memory}, held at {levels}");
    tracing::info!(socket = config.socket.to_str(), cpus = cpus.to_string(), "ready: {status}");
    service::announce_ready(&status);
    if config.slurm.flags.detaches {
        detach::finish()?;
        *is_detached = true;
    }
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        controller.stop().await;
    };
    tokio::select! {
        error = api::serve(socket, tls, api, config.api) => bail!("the API stopped: {error}"),
        result = controller.run() => result.context("the controller stopped")?,
        error = node.run_maintenance() => bail!("the node stopped: {error}"),
        error = service::feed_watchdog(&node) => bail!("the node stopped: {error}"),
        () = stop => {}
    }
    tracing::info!("stopping; running jobs go on");
    service::announce_stopping();
    Ok(node.close().await?)
}

async fn reload_on(mut hangup: unix::Signal, reloader: Arc<Reloader>) {
    while hangup.recv().await.is_some() {
        tracing::info!("asked by SIGHUP to reload");
        if let Err(error) = reloader.reload().await {
            tracing::error!("the reload broke off: {error}");
        }
    }
}
