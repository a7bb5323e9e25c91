//! Sends and receives the file descriptors that a client passes to its step.

use std::fs;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::pty::{OpenptyResult, openpty};
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};

use super::{Environment, LaunchError};
use jobfence_sys as sys;
use jobfence_sys::Channel;
use jobfence_types::OsText;

pub const MAX_FURTHER_DESCRIPTORS: usize = 256;
/// First byte of a message with one extra descriptor. The target number follows, in four bytes, big-endian.
const FURTHER: u8 = b'+';
/// First byte of a message whose descriptor is a file with variables for the command, in JSON. Only relays send it.
const VARIABLES: u8 = b'=';
const MAX_VARIABLES_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Descriptors {
    /// Stdin, stdout and stderr, and then any pty.
    pub stdio: Vec<OwnedFd>,
    /// Extra descriptors, each with the number that it must have in the command.
    pub further: Vec<(RawFd, OwnedFd)>,
    pub variables: Option<OwnedFd>,
}

impl Descriptors {
    /// Call before `send`.
    pub fn send_variables(step: &Channel, variables: &Environment) -> io::Result<()> {
        let file = sys::memory_file(&serde_json::to_vec(variables)?)?;
        sys::send_bytes_with_descriptors(step.as_fd(), &[VARIABLES], &[file.as_fd()])
    }

    pub fn send(
        step: &Channel,
        stdio: &[BorrowedFd],
        further: &[(RawFd, BorrowedFd)],
    ) -> io::Result<()> {
        for (number, descriptor) in further {
            let message = [&[FURTHER][..], &number.to_be_bytes()].concat();
            sys::send_bytes_with_descriptors(step.as_fd(), &message, &[*descriptor])?;
        }
        sys::send_with_descriptors(step.as_fd(), stdio)
    }

    pub(crate) fn receive(client: &Channel, stdio_count: usize) -> Result<Self, LaunchError> {
        Self::read(client, stdio_count)
            .map_err(LaunchError::of_user("take the client's descriptors"))
    }

    fn read(client: &Channel, stdio_count: usize) -> io::Result<Self> {
        let (mut further, mut variables) = (Vec::new(), None);
        loop {
            poll(&mut [PollFd::new(client.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
            let (marker, mut descriptors) = sys::receive_byte_with_descriptors(client.as_fd())?;
            let (count, wanted) = (
                descriptors.len(),
                if [FURTHER, VARIABLES].contains(&marker) { 1 } else { stdio_count },
            );
            if count != wanted {
                return Err(io::Error::other(format!("it sent {count}, not {wanted}")));
            } else if marker == VARIABLES {
                variables = descriptors.pop();
                continue;
            } else if marker != FURTHER {
                return Ok(Self { stdio: descriptors, further, variables });
            }
            let mut number = [0; 4];
            UnixStream::from(client.as_fd().try_clone_to_owned()?).read_exact(&mut number)?;
            let number = RawFd::from_be_bytes(number);
            if number < 3 || further.len() == MAX_FURTHER_DESCRIPTORS {
                let most = MAX_FURTHER_DESCRIPTORS;
                return Err(io::Error::other(format!("it may send {most} more, numbered from 3")));
            }
            further.extend(descriptors.pop().map(|descriptor| (number, descriptor)));
        }
    }

    /// Call as the user, since it reads from the sender's descriptor.
    pub(super) fn read_variables(&self) -> io::Result<Environment> {
        let Some(file) = &self.variables else { return Ok(Environment::new()) };
        Ok(serde_json::from_reader(
            io::BufReader::new(File::from(file.try_clone()?)).take(MAX_VARIABLES_BYTES),
        )?)
    }

    /// All but stdio.
    pub(super) fn further(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.further
            .iter()
            .map(|(_, descriptor)| descriptor)
            .chain(&self.variables)
            .map(AsFd::as_fd)
    }
}

/// The N of a path such as `/dev/fd/N`, unless it is one of stdio.
pub fn descriptor_named_by(path: &OsText) -> Option<RawFd> {
    let mut names =
        ["/dev/fd", "/proc/self/fd"].iter().filter_map(|top| path.as_path().strip_prefix(top).ok());
    names.next()?.to_str()?.parse().ok().filter(|number| *number > 2)
}

/// The path by which we can open `path`. A client's `/dev/fd/N` means its own descriptor, which has another number here.
pub fn path_here(path: &OsText, further: &[(RawFd, OwnedFd)]) -> io::Result<OsText> {
    let Some(wanted) = descriptor_named_by(path) else { return Ok(path.clone()) };
    let (_, ours) = further.iter().find(|(number, _)| *number == wanted).ok_or(Errno::ENOENT)?;
    Ok(format!("/dev/fd/{}", ours.as_raw_fd()).into())
}

pub fn open_input(path: &OsText) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOCTTY).open(path.as_path())
}

/// The master and the slave of a pty that leaves its output unchanged. C and Python write each line at once only to a terminal.
pub fn open_output_pty() -> nix::Result<(OwnedFd, OwnedFd)> {
    let OpenptyResult { master, slave } = openpty(None, None)?;
    let mut modes = tcgetattr(&slave)?;
    modes.output_flags.remove(OutputFlags::OPOST);
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    Ok((master, slave))
}

/// Opens an output file, creating any missing parent directories.
pub fn create_output(path: &OsText, append: bool) -> io::Result<File> {
    // Always O_APPEND, so that two names for one file do not overwrite each other.
    let flags = libc::O_NOCTTY | if append { 0 } else { libc::O_TRUNC };
    let open =
        || File::options().create(true).append(true).custom_flags(flags).open(path.as_path());
    match (open(), path.as_path().parent()) {
        (Err(error), Some(directory)) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(directory).and_then(|()| open())
        }
        (result, _) => result,
    }
}
