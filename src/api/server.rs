//! The socket, and the connections on it.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use axum::Router;
use axum::response::IntoResponse;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{UnixListener, UnixStream};

use super::error::{ApiError, ErrorBody};
use super::limits::{Peer, Users};
use super::{Api, router};
use crate::config;
use crate::controller::Controller;
use crate::job::Uid;
use crate::node::{Caller, Node};

/// Also how long an idle connection is kept.
const HEADER_PATIENCE: Duration = Duration::from_secs(10);
const LARGEST_HEADERS: usize = 32 * 1024;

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
            let listener = std::os::unix::net::UnixListener::bind(path)?;
            listener.set_nonblocking(true)?;
            // Anyone may connect; peer credentials decide what they may do.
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
    node: Node,
    controller: Arc<dyn Controller>,
    limits: config::Api,
) -> io::Error {
    let listener = match socket.listener.try_clone().and_then(UnixListener::from_std) {
        Ok(listener) => listener,
        Err(error) => return error,
    };
    let router = router(Api { node, controller });
    let mut users = Users::new(limits);
    loop {
        match listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
            Ok((credentials, stream)) => match users
                .connect(Caller { uid: Uid(credentials.uid()), gid: credentials.gid() })
            {
                Ok(peer) => drop(tokio::spawn(converse(stream, peer, router.clone()))),
                // If the refusal cannot be written at once, the hang-up says it.
                Err(error) => drop(refuse(stream, error)),
            },
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn converse(stream: UnixStream, peer: Peer, router: Router) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer.clone());
        let answer = peer.count_request().map(|()| router.call(request));
        async move {
            match answer {
                Ok(answer) => answer.await,
                Err(refusal) => Ok(refusal.into_response()),
            }
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEADER_PATIENCE)
        .max_buf_size(LARGEST_HEADERS);
    if let Err(error) = http.serve_connection(TokioIo::new(stream), service).with_upgrades().await {
        tracing::debug!(uid = %peer.caller.uid, "connection ended: {error}");
    }
}

/// Answers without reading, so that a flood of connections costs no task.
fn refuse(stream: UnixStream, error: ApiError) -> io::Result<()> {
    let body = serde_json::to_string(&ErrorBody { error })?;
    let head = "HTTP/1.1 429 Too Many Requests\r\nconnection: close\r\nretry-after: 1\r\ncontent-type: application/json";
    stream
        .into_std()?
        .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
}
