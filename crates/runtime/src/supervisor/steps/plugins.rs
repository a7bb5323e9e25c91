//! The supervisor's side of a step's plugins: starts their `plugin_host`, tells it of each task, and watches it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use super::plugin_host::{FromHost, Host, Opened, ToHost};
use super::task::{StepLaunch, Task};
use crate::fence::Scope;
use crate::launch::{HelperProcess, Launched};
use crate::supervisor::context::{Context, KILL_TIMEOUT, RECHECK};
use jobfence_sys::{self as sys, Channel, Exit};
use jobfence_types::StepPlugins;

const OWN_NAME: &str = "the process of the step's SPANK plugins";

pub struct Plugins {
    pub process: HelperProcess,
    scope: Scope,
    /// Until it closes.
    channel: Option<Channel>,
    /// The plugin that runs, and since when.
    calling: Option<(String, Instant)>,
    /// Whether it has been given the tasks' pids, and whether it is busy with one's exit.
    has_pids: bool,
    is_in_exit: bool,
    failure: Option<String>,
    killed_at: Option<Instant>,
}

pub enum Change {
    /// Each task has a pid now, or never will.
    Forked,
    /// The process is gone, with what it left running. An error must fail the step.
    Ended(Result<(), String>),
}

impl Plugins {
    pub fn start(
        cx: &mut Context,
        shared: &StepLaunch,
        facts: &StepPlugins,
        tasks: &mut [Task],
    ) -> anyhow::Result<Self> {
        let mut opened = Vec::<Opened>::new();
        for task in &mut *tasks {
            let (launched, progress) = Launched::expect()?;
            opened.push((cx.fence.open_with_gpu_subset(task.scope, &shared.fence)?, progress));
            task.launched = launched;
        }
        let (cgroup, (ours, theirs)) = (cx.fence.open_plugins(shared.step)?, UnixStream::pair()?);
        ours.set_nonblocking(true)?;
        let host = Host { cx, shared, facts, tasks };
        let process = HelperProcess::start(|messages| {
            let run = |forked: &_| host.run(forked, Channel::new(theirs), opened, messages.as_fd());
            let fork = || sys::fork_into(cgroup.as_ref().map(AsFd::as_fd), run);
            // Its tasks can be in the job's signal scope only if it is.
            match cx.signal_scope {
                Some(scope) => scope.run(fork),
                None => fork(),
            }
        })?;
        cx.fence.helpers.insert(process.pid);
        for task in tasks {
            task.awaits_plugins = true;
            // `task_init` may pull a container's image.
            task.defer_launch(cx.run.rules.hooks.long_timeout().0);
        }
        let (scope, channel) = (Scope::Plugins(shared.step), Some(Channel::new(ours)));
        Ok(Self {
            process,
            scope,
            channel,
            calling: None,
            has_pids: false,
            is_in_exit: false,
            failure: None,
            killed_at: None,
        })
    }

    pub fn notifier(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(AsFd::as_fd)
    }

    /// `is_ending` says that the step is being ended.
    pub fn advance(
        &mut self,
        cx: &mut Context,
        tasks: &mut [Task],
        is_ending: bool,
    ) -> anyhow::Result<Option<Change>> {
        self.read(tasks);
        let (hooks, now) = (&cx.run.rules.hooks, Instant::now());
        // `task_exit` may save a container.
        let limit =
            if self.is_in_exit && !is_ending { hooks.long_timeout() } else { hooks.timeout };
        if let Some((plugin, _)) =
            self.calling.as_ref().filter(|(_, since)| cx.has_reached(*since + limit.0))
        {
            self.failure.get_or_insert(format!("{plugin} has hung for {limit}"));
            self.killed_at.get_or_insert(now);
        }
        if self.process.exit.is_some() || self.killed_at.is_some() || (is_ending && !self.has_pids)
        {
            return self.clear(cx, now);
        }
        let Some(channel) = &self.channel else { return Ok(None) };
        if !self.has_pids && tasks.iter().all(|task| task.launched.pid.is_some() || task.is_over())
        {
            self.has_pids = true;
            channel.offer(&ToHost::Forked(
                tasks.iter().map(|task| Some(task.launched.pid?.as_raw())).collect(),
            ));
            cx.fence.helpers.extend(tasks.iter().filter_map(|task| task.launched.leader));
            return Ok(Some(Change::Forked));
        }
        if tasks.iter().any(|task| task.is_over() && task.awaits_epilog()) {
            cx.wake_at(now + RECHECK / 10);
        }
        let is_due = |task: &&Task| task.awaits_plugins && task.is_over() && !task.awaits_epilog();
        let due =
            tasks.iter().filter(is_due).find_map(|task| Some((task.index, task.status.exit?)));
        // One at a time, since the socket could not hold them all.
        if let Some((index, exit)) = due.filter(|_| self.has_pids && !self.is_in_exit) {
            let status = match exit {
                Exit::Code(code) => i32::from(code) << 8,
                Exit::Signal(signal) => signal.0,
            };
            self.is_in_exit = true;
            channel.offer(&ToHost::Exited { index, status });
        }
        Ok(None)
    }

    fn read(&mut self, tasks: &mut [Task]) {
        while let Some(channel) = &mut self.channel {
            match channel.receive() {
                Ok(FromHost::Calling(plugin)) => {
                    self.calling = plugin.map(|name| (name, Instant::now()))
                }
                Ok(FromHost::Failed(reason)) => self.failure = Some(reason),
                Ok(FromHost::Done(index)) => {
                    self.is_in_exit = false;
                    tasks
                        .iter_mut()
                        .filter(|task| task.index == index)
                        .for_each(|task| task.awaits_plugins = false);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => self.channel = None,
            }
        }
    }

    /// Kills the process, if it runs, and what the plugins have left running.
    fn clear(&mut self, cx: &mut Context, now: Instant) -> anyhow::Result<Option<Change>> {
        if let Some(exit) =
            self.process.exit.filter(|exit| *exit != Exit::Code(0) && self.killed_at.is_none())
        {
            let who = self.calling.as_ref().map_or(OWN_NAME, |(plugin, _)| plugin);
            self.failure.get_or_insert(format!("{who} {exit}"));
        }
        let killed_at = *self.killed_at.get_or_insert(now);
        if self.process.exit.is_some() && cx.fence.is_empty(self.scope)? {
            cx.fence.remove(self.scope)?;
        } else if now < killed_at + KILL_TIMEOUT {
            // A plugin may have moved the process to another cgroup.
            self.process.kill()?;
            cx.fence.kill(self.scope)?;
            cx.wake_at(now + RECHECK / 10);
            return Ok(None);
        }
        Ok(Some(Change::Ended(self.failure.take().map_or(Ok(()), Err))))
    }
}
