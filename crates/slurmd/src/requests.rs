//! Authorises each request, and dispatches it to its handler.

use std::net::SocketAddr;
use std::sync::Arc;

use super::agent::Agent;
use super::link::Reply;
use super::refusal::Refusal;
use super::registration;
use jobfence_slurm_proto::wire::numbers::{code, kind};
use jobfence_slurm_proto::wire::{EnergyReply, Header, StepComplete, Version, Wire, decode};
use jobfence_types::Uid;

/// A request whose token has been verified.
pub struct Request {
    pub header: Header,
    pub body: Vec<u8>,
    pub sender: Uid,
    /// Whether the sender is root or SlurmUser.
    pub is_privileged: bool,
    /// The original sender's address. For a forwarded request it comes from the header.
    pub origin: SocketAddr,
}

impl Request {
    pub fn read<T: Wire>(&self) -> Result<T, Refusal> {
        let number = self.header.version;
        let version = Version::from_number(number).ok_or_else(|| Refusal::bad_version(number))?;
        decode(version, &self.body).map_err(Refusal::malformed)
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
            kind::NOTIFY => return self.notify(request).await.map(|()| None),
            other if !is_privileged_message(other) => {
                return Err(Refusal::unsupported(format!(
                    "message {other} is not supported; sbcast, sattach and PMI are among those"
                )));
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
        Ok(Some(match request.header.kind {
            kind::PING => request.reply(kind::PONG, &registration::load()),
            kind::REGISTER => {
                self.registrar.wanted.notify_one();
                request.reply(kind::PONG, &registration::load())
            }
            kind::HEALTH_CHECK => {
                self.node.check_health_now();
                Reply::code(code::OK)
            }
            kind::ENERGY => request
                .reply(kind::ENERGY_REPLY, &EnergyReply::unmeasured(&self.settings.site().name)),
            kind::PROLOG_LAUNCH => self.launch_prolog(request.read()?).await.map(done)?,
            kind::BATCH_LAUNCH => self.launch_batch(request.read()?).await.map(done)?,
            kind::SUSPEND => self.suspend(request.read()?, request.sender).await.map(done)?,
            // Sent by a slurmd that treats this node as its parent in a wide step's tree. Pass it on to slurmctld.
            kind::STEP_COMPLETE => {
                let told = self.tell(kind::STEP_COMPLETE, &request.read::<StepComplete>()?).await;
                Reply::code(told.map_err(|error| Refusal::new(code::CANNOT_CONNECT, error))?)
            }
            ending @ (kind::TERMINATE | kind::TIME_LIMIT | kind::PREEMPT | kind::ABORT) => {
                Reply::code(self.end_job(ending, request.read()?, request.sender).await?)
            }
            unanswered => {
                self.handle_one_way_request(unanswered, request.sender).await;
                return Ok(None);
            }
        }))
    }

    async fn handle_one_way_request(&self, order: u16, by: Uid) {
        match order {
            kind::SHUTDOWN => {
                tracing::info!(%by, "asked through Slurm to stop");
                self.shutdown.notify_one();
            }
            kind::REBOOT => tracing::warn!(
                "slurmctld asks for a reboot, which is not supported; reboot the node by hand"
            ),
            _ => {
                match self.settings.reconfigure(None).await {
                    Ok(_) => tracing::info!(%by, "read Slurm's configuration again"),
                    Err(error) => {
                        tracing::error!("keeping Slurm's old configuration: {error:#}");
                        self.settings.unsupported.set_reconfigure_error(Some(&error));
                    }
                }
                self.registrar.wanted.notify_one();
            }
        }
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
