//! Records the end of a job's attempt, and requeues the job if it should run again.

use jiff::Timestamp;

use super::Registry;
use crate::Result;
use crate::jobs::Phase;
use crate::state_dir::Attempt;
use jobfence_runtime::hooks::{self, Chain, Kind};
use jobfence_runtime::launch::{Environment, ToClient};
use jobfence_types::{Cause, JobId, Report, RequeueMode, Requeued, State, StepId, Verdict};

/// Limits requeues after NODE_FAIL, since the job itself may be causing the failure.
const MAX_ATTEMPTS: u32 = 6;

/// The next attempt of a job, if it is to have one.
fn next_attempt(ended: &Report, latest: JobId) -> Option<Report> {
    let Verdict { state, cause, reason, .. } = &ended.verdict;
    // After a failed Prolog the job has not run at all, so it is requeued unless it opted out.
    let lost_its_prolog = *cause == Some(Cause::Prolog);
    let returns = match state {
        _ if ended.requeue_mode.is_some() => true,
        State::Preempted => ended.requeue != Some(false),
        State::NodeFail => ended.requeue.unwrap_or(lost_its_prolog) && ended.attempt < MAX_ATTEMPTS,
        _ => false,
    };
    if !(returns && ended.allocation.is_some()) {
        return None;
    }
    let mut next = ended.next_attempt();
    // A preempted job keeps its place, even if it answers its warning with a requeue.
    if ended.requeue_mode.is_some() && *state != State::Preempted {
        // Go to the back of the queue, or a job that requeues itself would keep its resources for ever.
        next.queue.requeued = Some(Requeued { behind: latest, at: Timestamp::now() });
    }
    if lost_its_prolog || ended.requeue_mode == Some(RequeueMode::Held) {
        next = next.into_held();
        next.verdict.reason += &format!(", because {reason}");
    }
    Some(next)
}

impl Registry {
    pub fn finish(&mut self, report: Report) -> Result<()> {
        self.finish_all(vec![report])
    }

    /// Journals the endings of these attempts, and only then frees what they held.
    pub(super) fn finish_all(&mut self, mut endings: Vec<Report>) -> Result<()> {
        if endings.is_empty() {
            return Ok(());
        }
        for ending in &mut endings {
            self.act_on_new_faults(ending)?;
            ending.ended_at.get_or_insert_with(Timestamp::now);
        }
        let latest = JobId(self.journal.next_id()?.0 - 1);
        let next = |ending| next_attempt(ending, latest).unwrap_or_else(|| ending.clone());
        let before = endings.iter().map(|ending| Ok(self.live(ending.id)?.report.clone()));
        let before: Vec<Report> = before.collect::<Result<_>>()?;
        let after: Vec<Report> = endings.iter().map(next).collect();
        let requeued = endings.iter().zip(&after).filter(|(_, next)| next.ended_at.is_none());
        // Store the attempts before the new reports, so that a crash cannot lose an attempt's usage.
        self.journal.keep_attempts(&Vec::from_iter(requeued.map(|(ending, _)| ending)))?;
        self.record_all(after, None)?;
        before.iter().zip(&endings).for_each(|(old, ending)| self.counters.count(old, ending));
        let had_gpus = endings.iter().any(|ending| ending.requested.gpus.is_some());
        let has_run = endings.iter().any(|ending| ending.allocation.is_some());
        endings.into_iter().for_each(|ending| self.release_attempt(ending));
        if has_run && let Err(error) = self.review_memory() {
            tracing::warn!("{error}");
        }
        if had_gpus {
            self.reconcile_slices();
        }
        if let Err(error) = self.move_sharers(self.allocator.shared_cpus()) {
            tracing::warn!("jobs with a CPU share keep their present cores: {error}");
        }
        Ok(())
    }

    fn release_attempt(&mut self, report: Report) {
        let (id, verdict) = (report.id, &report.verdict);
        let returns = self.jobs.get(&id).is_some_and(|job| job.report.ended_at.is_none());
        let outcome = if returns { "queued again" } else { "ended" };
        // The notes include any processes that outlived the command and were killed.
        let notes = (!report.notes.is_empty()).then(|| report.notes.join("; "));
        tracing::info!(job = %id, user = report.user, state = %verdict.state, cause = verdict.cause.map(tracing::field::display), reason = verdict.reason, notes, "{outcome}");
        if let Err(error) = self.state_dir.forget(Attempt::of(&report)) {
            tracing::warn!(job = %id, "cannot remove the supervisor's files: {error}");
        }
        for gpu in report.allocation.iter().flat_map(|allocation| &allocation.gpus) {
            self.gpus.inventory.release(&gpu.uuid);
        }
        if returns {
            return self.enqueue(id);
        }
        // Any phase that holds nothing would do: this frees the resources, and takes out a waiting client.
        let phase = self.set_phase(id, Phase::AwaitingClient);
        self.jobs.remove(&report);
        self.notifier.job_ended(&report);
        if let Some(Phase::Waiting(Some(client))) = phase {
            client.channel.offer(&ToClient::Ended { step: StepId::MAIN, report: Box::new(report) });
        }
    }

    /// Requeues a job whose start the previous daemon journalled, but died before carrying out.
    pub fn undo_start(&mut self, id: JobId) -> Result<()> {
        self.record(self.live(id)?.report.clone().unstarted(), None)?;
        self.enqueue(id);
        Ok(())
    }

    pub fn next_notice(&self) -> Result<Option<(Report, Chain, Environment)>> {
        let Some(chain) = Chain::of(Kind::Notify, &self.config.hooks) else { return Ok(None) };
        Ok(self.journal.next_notice()?.map(|job| {
            let env = hooks::for_notify(&job, &self.config);
            (job, chain, env)
        }))
    }

    pub fn forget_notice(&mut self, id: JobId, attempt: u32) -> Result<()> {
        Ok(self.journal.forget_notice(id, attempt)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_failure_or_preemption_gives_a_further_attempt() {
        let after = |cause, requeue, attempt| {
            let ended = Report {
                verdict: Verdict::ended(cause, "why"),
                requeue,
                attempt,
                ..Report::sample()
            };
            next_attempt(&ended, JobId(9))
                .map(|next| (next.attempt, next.held, next.verdict.state, next.allocation))
        };
        assert_eq!(after(Cause::NodeFault, Some(true), 1), Some((2, false, State::Pending, None)));
        assert_eq!(after(Cause::Prolog, None, 5), Some((6, true, State::Pending, None)));
        assert_eq!(after(Cause::Preemption, None, 9), Some((10, false, State::Pending, None)));
        for (cause, requeue, attempt) in [
            (Cause::Preemption, Some(false), 1),
            (Cause::NodeFault, None, 1),
            (Cause::Prolog, Some(false), 1),
            (Cause::MemoryLimit, Some(true), 1),
            (Cause::GpuFault, Some(true), 6),
        ] {
            assert_eq!(after(cause, requeue, attempt), None);
        }
    }
}
