//! Authorises each request, and dispatches it to its handler.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Context;
use tokio::sync::watch;

use super::agent::Agent;
use super::link::Reply;
use super::refusal::Refusal;
use super::registration;
use jobfence_runtime::launch::Environment;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{CredType, EnergyReply, Header, Reader, Short, Version, Wire};
use jobfence_types::Uid;

/// A request whose token has been verified.
pub struct Request {
    pub header: Header,
    pub body: Vec<u8>,
    pub credentials: CredType,
    pub sender: Uid,
    /// Whether the sender is root or SlurmUser.
    pub is_privileged: bool,
    /// The original sender's address. For a forwarded request it comes from the header.
    pub origin: SocketAddr,
    /// Becomes true once the reply is sent to a peer that was still waiting, and is dropped after that attempt.
    pub is_answered: watch::Sender<bool>,
}

impl Request {
    pub fn read<T: Wire>(&self) -> Result<T, Refusal> {
        self.reader()?.finish().map_err(Refusal::malformed)
    }

    pub fn reader(&self) -> Result<Reader<'_>, Refusal> {
        let number = self.header.version;
        let version = Version::from_number(number).ok_or_else(|| Refusal::bad_version(number))?;
        Ok(Reader { version, credentials: self.credentials, rest: &self.body })
    }

    /// The request's own version. A housekeeping request that is older than all of ours is answered in our oldest.
    pub fn reply_version(&self) -> Version {
        Version::from_number(self.header.version).unwrap_or(Version::OLDEST)
    }

    pub fn reply(&self, kind: u16, body: &impl Wire) -> Reply {
        Reply::of(self.reply_version(), kind, body)
    }

    pub fn ensure_from(&self, owner: Uid) -> Result<(), Refusal> {
        if self.is_privileged || self.sender == owner {
            return Ok(());
        }
        Err(Refusal::new(
            code::NOT_PERMITTED,
            format!(
                "uid {} may not send message {} for uid {owner}",
                self.sender, self.header.kind
            ),
        ))
    }
}

impl Agent {
    /// Returns `None` for requests that get no reply.
    pub async fn handle(self: &Arc<Self>, request: &Request) -> Result<Option<Reply>, Refusal> {
        let done = |()| Reply::code(code::OK);
        let reply = match request.header.kind {
            kind::STEP_LAUNCH => {
                let is_for_srun = request.header.origin.0.is_none();
                self.launch_step(request)
                    .await
                    .map(done)
                    .map_err(|refusal| Refusal { is_for_srun, ..refusal })?
            }
            kind::SIGNAL | kind::KILL_STEP => Reply::code(self.signal(request).await?),
            kind::STATISTICS | kind::PIDS => self.statistics(request).await?,
            kind::FOR_STEP => Reply::code(self.pass_to_step(request).await?),
            kind::ATTACH => self.attach(request).await?,
            kind::FILE_BLOCK => Reply::code(self.take_block(request).await?),
            kind::JOB_OF_PID => self.job_of_pid(request).await?,
            kind::DAEMON_STATUS => self.daemon_status(request).await?,
            kind::NOTIFY => return self.notify(request).await.map(|()| None),
            other if !is_privileged_message(other) => {
                return Err(Refusal::unsupported(format!("message {other} is not supported")));
            }
            _ if !request.is_privileged => request.ensure_from(Uid::ROOT).map(done)?,
            _ => return self.obey_controller(request).await,
        };
        Ok(Some(reply))
    }

    async fn obey_controller(
        self: &Arc<Self>,
        request: &Request,
    ) -> Result<Option<Reply>, Refusal> {
        let done = |()| Reply::code(code::OK);
        let name = &self.settings.site().name;
        self.registrar.last_request.store(jiff::Timestamp::now().as_second(), Ordering::Relaxed);
        Ok(Some(match request.header.kind {
            kind::PING => request.reply(kind::PONG, &registration::load(name)),
            kind::REGISTER => {
                self.registrar.wanted.notify_one();
                request.reply(kind::PONG, &registration::load(name))
            }
            kind::HEALTH_CHECK => {
                self.node.check_health_now(Environment::new());
                Reply::code(code::OK)
            }
            kind::HEALTH_CHECK_WITH_STATE => {
                let answer = if request.read::<u8>()? == 0 { "no" } else { "yes" };
                self.node
                    .check_health_now([("SLURM_NODE_IS_HEALTHY".to_owned(), answer.into())].into());
                Reply::code(code::OK)
            }
            kind::ENERGY | kind::STEP_ENERGY => {
                let reply =
                    EnergyReply { node: name.into(), sensors: Short(vec![self.energy.reading()]) };
                let is_for_node = request.header.kind == kind::ENERGY;
                request.reply(
                    if is_for_node { kind::ENERGY_REPLY } else { kind::STEP_ENERGY_REPLY },
                    &reply,
                )
            }
            kind::MEMORY_USE => self.memory_use(request).await?,
            kind::MEMORY_CHANGE => self.change_memory(request.read()?, request.sender).await,
            kind::PROLOG_LAUNCH => {
                self.launch_prolog(request.reply_version(), request.read()?).await.map(done)?
            }
            kind::BATCH_LAUNCH => self.launch_batch(request).await.map(done)?,
            kind::SUSPEND => self.suspend(request.read()?, request.sender).await.map(done)?,
            // From a node below this one in a wide step's tree.
            kind::STEP_COMPLETE => {
                let told = self.report_step_end(&request.read()?).await;
                Reply::code(told.map_err(|error| Refusal::new(code::CANNOT_CONNECT, error))?)
            }
            ending @ (kind::TERMINATE | kind::TIME_LIMIT | kind::PREEMPT | kind::ABORT) => {
                Reply::code(self.end_job(ending, request.read()?, request.sender).await?)
            }
            _ => {
                self.handle_one_way_request(request).await?;
                return Ok(None);
            }
        }))
    }

    async fn handle_one_way_request(self: &Arc<Self>, request: &Request) -> Result<(), Refusal> {
        let (agent, by) = (self.clone(), request.sender);
        let log_failure = |error: anyhow::Error| tracing::error!("{error:#}");
        match request.header.kind {
            kind::SHUTDOWN => {
                tracing::info!(%by, "asked through Slurm to stop");
                self.shutdown.notify_one();
            }
            // The programs run apart from the request, which a daemon that is stopping would wait for.
            kind::REBOOT => {
                let message = request.read()?;
                tracing::info!(%by, "asked through Slurm to reboot");
                tokio::spawn(async move {
                    agent.reboot(message).await.context("cannot reboot").map_err(log_failure)
                });
            }
            kind::POWER_ACTION => {
                let message = request.read()?;
                tracing::info!(%by, "asked through Slurm to run a power action");
                tokio::spawn(
                    async move { agent.run_power_action(message).await.map_err(log_failure) },
                );
            }
            other => {
                tracing::info!(%by, "asked through Slurm to reconfigure");
                // A body in a version before ours is not read. The node then asks for the files.
                let files = request.read().ok().filter(|_| other == kind::RECONFIGURE_WITH_FILES);
                self.read_files_again(files).await;
                self.registrar.wanted.notify_one();
            }
        }
        Ok(())
    }
}

fn is_privileged_message(message: u16) -> bool {
    use kind::*;
    [
        PING,
        REGISTER,
        HEALTH_CHECK,
        ENERGY,
        RECONFIGURE,
        RECONFIGURE_WITH_FILES,
        SHUTDOWN,
        REBOOT,
        POWER_ACTION,
        HEALTH_CHECK_WITH_STATE,
        STEP_ENERGY,
        MEMORY_USE,
        MEMORY_CHANGE,
        PROLOG_LAUNCH,
        BATCH_LAUNCH,
        SUSPEND,
        STEP_COMPLETE,
        TERMINATE,
        TIME_LIMIT,
        PREEMPT,
        ABORT,
    ]
    .contains(&message)
}
