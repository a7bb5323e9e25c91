//! Gives a step an X display on loopback, and tunnels each client to the `salloc` or `srun` that made the allocation.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, ensure};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};

use super::io_config::{IoConfig, TIMEOUT, X11};
use crate::link;
use jobfence_pmi::accept_own;
use jobfence_runtime::launch::Environment;
use jobfence_slurm_proto::wire::numbers::{NONE, code, kind};
use jobfence_slurm_proto::wire::{JobName, StepName, X11Tunnel, encode};
use jobfence_types::printable;

const FIRST_PORT: u16 = 6000;
/// sshd counts from 10.
const DISPLAYS: Range<u16> = 20..500;

pub struct Display {
    /// As `xauth` names it.
    name: String,
    authority: PathBuf,
    /// Holds the step's own authority file.
    directory: Option<TempDir>,
    pub variables: Environment,
}

impl Display {
    pub fn open(io_config: &Arc<IoConfig>, x11: &X11, tmpdir: &Path) -> anyhow::Result<Self> {
        let (listeners, number) = DISPLAYS
            .into_iter()
            .find_map(|number| Some((bind(FIRST_PORT + number)?, number)))
            .context("every display is taken")?;
        let (authority, directory) = match &x11.authority {
            Some(path) => (path.as_path().to_owned(), None),
            None => {
                let directory = tempfile::Builder::new().prefix(".x11-").tempdir_in(tmpdir)?;
                (directory.path().join("Xauthority"), Some(directory))
            }
        };
        let name = format!("{}/unix:{number}", nix::unistd::gethostname()?.display());
        xauth(&authority, &format!("add {name} MIT-MAGIC-COOKIE-1 {}", x11.cookie))?;
        for listener in listeners {
            listener.set_nonblocking(true)?;
            let (listener, io_config) = (TcpListener::from_std(listener)?, io_config.clone());
            tokio::spawn(async move {
                loop {
                    // A client whose tunnel fails says that it cannot open the display.
                    tokio::spawn(tunnel(io_config.clone(), accept_own(&listener).await));
                }
            });
        }
        let variables = [
            ("DISPLAY", format!("localhost:{number}.0").into()),
            ("XAUTHORITY", (&authority).into()),
        ];
        Ok(Self {
            name,
            authority,
            directory,
            variables: variables.map(|(name, value)| (name.to_owned(), value)).into(),
        })
    }

    pub fn close(self) -> anyhow::Result<()> {
        if self.directory.is_some() {
            Ok(())
        } else {
            xauth(&self.authority, &format!("remove {}", self.name))
        }
    }
}

/// Takes the port on each address that `localhost` may mean, or another user could collect the cookie on the other.
fn bind(port: u16) -> Option<Vec<std::net::TcpListener>> {
    let first = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
    match std::net::TcpListener::bind((Ipv6Addr::LOCALHOST, port)) {
        Ok(second) => Some(vec![first, second]),
        Err(error) if error.kind() == ErrorKind::AddrInUse => None,
        // The node has no IPv6.
        Err(_) => Some(vec![first]),
    }
}

/// The line goes to stdin, since any user can read a command's arguments.
fn xauth(file: &Path, line: &str) -> anyhow::Result<()> {
    let mut command = Command::new("xauth");
    command.arg("-f").arg(file).args(["source", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot run xauth")?;
    child.stdin.take().map(|mut stdin| writeln!(stdin, "{line}")).transpose()?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{}",
        printable(String::from_utf8_lossy(&output.stderr).trim())
    );
    Ok(())
}

async fn tunnel(io_config: Arc<IoConfig>, mut client: TcpStream) -> anyhow::Result<()> {
    let X11 { allocator: (host, port), protocol, job, target, .. } =
        io_config.x11.as_ref().context("the step has no X11")?;
    let request = X11Tunnel {
        job: JobName(StepName::new(*job, NONE)),
        flags: 0,
        port: target.1,
        target: (&target.0).into(),
    };
    let frame = io_config
        .signer()
        .frame(*protocol, kind::X11_TUNNEL, &encode(*protocol, &request), io_config.uid)
        .await?;
    let open = async {
        let mut server = TcpStream::connect((&**host, *port)).await?;
        let code = link::exchange_on(&mut server, &frame).await?.and_then(|reply| reply.as_code());
        ensure!(code == Some(code::OK), "the tunnel is refused");
        Ok(server)
    };
    let mut server = tokio::time::timeout(TIMEOUT, open).await??;
    client.set_nodelay(true)?;
    Ok(tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop)?)
}
