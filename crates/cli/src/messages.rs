//! Messages on stderr, and the exit status of a command that fails.

use std::io::{self, Write};
use std::sync::OnceLock;

use jobfence_types::printable;

/// Exit status when jobfence itself fails, and not the command, as for `env` and `timeout`.
pub const OWN_FAILURE: u8 = 125;

/// The name that prefixes our messages, if we run as one of Slurm's commands.
pub static MESSAGE_PREFIX: OnceLock<&str> = OnceLock::new();

/// Prints a message to stderr after the program's name. A write error is ignored: there is nowhere to report it.
pub fn say(message: impl AsRef<str>) {
    let lines: Vec<String> = message.as_ref().lines().map(printable).collect();
    drop(
        io::stderr().write_all(
            format!("{}: {}\n", MESSAGE_PREFIX.get().unwrap_or(&"jobfence"), lines.join("\n"))
                .as_bytes(),
        ),
    );
}

/// The exit status for `result`. An error is printed, and gives `failure_code`.
pub fn conclude(result: anyhow::Result<u8>, failure_code: u8) -> u8 {
    result.unwrap_or_else(|error| {
        // The reader of our stdout, such as `head`, closed the pipe. Exit silently, with the status for SIGPIPE.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
            && error.chain().count() == 1
        {
            return 141;
        }
        say(format!("{error:#}"));
        failure_code
    })
}
