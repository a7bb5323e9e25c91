//! The CDI hook, which the runtime runs before a container's code, and the daemon's side of it.
//!
//! A container whose hook fails does not start. The two sides may be of different releases.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::cdi::HOOK_SECONDS;
use crate::claims::Claims;
use crate::resource_claim::check_name;
use crate::sockets::{self, Listener};
use jobfence_sys::Channel;
use jobfence_types::{Container, MpsClient, Uid};

pub use crate::cdi::HOOK_ROLE as ROLE;

/// How long the daemon may be down, as for an upgrade.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(HOOK_SECONDS / 3);

#[derive(Serialize, Deserialize)]
struct Request {
    claim: String,
    device_nodes: String,
    state: OciState,
}

#[derive(Serialize, Deserialize)]
struct OciState {
    id: String,
    pid: i32,
    bundle: PathBuf,
}

/// Of the bundle's `config.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Bundle {
    annotations: BTreeMap<String, String>,
    mounts: Vec<Mount>,
    process: serde_json::Value,
    linux: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mount {
    source: PathBuf,
    destination: PathBuf,
}

pub fn run_as_role(socket: &Path, claim: String, device_nodes: String) -> anyhow::Result<()> {
    let state =
        serde_json::from_reader(std::io::stdin()).context("cannot read the container's state")?;
    let (request, began) = (Request { claim, device_nodes, state }, Instant::now());
    let ask = || {
        let mut daemon = Channel::new(UnixStream::connect(socket)?);
        daemon.send(&request)?;
        daemon.receive::<Result<(), String>>()
    };
    loop {
        match ask() {
            Ok(answer) => {
                return answer
                    .map_err(anyhow::Error::msg)
                    .context("the container cannot be fenced");
            }
            Err(_) if began.elapsed() < DAEMON_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(100))
            }
            Err(error) => {
                return Err(error)
                    .context("the container cannot be fenced while the daemon is down");
            }
        }
    }
}

pub async fn serve(claims: &Arc<Claims>, kubelet_dir: &Path) -> anyhow::Result<()> {
    let listener = Listener::bind(&sockets::hook(kubelet_dir))?;
    loop {
        let (mut stream, claims, pods) =
            (BufReader::new(listener.accept().await), claims.clone(), kubelet_dir.join("pods"));
        tokio::spawn(async move {
            let fence = async {
                let mut line = String::new();
                stream.read_line(&mut line).await?;
                let Request { claim, device_nodes, state } = serde_json::from_str(&line)?;
                let (pod, container) = describe(state, &pods)?;
                claims.fence(&claim, &device_nodes, pod, container).await
            };
            let answer = fence.await.map_err(|error| format!("{error:#}"));
            answer
                .as_ref()
                .err()
                .into_iter()
                .for_each(|reason| tracing::warn!(reason, "refused a container"));
            // A hook that has gone has failed its container.
            stream.write_all(&Channel::encode(&answer)?).await
        });
    }
}

/// Also returns its pod's name and uid.
fn describe(state: OciState, pods: &Path) -> anyhow::Result<((String, String), Container)> {
    let path = state.bundle.join("config.json");
    let bundle: Bundle =
        serde_json::from_slice(&std::fs::read(&path).with_context(|| path.display().to_string())?)?;
    // CRI-O's name, and then containerd's, which a pod could set for itself under CRI-O.
    let annotation = |names: [&str; 2]| {
        let found =
            names.iter().find_map(|name| bundle.annotations.get(&format!("io.kubernetes.{name}")));
        let found =
            found.with_context(|| format!("the runtime has not set io.kubernetes.{}", names[1]))?;
        check_name(found).map(|()| found.clone())
    };
    let (pod, uid) = (
        annotation(["pod.name", "cri.sandbox-name"])?,
        annotation(["pod.uid", "cri.sandbox-uid"])?,
    );
    let name = annotation(["container.name", "cri.container-name"])?;
    // Kubelet keeps nothing else there, wherever the container has it.
    let logs = pods.join(&uid).join("containers").join(&name);
    let termination_log = bundle.mounts.iter().find(|mount| mount.source.parent() == Some(&logs));
    let shared_memory = bundle
        .mounts
        .iter()
        .rfind(|mount| mount.destination == Path::new("/dev/shm") && mount.source.is_absolute());
    let id_of = |kind: &str| bundle.process["user"][kind].as_u64().map_or(Ok(0), u32::try_from);
    let (user, gid, has_own_users) =
        (Uid(id_of("uid")?), id_of("gid")?, !bundle.linux["uidMappings"].is_null());
    let container = Container {
        id: state.id,
        name: format!("{pod}/{name}"),
        pid: state.pid,
        termination_log: termination_log.map(|mount| (&mount.source).into()),
        mps_client: shared_memory.filter(|_| !has_own_users).map(|mount| MpsClient {
            uid: user,
            gid,
            shared_memory: (&mount.source).into(),
        }),
    };
    Ok(((pod, uid), container))
}
