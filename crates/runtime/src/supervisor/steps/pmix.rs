//! Starts a step's PMIx server, and sees it gone.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::relay::fork_as_user;
use super::task::{StepLaunch, TaskSpec};
use crate::fence::Scope;
use crate::launch::{HelperProcess, set_variables};
use crate::supervisor::context::{Context, KILL_TIMEOUT};
use jobfence_pmi::pmix::Endpoint;
use jobfence_sys::Exit;
use jobfence_types::PmixWorld;

/// It exits by itself when the relay closes its socket, and first removes its files.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct PmixServer {
    pub process: HelperProcess,
    scope: Scope,
}

impl PmixServer {
    /// Gives the tasks their variables. Also returns the relay's socket to the server.
    pub fn start(
        cx: &Context,
        shared: &StepLaunch,
        world: &PmixWorld,
        tasks: &mut [TaskSpec],
    ) -> anyhow::Result<(Self, UnixStream)> {
        let (endpoint, (for_relay, own)) = (Endpoint::bind(&cx.tmpdir)?, UnixStream::pair()?);
        for (task, rank) in tasks.iter_mut().zip(world.own_ranks()) {
            set_variables(&mut task.env, endpoint.variables_of(world, *rank));
        }
        let scope = Scope::Pmix(shared.step);
        let (cgroup, kept) = (cx.fence.open_new(scope)?, [endpoint.as_fd(), own.as_fd()]);
        let process = fork_as_user(cx, &shared.command, (cgroup.as_ref(), true), &kept, || {
            endpoint.serve(world, &own)
        })?;
        Ok((Self { process, scope }, for_relay))
    }

    /// Ranks that find no server would each run alone, so this must end their step.
    pub fn failure(&self) -> Option<String> {
        self.process
            .exit
            .filter(|exit| *exit != Exit::Code(0))
            .map(|_| format!("the PMIx server {}", self.process.exit_summary()))
    }

    /// Call once the step's tasks have ended, as they have `since`. Returns true once it is gone, or is given up on.
    pub fn is_gone(&self, cx: &Context, since: Instant) -> anyhow::Result<bool> {
        if self.process.exit.is_some() {
            cx.fence.remove(self.scope)?;
        } else if since.elapsed() >= EXIT_TIMEOUT {
            self.process.kill()?;
        }
        Ok(self.process.exit.is_some() || since.elapsed() >= EXIT_TIMEOUT + KILL_TIMEOUT)
    }
}
