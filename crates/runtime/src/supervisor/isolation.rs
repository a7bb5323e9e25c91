//! Sets up and tears down the job's namespaces and scratch space.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use nix::unistd::Pid;

use super::context::Context;
use crate::fence::{JobDirectory, Needs};
use crate::launch::{Command, LaunchError, NamespaceHelper, NamespaceSetup};
use jobfence_sys::{self as sys, SignalScope};
use jobfence_types::{Level, OsText, Signal};

/// Set to 1 in a job's environment, it does what `--share-signals` does, under any controller.
const SHARE_SIGNALS: &str = "JOBFENCE_SHARE_SIGNALS";
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The files that a command's standard streams are redirected to.
pub struct Files {
    pub outputs: Vec<OsText>,
    pub inputs: Vec<OsText>,
}

#[derive(Default)]
pub struct Isolation {
    /// Set while the namespaces are being created. `reply` then holds the result until it is taken.
    helper: Option<NamespaceHelper>,
    reply: Option<Result<NamespaceSetup, LaunchError>>,
    /// The namespace helper's pid, until it is reaped. In a PID namespace it lives as long as the job.
    pub init: Option<Pid>,
    /// The user's groups as the namespace helper found them, which saves the main step a second lookup.
    pub fresh_groups: Vec<u32>,
}

impl Isolation {
    /// Starts the namespace helper, unless it has been started or the job has no namespaces.
    pub fn start(
        &mut self,
        cx: &mut Context,
        command: &Command,
        files: &Files,
        directory: Option<&JobDirectory>,
    ) -> anyhow::Result<()> {
        if cx.fence.plan.has_namespaces() && self.helper.is_none() && self.reply.is_none() {
            let helper = NamespaceHelper::start(
                &cx.fence.plan,
                command,
                &needs(cx, command, files, directory),
            )
            .context("cannot make the job's namespaces")?;
            cx.fence.helpers.insert(helper.pid);
            (self.init, self.helper) = (Some(helper.pid), Some(helper));
        }
        Ok(())
    }

    /// Hangs up once the helper has replied. Call `read_reply` then.
    pub fn notifier(&self) -> Option<BorrowedFd<'_>> {
        self.helper.as_ref().map(NamespaceHelper::notifier)
    }

    pub fn read_reply(&mut self) {
        self.reply = self.helper.take().map(NamespaceHelper::finish);
    }

    /// Takes over the namespaces once the helper has replied. An error says why the command cannot run.
    pub fn take_reply(&mut self, cx: &mut Context) -> Option<Result<(), LaunchError>> {
        Some(self.reply.take()?.map(|setup| self.adopt(cx, setup)))
    }

    fn adopt(
        &mut self,
        cx: &mut Context,
        NamespaceSetup { namespaces, scratch, left_shared, notes, groups }: NamespaceSetup,
    ) {
        notes.into_iter().for_each(|note| cx.report.note(note));
        self.fresh_groups = groups;
        (cx.namespaces, cx.fence.scratch) = (Some(namespaces), Some(scratch));
        if let Some(place) = left_shared {
            let name = place.display();
            cx.report.note(format!("the job works in {name} itself, so that is the node's: it has no limit, and what the job leaves there stays"));
            cx.report.enforcement.scratch = Level::None;
            let private = &cx.fence.plan.isolation.private_directories;
            if let Some(other) =
                private.iter().find(|path| **path != cx.tmpdir).filter(|_| cx.tmpdir == place)
            {
                cx.tmpdir.clone_from(other);
            }
        }
    }

    /// Kills the namespace helper, and returns the deadline for `is_stopped`.
    pub fn stop(&mut self) -> anyhow::Result<Instant> {
        (self.helper, self.reply) = (None, None);
        self.init.map_or(Ok(()), |init| sys::signal_child(init, false, Signal::KILL))?;
        Ok(Instant::now() + EXIT_TIMEOUT)
    }

    /// Whether the helper is gone, or has been given up on.
    pub fn is_stopped(&self, cx: &mut Context, deadline: Instant) -> bool {
        let hangs = self.init.is_some() && cx.has_reached(deadline);
        if hangs {
            cx.report.note(
                "the process that made the job's namespaces hangs, and holds them until it goes",
            );
        }
        self.init.is_none() || hangs
    }
}

/// Whether the job's first command asks to signal processes outside the job.
pub fn shares_signals(command: &Command) -> bool {
    command.env.get(SHARE_SIGNALS).is_some_and(|value| value.as_bytes() == b"1")
}

/// Stops the job from signalling processes outside it, unless its signals `are_shared`.
pub fn scope_signals(cx: &mut Context, are_shared: bool) -> anyhow::Result<()> {
    if !cx.fence.plan.isolation.signals || cx.signal_scope.is_some() {
        return Ok(());
    }
    if are_shared {
        cx.fence.plan.isolation.signals = false;
        cx.report.enforcement.signals = cx.fence.plan.enforcement().signals;
        return Ok(());
    }
    let scope = SignalScope::new()
        .context("the job's signals cannot be scoped (isolation.signals = false does without)");
    cx.signal_scope = Some(scope?);
    Ok(())
}

/// Joins a new session keyring. The job's steps inherit it, so they share keys, which are freed when this
/// process exits. Root owns it, so it uses none of the user's key quota. A job that keeps its caller's
/// identity keeps the caller's keyring too.
pub fn renew_keyring(cx: &Context) -> anyhow::Result<()> {
    if cx.run.command.assume_account {
        sys::join_new_session_keyring().context("cannot make a session keyring")?;
    }
    Ok(())
}

fn needs(
    cx: &Context,
    command: &Command,
    Files { outputs, inputs }: &Files,
    directory: Option<&JobDirectory>,
) -> Needs {
    let hooks = &cx.run.rules.hooks;
    let chdir = command.chdir.as_path();
    let from_chdir = |path: &OsText| chdir.join(path.as_path());
    let program = command
        .argv
        .first()
        .filter(|program| command.script.is_none() && program.as_bytes().contains(&b'/'));
    let search_path =
        command.env.get("PATH").into_iter().flat_map(|path| std::env::split_paths(&path.0));
    let task_hooks =
        hooks.task_prolog.patterns().chain(hooks.task_epilog.patterns()).map(PathBuf::from);
    Needs {
        chdir: chdir.to_owned(),
        outputs: outputs.iter().map(from_chdir).collect(),
        others: (inputs.iter().chain(program).map(from_chdir))
            .chain(search_path.filter(|directory| directory.is_absolute()))
            .chain(task_hooks)
            // A batch script needs the daemon's socket for `srun` and `scancel`.
            .chain(cx.run.needs_socket.then(|| cx.run.rules.socket.clone()))
            .chain(cx.fence.plan.mps.iter().map(|mps| mps.control.clone()))
            .collect(),
        directory: directory.map(|directory| directory.path.clone()),
        prolog_began: (cx.report.started_at.and_then(|at| at.try_into().ok()))
            .filter(|_| hooks.has_prolog() && cx.fence.plan.isolation.user_services),
    }
}

/// Drops the last references to the namespaces, so that the kernel frees the files and the IPC objects.
pub fn discard_namespaces(cx: &mut Context) -> anyhow::Result<()> {
    let _namespaces = cx.namespaces.take();
    let Some(scratch) = cx.fence.scratch.take() else { return Ok(()) };
    let (in_memory, on_disk) = scratch.left().context("its scratch could not be measured")?;
    for (bytes, place) in [(in_memory, "/dev/shm and /run/user"), (on_disk, "/tmp and /var/tmp")] {
        if bytes.0 > 0 {
            cx.note_discarded(bytes, place);
        }
    }
    scratch.discard().context("the scratch disk had to be written out")
}
