//! Binds the API's Unix socket and accepts connections on it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use nix::sys::socket::{Backlog, listen};
use nix::sys::stat::{Mode, umask};
use tokio::net::{UnixListener, UnixStream};

use super::connection::{back_off_after_accept_error, serve_http_connection, too_many_connections};
use super::error::ApiError;
use super::limits::Users;
use super::peer::Identity;
use super::routes::router;
use super::state::Api;
use super::tls::TlsListener;
use jobfence_node::{Caller, Node};
use jobfence_types::{Uid, config};

/// Kept short, since during a connection flood every other client waits behind a full backlog.
const BACKLOG: i32 = 512;

pub struct Socket {
    listener: std::os::unix::net::UnixListener,
    path: PathBuf,
}

impl Socket {
    /// Replaces a stale socket left by a dead daemon, but no other kind of file and no live socket.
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
            // Set mode 0666 at bind time, since waiting clients connect at once. Peer credentials decide
            // what they may do. Changing the process-wide umask is safe here, as no other work has started.
            let usual = umask(Mode::S_IXUSR | Mode::S_IXGRP | Mode::S_IXOTH);
            let bound = std::os::unix::net::UnixListener::bind(path);
            umask(usual);
            let listener = bound?;
            listen(&listener, Backlog::new(BACKLOG)?)?;
            listener.set_nonblocking(true)?;
            // A default ACL on the directory may have narrowed the mode.
            fs::set_permissions(path, Permissions::from_mode(0o666))?;
            Ok(Self { listener, path: path.to_owned() })
        };
        bind().with_context(|| format!("socket {}", path.display()))
    }

    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(self.path)
    }
}

/// Serves the API forever. Returns only if a listener cannot be set up.
pub async fn serve(
    socket: &Socket,
    tls: Option<TlsListener>,
    api: Api,
    limits: config::Api,
) -> io::Error {
    let watchful = from_fn_with_state(api.node.clone(), unless_stalled);
    let router = router(api).layer(watchful);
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
                    Ok(seat) => drop(tokio::spawn(serve_http_connection(
                        stream,
                        seat,
                        router.clone(),
                        identify,
                    ))),
                    // If the refusal cannot be written without blocking, the client just sees EOF.
                    Err(error) => drop(refuse(stream, error)),
                }
            }
            Err(error) => back_off_after_accept_error(error).await,
        }
    }
}

/// Writes the 429 response without reading the request, so that a connection flood spawns no tasks.
fn refuse(stream: UnixStream, error: ApiError) -> io::Result<()> {
    stream.into_std()?.write_all(too_many_connections(error)?.as_bytes())
}
