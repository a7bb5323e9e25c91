//! Sets up and tears down the job's namespaces and scratch space.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::life::Job;
use super::step::LAUNCH_TIMEOUT;
use crate::fence::Needs;
use crate::launch::{Command, LaunchError, NamespaceHelper, NamespaceSetup};
use jobfence_sys::{self as sys, SignalScope};
use jobfence_types::{Level, OsText, Signal};

/// Set to 1 in a job's environment, it does what `--share-signals` does, under any controller.
const SHARE_SIGNALS: &str = "JOBFENCE_SHARE_SIGNALS";
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

/// The files that a command's standard streams are redirected to.
pub struct Files<'a> {
    pub outputs: &'a [OsText],
    pub inputs: &'a [OsText],
}

impl Job {
    /// Does nothing if the helper has already been started.
    pub fn start_namespace_helper(
        &mut self,
        command: &Command,
        files: &Files,
    ) -> anyhow::Result<()> {
        if self.fence.plan.has_namespaces()
            && self.namespace_helper.is_none()
            && self.namespace_setup.is_none()
        {
            let namespace_helper =
                NamespaceHelper::start(&self.fence.plan, command, &self.needs(command, files))
                    .context("cannot make the job's namespaces")?;
            self.fence.helpers.insert(namespace_helper.pid);
            (self.init, self.namespace_helper) =
                (Some(namespace_helper.pid), Some(namespace_helper));
        }
        Ok(())
    }

    /// Waits for the job's namespaces to be set up. Returns the error if `command` cannot run.
    pub fn isolate(
        &mut self,
        command: &Command,
        files: &Files,
    ) -> anyhow::Result<Option<LaunchError>> {
        if !self.fence.plan.has_namespaces() {
            return Ok(None);
        }
        self.start_namespace_helper(command, files)?;
        // In an assigned job, the step that waits for the namespaces may be ended while the job goes on.
        let first_waiting =
            |job: &Self| job.sets.iter().find_map(|set| set.waiting.as_ref()).map(|order| order.id);
        let wanted_by = first_waiting(self);
        self.wait_until(Instant::now() + LAUNCH_TIMEOUT.0, |job| {
            job.namespace_setup.is_some() || job.is_ending() || first_waiting(job) != wanted_by
        })?;
        self.namespace_helper = None;
        Ok(match self.namespace_setup.take() {
            Some(Ok(namespace_setup)) => {
                self.adopt_namespaces(namespace_setup);
                self.fence.limit_new_disks()?;
                None
            }
            Some(Err(failure)) => Some(failure),
            None if self.is_ending() => None,
            None => {
                let reason = format!(
                    "the launch hung for {LAUNCH_TIMEOUT} on the name service, the working directory or an output file"
                );
                Some(LaunchError { reason, user_code: Some(1) })
            }
        })
    }

    /// Stops the job from signalling processes outside it. `command` is the job's first command.
    pub fn scope_signals(&mut self, command: &Command) -> anyhow::Result<()> {
        if !self.fence.plan.isolation.signals || self.signal_scope.is_some() {
            return Ok(());
        }
        if command.env.get(SHARE_SIGNALS).is_some_and(|value| value.as_bytes() == b"1") {
            self.fence.plan.isolation.signals = false;
            self.report.enforcement.signals = self.fence.plan.enforcement().signals;
            return Ok(());
        }
        let scope = SignalScope::new()
            .context("the job's signals cannot be scoped (isolation.signals = false does without)");
        self.signal_scope = Some(scope?);
        Ok(())
    }

    fn needs(&self, command: &Command, Files { outputs, inputs }: &Files) -> Needs {
        let hooks = &self.run.rules.hooks;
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
        let of_ranks =
            command.ranks.iter().flat_map(|it| [&it.input, &it.output, &it.error]).flatten();
        Needs {
            chdir: chdir.to_owned(),
            outputs: outputs.iter().map(from_chdir).collect(),
            others: (inputs.iter().chain(program).chain(of_ranks).map(from_chdir))
                .chain(search_path.filter(|directory| directory.is_absolute()))
                .chain(task_hooks)
                // A batch script needs the daemon's socket for `srun` and `scancel`.
                .chain(self.report.requested.slurm_style.then(|| self.run.rules.socket.clone()))
                .chain(self.fence.plan.mps.iter().map(|mps| mps.control.clone()))
                .collect(),
            directory: self.directory.as_ref().map(|directory| directory.path.clone()),
            prolog_began: (self.report.started_at.and_then(|at| at.try_into().ok()))
                .filter(|_| !hooks.prolog.is_empty() && self.fence.plan.isolation.user_services),
        }
    }

    fn adopt_namespaces(
        &mut self,
        NamespaceSetup { namespaces, scratch, left_shared, notes, groups }: NamespaceSetup,
    ) {
        notes.into_iter().for_each(|note| self.report.note(note));
        self.fresh_groups = groups;
        (self.namespaces, self.fence.scratch) = (Some(namespaces), Some(scratch));
        if let Some(place) = left_shared {
            let name = place.display();
            self.report.note(format!("the job works in {name} itself, so that is the node's: it has no limit, and what the job leaves there stays"));
            self.report.enforcement.scratch = Level::None;
            let private = &self.fence.plan.isolation.private_directories;
            if let Some(other) =
                private.iter().find(|path| **path != self.tmpdir).filter(|_| self.tmpdir == place)
            {
                self.tmpdir.clone_from(other);
            }
        }
    }

    pub fn stop_init(&mut self) -> anyhow::Result<()> {
        self.init.map_or(Ok(()), |init| sys::signal_child(init, false, Signal::KILL))?;
        if !self.wait_until(Instant::now() + EXIT_TIMEOUT, |job| job.init.is_none())? {
            self.report.note(
                "the process that made the job's namespaces hangs, and holds them until it goes",
            );
        }
        Ok(())
    }

    /// Drops the last references to the namespaces, so that the kernel frees the files and the IPC objects.
    pub fn discard_namespaces(&mut self) -> anyhow::Result<()> {
        let _namespaces = self.namespaces.take();
        let Some(scratch) = self.fence.scratch.take() else { return Ok(()) };
        let (in_memory, on_disk) = scratch.left().context("its scratch could not be measured")?;
        for (bytes, place) in
            [(in_memory, "/dev/shm and /run/user"), (on_disk, "/tmp and /var/tmp")]
        {
            if bytes.0 > 0 {
                self.note_discarded(bytes, place);
            }
        }
        scratch.discard().context("the scratch disk had to be written out")
    }
}
