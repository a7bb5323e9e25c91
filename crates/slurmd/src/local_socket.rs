//! Serves a Unix socket that every user may connect to, so that none can use up the daemon's descriptors.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::{UnixListener, UnixStream};

use super::lock::lock;
use jobfence_types::Uid;

/// Over all such sockets. A launch of many `srun`s at once makes this many.
const CONNECTIONS_PER_USER: usize = 512;
/// For all users but root together, since one person may have many subordinate uids.
const CONNECTIONS: usize = 2048;
const TIMEOUT: Duration = Duration::from_secs(10);

/// Each open connection holds a clone of its user's entry.
static USERS: Mutex<BTreeMap<Uid, Arc<()>>> = Mutex::new(BTreeMap::new());

/// Replaces any socket at `path`, as slurmd does.
pub fn bind(path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new().recursive(true).mode(0o755).create(path.with_file_name(""))?;
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        removed => removed?,
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o777)).map(|()| listener)
}

fn take_seat(uid: Uid) -> Option<Arc<()>> {
    let mut users = lock(&USERS);
    users.retain(|_, seat| Arc::strong_count(seat) > 1);
    let taken: usize = users.values().map(|seat| Arc::strong_count(seat) - 1).sum();
    if taken >= CONNECTIONS && uid != Uid::ROOT {
        return None;
    }
    Some(&*users.entry(uid).or_default())
        .filter(|seat| Arc::strong_count(seat) <= CONNECTIONS_PER_USER)
        .cloned()
}

/// Calls `converse` for each connection, with the peer's uid and gid from the kernel.
pub async fn serve<F>(listener: UnixListener, converse: impl Fn(UnixStream, (Uid, u32)) -> F) -> !
where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    loop {
        let accepted =
            listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream)));
        let Ok((peer, stream)) = accepted else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let uid = Uid(peer.uid());
        let Some(seat) = take_seat(uid) else { continue };
        let conversation = tokio::time::timeout(TIMEOUT, converse(stream, (uid, peer.gid())));
        tokio::spawn(async move {
            if let Err(error) = conversation.await.map_err(Into::into).flatten() {
                tracing::debug!(by = %uid, "a request on a local socket has failed: {error:#}");
            }
            drop(seat);
        });
    }
}
