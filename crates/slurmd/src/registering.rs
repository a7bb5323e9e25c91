//! Keeps the node registered with slurmctld, with its resources and running steps.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::agent::Agent;
use super::lock::lock;
use super::registration;
use super::view::View;
use jobfence_slurm_proto::conf::Shape;
use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{Registered, Registration, Version};

const MAX_PAUSE: Duration = Duration::from_secs(15);
const IS_CONFIGLESS: u16 = 0x1;

impl View {
    /// The topology to register: the configured one if the node has enough CPUs, since core numbers follow it.
    fn shape(&self) -> Shape {
        let (real, site) = (self.topology.shape(), &self.site);
        if site.overrides_hardware || real.cpus >= site.shape.cpus { site.shape } else { real }
    }
}

impl Agent {
    pub async fn keep_registered(&self) -> anyhow::Result<()> {
        let mut last_said = String::new();
        loop {
            let mut pause = MAX_PAUSE / 32;
            loop {
                let (said, is_answered) = match self.register().await {
                    Ok(said) => (said, true),
                    Err(error) => (format!("cannot register: {error:#}; trying again"), false),
                };
                if said != last_said {
                    if is_answered {
                        tracing::info!("{said}")
                    } else {
                        tracing::warn!("{said}")
                    }
                    last_said = said;
                }
                if is_answered {
                    break;
                }
                tokio::select! {
                    () = tokio::time::sleep(pause) => pause = (pause * 2).min(MAX_PAUSE),
                    () = self.registrar.wanted.notified() => {}
                }
            }
            self.registrar.wanted.notified().await;
        }
    }

    /// Registers once, and returns a line for the log.
    async fn register(&self) -> anyhow::Result<String> {
        // Ask each time, since slurmctld asks its nodes to register when it has been upgraded.
        let introduction = self.controllers.introduce(&self.settings.site().contact).await?;
        if self.settings.has_stale_files.load(Ordering::Relaxed) {
            self.read_files_again(None).await;
        }
        // Registering makes the node available, so send the drain to slurmctld first.
        if (self.settings.unsupported_setting().is_some()
            || self.fabric_obstacle().await?.is_some())
            && let Err(error) = self.mirror_drains().await
        {
            tracing::debug!("cannot drain the node before it registers: {error:#}");
        }
        let (view, began, version) = (self.settings.view(), Instant::now(), introduction.version);
        let message = self.registration(&view, version).await?;
        let reply = self.controllers.ask(&view.site.contact, kind::REGISTRATION, &message).await?;
        *lock(&self.registrar.answered_at) = Some(began);
        let name = &view.site.name;
        let has = format!(
            "{} CPUs, {} MiB and {} GPUs",
            message.cpus,
            message.memory_mib,
            view.gres.gpus.len()
        );
        let warning =
            introduction.unknown_release().map(|it| format!("; {it}")).unwrap_or_default();
        Ok(match reply.read::<Registered>(kind::REGISTERED) {
            Ok(registered) => {
                *lock(&self.registrar.resources) = registered.resources.0;
                format!("registered as {name}, with {has}, in {version}{warning}")
            }
            Err(_) => format!(
                "slurmctld rejects {name}, which has {has}; `scontrol show node {name}` says why"
            ),
        })
    }

    pub async fn real_memory_mib(&self) -> jobfence_node::Result<u64> {
        let status = self.node.status().await?;
        Ok((status.memory_bytes + status.reserved_memory_bytes + status.huge_pages_bytes) >> 20)
    }

    async fn registration(&self, view: &View, version: Version) -> anyhow::Result<Registration> {
        let (site, shape, started) = (&view.site, view.shape(), self.registrar.daemon_started);
        let start =
            Registration::with_gres(version, &view.gres.registration(version, site, shape.cpus));
        let mut message = registration::describe(site, shape, version, start)?;
        if !site.overrides_hardware {
            message.memory_mib = self.real_memory_mib().await?;
        }
        // The kernel's total may have the GPUs' memory, or exceed our container's limit.
        let has_own_figure = site
            .flags
            .node_keys
            .as_ref()
            .is_some_and(|keys| keys.to_lowercase().contains("realmemory"));
        if let Some(mut line) = site.dynamic_line.clone().filter(|_| !has_own_figure) {
            message.memory_mib = self.real_memory_mib().await?;
            line.pairs.retain(|(key, _)| key != "RealMemory");
            line.pairs.push(("RealMemory".to_owned(), message.memory_mib.to_string()));
            message.dynamic_config = line.to_text().into();
        }
        if site.flags.reports_boot {
            message.uptime =
                u32::try_from(Timestamp::now().as_second() - started.as_second()).unwrap_or(0);
        }
        if self.settings.cache.is_some() {
            message.flags |= IS_CONFIGLESS;
        }
        Ok(Registration {
            agent_started: started.as_second(),
            running: self.jobs.live_steps().await,
            energy: self.energy.reading(),
            ..message
        })
    }
}
