//! Ends MPS clients through their daemon, since SIGKILL can hang or corrupt the server if it hits a busy one.

use std::time::Instant;

use nix::unistd::Pid;

use super::control::Commands;
use crate::fence::{Scope, innermost_pid};
use crate::supervisor::context::Context;
use jobfence_gpu::mps;

pub struct EndingClients {
    pub scope: Scope,
    deadline: Instant,
    /// The servers whose clients have not been listed yet.
    servers: Vec<Pid>,
    query: Query,
    sent: Commands,
}

#[derive(Clone, Copy)]
enum Query {
    Servers,
    ClientsOf(Pid),
    Terminate,
}

impl EndingClients {
    pub fn start(cx: &mut Context, scope: Scope, deadline: Instant) -> anyhow::Result<Self> {
        let sent = Commands::send(cx, "get_server_list\n", deadline)?;
        Ok(Self { scope, deadline, servers: Vec::new(), query: Query::Servers, sent })
    }

    /// Returns true once each client in the scope has been ended.
    pub fn poll(&mut self, cx: &mut Context) -> anyhow::Result<bool> {
        let Some(reply) = self.sent.poll(cx)? else { return Ok(false) };
        match self.query {
            Query::Servers => self.servers = mps::pids(&reply),
            Query::ClientsOf(server) => {
                // The MPS daemon reports pids in the job's PID namespace, but it is in no container's.
                let seen = if self.scope == Scope::Borrowed { Some } else { innermost_pid };
                let members =
                    Vec::from_iter(cx.fence.members(self.scope)?.into_iter().filter_map(seen));
                let clients =
                    mps::pids(&reply).into_iter().filter(|client| members.contains(client));
                let commands: String =
                    clients.map(|client| format!("terminate_client {server} {client}\n")).collect();
                if !commands.is_empty() {
                    return self.send(cx, Query::Terminate, &commands);
                }
            }
            // Any reply but 0 means that the client has already exited.
            Query::Terminate => {}
        }
        let Some(server) = self.servers.pop() else { return Ok(true) };
        self.send(cx, Query::ClientsOf(server), &format!("get_client_list {server}\n"))
    }

    fn send(&mut self, cx: &mut Context, query: Query, commands: &str) -> anyhow::Result<bool> {
        (self.query, self.sent) = (query, Commands::send(cx, commands, self.deadline)?);
        Ok(false)
    }
}
