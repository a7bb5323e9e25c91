//! A job's ending, or its return to the queue.

use jiff::Timestamp;

use super::{Phase, Registry};
use crate::job::{Cause, JobId, Report, State, StepId, Verdict};
use crate::launch::ToClient;
use crate::node::state_dir::Attempt;
use crate::node::{Error, Result};

/// A job that itself makes the node fail must not come back for ever.
const MOST_ATTEMPTS: u32 = 6;

/// The next attempt of a job that the node has failed, if it is to have one.
fn next_attempt(ended: &Report) -> Option<Report> {
    let Verdict { state, cause, reason, .. } = &ended.verdict;
    // After a failed Prolog nothing of the job has run, so it is kept unless it says otherwise.
    let held = *cause == Some(Cause::Prolog);
    let has_run = ended.allocation.is_some();
    if !(*state == State::NodeFail
        && has_run
        && ended.requeue.unwrap_or(held)
        && ended.attempt < MOST_ATTEMPTS)
    {
        return None;
    }
    let mut next = Report { attempt: ended.attempt + 1, held, ..ended.clone().unstarted() };
    next.note(format!("attempt {} ended as {state}: {reason}", ended.attempt));
    if held {
        next.verdict.reason =
            format!("the job is held until `jobfence release {}`, because {reason}", ended.id);
    }
    Some(next)
}

impl Registry {
    /// Journals an attempt's ending, and only then frees what it held.
    pub fn finish(&mut self, mut report: Report) -> Result<()> {
        let (id, had_gpus) = (report.id, report.requested.gpus.is_some());
        self.heed(&report)?;
        report.ended_at.get_or_insert_with(Timestamp::now);
        let next = next_attempt(&report);
        self.record(next.clone().unwrap_or_else(|| report.clone()), None)?;
        let (verdict, outcome) =
            (&report.verdict, if next.is_some() { "queued again" } else { "ended" });
        tracing::info!(job = %id, user = ?report.user, state = %verdict.state, reason = ?verdict.reason, "{outcome}");
        if let Err(error) = self.state_dir.forget(Attempt::of(&report)) {
            tracing::warn!(job = %id, "cannot remove the supervisor's files: {error}");
        }
        for gpu in report.allocation.iter().flat_map(|allocation| &allocation.gpus) {
            self.inventory.release(&gpu.uuid);
        }
        if next.is_some() {
            self.enqueue(id);
        } else {
            if let Some(Phase::Waiting(Some(client))) = self.set_phase(id, Phase::AwaitingClient) {
                client
                    .channel
                    .offer(&ToClient::Ended { step: StepId::MAIN, report: Box::new(report) });
            }
            self.jobs.remove(&id);
        }
        if had_gpus {
            self.tend_slices();
        }
        if let Err(error) = self.move_sharers(self.ledger.shared_cpus()) {
            tracing::warn!("jobs with a CPU share keep their present cores: {error}");
        }
        Ok(())
    }

    /// For a start that the last daemon journalled, but did not live to make.
    pub fn undo_start(&mut self, id: JobId) -> Result<()> {
        self.record(self.live(id)?.report.clone().unstarted(), None)?;
        self.enqueue(id);
        Ok(())
    }

    pub fn release(&mut self, id: JobId) -> Result<Report> {
        let report = self.report(id)?;
        if !report.held {
            return Err(Error::Conflict(format!(
                "job {id} is {}, and not held",
                report.verdict.state
            )));
        }
        self.record(Report { held: false, ..report.unstarted() }, None)?;
        self.enqueue(id);
        self.report(id)
    }

    pub fn next_notice(&self) -> Result<Option<Report>> {
        Ok(self.journal.next_notice()?)
    }

    pub fn forget_notice(&mut self, id: JobId) -> Result<()> {
        Ok(self.journal.forget_notice(id)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_failure_gives_a_further_attempt() {
        let after = |cause, requeue, attempt| {
            let ended = Report {
                verdict: Verdict::ended(cause, "why"),
                requeue,
                attempt,
                ..Report::sample()
            };
            next_attempt(&ended)
                .map(|next| (next.attempt, next.held, next.verdict.state, next.allocation))
        };
        assert_eq!(after(Cause::NodeFault, Some(true), 1), Some((2, false, State::Pending, None)));
        assert_eq!(after(Cause::Prolog, None, 5), Some((6, true, State::Pending, None)));
        for (cause, requeue, attempt) in [
            (Cause::NodeFault, None, 1),
            (Cause::Prolog, Some(false), 1),
            (Cause::MemoryLimit, Some(true), 1),
            (Cause::GpuFault, Some(true), 6),
        ] {
            assert_eq!(after(cause, requeue, attempt), None);
        }
    }
}
