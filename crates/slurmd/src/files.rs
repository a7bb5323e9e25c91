//! Gets the site's files at the daemon's start: from the node, or from slurmctld. With `-F`, also the node's name.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::configless::{self, Cache, Server};
use super::controllers::{Controllers, block_on};
use super::registration;
use super::site::Site;
use jobfence_runtime::hooks::node_name;
use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{ConfigFiles, GresList, Registered, Registration};
use jobfence_types::Uid;
use jobfence_types::config::{self, Config, Dynamic};

/// As slurmd's.
const RETRY: Duration = Duration::from_secs(10);

pub struct Files {
    pub site: Site,
    /// The configuration without Slurm's settings, so that Slurm's files can be read and applied again.
    pub own_config: Config,
    /// Set on a configless node.
    pub cache: Option<Cache>,
    /// Whether slurmctld did not answer, so that the files are those that it sent to an earlier daemon.
    pub is_stale: bool,
}

/// What an earlier daemon had from slurmctld. With it, a node recovers its jobs while slurmctld is down.
#[derive(Default, Serialize, Deserialize)]
struct Earlier {
    /// With SlurmUser, who may own it.
    cache: Option<(PathBuf, Uid)>,
    given_name: Option<String>,
    boot_id: String,
}

fn boot_id() -> std::io::Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

impl Earlier {
    fn path(config: &Config) -> PathBuf {
        config.state_dir.join("slurm-start.json")
    }

    /// A file that is missing or damaged only makes the daemon wait for slurmctld.
    fn read(config: &Config) -> Self {
        let path = Self::path(config);
        let text = config::ensure_trusted(&path, Uid::ROOT).and_then(|()| config::read_text(&path));
        text.ok().and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default()
    }
}

/// Repeats `ask` until it works, unless there is a `fallback`. Also returns whether that was taken.
fn insist<T>(
    what: &str,
    mut fallback: Option<T>,
    mut ask: impl FnMut() -> anyhow::Result<T>,
) -> (T, bool) {
    let mut last_said = String::new();
    loop {
        let error = match ask() {
            Ok(answer) => return (answer, false),
            Err(error) => format!("cannot get {what}: {error:#}"),
        };
        if let Some(earlier) = fallback.take() {
            tracing::warn!("{error}; going on as at the last start");
            return (earlier, true);
        }
        if error != last_said {
            tracing::warn!("{error}; trying again");
            last_said = error;
        }
        std::thread::sleep(RETRY);
    }
}

fn fetch(server: &Server, config: &Config) -> anyhow::Result<ConfigFiles> {
    block_on(configless::fetch(&Controllers::default(), &server.contact(config)?))
}

impl Files {
    /// Waits for slurmctld where it has to.
    pub fn for_daemon(config: &Config) -> anyhow::Result<Self> {
        let (mut own_config, earlier) = (config.clone(), Earlier::read(config));
        own_config.slurm.start_directory = std::env::current_dir().ok();
        let (mut cache, mut is_stale) = (None, false);
        if let Some(server) = Server::of(config)? {
            let is_trusted = |(path, admin): &(PathBuf, Uid)| {
                config::ensure_trusted(&path.join("slurm.conf"), *admin).is_ok()
            };
            let kept = earlier.cache.filter(is_trusted).map(|(path, _)| Cache(path));
            let found;
            (found, is_stale) = insist("Slurm's configuration", kept, || {
                let files = fetch(&server, config)?;
                let cache =
                    Cache::in_spool(&files, &config.node.name.clone().unwrap_or_else(node_name))?;
                cache.write(&files).map(|()| cache)
            });
            own_config.slurm.conf = Some(found.main_file());
            cache = Some(found);
        }
        if matches!(config.slurm.flags.dynamic, Some(Dynamic::Future(_))) {
            // The request is a registration without jobs, for which slurmctld would end those that still run.
            own_config.slurm.given_name = match earlier.given_name {
                Some(name) if earlier.boot_id == boot_id()? => Some(name),
                _ => {
                    let unnamed = Site::load(&own_config)?;
                    Some(
                        insist("a FUTURE node's name", None, || block_on(ask_for_name(&unnamed))).0,
                    )
                }
            };
        }
        Ok(Self { site: Site::load(&own_config)?, own_config, cache, is_stale })
    }

    /// Changes nothing on the node or in the cluster. A configless site's files go in `scratch`.
    pub fn for_inspection(config: &Config, scratch: &std::path::Path) -> anyhow::Result<Self> {
        let mut own_config = config.clone();
        let fetch = |server: Server| {
            let cache = Cache(scratch.join("conf-cache"));
            cache
                .write(&fetch(&server, config).context("cannot get Slurm's configuration")?)
                .map(|()| cache)
        };
        let cache = Server::of(config)?.map(fetch).transpose()?;
        own_config.slurm.conf = cache.as_ref().map(Cache::main_file).or(own_config.slurm.conf);
        Ok(Self { site: Site::load(&own_config)?, own_config, cache, is_stale: false })
    }

    /// Call once the state directory is the daemon's.
    pub fn remember(&self) -> anyhow::Result<()> {
        let (cache, given_name) = (
            self.cache.clone().map(|it| (it.0, self.site.slurm_user)),
            self.own_config.slurm.given_name.clone(),
        );
        if cache.is_none() && given_name.is_none() {
            return Ok(());
        }
        let path = Earlier::path(&self.own_config);
        let written = std::fs::write(
            &path,
            serde_json::to_vec(&Earlier { cache, given_name, boot_id: boot_id()? })?,
        );
        written.with_context(|| path.display().to_string())
    }
}

async fn ask_for_name(site: &Site) -> anyhow::Result<String> {
    let controllers = Controllers::default();
    let version = controllers.introduce(&site.contact).await?.version;
    let no_gres = Registration::with_gres(
        version,
        &GresList { version: version.number(), ..GresList::default() },
    );
    let message = registration::describe(site, site.shape, version, no_gres)?;
    let reply = controllers.ask(&site.contact, kind::REGISTRATION, &message).await?;
    let name = reply.read::<Registered>(kind::REGISTERED).map(|it| it.node).unwrap_or_default();
    ensure!(!name.is_empty(), "slurmctld has no FUTURE node with {} and the feature", site.shape);
    Ok(name.lossy())
}
