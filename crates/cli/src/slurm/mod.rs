//! Slurm's commands, for the local queue: as `jobfence sbatch …`, or through a link of that name.

mod exports;
mod foreign;
mod getopt;
mod header;
mod job_options;
mod links;
mod moment;
mod sacct;
mod salloc;
mod sbatch;
mod scancel;
mod scontrol;
mod shape;
mod sinfo;
mod squeue;
mod srun;
mod sstat;
mod view;

use std::ffi::OsString;
use std::path::Path;

pub use links::link;
pub use moment::{DateBias, Moment};

use super::client::{Client, Locate};
use super::messages::{MESSAGE_PREFIX, conclude};

type Run = fn(Vec<OsString>, Locate) -> anyhow::Result<u8>;

const COMMANDS: [(&str, Run); 9] = [
    ("sacct", sacct::run),
    ("salloc", salloc::run),
    ("sbatch", sbatch::run),
    ("scancel", scancel::run),
    ("scontrol", scontrol::run),
    ("sinfo", sinfo::run),
    ("squeue", squeue::run),
    ("srun", srun::run),
    ("sstat", sstat::run),
];

/// Runs the Slurm command that the command line names, and returns its exit status. `None` if it names none.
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
    MESSAGE_PREFIX.get_or_init(|| name);
    let locate = || Client::locate(socket.clone().map(Into::into));
    // Tools look for the "error:" prefix. A bare I/O error gets none, so that `conclude` can recognize EPIPE.
    let marked = |error: anyhow::Error| {
        if error.chain().count() == 1 && error.is::<std::io::Error>() {
            error
        } else {
            error.context("error")
        }
    };
    Some(conclude(run(rest.to_vec(), &locate).map_err(marked), 1))
}
