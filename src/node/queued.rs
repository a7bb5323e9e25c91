//! The interface for a controller that leaves placement to the node, and decides only what starts when.

use std::collections::BTreeSet;

use super::once::current_key;
use super::{Accepted, Caller, Error, Node, Result, Wait, watch};
use crate::job::{
    Bytes, CardOffer, Cause, JobChange, JobId, Report, Request, RequeueMode, Spec, Uid,
};
use crate::launch::Account;
use crate::supervisor::SupervisorRequest;

/// A spec on its way in. Its controller may change it, but not whose it is.
pub struct Submission {
    pub spec: Spec,
    /// For the job's report.
    pub notes: Vec<String>,
    pub(super) account: Account,
    /// Of the spec as it came, if it has a key.
    pub(super) digest: Option<Vec<u8>>,
}

impl Submission {
    pub fn account(&self) -> &Account {
        &self.account
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    AwaitingClient,
    Held,
    /// It needs only `start`.
    Waiting,
    Started,
    Ended,
}

/// All that jobs can have together.
#[derive(Clone, Debug, Default)]
pub struct Supply {
    /// The CPUs of each core.
    pub cores: Vec<u32>,
    pub memory: Bytes,
    pub scratch: Bytes,
    /// Each with whether it is in service.
    pub cards: Vec<(CardOffer, bool)>,
}

/// What has changed since the last call. The first has every job that has not ended.
pub struct Update {
    pub jobs: Vec<(Report, Stage)>,
    pub supply: Supply,
    /// Whether something other than a job has changed, so that a refused start is worth another try.
    pub has_changed: bool,
}

impl Node {
    /// Checks what needs no knowledge of the node, and finds out whose job it is.
    pub async fn receive(&self, caller: Caller, spec: Spec) -> Result<Submission> {
        spec.validate()?;
        let account = self.accounts.for_job(caller, spec.user.as_deref()).await?;
        let digest = spec.key.as_ref().map(|_| spec.digest()).transpose();
        let digest = digest.map_err(Error::unavailable("encode the job"))?;
        Ok(Submission { spec, notes: Vec::new(), account, digest })
    }

    /// The job that this submission's key has already made.
    pub async fn earlier(&self, submission: &Submission) -> Result<Option<Report>> {
        let Some(key) = submission.spec.key.clone() else { return Ok(None) };
        let (uid, digest) = (submission.account.uid, submission.digest.clone());
        self.with(move |registry| registry.keyed(uid, &key, digest.as_deref())).await
    }

    /// What a spec comes to on this node. Fails if it could never be granted.
    pub async fn resolve(&self, spec: &Spec) -> Result<Request> {
        spec.validate()?;
        if spec.wants_gpus() {
            self.learn_gpus(spec.clone()).await?;
        }
        let spec = spec.clone();
        self.with(move |registry| {
            registry.measure_host_memory().and_then(|()| registry.resolve(&spec))
        })
        .await
    }

    /// Journals it as a waiting job, or as one for each task of its array.
    pub async fn accept(&self, submission: Submission) -> Result<Accepted> {
        submission.spec.validate()?;
        self.with(move |registry| registry.accept(submission)).await
    }

    /// The report that `accept` would give.
    pub async fn preview(&self, submission: Submission) -> Result<Report> {
        self.with(move |registry| Ok(registry.draft(submission)?.main())).await
    }

    /// For a job that has not ended.
    pub async fn owner_of(&self, id: JobId) -> Result<Account> {
        self.with(move |registry| registry.owner_of(id)).await
    }

    /// For a job that has not started: its spec as it is now, to be changed and given to `amend`.
    pub async fn reopen(&self, id: JobId) -> Result<Submission> {
        self.with(move |registry| registry.reopen(id)).await
    }

    pub async fn amend(
        &self,
        id: JobId,
        new: Submission,
        array_limit: Option<u32>,
    ) -> Result<Report> {
        new.spec.validate()?;
        let key = current_key();
        self.with(move |registry| registry.amend(id, new, array_limit, key)).await
    }

    /// For a job that has started. Takes only the name and the comment.
    pub async fn relabel(&self, id: JobId, change: &JobChange) -> Result<Report> {
        let (name, comment) = (change.name.clone(), change.comment.clone());
        self.request(id, SupervisorRequest::Relabel { name, comment }).await
    }

    /// Only one caller may use this, since it forgets what it has told.
    pub async fn update(&self) -> Result<Update> {
        self.with(|registry| registry.take_update()).await
    }

    /// Like `update`, for a caller that has forgotten all that it was told.
    pub async fn first_update(&self) -> Result<Update> {
        self.with(|registry| registry.take_first_update()).await
    }

    /// Starts a waiting job now, or says why it must wait.
    pub async fn start(&self, id: JobId) -> Result<Option<Wait>> {
        let node = self.clone();
        let runtime = tokio::runtime::Handle::current();
        self.with(move |registry| {
            Ok(registry
                .start(id)
                .map(|started| started.map(|started| runtime.spawn(watch::follow(node, started))))
                .err())
        })
        .await
    }

    /// A job that `start` left waiting may have MIG slices set aside. All others lose theirs.
    pub async fn keep_slices_for(&self, jobs: BTreeSet<JobId>) -> Result<()> {
        self.change(move |registry| registry.keep_reservations(&jobs)).await
    }

    /// Ends a job, unless it has started.
    pub async fn abandon(&self, id: JobId, cause: Cause, reason: String) -> Result<()> {
        self.with(move |registry| registry.end_all_unstarted(&[id], cause, &reason, None).map(drop))
            .await
    }

    /// Those that have not started end in one commit. All are tried, and the first failure is returned.
    pub async fn cancel_all(&self, ids: Vec<JobId>, reason: String, by: Uid) -> Result<()> {
        let why = reason.clone();
        let started =
            self.with(move |registry| registry.cancel_all_unstarted(&ids, &why, Some(by)));
        let cancels = started.await?.into_iter().map(|id| self.cancel(id, reason.clone(), by));
        futures_util::future::join_all(cancels)
            .await
            .into_iter()
            .try_for_each(|done| done.map(drop))
    }

    pub async fn hold(&self, id: JobId, by_admin: bool) -> Result<Report> {
        self.with(move |registry| registry.hold(id, by_admin)).await
    }

    /// Lets a held job wait its turn.
    pub async fn release(&self, id: JobId, by_admin: bool) -> Result<Report> {
        let key = current_key();
        self.with(move |registry| registry.release(id, by_admin, key)).await
    }

    /// Ends a running job's attempt, and queues its next.
    pub async fn requeue(
        &self,
        id: JobId,
        requeue_mode: RequeueMode,
        reason: String,
    ) -> Result<Report> {
        self.request(id, SupervisorRequest::Requeue { requeue_mode, reason, key: current_key() })
            .await
    }

    /// Like `requeue`, but a job that must not run again ends as PREEMPTED.
    pub async fn preempt(&self, id: JobId, reason: String) -> Result<Report> {
        self.end(id, Some(Cause::Preemption), reason, true, Vec::new()).await
    }
}
