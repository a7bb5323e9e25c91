//! Processes of a controller's that work for the user and belong to no step, such as the writer of `sbcast`.

use std::fs::File;
use std::os::fd::OwnedFd;

use anyhow::ensure;

use crate::fence::Scope;
use crate::launch::{Command, Launch, Redirects};
use crate::supervisor::context::Context;

const MAX_WAITING: usize = 64;

/// Those that wait for the job's setup, each with its role and its socket.
#[derive(Default)]
pub struct Helpers(Vec<(String, OwnedFd)>);

impl Helpers {
    pub fn push(&mut self, role: String, socket: OwnedFd) -> anyhow::Result<()> {
        ensure!(self.0.len() < MAX_WAITING, "{MAX_WAITING} helpers wait for the job already");
        self.0.push((role, socket));
        Ok(())
    }

    /// Whether the job's setup cannot wait for its first step, since a helper would see the host's `/tmp`.
    pub fn need_setup(&self, cx: &Context) -> bool {
        !self.0.is_empty()
            && !cx.is_set_up
            && !cx.fence.plan.isolation.private_directories.is_empty()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// A helper that cannot start closes its socket, which its controller notices.
    pub fn start_all(&mut self, cx: &mut Context) {
        for (role, socket) in self.0.drain(..) {
            let started = start(cx, &role, socket);
            cx.note_failure(started);
        }
    }
}

fn start(cx: &Context, role: &str, socket: OwnedFd) -> anyhow::Result<()> {
    let command = Command {
        argv: vec!["/proc/self/exe".into(), role.into()],
        chdir: "/".into(),
        redirects: Redirects::default(),
        ..cx.run.command.clone()
    };
    let (cgroup, stdio) = (
        cx.fence.open_new(Scope::Helpers)?,
        [socket.try_clone()?, socket, File::create("/dev/null")?.into()],
    );
    let launch = Launch::inside(&command, &cx.fence.plan, cgroup.as_ref(), cx.namespaces.as_ref());
    let failure = Launch { stdio: Some(&stdio), joins_job: true, ..launch }.start().failure;
    failure
        .map_or(Ok(()), |failure| Err(anyhow::anyhow!("for the helper {role}: {}", failure.reason)))
}
