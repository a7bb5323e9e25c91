//! Decides which of a job's processes get a signal, and when, so that each gets it only once.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

use super::context::{Context, RECHECK};
use super::steps::{Step, Steps, connection};
use crate::fence::{Member, Scope, TermOrder, Termination};
use crate::launch::ToClient;
use jobfence_types::{Signal, StepId};

/// slurmd leaves about this long between SIGCONT and SIGTERM. A shell that gets both at once can
/// miss its SIGTERM trap.
const AFTER_CONT: Duration = Duration::from_millis(40);
/// The longest further wait for a shell that is still busy with SIGCONT, as on a loaded node.
const CONT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a shell's trap has to pass SIGTERM on, while the programs below it are stopped.
const TRAP_TIME: Duration = Duration::from_millis(500);

/// Why processes get SIGTERM.
#[derive(Clone, Copy, PartialEq)]
pub enum TermReason {
    /// The job or step is being ended. SIGKILL follows after the grace period.
    Ending,
    /// A client forwarded the signal, and the step may keep running.
    PassedOn,
}

/// A SIGTERM delivery in progress, to the processes of a job or a step.
struct Delivery {
    scope: Scope,
    occasion: TermReason,
    starts_at: Instant,
    /// The shells with a SIGCONT trap that got that signal. SIGTERM waits until they sleep again.
    in_trap: Vec<Member>,
    /// When every process that has not yet had SIGTERM gets it.
    overdue_at: Option<Instant>,
    expires_at: Instant,
    /// Set once `starts_at` has passed.
    termination: Option<Termination>,
    /// Processes that we stopped, so that our SIGTERM and one from a shell's trap merge into one pending signal.
    stopped: Vec<Member>,
    continues_at: Instant,
}

impl Delivery {
    fn due(&self, now: Instant) -> Option<Instant> {
        match &self.termination {
            None => Some(if now < self.starts_at { self.starts_at } else { now + RECHECK }),
            Some(termination) => {
                (termination.has_pending() || !self.stopped.is_empty()).then(|| now + RECHECK)
            }
        }
    }

    fn may_start(&self, now: Instant, grace: Duration) -> bool {
        now >= self.starts_at + CONT_TIMEOUT.min(grace / 5)
            || now >= self.starts_at && !self.in_trap.iter().any(Member::is_busy)
    }

    fn reaches(&self, step: StepId) -> bool {
        covers(self.scope, step)
    }
}

fn covers(scope: Scope, step: StepId) -> bool {
    scope.step().is_none_or(|id| id == step)
}

/// The SIGTERM deliveries that are in progress.
#[derive(Default)]
pub struct Signals {
    deliveries: Vec<Delivery>,
}

impl Signals {
    pub fn due(&self, now: Instant) -> Option<Instant> {
        self.deliveries.iter().filter_map(|delivery| delivery.due(now)).min()
    }

    pub fn send_term(
        &mut self,
        cx: &Context,
        steps: &Steps,
        scope: Scope,
        occasion: TermReason,
    ) -> anyhow::Result<()> {
        let (now, grace) = (Instant::now(), cx.run.kill_wait.0);
        let (first, is_ending) = (cx.run.term_order, occasion == TermReason::Ending);
        let continues_first = is_ending && cx.run.handling.continues_before_term;
        let termination = self.plan_termination(cx, steps, scope)?;
        let mut in_trap = Vec::new();
        if continues_first {
            // A task that waits for its debugger must not start to run now.
            let is_held = |member: &Member| {
                member.is_stopped
                    && steps
                        .tasks()
                        .any(|it| it.stops_at_start && it.unreaped() == Some(member.pid))
            };
            in_trap.extend(termination.next_to_signal().filter(|member| !is_held(member)).cloned());
            in_trap.iter().try_for_each(|member| member.signal(Signal::CONT))?;
            in_trap.retain(|member| member.is_shell() && member.handles(Signal::CONT));
        }
        let mut stopped = if first == TermOrder::Programs {
            termination.due_under_shell_trap()
        } else {
            Vec::new()
        };
        stopped.iter().try_for_each(|member| member.signal(Signal::STOP))?;
        let waits = continues_first || !stopped.is_empty();
        if waits {
            thaw(cx)?;
        }
        let mut delivery = Delivery {
            scope,
            occasion,
            starts_at: if waits { now + AFTER_CONT } else { now },
            in_trap,
            overdue_at: (is_ending && first == TermOrder::Programs).then(|| now + grace * 3 / 4),
            expires_at: now + grace + AFTER_CONT,
            termination: None,
            stopped: Vec::new(),
            continues_at: now + AFTER_CONT + TRAP_TIME.min(grace / 10),
        };
        // The new delivery takes over the workers that an earlier forwarded SIGTERM had not yet reached.
        let taken_over = self.deliveries.extract_if(.., |earlier| {
            earlier.occasion == TermReason::PassedOn
                && matches!(earlier.scope, Scope::Step(id) if delivery.reaches(id))
        });
        stopped.extend(taken_over.flat_map(|earlier| earlier.stopped));
        delivery.stopped = stopped;
        self.deliveries.push(delivery);
        self.advance(cx, steps, now)
    }

    fn plan_termination(
        &self,
        cx: &Context,
        steps: &Steps,
        scope: Scope,
    ) -> anyhow::Result<Termination> {
        let members = Member::read_all(cx.fence.members(scope)?);
        let mut termination = Termination::new(cx.run.term_order, members);
        termination.spare(clients_within(steps, scope));
        let earlier = self.deliveries.iter().filter(|it| it.occasion == TermReason::Ending);
        let covered = earlier.flat_map(|it| &it.termination).flat_map(Termination::members);
        termination.spare(covered.map(|member| member.pid));
        Ok(termination)
    }

    pub fn advance(&mut self, cx: &Context, steps: &Steps, now: Instant) -> anyhow::Result<()> {
        for index in 0..self.deliveries.len() {
            let Delivery { scope, overdue_at, .. } = self.deliveries[index];
            let is_waiting = self.deliveries[index].termination.is_none();
            let may_start = is_waiting && self.deliveries[index].may_start(now, cx.run.kill_wait.0);
            match &mut self.deliveries[index].termination {
                Some(termination) => termination.advance(overdue_at.is_some_and(|at| now >= at))?,
                None if may_start => {
                    let begun = while_frozen(cx, || self.begin_termination(cx, steps, scope))?;
                    self.deliveries[index].termination = Some(begun);
                }
                None => {}
            }
            let delivery = &mut self.deliveries[index];
            if now >= delivery.continues_at {
                delivery.stopped.drain(..).try_for_each(|member| member.signal(Signal::CONT))?;
            }
        }
        self.deliveries.retain(|delivery| now < delivery.expires_at);
        Ok(())
    }

    fn begin_termination(
        &self,
        cx: &Context,
        steps: &Steps,
        scope: Scope,
    ) -> anyhow::Result<Termination> {
        let mut termination = self.plan_termination(cx, steps, scope)?;
        termination.advance(false)?;
        // Continue stopped processes so that they can handle SIGTERM, except those that we stopped ourselves.
        let is_ours = |member: &Member| {
            self.deliveries.iter().flat_map(|it| &it.stopped).any(|one| one.pid == member.pid)
        };
        let mut stopped = termination.members().filter(|it| it.is_stopped && !is_ours(it));
        stopped.try_for_each(|member| member.signal(Signal::CONT))?;
        drop(stopped);
        Ok(termination)
    }

    /// Whether a client has forwarded SIGTERM to this step within the last grace period.
    pub fn was_passed_term(&self, step: StepId) -> bool {
        self.deliveries.iter().any(|it| it.occasion == TermReason::PassedOn && it.reaches(step))
    }

    /// Forwards a signal that a step's client got, to the processes that would get it if the command ran directly.
    pub fn pass_on(
        &mut self,
        cx: &Context,
        steps: &mut Steps,
        id: StepId,
        signal: Signal,
    ) -> anyhow::Result<()> {
        let Some(step) = steps.get(id) else { return Ok(()) };
        let scope = step.scope();
        match signal.0 {
            libc::SIGTERM => {
                // A script's trap may send `srun` a SIGTERM that its step has already had from us.
                let has_heard = !step.ends_job
                    && (self.deliveries.iter())
                        .any(|it| it.occasion == TermReason::Ending && it.reaches(id));
                if has_heard {
                    Ok(())
                } else {
                    self.send_term(cx, steps, scope, TermReason::PassedOn)
                }
            }
            libc::SIGUSR1 | libc::SIGUSR2 | libc::SIGALRM => {
                signal_tasks(steps, |step| step.id == id, signal, "passed on by its client")
            }
            // A task with no terminal leads its own session, where SIGTSTP has no effect.
            libc::SIGTSTP if !step.has_terminal() => {
                step.signal_groups(Signal::STOP)?;
                step.client.as_ref().map(|client| client.offer(&ToClient::Stopped));
                Ok(())
            }
            // The other signals normally come from a terminal, which sends them to a whole process group.
            _ => {
                if signal.is_interrupt() {
                    note_handlers(cx, steps, scope, signal)?;
                }
                Ok(steps.get(id).map_or(Ok(()), |step| step.signal_groups(signal))?)
            }
        }
    }
}

/// Sends the signal to every process in `scope`.
pub fn signal_all(
    cx: &Context,
    steps: &mut Steps,
    scope: Scope,
    signal: Signal,
) -> anyhow::Result<()> {
    let is_passed_on = ![Signal::KILL, Signal::STOP, Signal::CONT].contains(&signal);
    if is_passed_on {
        note_handlers(cx, steps, scope, signal)?;
    }
    let spared = if is_passed_on { clients_within(steps, scope) } else { BTreeSet::new() };
    while_frozen(cx, || Ok(cx.fence.signal(scope, signal, |pid| !spared.contains(pid))?))
}

/// Signals the first process of each task of the matching steps. `origin` follows "which was" in a reason.
pub fn signal_tasks(
    steps: &mut Steps,
    is_meant: impl Fn(&Step) -> bool,
    signal: Signal,
    origin: &str,
) -> anyhow::Result<()> {
    let meant = steps.live.iter().filter(|step| is_meant(step) && signal != Signal::KILL);
    let clients =
        BTreeSet::from_iter(meant.flat_map(|it| &it.client).filter_map(connection::pid_of));
    for step in steps.live.iter_mut().filter(|step| is_meant(step)) {
        step.status.last_signal = Some((signal, origin.to_owned()));
        for task in &mut step.tasks {
            task.status.last_signal.clone_from(&step.status.last_signal);
            if task.launched.pid.is_none_or(|pid| !clients.contains(&pid)) {
                task.signal(false, signal)?;
            }
        }
    }
    Ok(())
}

/// Clients to skip: an `srun` in the job would forward the signal to a step that already got it.
fn clients_within(steps: &Steps, scope: Scope) -> BTreeSet<Pid> {
    let further = steps.further().filter(|_| matches!(scope, Scope::Job));
    further.flat_map(|step| &step.client).filter_map(connection::pid_of).collect()
}

/// Records which processes handle `signal`. Call before sending it: a handler often starts by ignoring it.
fn note_handlers(
    cx: &Context,
    steps: &mut Steps,
    scope: Scope,
    signal: Signal,
) -> anyhow::Result<()> {
    let mut handlers = Member::read_all(cx.fence.members(scope)?);
    handlers.retain(|member| member.handles(signal));
    let handlers = BTreeSet::from_iter(handlers.iter().map(|member| member.pid));
    for step in steps.live.iter_mut().filter(|step| covers(scope, step.id)) {
        step.leftovers.handlers.entry(signal.0).or_default().extend(&handlers);
    }
    Ok(())
}

/// Runs `work` with the job frozen, so that its process list misses no fork and has no child of a signal handler.
fn while_frozen<T>(cx: &Context, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    if cx.fence.work_cgroup_exists() {
        cx.fence.set_frozen(true)?;
    }
    let done = work();
    thaw(cx)?;
    done
}

/// Thaws the job, unless it is frozen for another reason. Skipped without a cgroup, where it would send SIGCONT.
fn thaw(cx: &Context) -> anyhow::Result<()> {
    if cx.fence.work_cgroup_exists() { cx.update_freezer() } else { Ok(()) }
}
