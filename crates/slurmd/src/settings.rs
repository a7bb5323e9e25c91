//! Slurm's configuration as the node has read it, and reading it again.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::sync::{Mutex, watch};

use super::configless::Cache;
use super::files::Files;
use super::gres::{GresOrder, Inventory};
use super::plugins::{Loaded, Plugins};
use super::site::Site;
use super::topology::Topology;
use super::unsupported::Unsupported;
use super::view::View;
use jobfence_node::Node;
use jobfence_slurm_proto::wire::ConfigFiles;
use jobfence_types::CpuSet;
use jobfence_types::config::Config;

/// Timeout for reading Slurm's files, including NSS lookups.
const READING_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Settings {
    node: Node,
    /// The configuration without Slurm's settings, so that Slurm's files can be read and applied again.
    own_config: Mutex<Config>,
    view: watch::Sender<Arc<View>>,
    /// The node's CPUs.
    cpus: CpuSet,
    /// Set on a configless node.
    pub cache: Option<Cache>,
    /// Whether the node started from files that slurmctld sent to an earlier daemon.
    pub has_stale_files: AtomicBool,
    gres_order: GresOrder,
    pub unsupported: Unsupported,
    pub plugins: Plugins,
    pub gpu_timeout: Duration,
}

impl Settings {
    pub async fn new(
        node: Node,
        Files { site, own_config, cache, is_stale }: Files,
        gres_order: GresOrder,
    ) -> anyhow::Result<Self> {
        let cpus = node.status().await?.cpus;
        let topology = Topology::read(&cpus, site.socket)?;
        let view = View { site: Arc::new(site), topology, gres: Inventory::default() };
        let settings = Self {
            node,
            view: watch::Sender::new(Arc::new(view)),
            cpus,
            cache,
            has_stale_files: is_stale.into(),
            gres_order,
            unsupported: Unsupported::new(),
            plugins: Plugins::new(),
            gpu_timeout: own_config.gpu.timeout.0,
            own_config: own_config.into(),
        };
        // With no timeout, since there is no earlier result.
        let plugins = settings.plugins.refresh(&settings.site(), Duration::MAX).await;
        settings.unsupported.set_required_plugin(plugins.failure());
        Ok(settings)
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    pub fn site(&self) -> Arc<Site> {
        self.view().site.clone()
    }

    pub async fn scan(&self) -> anyhow::Result<()> {
        self.scan_for(None).await
    }

    async fn scan_for(&self, new_site: Option<Site>) -> anyhow::Result<()> {
        let (devices, order) = (self.node.devices().await?, self.gres_order);
        let topology =
            new_site.as_ref().map(|site| Topology::read(&self.cpus, site.socket)).transpose()?;
        self.view.send_modify(|view| {
            let site = new_site.unwrap_or_else(|| Site::clone(&view.site));
            *view = Arc::new(View::new(
                site,
                topology.unwrap_or_else(|| view.topology.clone()),
                devices,
                order,
            ));
        });
        if let Err(error) = self.view().move_to_reserved_cores() {
            tracing::warn!("the daemon cannot keep to the reserved cores: {error}");
        }
        Ok(())
    }

    /// Reads Slurm's files again, and applies them to `successor`, or else to jobfence's current configuration.
    /// On an error the old settings stay.
    pub async fn reconfigure(&self, successor: Option<Config>) -> anyhow::Result<Config> {
        let mut own_config = self.own_config.lock().await;
        // The `[slurm]` table takes a restart, and ours says where the files are and what the node is called.
        let next = successor.map_or_else(
            || own_config.clone(),
            |mut config| {
                config.slurm = own_config.slurm.clone();
                config
            },
        );
        let (config, old) = (next.clone(), self.site());
        let permit = self.unsupported.conf_reader.clone().try_acquire_owned();
        let permit = permit.context("an earlier read of it still hangs")?;
        let reading = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            let site = Site::load(&config)?;
            let applied = site.apply_to(&config);
            applied.hooks.inspect()?;
            anyhow::Ok((site, applied))
        });
        let (site, applied) = tokio::time::timeout(READING_TIMEOUT, reading)
            .await
            .context("reading it hangs")???;
        site.ensure_supported()?;
        if (&site.name, &site.listen) != (&old.name, &old.listen) {
            bail!("the node's name or address has changed, which takes a restart of the daemon");
        }
        self.node.set_hooks(applied.hooks.clone()).await?;
        self.node.set_promised_memory(applied.node.promised_memory).await?;
        *own_config = next;
        self.scan_for(Some(site)).await?;
        self.load_plugins().await;
        self.unsupported.set_reconfigure_error(None);
        Ok(applied)
    }

    /// Replaces a configless node's files. `reconfigure` then reads them.
    pub async fn store(&self, files: ConfigFiles) -> anyhow::Result<()> {
        let Some(cache) = self.cache.clone() else { return Ok(()) };
        let _one_at_a_time = self.own_config.lock().await;
        let writing = tokio::task::spawn_blocking(move || cache.write(&files));
        tokio::time::timeout(READING_TIMEOUT, writing).await.context("writing it hangs")???;
        self.has_stale_files.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Why no job may start here. Uses cached results, and reads no file.
    pub fn unsupported_setting(&self) -> Option<String> {
        self.unsupported.setting(&self.site())
    }

    /// Reads `plugstack.conf` again, and has the node drained while a required plugin does not load.
    pub async fn load_plugins(&self) -> Arc<Loaded> {
        let site = self.site();
        let plugins = self.plugins.refresh(&site, site.message_timeout / 5).await;
        self.unsupported.set_required_plugin(plugins.failure());
        plugins
    }

    /// jobfence's configuration, with Slurm's settings added.
    pub async fn config(&self) -> Config {
        self.site().apply_to(&*self.own_config.lock().await)
    }
}
