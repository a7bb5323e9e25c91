//! Slurm's commands, for the local queue: as `jobfence sbatch …`, or through a link of that name.

mod getopt;
mod moment;

use std::ffi::OsString;
use std::path::Path;

pub use moment::Moment;

use super::client::Client;
use super::{SPEAKER, conclude};

type Locate<'a> = &'a dyn Fn() -> anyhow::Result<Client>;
type Run = fn(Vec<OsString>, Locate) -> anyhow::Result<u8>;

const COMMANDS: [(&str, Run); 0] = [];

/// `None` if the command line names none of them.
pub fn run_if_named(args: &[OsString]) -> Option<u8> {
    let find = |name: &std::ffi::OsStr| COMMANDS.into_iter().find(|(known, _)| name == *known);
    let (program, rest) = args.split_first()?;
    let from_environment = std::env::var_os("JOBFENCE_SOCKET").filter(|path| !path.is_empty());
    let (socket, (name, run), rest) = match (Path::new(program).file_name().and_then(find), rest) {
        (Some(command), _) => (from_environment, command, rest),
        (None, [option, path, name, rest @ ..]) if option == "--socket" => {
            (Some(path.clone()), find(name)?, rest)
        }
        (None, _) => (from_environment, find(rest.first()?)?, &rest[1..]),
    };
    SPEAKER.get_or_init(|| name);
    let locate = || Client::locate(socket.clone().map(Into::into));
    // Tools look for this word. A closed pipe must stay bare, to be known as one.
    let marked = |error: anyhow::Error| {
        if error.chain().count() == 1 && error.is::<std::io::Error>() {
            error
        } else {
            error.context("error")
        }
    };
    Some(conclude(run(rest.to_vec(), &locate).map_err(marked), 1))
}
