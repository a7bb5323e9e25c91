//! A step's root process. It loads the plugins, calls them, and forks the tasks, which so inherit the plugins' state.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, bail};
use nix::unistd::{Pid, dup2_stderr, dup2_stdout, getgroups, setgroups, setsid};
use serde::{Deserialize, Serialize};

use super::task::{StepLaunch, Task, TaskSpec};
use crate::hooks::{self, Chain};
use crate::launch::{self, Environment, Launch, LaunchError, Namespaces, Next, Progress};
use crate::supervisor::context::Context;
use jobfence_pmi::pmix;
use jobfence_spank::{self as spank, Callback, Stack};
use jobfence_sys::{self as sys, Channel, Forked};
use jobfence_types::{OsText, StepPlugins};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Serialize, Deserialize)]
pub enum ToHost {
    /// Each task's pid, unless its fork has failed.
    Forked(Vec<Option<i32>>),
    Exited {
        index: u32,
        status: i32,
    },
}

#[derive(Serialize, Deserialize)]
pub enum FromHost {
    /// Names the plugin that is about to run, or with `None` says that it has returned.
    Calling(Option<String>),
    /// Answers `Exited`. For the last task the process exits instead.
    Done(u32),
    Failed(String),
}

/// What the supervisor has opened for one task: its cgroup, and the channel for its launch's progress.
pub type Opened = (Option<File>, Channel);

pub struct Host<'a> {
    pub cx: &'a Context,
    pub shared: &'a StepLaunch,
    pub facts: &'a StepPlugins,
    pub tasks: &'a [Task],
}

impl Host<'_> {
    /// The plugins' messages for the user go to `messages`. Returns the process's exit code.
    pub fn run(
        &self,
        forked: &Forked,
        supervisor: Channel,
        opened: Vec<Opened>,
        messages: BorrowedFd,
    ) -> u8 {
        let supervisor = RefCell::new(supervisor);
        let served = self.enter_job(forked, &supervisor.borrow(), &opened, messages);
        let Err(error) =
            served.and_then(|listing| self.serve(forked, &supervisor, opened, &listing))
        else {
            return 0;
        };
        supervisor.borrow().offer(&FromHost::Failed(format!("{error:#}")));
        1
    }

    /// Returns our `/proc/self/fd`, which a job's own `/proc` may lack.
    fn enter_job(
        &self,
        forked: &Forked,
        supervisor: &Channel,
        opened: &[Opened],
        messages: BorrowedFd,
    ) -> anyhow::Result<File> {
        dup2_stderr(messages)?;
        dup2_stdout(File::create("/dev/null")?)?;
        let mut kept = self.cx.namespaces.as_ref().map(Namespaces::descriptors).unwrap_or_default();
        kept.extend(opened.iter().flat_map(|(cgroup, progress)| {
            cgroup.iter().map(AsFd::as_fd).chain([progress.as_fd()])
        }));
        kept.extend(
            self.tasks
                .iter()
                .flat_map(|task| &task.relay_connection)
                .chain([supervisor])
                .map(AsFd::as_fd),
        );
        forked.close_all_except(&kept)?;
        setsid()?;
        sys::reset_signals()?;
        launch::reset_oom_score()?;
        let conf = self.cx.run.prolog_env.get("SLURM_CONF").map(|path| ("SLURM_CONF", &*path.0));
        sys::set_own_variables(&Vec::from_iter(conf.into_iter().chain([("PATH", PATH.as_ref())])))?;
        let listing = File::open("/proc/self/fd")?;
        self.check_places()?;
        // The tasks then stay in whatever namespaces a plugin moves us to.
        self.cx
            .namespaces
            .iter()
            .try_for_each(Namespaces::enter)
            .context("cannot enter the job's namespaces")?;
        Ok(listing)
    }

    /// The daemon has checked each plugin's file on the host, but in the job's own directories the user could put another.
    fn check_places(&self) -> anyhow::Result<()> {
        let private = self.cx.fence.plan.isolation.private_directories.iter().map(PathBuf::as_path);
        let private = Vec::from_iter(private.chain(["/dev/shm", "/run/user"].map(Path::new)));
        for plugin in &self.facts.plugins {
            let paths = [plugin.path.clone(), plugin.path.canonicalize().unwrap_or_default()];
            if let Some(place) =
                private.iter().find(|it| paths.iter().any(|path| path.starts_with(it)))
            {
                bail!("the {plugin} is in {}, of which each job has its own", place.display());
            }
        }
        Ok(())
    }

    fn serve(
        &self,
        forked: &Forked,
        supervisor: &RefCell<Channel>,
        opened: Vec<Opened>,
        listing: &File,
    ) -> anyhow::Result<()> {
        let announce = |plugin| {
            supervisor.borrow().offer(&FromHost::Calling(plugin));
        };
        let (gate, mut opener) = io::pipe()?;
        let own = Vec::from_iter(
            forked.open_descriptors(listing.as_fd())?.iter().map(AsRawFd::as_raw_fd),
        );
        let stack = self.load(&announce)?;
        let run_tasks = || {
            self.init(&stack, &announce)?;
            let mut kept = forked.open_descriptors(listing.as_fd())?;
            kept.retain(|fd| !own.contains(&fd.as_raw_fd()));
            kept.push(gate.as_fd());
            for (task, opened) in self.tasks.iter().zip(opened) {
                self.fork(&stack, task, &opened, &kept, &gate).context("cannot start a process")?;
            }
            let ToHost::Forked(pids) = supervisor.borrow_mut().receive()? else {
                bail!("a task has ended before it began")
            };
            stack.set_pids(pids.clone());
            let task = |index: u32, status| {
                Some(spank::Task { index, pid: (*pids.get(index as usize)?)?, status })
            };
            let started =
                Vec::from_iter((0..).take(pids.len()).filter_map(|index| task(index, None)));
            started
                .iter()
                .try_for_each(|task| stack.call(Callback::TaskPostFork, Some(*task), &announce))?;
            opener.write_all(&vec![0; started.len()])?;
            for left in (0..started.len()).rev() {
                let ToHost::Exited { index, status } = supervisor.borrow_mut().receive()? else {
                    bail!("the tasks have begun twice")
                };
                complain(stack.call(Callback::TaskExit, task(index, Some(status)), &announce));
                if left > 0 {
                    supervisor.borrow().send(&FromHost::Done(index))?;
                }
            }
            Ok(())
        };
        let ran = run_tasks();
        complain(stack.call(Callback::Exit, None, &announce));
        ran
    }

    fn load(&self, announce: spank::Announce) -> anyhow::Result<Stack> {
        let command = self.shared.command_of(&TaskSpec::default(), self.cx.report.id);
        let script =
            command.script_path.iter().filter(|_| command.script.is_some()).map(OsText::from);
        let job = spank::Job {
            id: self.cx.report.id.0.try_into()?,
            uid: command.account.uid,
            gid: command.account.gid,
            groups: command.account.clone().with_listed_groups()?.groups().to_vec(),
            argv: script.chain(command.argv).collect(),
            step: self.facts.clone(),
        };
        let mut stack = Stack::new(spank::Context::Step, Some(job));
        stack.set_environment(command.env);
        for plugin in &self.facts.plugins {
            match stack.load(plugin, announce) {
                Err(error) if plugin.is_required => return Err(error),
                loaded => complain(loaded),
            }
        }
        Ok(stack)
    }

    fn init(&self, stack: &Stack, announce: spank::Announce) -> anyhow::Result<()> {
        stack.call(Callback::Init, None, announce)?;
        stack.take_options(announce)?;
        stack.call(Callback::InitPostOpt, None, announce)?;
        let (command, groups) = (&self.shared.command, getgroups()?);
        let done = command.account.with_effective_ids(|| {
            // Each task says so, if the directory cannot be entered.
            std::env::set_current_dir(command.chdir.as_path()).unwrap_or_default();
            stack.call(Callback::UserInit, None, announce)
        })?;
        setgroups(&groups)?;
        std::env::set_current_dir("/")?;
        done
    }

    /// `kept` has the plugins' descriptors. The task reads a byte from `gate` before it runs as the user.
    fn fork(
        &self,
        stack: &Stack,
        task: &Task,
        (cgroup, progress): &Opened,
        kept: &[BorrowedFd],
        gate: &PipeReader,
    ) -> io::Result<()> {
        let (cx, mut command) = (self.cx, self.shared.command_of(&task.spec, self.cx.report.id));
        // A plugin may mount the script into a container, so it is written before `task_init`.
        let script =
            command.script_path.clone().and_then(|path| Some((command.script.take()?, path)));
        command.argv.splice(..0, script.iter().map(|(_, path)| path.into()));
        let call = |callback| {
            let own = spank::Task { index: task.index, pid: Pid::this().as_raw(), status: None };
            let announce = |plugin| {
                progress.offer(&Progress::Calling(plugin));
            };
            let called = stack.call(callback, Some(own), &announce);
            called.map_err(|error| LaunchError { reason: format!("{error:#}"), user_code: Some(1) })
        };
        let as_root = || {
            stack.set_environment(command.env.clone());
            call(Callback::TaskInitPrivileged)?;
            (&mut &*gate)
                .read_exact(&mut [0])
                .map_err(LaunchError::of_user("start, since the step's plugins have failed"))
        };
        let prepare = |env: &mut Environment| {
            if command.logs_in {
                hooks::log_in(&command.account, env)?;
            }
            if let Some((text, path)) = &script {
                launch::copy_script(text, path)
                    .map_err(LaunchError::of_user("store the script"))?;
            }
            let prolog =
                self.shared.prolog_chain(&cx.run.rules.hooks).map(Chain::checked).transpose()?;
            // Without this, the task's own files in `/proc` are root's, and it can map no user namespace.
            nix::sys::prctl::set_dumpable(true)
                .map_err(LaunchError::of_node("make the task dumpable"))?;
            // Again after `task_init`, which may enter a container that lacks the `$TMPDIR`.
            hooks::prepare_task(None, env, &cx.tmpdir)?;
            // enroot mounts this, and the server would make it too late.
            if let Some(path) = self.shared.pmix.as_ref().and(env.get(pmix::DIRECTORY_VARIABLE)) {
                pmix::make_directory(path.as_path())
                    .map_err(LaunchError::of_user("make the directory of PMIx"))?;
            }
            stack.set_environment(std::mem::take(env));
            call(Callback::TaskInit)?;
            *env = stack.environment();
            hooks::prepare_task(prolog.as_ref(), env, &cx.tmpdir)?;
            Ok(Next::Execute([self.shared.wrapper(), &stack.prepended()].concat()))
        };
        let launch = task.launch(cx, self.shared, &command, cgroup.as_ref());
        Launch { as_root: Some(&as_root), prepare: Some(&prepare), kept, ..launch }
            .start_for_supervisor(progress)
    }
}

/// Tells the user of an error that does not fail the step.
fn complain(result: anyhow::Result<()>) {
    if let Err(error) = result {
        // The supervisor reads the pipe for as long as we run.
        drop(writeln!(io::stderr(), "jobfence: error: {error:#}"));
    }
}
