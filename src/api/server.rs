//! The socket, and the connections on it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, bail};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use nix::sys::socket::{Backlog, listen};
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};

use super::connection::{converse, pause_after, too_many_connections};
use super::error::ApiError;
use super::limits::Users;
use super::peer::Identity;
use super::tls::TlsListener;
use super::{Api, router};
use crate::config;
use crate::controller::Controller;
use crate::job::Uid;
use crate::node::{Caller, Node};
use crate::service::Reloader;

/// A flood keeps the backlog full, and everyone else's connection waits behind all of it.
const BACKLOG: i32 = 512;

pub struct Socket {
    listener: std::os::unix::net::UnixListener,
    path: PathBuf,
}

impl Socket {
    /// Replaces the socket of a daemon that has died, and nothing else.
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        let bind = || {
            path.parent()
                .map(|parent| DirBuilder::new().recursive(true).mode(0o755).create(parent))
                .transpose()?;
            if let Ok(found) = fs::symlink_metadata(path) {
                match std::os::unix::net::UnixStream::connect(path) {
                    _ if !found.file_type().is_socket() => {
                        bail!("something else is there; move it, or choose another path")
                    }
                    Ok(_) => bail!("another daemon is listening on it"),
                    Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                        fs::remove_file(path)?
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            // Anyone may connect, and waiting clients do so at once. Peer credentials decide what they
            // may do. The umask is the whole process's, which has started no other work yet.
            let usual = umask(Mode::S_IXUSR | Mode::S_IXGRP | Mode::S_IXOTH);
            let bound = std::os::unix::net::UnixListener::bind(path);
            umask(usual);
            let listener = bound?;
            listen(&listener, Backlog::new(BACKLOG)?)?;
            listener.set_nonblocking(true)?;
            // Its directory's default ACL may have given it less.
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            Ok(Self { listener, path: path.to_owned() })
        };
        bind().with_context(|| format!("socket {}", path.display()))
    }

    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(self.path)
    }
}

/// Returns only if it cannot begin.
pub async fn serve(
    socket: &Socket,
    tls: Option<TlsListener>,
    node: Node,
    controller: Arc<dyn Controller>,
    reloader: Arc<Reloader>,
    limits: config::Api,
) -> io::Error {
    let watchful = from_fn_with_state(node.clone(), unless_stalled);
    let router = router(Api { node, controller, reloader }).layer(watchful);
    let local = serve_users(socket, router.clone(), Users::new(limits));
    let Some(tls) = tls else { return local.await };
    tokio::select! {
        error = local => error,
        error = tls.serve(router) => error,
    }
}

async fn unless_stalled(State(node): State<Node>, request: Request, next: Next) -> Response {
    tokio::select! {
        biased;
        error = node.stall() => ApiError::from(error).into_response(),
        response = next.run(request) => response,
    }
}

async fn serve_users(socket: &Socket, router: Router, mut users: Users) -> io::Error {
    let listener = match socket.listener.try_clone().and_then(UnixListener::from_std) {
        Ok(listener) => listener,
        Err(error) => return error,
    };
    loop {
        match listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
            Ok((credentials, stream)) => {
                let caller = Caller { uid: Uid(credentials.uid()), gid: credentials.gid() };
                let identify = move || std::future::ready(Ok(Identity::Local(caller)));
                match users.connect(caller.uid) {
                    Ok(seat) => {
                        drop(tokio::spawn(converse(stream, seat, router.clone(), identify)))
                    }
                    // If the refusal cannot be written at once, the hang-up says it.
                    Err(error) => drop(refuse(stream, error)),
                }
            }
            Err(error) => pause_after(error).await,
        }
    }
}

/// Answers without reading, so that a flood of connections costs no task.
fn refuse(stream: UnixStream, error: ApiError) -> io::Result<()> {
    stream.into_std()?.write_all(too_many_connections(error)?.as_bytes())
}
