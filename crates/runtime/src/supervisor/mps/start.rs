//! Starts a share's MPS daemon, gives it the share's limits, and starts its server.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, lchown};
use std::time::{Duration, Instant};

use anyhow::{Context as _, bail, ensure};
use nix::unistd::Pid;

use super::Mps;
use super::control::{self, Commands};
use crate::fence::MpsPlan;
use crate::supervisor::context::Context;
use jobfence_gpu::mps::{self, Settings};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub struct MpsStart {
    settings: Settings,
    deadline: Instant,
    query: Query,
    waiting: Waiting,
    first_error: Option<anyhow::Error>,
    server_status: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Query {
    /// First, since the defaults apply only to servers that start later. Repeated until the daemon listens.
    SetDefaults,
    /// If the first client started the server, a failure would look like the job's own.
    StartServer,
    ListServers,
    /// A server is listed even while it is about to die.
    StatusOf(Pid),
}

enum Waiting {
    Reply(Commands),
    /// The query is sent at that time.
    Pause(Instant),
}

impl MpsStart {
    /// `None` if the job has no MPS daemon.
    pub fn begin(cx: &mut Context, mps: &mut Mps) -> anyhow::Result<Option<Self>> {
        let Some((plan, settings)) =
            cx.fence.plan.mps.as_ref().zip(control::settings(&cx.fence.plan))
        else {
            return Ok(None);
        };
        let deadline = cx.gpu_deadline();
        make_directory(cx, plan)
            .with_context(|| format!("cannot make {}", control::directory(plan).display()))?;
        let daemon = control::launch(cx, &["-f"], "")?;
        cx.fence.helpers.insert(daemon.pid);
        cx.fence.mps_daemon = Some(daemon.pid);
        mps.daemon = Some(daemon);
        let waiting = Waiting::Reply(Commands::send(cx, &settings.commands(), deadline)?);
        Ok(Some(Self {
            settings,
            deadline,
            query: Query::SetDefaults,
            waiting,
            first_error: None,
            server_status: String::new(),
        }))
    }

    /// Returns true once the server is active. Gives up early, without an error, if the job `is_ending`.
    pub fn poll(
        &mut self,
        cx: &mut Context,
        mps: &mut Mps,
        is_ending: bool,
    ) -> anyhow::Result<bool> {
        let until = match &self.waiting {
            Waiting::Reply(sent) => {
                let Some(reply) = sent.poll(cx).transpose() else { return Ok(false) };
                mps.is_relied_on = self.take_reply(cx, reply)?;
                return Ok(mps.is_relied_on);
            }
            Waiting::Pause(until) => *until,
        };
        if let Some(daemon) = mps.daemon.as_ref().filter(|daemon| daemon.exit.is_some()) {
            bail!("it {}", daemon.exit_summary());
        }
        if is_ending || !cx.has_reached(until) {
            return Ok(is_ending);
        }
        if self.query == Query::ListServers {
            if let Some(failure) = mps.server_failure() {
                bail!("its server did not start: {failure}");
            }
            ensure!(
                Instant::now() + POLL_INTERVAL < self.deadline,
                "its server did not become active; its status is {:?}",
                self.server_status.trim()
            );
        }
        self.send(cx, self.query).map(|()| false)
    }

    /// Returns true if the reply says that the server is active.
    fn take_reply(
        &mut self,
        cx: &mut Context,
        reply: anyhow::Result<String>,
    ) -> anyhow::Result<bool> {
        match (self.query, reply) {
            (Query::SetDefaults, Err(error)) => {
                // Keep the first error, since the last attempt is probably cut short by the deadline.
                let error = self.first_error.take().unwrap_or(error);
                ensure!(Instant::now() < self.deadline, error);
                self.first_error = Some(error);
                self.pause(cx, Query::SetDefaults);
            }
            (_, Err(error)) => return Err(error),
            // Just after its start, NVIDIA's daemon can take its own user for another.
            (Query::SetDefaults, Ok(replies))
                if mps::is_denial(&replies) && Instant::now() < self.deadline =>
            {
                self.pause(cx, Query::SetDefaults);
            }
            (Query::SetDefaults, Ok(replies)) => {
                let Settings { limit, thread_percent } = self.settings;
                ensure!(
                    self.settings.are_confirmed_by(&replies),
                    "after setting {limit} and {thread_percent} % of the threads, it reads {replies:?}"
                );
                self.send(cx, Query::StartServer)?;
            }
            (Query::StartServer, Ok(_)) => self.send(cx, Query::ListServers)?,
            (Query::ListServers, Ok(servers)) => match mps::pids(&servers).first() {
                Some(server) => self.send(cx, Query::StatusOf(*server))?,
                None => {
                    self.server_status.clear();
                    self.pause(cx, Query::ListServers);
                }
            },
            (Query::StatusOf(_), Ok(status)) if mps::is_serving(&status) => return Ok(true),
            (Query::StatusOf(_), Ok(status)) => {
                self.server_status = status;
                self.pause(cx, Query::ListServers);
            }
        }
        Ok(false)
    }

    fn send(&mut self, cx: &mut Context, query: Query) -> anyhow::Result<()> {
        let commands = match query {
            Query::SetDefaults => self.settings.commands(),
            Query::StartServer => format!("start_server -uid {}\n", cx.run.command.account.uid),
            Query::ListServers => "get_server_list\n".to_owned(),
            Query::StatusOf(server) => format!("get_server_status {server}\n"),
        };
        (self.query, self.waiting) =
            (query, Waiting::Reply(Commands::send(cx, &commands, self.deadline)?));
        Ok(())
    }

    fn pause(&mut self, cx: &mut Context, next: Query) {
        let until = Instant::now() + POLL_INTERVAL;
        cx.wake_at(until);
        (self.query, self.waiting) = (next, Waiting::Pause(until));
    }
}

fn make_directory(cx: &Context, plan: &MpsPlan) -> std::io::Result<()> {
    let Some(directory) = &plan.temporary_directory else { return Ok(()) };
    // Create it ourselves, since the MPS daemon would make it accessible to all users.
    DirBuilder::new().mode(0o700).create(directory)?;
    lchown(directory, Some(cx.run.command.account.uid.0), None)
}
