//! Runs root hooks in their own process and cgroup, and kills what is left in that cgroup afterwards.

use std::ffi::CStr;
use std::fs::File;
use std::io::{BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::poll::PollFlags;
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

use super::Chain;
use crate::fence::{HookCgroups, HookOwner};
use crate::launch::{self, Environment, HelperProcess};
use jobfence_sys::{self as sys, Exit, Inherited};

pub const ROLE: &CStr = c"run-hook";
/// How long to wait for a hook's killed processes. The daemon's housekeeping deals with any that remain.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Serialize, Deserialize)]
pub struct RootRun {
    pub chain: Chain,
    pub env: Environment,
    pub input: Option<String>,
}

/// Entry point of the hook runner process. It writes a reply only if the hook fails.
pub fn run_as_role() -> anyhow::Result<u8> {
    let mut inherited = Inherited::claim().map(File::from);
    let (order, mut answer) =
        inherited.next().zip(inherited.next()).context("this command is for jobfence's own use")?;
    let RootRun { chain, mut env, input } = serde_json::from_reader(BufReader::new(order))?;
    sys::reset_signals()?;
    launch::reset_oom_score()?;
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    if let Some(directory) = &chain.directory {
        // If it has been removed, the hook runs in `/`.
        std::env::set_current_dir(directory).unwrap_or_default();
    }
    let _turn = chain.lock.as_deref().map(wait_for_turn).transpose()?;
    // Root never runs a task hook. It only checks the hook's programs.
    let done = if chain.is_task_hook() {
        chain.find().map(drop)
    } else {
        chain.run(&mut env, input.as_deref().map(str::as_bytes), |_, _| Ok(()))
    };
    match done {
        Ok(()) => Ok(0),
        Err(failure) => Ok(answer.write_all(failure.reason.as_bytes()).map(|()| 1)?),
    }
}

fn wait_for_turn(path: &Path) -> anyhow::Result<File> {
    let lock = File::options().create(true).append(true).mode(0o600).open(path);
    lock.and_then(|file| file.lock().map(|()| file)).with_context(|| path.display().to_string())
}

impl RootRun {
    /// Starts the process that runs the hook's programs.
    pub fn start(&self, cgroups: &HookCgroups, owner: HookOwner) -> anyhow::Result<HelperProcess> {
        let (cgroup, request) = (cgroups.open(owner)?, serde_json::to_vec(self)?);
        Ok(HelperProcess::role(ROLE, cgroup.as_ref().map(AsFd::as_fd), &request)?)
    }

    /// Takes that process once it has ended or been killed. An error is a sentence that says how the hook failed.
    pub fn judge(&self, ran: anyhow::Result<HelperProcess>) -> Result<(), String> {
        let kind = self.chain.kind;
        let helper = ran.map_err(|error| format!("cannot run the {kind}: {error:#}"))?;
        match (helper.exit, helper.output()) {
            (Some(Exit::Code(0)), _) => Ok(()),
            (Some(_), reason) if !reason.is_empty() => Err(reason),
            (Some(exit), _) => Err(format!("the process that ran the {kind} {exit}")),
            (None, _) => Err(format!("the {kind} hung beyond its {} timeout", self.chain.timeout)),
        }
    }

    /// Kills any processes that the owner's hooks left running.
    pub fn clear(cgroups: &HookCgroups, owner: HookOwner) -> anyhow::Result<()> {
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while !cgroups.clear(owner)? && Instant::now() < deadline {
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }

    /// Runs the hook, and blocks the calling thread until it ends.
    pub fn block_on(&self, cgroups: &HookCgroups, owner: HookOwner) -> Result<(), String> {
        let ran = self.start(cgroups, owner).and_then(|mut helper| {
            let deadline = Instant::now() + self.chain.timeout();
            while let Some(left) = deadline.checked_duration_since(Instant::now()) {
                match helper.notifier() {
                    Some(answer) => drop(sys::wait_for(&[(answer, PollFlags::POLLIN)], left)?),
                    None => std::thread::sleep(POLL_INTERVAL),
                }
                helper.read();
                if let Some(child) = sys::reap(Some(helper.pid))? {
                    helper.claim(&child);
                    return Ok(helper);
                }
            }
            helper.kill()?;
            let pid = helper.pid;
            // Reap on another thread, since a killed process can take arbitrarily long to exit.
            std::thread::Builder::new().spawn(move || nix::sys::wait::waitpid(pid, None))?;
            Ok(helper)
        });
        let cleared = Self::clear(cgroups, owner);
        self.judge(ran.and_then(|helper| cleared.map(|()| helper)))
    }
}
