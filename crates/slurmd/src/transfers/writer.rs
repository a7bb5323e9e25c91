//! The process that writes one file of `sbcast`, as the user. Its stdin and stdout are a socket to the daemon.
//!
//! It reads an `Open`, and then each `Block` with its bytes, and answers each block with an errno. It may be of an
//! earlier release than the daemon.

use std::fs::{DirBuilder, File, FileTimes, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use jobfence_runtime::fence::JobDirectory;
use jobfence_runtime::launch::{Account, reset_oom_score};
use jobfence_slurm_proto::lz4;
use jobfence_types::OsText;

pub const ROLE: &str = "sbcast-writer";
/// How long a transfer may pause.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Serialize, Deserialize)]
pub struct Open {
    /// Whom to become. Inside a job we are its user already.
    pub account: Option<Account>,
    pub path: OsText,
    pub replaces: bool,
    /// A directory to make for the file's libraries.
    pub libraries: Option<OsText>,
}

#[derive(Serialize, Deserialize)]
pub struct Block {
    pub length: u64,
    /// Set if it is packed with LZ4.
    pub unpacked_length: Option<usize>,
    pub last: Option<Attributes>,
}

#[derive(Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    /// When it was accessed and modified, in Unix seconds.
    pub times: Option<(u32, u32)>,
}

pub fn run_as_role() -> anyhow::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(IDLE_TIMEOUT))?;
    let written = write(&mut BufReader::with_capacity(256 << 10, socket.try_clone()?));
    let code = written.err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL));
    Ok(socket.write_all(&code.to_be_bytes())?)
}

/// Answers every block but the last.
fn write(daemon: &mut BufReader<UnixStream>) -> io::Result<()> {
    let mut file = open(read_line(daemon)?)?;
    loop {
        let Block { length, unpacked_length, last } = read_line(daemon)?;
        let mut bytes = daemon.take(length);
        match unpacked_length {
            Some(unpacked) => lz4::unpack(&mut bytes, &mut file, unpacked)?,
            None => drop(io::copy(&mut bytes, &mut file)?),
        }
        match last {
            _ if bytes.limit() > 0 => return Err(ErrorKind::UnexpectedEof.into()),
            Some(attributes) => return finish(file, attributes),
            None => daemon.get_ref().write_all(&0u32.to_be_bytes())?,
        }
    }
}

fn read_line<T: DeserializeOwned>(daemon: &mut impl BufRead) -> io::Result<T> {
    let mut line = String::new();
    daemon.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn open(Open { account, path, replaces, libraries }: Open) -> io::Result<File> {
    if let Some(account) = account {
        reset_oom_score()?;
        account.assume()?;
    }
    JobDirectory::check_owner_above(path.as_path())?;
    let mut options = File::options();
    options
        .write(true)
        .create(true)
        .truncate(true)
        .create_new(!replaces)
        .mode(0o700)
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
    let file = options.open(path.as_path())?;
    match libraries
        .map_or(Ok(()), |directory| DirBuilder::new().mode(0o700).create(directory.as_path()))
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists && replaces => Ok(file),
        made => made.map(|()| file),
    }
}

fn finish(file: File, Attributes { mode, times }: Attributes) -> io::Result<()> {
    let set = || {
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        let at = |seconds: u32| SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into());
        times.map_or(Ok(()), |(accessed, modified)| {
            file.set_times(FileTimes::new().set_accessed(at(accessed)).set_modified(at(modified)))
        })
    };
    match set() {
        // As with `cp`, another's file that the user may write keeps its attributes.
        Err(error) if error.raw_os_error() == Some(libc::EPERM) => {}
        result => result?,
    }
    // NFS reports a failed write only now.
    Ok(nix::unistd::close(file)?)
}
