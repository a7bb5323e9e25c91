//! Our sockets in kubelet's directory.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use tokio::net::{UnixListener, UnixStream};

/// Kubelet sends this path as a request's authority, which is a valid one only with the `@`.
pub fn registration(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins_registry/jobfence@reg.sock")
}

pub fn plugin(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins/jobfence/dra.sock")
}

pub fn hook(kubelet_dir: &Path) -> PathBuf {
    kubelet_dir.join("plugins/jobfence/hook.sock")
}

/// Serves only root.
pub struct Listener(UnixListener);

impl Listener {
    pub fn bind(path: &Path) -> anyhow::Result<Self> {
        let bind = || {
            DirBuilder::new().recursive(true).mode(0o750).create(path.with_file_name(""))?;
            match fs::remove_file(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                removed => removed?,
            }
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| Self(listener))
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    pub async fn accept(&self) -> UnixStream {
        loop {
            match self.0.accept().await {
                Ok((stream, _)) if stream.peer_cred().is_ok_and(|peer| peer.uid() == 0) => {
                    return stream;
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!("cannot take a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}
