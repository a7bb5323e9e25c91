//! Puts the daemon in the background once it serves, so that the command's status says whether it started.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use anyhow::Context;
use nix::unistd::{dup2_stderr, dup2_stdout, setsid};

/// Set for the copy of the program that becomes the daemon.
const MARK: &str = "JOBFENCE_DETACHING";

pub fn is_the_copy() -> bool {
    std::env::var_os(MARK).is_some()
}

/// Starts a copy of this command, which shares our stderr until it serves. Returns 0 then, or else its exit status.
pub fn start_copy() -> anyhow::Result<u8> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .args(std::env::args_os().skip(1))
        .env(MARK, "1")
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    let mut copy = command.spawn()?;
    if copy.stdout.take().is_some_and(|mut pipe| pipe.read_exact(&mut [0]).is_ok()) {
        return Ok(0);
    }
    let status = copy.wait()?;
    Ok(status.code().with_context(|| format!("the daemon did not start: {status}"))?.try_into()?)
}

/// Called by the copy. It leaves the terminal, and lets the command that started it exit.
pub fn finish() -> anyhow::Result<()> {
    let null = std::fs::File::create("/dev/null")?;
    setsid()?;
    dup2_stderr(&null)?;
    // This fails only if that command has been killed, which need not stop us.
    drop(writeln!(std::io::stdout()));
    Ok(dup2_stdout(&null)?)
}
