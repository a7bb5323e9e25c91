//! Requests for one job. The job's supervisor handles them if it has one, and the registry otherwise.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::sync::oneshot;

use super::{Node, once, supervisors};
use crate::jobs::Client;
use crate::registry::Routed;
use crate::{Error, Result, state_dir};
use jobfence_runtime::launch::{Terminal, ToClient};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_sys::Channel;
use jobfence_types::{JobId, Report, Signal, StepSpec, Steps, TimeLimit, Uid};

impl Node {
    /// The job with its usage at this moment, if its supervisor answers.
    pub async fn report(&self, id: JobId) -> Result<Report> {
        match self.request(id, SupervisorRequest::Report).await {
            Err(Error::Conflict(_) | Error::Unavailable(_)) => self.last_known(id).await,
            result => result,
        }
    }

    /// Cancels a job. Also succeeds if the job has already ended.
    pub async fn cancel(&self, id: JobId, reason: String, by: Uid) -> Result<Report> {
        self.request(id, SupervisorRequest::Cancel { reason, by: Some(by) }).await
    }

    pub async fn signal(
        &self,
        id: JobId,
        signal: Signal,
        all: bool,
        steps: Option<Steps>,
    ) -> Result<Report> {
        let key = once::current_key();
        let request = match steps {
            Some(steps) => SupervisorRequest::SignalSteps { steps, signal, all, key },
            None => SupervisorRequest::Signal { signal, all, key },
        };
        self.request(id, request).await
    }

    pub async fn suspend(&self, id: JobId, by_admin: bool) -> Result<Report> {
        if !by_admin {
            self.with(move |registry| registry.check_owner_may_suspend(id)).await?;
        }
        self.request(id, SupervisorRequest::Suspend { by_admin }).await
    }

    pub async fn resume(&self, id: JobId, by_admin: bool) -> Result<Report> {
        self.request(id, SupervisorRequest::Resume { by_admin }).await
    }

    pub async fn set_time_limit(
        &self,
        id: JobId,
        limit: TimeLimit,
        may_raise: bool,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::SetTimeLimit { limit, may_raise }).await
    }

    /// Moves a process into the user's job. If no job is named, uses the newest running job that accepts it.
    pub async fn adopt(&self, uid: Uid, job: Option<JobId>, pid: i32) -> Result<Report> {
        if pid == nix::unistd::getpid().as_raw() {
            return Err(Error::Forbidden(format!("pid {pid} is the daemon")));
        }
        let ids = self.with(move |registry| match job {
            Some(id) if registry.report(id)?.uid == uid => Ok(vec![id]),
            Some(id) => Err(Error::Forbidden(format!("job {id} is another user's"))),
            None => Ok(registry.running_jobs_of(uid)),
        });
        let mut refusal = Error::Forbidden("the user has no running job on this node".to_owned());
        for id in ids.await? {
            match self.request(id, SupervisorRequest::Adopt { pid }).await {
                Ok(report) => {
                    tracing::info!(job = %id, user = report.user, pid, "adopted a login");
                    return Ok(report);
                }
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// Starts another step, on the client's descriptors. Any error is sent to the client.
    pub async fn start_step(
        &self,
        id: JobId,
        spec: StepSpec,
        terminal: Option<Terminal>,
        client: UnixStream,
    ) {
        let request = SupervisorRequest::StartStep { spec, terminal };
        let client = Channel::new(client);
        if let Err(error) = self.request_with(id, request, Some(&client)).await {
            client.offer(&ToClient::Refused { reason: error.to_string() });
        }
    }

    /// Attaches a client to a job that waits for one, and returns once the job has started or ended.
    /// If the client hangs up first, the job is cancelled.
    pub async fn attach(
        &self,
        id: JobId,
        terminal: Option<Terminal>,
        stream: tokio::net::UnixStream,
    ) -> Result<()> {
        let (waiting, over) = oneshot::channel::<()>();
        let copy = std::os::fd::AsFd::as_fd(&stream)
            .try_clone_to_owned()
            .map_err(Error::unavailable("keep the connection"))?;
        let client = Client { channel: Channel::new(copy.into()), terminal, _waiting: waiting };
        self.change(move |registry| registry.attach(id, client)).await?;
        // A waiting client sends nothing, so a readable socket means that it has disconnected.
        let hang_up = async {
            loop {
                stream.readable().await?;
                let peek = || {
                    let flags = nix::sys::socket::MsgFlags::MSG_PEEK;
                    Ok(nix::sys::socket::recv(
                        std::os::fd::AsRawFd::as_raw_fd(&stream),
                        &mut [0],
                        flags,
                    )?)
                };
                match stream.try_io(tokio::io::Interest::READABLE, peek) {
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                    result => return result,
                }
            }
        };
        tokio::select! {
            biased;
            _ = over => Ok(()),
            _ = hang_up => self.with(move |registry| registry.lose_client(id)).await,
        }
    }

    pub(super) async fn request(&self, id: JobId, request: SupervisorRequest) -> Result<Report> {
        self.request_with(id, request, None).await
    }

    pub(super) async fn request_with(
        &self,
        id: JobId,
        request: SupervisorRequest,
        client: Option<&Channel>,
    ) -> Result<Report> {
        let (request, attempt) =
            match self.with(move |registry| registry.route(id, request)).await? {
                Routed::Done(report) => return Ok(*report),
                Routed::ToSupervisor(request, attempt) => (*request, attempt),
            };
        let failure = match supervisors::ask(&self.state_dir, attempt, &request, client).await {
            Ok(answer) => return answer,
            Err(failure) => failure,
        };
        // The supervisor has most likely just exited. Wait briefly for the job's end to be journalled, and route again.
        let mut changes = self.changes();
        let ended = async {
            let goes_on = |job: Report| {
                !job.verdict.state.has_ended() && state_dir::Attempt::of(&job) == attempt
            };
            while goes_on(self.last_known(id).await?) && changes.changed().await.is_ok() {}
            Result::Ok(())
        };
        let silent =
            Error::Unavailable(format!("the supervisor of job {id} does not answer: {failure}"));
        tokio::time::timeout(Duration::from_secs(1), ended).await.map_err(|_| silent)??;
        match self.with(move |registry| registry.route(id, request)).await? {
            Routed::Done(report) => Ok(*report),
            Routed::ToSupervisor(..) => Err(Error::Unavailable(format!(
                "job {id} has just been started again; ask once more"
            ))),
        }
    }
}
