//! Kills the processes that outlive a step's command after a short grace period, and notifies the user.

use std::time::{Duration, Instant};

use crate::fence::{Member, Process, Scope};
use crate::supervisor::job::Job;
use crate::supervisor::steps::Step;
use jobfence_sys::Exit;
use jobfence_types::{Signal, State, StepId};

/// Grace period for every leftover process.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// Grace period for a process whose stdin is a pipe, such as the `tee` or `gzip` that writes a log.
const PIPE_GRACE: Duration = Duration::from_secs(5);

/// For a step whose tasks exited by themselves. Returns true once the step's remaining processes may be killed.
pub fn drain(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let step = &mut job.steps.live[index];
    let (id, is_cut_short) = (step.id, step.leftovers.is_cut_short);
    let age = now - *step.leftovers.since.get_or_insert(now);
    let scope = leftover_scope(job, index);
    if !job.cx.fence.is_empty(scope)? {
        let is_time_up = is_cut_short || age >= job.cx.run.kill_wait.0;
        if age < EXIT_GRACE && !is_time_up {
            return Ok(false);
        }
        let members = Member::read_all(job.cx.fence.members(scope)?);
        // An interrupt kills a shell at once, while the program that it started may still be saving its work.
        let is_saving = job.signals.was_passed_term(id) || is_handling_fatal(job, index, &members);
        let (staying, doomed): (Vec<_>, Vec<_>) = members.iter().partition(|member| {
            !is_time_up && (is_saving || member.stdin.is_some() && age < PIPE_GRACE)
        });
        // With MPS, kill nothing here: clients must be ended through the MPS daemon, as the step's kill does.
        if staying.is_empty() || job.cx.fence.plan.mps.is_none() {
            record_killed(job, index, &doomed);
        }
        if !staying.is_empty() {
            if job.cx.fence.plan.mps.is_none() {
                // Kill these now, since they may hold open the pipes that the remaining processes read.
                doomed.iter().try_for_each(|member| member.signal(Signal::KILL))?;
            }
            if job.steps.live[index].ends_job && job.steps.is_ending() {
                job.enter(State::Completing, "the command has ended, and others still run");
            }
            return Ok(false);
        }
    }
    tell_of_leftovers(job, index);
    Ok(true)
}

/// Lets the command's leftover processes live while the TaskEpilog may stop them, for one grace period at most.
pub fn bound(job: &mut Job, now: Instant) -> anyhow::Result<()> {
    let awaits_epilog = |main: &Step| main.are_tasks_over() && main.awaits_epilog();
    if job.steps.ending.kill_at.is_some() || !job.steps.main().is_some_and(awaits_epilog) {
        return Ok(());
    }
    job.enter(State::Completing, "the command has ended, and its TaskEpilog is running");
    if now >= *job.steps.ending.leftovers_due.get_or_insert(now + job.cx.run.kill_wait.0) {
        job.steps.cut_further_short(now);
        kill_main_leftovers(job)?;
    }
    Ok(())
}

fn leftover_scope(job: &Job, index: usize) -> Scope {
    let step = &job.steps.live[index];
    // Without a cgroup, a step's own scope misses processes that have left its session.
    let is_all = step.ends_job && step.relay.is_none() && job.cx.fence.plan.cgroup_path().is_none();
    if is_all { Scope::Job } else { step.scope() }
}

/// Whether any of `members` is handling the signal that killed the command.
fn is_handling_fatal(job: &mut Job, index: usize, members: &[Member]) -> bool {
    let step = &mut job.steps.live[index];
    let fatal = match step.status.exit {
        Some(Exit::Signal(fatal)) => fatal,
        Some(Exit::Code(code @ 129..)) => Signal(i32::from(code) - 128),
        _ => return false,
    };
    let handlers = step.leftovers.handlers.get(&fatal.0);
    members.iter().any(|member| match handlers {
        // A process that survives SIGTERM counts even without a handler, since it may use `sigwait`.
        Some(handlers) => fatal == Signal::TERM || handlers.contains(&member.pid),
        // No handlers were recorded if the terminal sent the signal directly.
        None => step.status.interrupt == Some(fatal) && member.handles(fatal),
    })
}

fn record_killed(job: &mut Job, index: usize, members: &[&Member]) {
    let killed = &mut job.steps.live[index].leftovers.killed;
    for member in members {
        if killed.iter().all(|known| known.pid != member.pid) {
            killed.push(Process::of(member.pid));
        }
    }
}

/// Kills the main step's leftover processes while its TaskEpilog is still running.
fn kill_main_leftovers(job: &mut Job) -> anyhow::Result<()> {
    let members = Member::read_all(job.cx.fence.members(Scope::Step(StepId::MAIN))?);
    record_killed(job, 0, &Vec::from_iter(&members));
    Ok(job.cx.fence.kill(Scope::Step(StepId::MAIN))?)
}

fn tell_of_leftovers(job: &mut Job, index: usize) {
    let killed = std::mem::take(&mut job.steps.live[index].leftovers.killed);
    let who = match &killed[..] {
        [] => return,
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} and {} more", rest.len()),
    };
    let fact = format!("{who} outlived the command, and had to be killed");
    let text =
        format!("jobfence: {fact}; a script waits for its background commands with `wait`\n");
    job.cx.report.note(fact);
    match &job.steps.live[index] {
        main if main.ends_job => job.tell_user(text),
        step => step.tell(text),
    }
}
