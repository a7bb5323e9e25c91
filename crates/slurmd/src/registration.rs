//! Registers the node's resources and running steps with slurmctld.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::sysinfo::sysinfo;

use super::agent::Agent;
use super::link::VERSION;
use super::records::lock;
use super::view::View;
use jobfence_slurm_proto::conf::Shape;
use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{Pong, Registered, Registration};

const MAX_PAUSE: Duration = Duration::from_secs(15);

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn load() -> Pong {
    let read = sysinfo().map(|system| Pong {
        load: (system.load_average().0 * 100.0) as u32,
        free_mib: system.ram_unused() >> 20,
    });
    read.unwrap_or_default()
}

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
                    tracing::info!("{said}");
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
        // Registering makes the node available, so send the drain to slurmctld first.
        if (self.settings.unsupported_setting().is_some()
            || self.fabric_obstacle().await?.is_some())
            && let Err(error) = self.mirror_drains().await
        {
            tracing::debug!("cannot drain the node before it registers: {error:#}");
        }
        let (view, began) = (self.settings.view(), Instant::now());
        let message = self.registration(&view).await?;
        let reply = self.controllers.ask(&view.site, kind::REGISTRATION, &message).await?;
        *lock(&self.registrar.answered_at) = Some(began);
        let name = &view.site.name;
        let has = format!(
            "{} CPUs, {} MiB and {} GPUs",
            message.cpus,
            message.memory_mib,
            view.gres.gpus.len()
        );
        Ok(match reply.read::<Registered>(kind::REGISTERED) {
            Ok(registered) => {
                *lock(&self.registrar.resources) = registered.resources.0;
                format!("registered as {name}, with {has}")
            }
            Err(_) => format!(
                "slurmctld rejects {name}, which has {has}; `scontrol show node {name}` says why"
            ),
        })
    }

    async fn registration(&self, view: &View) -> anyhow::Result<Registration> {
        let (site, shape, status) = (&view.site, view.shape(), self.node.status().await?);
        let (system, Pong { load, free_mib }) = (nix::sys::utsname::uname()?, load());
        let (memory, disk) = if site.overrides_hardware {
            (site.memory.0, site.disk_mib)
        } else {
            (
                status.memory_bytes + status.reserved_memory_bytes + status.huge_pages_bytes,
                site.real_disk_mib,
            )
        };
        let os = [system.sysname(), system.release(), system.version()]
            .map(|part| part.to_string_lossy())
            .join(" ");
        Ok(Registration {
            now: Timestamp::now().as_second(),
            agent_started: self.registrar.daemon_started.as_second(),
            host: jobfence_runtime::hooks::node_name().into(),
            node: (&site.name).into(),
            architecture: system.machine().as_encoded_bytes().into(),
            os: os.into(),
            cpus: shape.cpus,
            boards: shape.boards,
            sockets: shape.sockets,
            cores_per_socket: shape.cores_per_socket,
            threads_per_core: shape.threads_per_core,
            memory_mib: memory >> 20,
            disk_mib: disk,
            uptime: u32::try_from(sysinfo()?.uptime().as_secs()).unwrap_or(u32::MAX),
            load,
            free_mib,
            running: self.jobs.live_steps().await,
            release: format!("{} (jobfence {})", VERSION.release(), env!("CARGO_PKG_VERSION"))
                .into(),
            ..Registration::with_gres(VERSION, &view.gres.registration(site, shape.cpus))
        })
    }
}
