//! Runs the site's policy script, if there is one, on a submission or a change.

use super::Local;
use crate::policy::{CallContext, Capacity, Surroundings, UserTurn};
use jobfence_node::{Caller, Controller, Error, Filter, Result, Submission};
use jobfence_types::{JobChange, Report, Summary, config};

impl Local {
    /// Takes the caller's policy lock, which must be held until the job is stored. The script then sees all of the
    /// caller's earlier jobs, so concurrent requests cannot bypass its limits.
    pub(super) async fn policy_turn(&self, caller: Caller) -> Result<Option<UserTurn>> {
        let Some(policy) = self.policy() else { return Ok(None) };
        policy.turn_of(caller.uid).await.map(Some)
    }

    /// Returns whether the script changed the spec.
    pub(super) async fn vet_submission(
        &self,
        submission: &mut Submission,
        caller: Caller,
    ) -> Result<bool> {
        let Some(policy) = self.policy() else { return Ok(false) };
        let queue = self.config();
        let occasion = CallContext {
            owner: submission.account(),
            caller: caller.uid,
            surroundings: &self.surroundings(&queue).await?,
            jobs: self.live_jobs(),
        };
        let ruling = policy.submit(submission.spec.clone(), occasion).await;
        let (spec, messages) = ruling.deliver(caller.uid)?;
        let is_rewritten = spec != submission.spec;
        submission.spec = spec;
        submission.notes.extend(messages);
        Ok(is_rewritten)
    }

    /// Returns the change to make, and the script's messages.
    pub(super) async fn vet_change(
        &self,
        job: &Report,
        change: &JobChange,
        caller: Caller,
    ) -> Result<(JobChange, Vec<String>)> {
        let Some(policy) = self.policy() else { return Ok((change.clone(), Vec::new())) };
        if job.verdict.state.has_ended() {
            return Err(Error::Conflict(format!("job {} is {}", job.id, job.verdict.state)));
        }
        let mut jobs = [job.clone()];
        self.explain(&mut jobs).await?;
        let queue = self.config();
        let occasion = CallContext {
            owner: &self.node.owner_of(job.id).await?,
            caller: caller.uid,
            surroundings: &self.surroundings(&queue).await?,
            jobs: self.live_jobs(),
        };
        policy.modify(change.clone(), &jobs[0], occasion).await.deliver(caller.uid)
    }

    async fn surroundings<'a>(&self, queue: &'a config::Queue) -> Result<Surroundings<'a>> {
        let node = Capacity::of(&self.node.status().await?, &self.node.known_gpus().await?);
        Ok(Surroundings { queue, node })
    }

    async fn live_jobs(&self) -> anyhow::Result<Vec<Summary>> {
        let mut jobs = self.node.list(Filter { limit: usize::MAX, ..Filter::default() }).await?;
        self.explain(&mut jobs).await?;
        Ok(jobs.iter().map(Report::summary).collect())
    }
}
