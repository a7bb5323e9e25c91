//! The facts from which the verdict of a task, a step or a job follows.

use crate::fence::{OomKill, Process};
use crate::supervisor::verdict::{self, Facts, Failure};
use jobfence_sys::Exit;
use jobfence_types::{Allocation, Cause, Report, Signal, Span, Verdict};

#[derive(Default)]
pub struct Status {
    /// For a step, the worst of its tasks' so far.
    pub exit: Option<Exit>,
    /// The last interrupt signal that the client reported.
    pub interrupt: Option<Signal>,
    /// The last signal that we sent the tasks, and where that came from.
    pub last_signal: Option<(Signal, String)>,
    pub expired_grace: Option<Span>,
    /// The pid and name of the only task when last seen.
    pub last_seen: Option<Process>,
    /// In order of occurrence. The first decides the verdict.
    failures: Vec<Failure>,
}

pub struct Judgement {
    pub verdict: Verdict,
    /// The reasons of the failures after the first.
    pub later: Vec<String>,
    /// Whether the cause was a signal that we sent.
    pub is_by_our_signal: bool,
}

impl Status {
    pub fn has_failure(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn has_launch_failure(&self) -> bool {
        self.failures.iter().any(|failure| matches!(failure, Failure::Launch(_)))
    }

    pub fn is_success(&self) -> bool {
        !self.has_failure() && self.exit == Some(Exit::Code(0))
    }

    pub fn first_failure(&mut self) -> Option<&mut Failure> {
        self.failures.first_mut()
    }

    /// Records a failure, unless one of the same kind is already recorded.
    pub fn record_failure(&mut self, failure: Failure) {
        let kind = std::mem::discriminant(&failure);
        // A TaskProlog's death can be reported before the OOM kill that caused it.
        let explains_launch = matches!(
            (&failure, &self.failures[..]),
            (Failure::Oom(_) | Failure::StepMemory(..), [Failure::Launch(_)])
        );
        if self.failures.iter().all(|known| std::mem::discriminant(known) != kind) {
            self.failures.insert(if explains_launch { 0 } else { self.failures.len() }, failure);
        }
    }

    /// Records a launch's failure in place of any other, which has only followed from it.
    pub fn record_cause(&mut self, failure: Failure) {
        match self.failures.iter_mut().find(|known| matches!(known, Failure::Launch(_))) {
            Some(known) => *known = failure,
            None => self.record_failure(failure),
        }
    }

    /// Keeps the worse exit status. That is the first death by a signal, or else the highest code.
    pub fn record_exit(&mut self, exit: Exit) {
        let rank = |exit: &Exit| match exit {
            Exit::Signal(_) => 256,
            Exit::Code(code) => i32::from(*code),
        };
        self.exit = [exit].into_iter().chain(self.exit).max_by_key(rank);
    }

    pub fn judge(&mut self, name: &str, job: &Report) -> Judgement {
        if let Some(Failure::Oom(OomKill { victim: victim @ None, .. })) = self.failures.first_mut()
            && self.exit == Some(Exit::Signal(Signal::KILL))
            && self.expired_grace.is_none()
            && job.usage.oom_kills == 1
        {
            victim.clone_from(&self.last_seen);
        }
        let facts = Facts {
            name,
            failure: self.failures.first(),
            exit: self.exit,
            interrupt: self.interrupt,
            expired_grace: self.expired_grace,
            request: &job.requested,
            usage: &job.usage,
            gpu_limit: job.allocation.as_ref().and_then(Allocation::gpu_memory_limit),
        };
        let mut verdict = verdict::judge(&facts);
        let later = (self.failures.iter().skip(1))
            .filter(|failure| !matches!(failure, Failure::Launch(_)))
            .map(|failure| verdict::explain(failure, &facts).1)
            .collect();
        let origin = self.origin_of_fatal_signal(&verdict);
        if let Some(origin) = &origin {
            verdict.reason = format!("{}, which was {origin}", verdict.reason);
        }
        Judgement { verdict, later, is_by_our_signal: origin.is_some() }
    }

    fn origin_of_fatal_signal(&self, verdict: &Verdict) -> Option<String> {
        let (signal, origin) = self.last_signal.as_ref()?;
        match (verdict.cause?, self.exit?) {
            (Cause::Signal, Exit::Signal(fatal)) if fatal == *signal => Some(origin.clone()),
            // An `srun` that is the command exits with 128 + N when signal N kills a task.
            (Cause::Exit, Exit::Code(code)) if i32::from(code) == 128 + signal.0 => {
                Some(format!("for {signal}, {origin}"))
            }
            _ => None,
        }
    }
}
