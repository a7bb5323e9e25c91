//! Kills the processes that outlive a step's command after a short grace period, and notifies the user.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::life::Job;
use crate::fence::{Member, Process, Scope};
use crate::launch::ToClient;
use jobfence_sys::Exit;
use jobfence_types::{Signal, State};

/// Grace period for every leftover process.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// Grace period for a process whose stdin is a pipe, such as the `tee` or `gzip` that writes a log.
const PIPE_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Leftovers {
    since: Option<Instant>,
    killed: Vec<Process>,
    /// Whether a cancel or an interrupt has ended the grace period early.
    pub is_cut_short: bool,
    /// For each signal that we sent to all of the step's processes, the pids that had a handler for it.
    pub handlers: BTreeMap<i32, BTreeSet<Pid>>,
}

impl Job {
    /// For a step whose command exited by itself. Returns true once the step's remaining processes may be killed.
    pub fn drain_leftovers(&mut self, index: usize, now: Instant) -> anyhow::Result<bool> {
        let step = self.step_at(index);
        let (id, is_cut_short) = (step.id, step.leftovers.is_cut_short);
        let age = now - *step.leftovers.since.get_or_insert(now);
        let scope = self.leftover_scope(index);
        if !self.fence.is_empty(scope)? {
            let is_time_up = is_cut_short || age >= self.run.kill_wait.0;
            if age < EXIT_GRACE && !is_time_up {
                return Ok(false);
            }
            let members = Member::read_all(self.fence.members(scope)?);
            // An interrupt kills a shell at once, while the program that it started may still be saving its work.
            let is_saving = self.was_passed_term(id) || self.is_handling_fatal(index, &members);
            let (staying, doomed): (Vec<_>, Vec<_>) = members.iter().partition(|member| {
                !is_time_up && (is_saving || member.stdin.is_some() && age < PIPE_GRACE)
            });
            // With MPS, kill nothing here: clients must be ended through the MPS daemon, as the step's kill does.
            if staying.is_empty() || self.fence.plan.mps.is_none() {
                self.record_killed(index, &doomed);
            }
            if !staying.is_empty() {
                if self.fence.plan.mps.is_none() {
                    // Kill these now, since they may hold open the pipes that the remaining processes read.
                    doomed.iter().try_for_each(|member| member.signal(Signal::KILL))?;
                }
                if index == 0 {
                    self.enter(State::Completing, "the command has ended, and others still run");
                }
                return Ok(false);
            }
        }
        self.tell_of_leftovers(index);
        Ok(true)
    }

    fn leftover_scope(&mut self, index: usize) -> Scope {
        let has_cgroup = self.fence.plan.cgroup_path().is_some();
        let step = self.step_at(index);
        match step.own_scope() {
            // A task's leftover processes are killed with its step.
            Scope::Task { id, .. } => Scope::Step { id, session: None },
            // Without a cgroup, a step's own scope misses processes that have left its session.
            _ if step.is_main() && !has_cgroup => Scope::Job,
            own => own,
        }
    }

    /// Whether any of `members` is handling the signal that killed the command.
    fn is_handling_fatal(&mut self, index: usize, members: &[Member]) -> bool {
        let step = self.step_at(index);
        let fatal = match step.exit {
            Some(Exit::Signal(fatal)) => fatal,
            Some(Exit::Code(code @ 129..)) => Signal(i32::from(code) - 128),
            _ => return false,
        };
        let handlers = step.leftovers.handlers.get(&fatal.0);
        members.iter().any(|member| match handlers {
            // A process that survives SIGTERM counts even without a handler, since it may use `sigwait`.
            Some(handlers) => fatal == Signal::TERM || handlers.contains(&member.pid),
            // No handlers were recorded if the terminal sent the signal directly.
            None => step.interrupt == Some(fatal) && member.handles(fatal),
        })
    }

    fn record_killed(&mut self, index: usize, members: &[&Member]) {
        let killed = &mut self.step_at(index).leftovers.killed;
        for member in members {
            if killed.iter().all(|known| known.pid != member.pid) {
                killed.push(Process::of(member.pid));
            }
        }
    }

    /// Kills the main step's leftover processes while its TaskEpilog is still running.
    pub fn kill_main_leftovers(&mut self) -> anyhow::Result<()> {
        let members = Member::read_all(self.fence.members(self.main.own_scope())?);
        self.record_killed(0, &Vec::from_iter(&members));
        Ok(self.fence.kill(self.main.own_scope())?)
    }

    fn tell_of_leftovers(&mut self, index: usize) {
        let killed = std::mem::take(&mut self.step_at(index).leftovers.killed);
        let who = match &killed[..] {
            [] => return,
            [only] => only.to_string(),
            [first, rest @ ..] => format!("{first} and {} more", rest.len()),
        };
        let fact = format!("{who} outlived the command, and had to be killed");
        let text =
            format!("jobfence: {fact}; a script waits for its background commands with `wait`\n");
        self.report.note(fact);
        if index == 0 {
            let told = self.tell_user(text);
            self.note_failure(told);
        } else if let Some(client) = &self.step_at(index).client {
            client.offer(&ToClient::Stderr { text });
        }
    }
}
