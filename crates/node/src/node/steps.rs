//! Starting a job's steps, and steering one of them.

use std::os::unix::net::UnixStream;

use tokio::sync::oneshot;

use super::Node;
use crate::jobs::Client;
use crate::{Error, Result};
use jobfence_runtime::launch::{Terminal, ToClient};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_sys::Channel;
use jobfence_types::{Cause, Container, JobId, Reach, Report, Signal, StepId, StepSpec, TaskSet};

impl Node {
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

    /// Starts another step, on the client's descriptors. Any error is sent to the client.
    pub async fn start_step(
        &self,
        id: JobId,
        spec: StepSpec,
        terminal: Option<Terminal>,
        client: UnixStream,
    ) {
        let request = SupervisorRequest::start_step(spec, terminal);
        let client = Channel::new(client);
        if let Err(error) = self.request_with(id, request, Some(&client)).await {
            client.offer(&ToClient::Refused { reason: error.to_string() });
        }
    }

    /// Starts a step's tasks. Idempotent. The results of the ended steps in `keep` stay in the report.
    pub async fn start_tasks(&self, id: JobId, set: TaskSet, keep: Vec<StepId>) -> Result<Report> {
        self.request(id, SupervisorRequest::StartTasks { set: Box::new(set), keep }).await
    }

    /// Runs one of this program's roles as the job's user, inside the job, with `socket` as its stdin and stdout.
    pub async fn start_helper(&self, id: JobId, role: &str, socket: UnixStream) -> Result<()> {
        let request = SupervisorRequest::StartHelper { role: role.to_owned() };
        self.request_with(id, request, Some(&Channel::new(socket))).await.map(drop)
    }

    /// Takes a container into a job from `assign_gpus`. Repeat it until the report has the container as fenced.
    pub async fn borrow(&self, id: JobId, container: Container) -> Result<Report> {
        self.request(id, SupervisorRequest::Borrow { container }).await
    }

    pub async fn signal_tasks(
        &self,
        id: JobId,
        step: StepId,
        signal: Signal,
        reach: Reach,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::SignalTasks { step, signal, reach }).await
    }

    pub async fn end_tasks(
        &self,
        id: JobId,
        step: StepId,
        cause: Cause,
        reason: String,
        notice: Option<String>,
        with_grace: bool,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::EndTasks { step, cause, reason, notice, with_grace })
            .await
    }

    /// Writes to a step's stderr.
    pub async fn tell(&self, id: JobId, step: StepId, text: String) -> Result<Report> {
        self.request(id, SupervisorRequest::Tell { step, text }).await
    }

    /// The report, with this running step's usage and pids.
    pub async fn measure(&self, id: JobId, step: StepId) -> Result<Report> {
        self.request(id, SupervisorRequest::Measure { step }).await
    }
}
