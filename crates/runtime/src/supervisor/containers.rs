//! The containers of a job that borrows its cgroups: takes them in, and tells them why they are ended.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use nix::unistd::Pid;

use super::context::Context;
use super::steps::Steps;
use crate::fence::{self, Scope};
use jobfence_types::{Container, Level, MpsClient, Signal, Uid};

/// The report must fit the outcome file.
const MAX_CONTAINERS: usize = 32;

#[derive(Default)]
pub struct Containers {
    /// By container id.
    first_processes: BTreeMap<String, Pid>,
    /// Whom the job's MPS daemon serves.
    pub mps_client: Option<MpsClient>,
    are_told: bool,
}

impl Containers {
    /// May be repeated. The container may start once the report has it as fenced.
    pub fn add(
        &mut self,
        cx: &mut Context,
        steps: &mut Steps,
        container: Container,
    ) -> anyhow::Result<()> {
        ensure!(cx.report.requested.borrows_cgroups, "it has cgroups of its own");
        ensure!(steps.is_open && !steps.is_ending(), "the job is starting or ending");
        if self.first_processes.contains_key(&container.id) {
            return Ok(());
        }
        self.forget_ended(cx)?;
        let others = cx.report.borrowed_cgroups.len();
        ensure!(others < MAX_CONTAINERS, "{MAX_CONTAINERS} containers use it already");
        let needs_driver =
            cx.report.requested.gpu_share.is_some_and(|share| share.least_level > Level::Watched);
        ensure!(
            others == 0 || !needs_driver,
            "the node demands the driver's limit, which holds only one container"
        );
        match (&self.mps_client, &container.mps_client) {
            _ if cx.fence.plan.mps.is_none() => {}
            (Some(served), Some(new)) if served != new && others == 0 => {
                // Its controller then starts another job, with an MPS daemon for this container.
                steps.ending.is_released = true;
                steps.begin_grace(Duration::ZERO);
                bail!("its MPS daemon was for another container");
            }
            // Another user cannot open MPS's directory, and so runs without it. Root could.
            (Some(served), Some(new)) if served.uid != new.uid => {
                ensure!(
                    new.uid != Uid::ROOT,
                    "root cannot run beside another user's MPS; use one user, or turn MPS off"
                )
            }
            (Some(served), Some(new)) => ensure!(
                served.shared_memory == new.shared_memory,
                "containers that share MPS need the same /dev/shm; mount one in all, or turn MPS off"
            ),
            (None, new) => self.mps_client.clone_from(new),
            (Some(_), None) => {}
        }
        cx.report.borrowed_cgroups.push(fence::borrow(&container)?);
        cx.fence.set_borrowed(&cx.report.borrowed_cgroups);
        self.first_processes.insert(container.id, Pid::from_raw(container.pid));
        Ok(())
    }

    fn forget_ended(&mut self, cx: &mut Context) -> anyhow::Result<()> {
        let mut running = Vec::new();
        for cgroup in &cx.report.borrowed_cgroups {
            running.extend(fence::has_processes(cgroup)?.then(|| cgroup.clone()));
        }
        self.first_processes.retain(|id, _| running.iter().any(|it| it.id == *id));
        cx.fence.set_borrowed(&running);
        cx.report.borrowed_cgroups = running;
        Ok(())
    }

    /// As a runtime stops a container.
    pub fn send_term(&self, cx: &Context) -> anyhow::Result<()> {
        let is_first = |pid: &Pid| self.first_processes.values().any(|first| first == pid);
        Ok(cx.fence.signal(Scope::Borrowed, Signal::TERM, is_first)?)
    }

    /// Writes the job's verdict to each termination log, once. Kubelet reads that as soon as a container has ended.
    pub fn tell_why(&mut self, cx: &mut Context, steps: &mut Steps) {
        let is_due = cx.report.requested.borrows_cgroups && !steps.ending.is_released;
        if !is_due || std::mem::replace(&mut self.are_told, true) {
            return;
        }
        let forgotten = self.forget_ended(cx);
        cx.note_failure(forgotten);
        let verdict = steps.ending.status.judge(&cx.report.name, &cx.report).verdict;
        let logs = Vec::from_iter(
            cx.report.borrowed_cgroups.iter().flat_map(|it| it.termination_log.clone()),
        );
        for log in logs {
            let opened = File::options()
                .append(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(log.as_path());
            let written = opened.and_then(|mut file| {
                writeln!(file, "jobfence: {}: {}", verdict.state, verdict.reason)
            });
            cx.note_failure(written.with_context(|| format!("cannot write {log}")));
        }
    }
}
