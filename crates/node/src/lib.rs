//! The node: admission, the allocator, the journal, recovery, drain and events.
//!
//! [`Node`] is the interface that controllers use. A controller decides what runs and when;
//! the node decides whether it can be fenced, and fences it.

mod accounts;
mod allocator;
mod assigned;
mod available_gpus;
mod controller;
mod counters;
mod error;
mod events;
mod gpus;
mod inventory;
mod journal;
mod mig_manager;
mod once;
mod placement;
mod queued;
mod quota;
mod registry;
mod site_hooks;
mod snapshot;
mod stall;
mod state_dir;
mod status;
mod submission;
mod supervisor_query;
mod time_share;
mod unqueued;
mod wall_clock;
mod watch;

use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use tokio::sync::{Notify, broadcast, oneshot, watch as signal};

pub use accounts::{Caller, LOOKUP_ROLE, find_account, look_up_user};
pub use assigned::{Assignment, Device, Fraction};
pub use controller::{Controller, Gap, LicenceStatus, QueueStatus, Severity};
pub use error::{Error, Result};
pub use events::Events;
pub use inventory::Inventory;
pub use journal::{AttemptFilter, Filter, StateEntry};
pub use placement::place_near;
pub use queued::{Stage, Supply, Update};
pub use registry::{Accepted, Wait};
pub use snapshot::{JobsByGpu, RunningJob, Snapshot};
pub use state_dir::StateDir;
pub use status::{
    Drain, DrainCause, GpuList, GpuStatus, NodeState, SliceOrigin, SliceStatus, Status,
};
pub use submission::Submission;
pub use time_share::TimeShare;

use accounts::Accounts;
use jobfence_gpu::Helper;
use jobfence_runtime::fence::{Host, Tree};
use jobfence_runtime::launch::{Terminal, ToClient};
use jobfence_runtime::supervisor::SupervisorRequest;
use jobfence_sys::Channel;
use jobfence_types::config::Config;
use jobfence_types::{
    Cursor, JobId, JobRef, JobResult, Report, Signal, StepSpec, Steps, TimeLimit, Uid,
};
use registry::{Client, Registry, Routed};
use time_share::QueuePermit;

type Work = Box<dyn FnOnce(&mut Registry) + Send>;

/// A handle to the node. Clones share it.
#[derive(Clone)]
pub struct Node {
    work: mpsc::Sender<Work>,
    changes: signal::Receiver<()>,
    news: broadcast::Sender<JobId>,
    health_wanted: Arc<Notify>,
    is_stalled: signal::Sender<bool>,
    accounts: Arc<Accounts>,
    state_dir: Arc<StateDir>,
}

impl Node {
    /// Opens the journal, and takes over the jobs that an earlier daemon left.
    pub fn open(
        config: Config,
        tree: Tree,
        host: Host,
        state_dir: StateDir,
    ) -> anyhow::Result<Self> {
        let state_dir = Arc::new(state_dir);
        let helper = Helper::new(config.gpu.clone(), Some(state_dir.gpu_lock.clone()));
        let (probe, hook_cgroups) = (tree.site.gpu_limit_probe(), tree.site.hook_cgroups());
        let (changed, changes) = signal::channel(());
        let (mut registry, started) =
            Registry::open(config, tree, host, state_dir.clone(), changed)?;
        let (scan_due, news) = (registry.scan_due.subscribe(), registry.news.clone());
        let (work, queue) = mpsc::channel::<Work>();
        // One thread owns all state, so changes are serialized and an fsync never blocks socket I/O.
        std::thread::Builder::new().name("registry".to_owned()).spawn(move || {
            for work in queue {
                work(&mut registry);
            }
        })?;
        let node = Self {
            work,
            changes,
            news,
            health_wanted: Arc::default(),
            is_stalled: signal::Sender::default(),
            accounts: Arc::default(),
            state_dir,
        };
        tokio::spawn(node.clone().manage_gpus(helper, probe, scan_due));
        node.run_site_hooks(&hook_cgroups);
        for adopted in started {
            tokio::spawn(watch::follow(node.clone(), adopted));
        }
        Ok(node)
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Registry) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let stopped = || Error::Unavailable("the node is shutting down".to_owned());
        let (answer, answered) = oneshot::channel();
        let turn = QueuePermit::take().await;
        let work = move |registry: &mut Registry| QueuePermit::spend(turn, || work(registry));
        // The change takes effect even if the caller has stopped waiting for the result.
        self.work
            .send(Box::new(move |registry| drop(answer.send(work(registry)))))
            .map_err(|_| stopped())?;
        answered.await.map_err(|_| stopped())?
    }

    /// Like `with`, for a change that cannot fail.
    async fn change(&self, change: impl FnOnce(&mut Registry) + Send + 'static) -> Result<()> {
        self.with(|registry| {
            change(registry);
            Ok(())
        })
        .await
    }

    /// Runs periodic maintenance (expiry, pruning, repair of limits) until the registry thread stops.
    pub async fn run_maintenance(&self) -> Error {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            if let Err(error) =
                self.with_stall_detection(self.change(Registry::run_maintenance)).await
            {
                return error;
            }
        }
    }

    /// Returns once the registry thread has handled all earlier requests.
    pub async fn ping(&self) -> Result<()> {
        self.change(|_| ()).await
    }

    /// Applies the reloadable configuration tables. A job that has started keeps its hooks and rules.
    pub async fn reconfigure(&self, config: Config) -> Result<()> {
        self.change(move |registry| registry.reconfigure(&config)).await?;
        self.check_health_now();
        Ok(())
    }

    /// Stops starting jobs, and leaves running jobs alone. Removes the cgroup tree if no job is left in it.
    pub async fn close(&self) -> Result<()> {
        self.change(Registry::close).await
    }

    /// A channel that is notified whenever a waiting job may have become able to start.
    pub fn changes(&self) -> signal::Receiver<()> {
        self.changes.clone()
    }

    /// Events after `cursor`, or from now on.
    pub async fn events(&self, cursor: Option<Cursor>) -> Result<Events> {
        Events::open(self.clone(), cursor).await
    }

    pub async fn status(&self) -> Result<Status> {
        self.with(|registry| registry.status()).await
    }

    /// Stops starting jobs. With `is_down`, also ends the running jobs as NODE_FAIL.
    pub async fn drain(&self, by: Uid, reason: String, is_down: bool) -> Result<Status> {
        self.with(move |registry| {
            registry.drain(by, reason, is_down).and_then(|()| registry.status())
        })
        .await
    }

    /// Clears every drain.
    pub async fn undrain(&self, by: Uid) -> Result<Status> {
        self.with(move |registry| registry.resume(by).and_then(|()| registry.status())).await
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

    pub async fn list(&self, filter: Filter) -> Result<Vec<Report>> {
        self.with(move |registry| registry.list(&filter)).await
    }

    /// The results of the jobs that match a job or array reference, by id. Unlike `list`, includes pruned jobs.
    pub async fn results(
        &self,
        name: JobRef,
        after: Option<JobId>,
        limit: usize,
    ) -> Result<Vec<JobResult>> {
        self.with(move |registry| registry.results(name, after, limit)).await
    }

    /// The attempts after which a job was queued again, each with its serial number.
    pub async fn attempts(&self, filter: AttemptFilter) -> Result<Vec<(u64, Report)>> {
        self.with(move |registry| registry.attempts(&filter)).await
    }

    /// The job as last journalled.
    pub async fn recorded(&self, id: JobId) -> Result<Report> {
        self.with(move |registry| registry.report(id)).await
    }

    /// The job with its usage at this moment, if its supervisor answers.
    pub async fn report(&self, id: JobId) -> Result<Report> {
        match self.request(id, SupervisorRequest::Report).await {
            Err(Error::Conflict(_) | Error::Unavailable(_)) => self.recorded(id).await,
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

    async fn request(&self, id: JobId, request: SupervisorRequest) -> Result<Report> {
        self.request_with(id, request, None).await
    }

    async fn request_with(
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
        let failure = match watch::ask(&self.state_dir, attempt, &request, client).await {
            Ok(answer) => return answer,
            Err(failure) => failure,
        };
        // The supervisor has most likely just exited. Wait briefly for the job's end to be journalled, and route again.
        let mut changes = self.changes();
        let ended = async {
            let goes_on = |job: Report| {
                !job.verdict.state.has_ended() && state_dir::Attempt::of(&job) == attempt
            };
            while goes_on(self.recorded(id).await?) && changes.changed().await.is_ok() {}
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
