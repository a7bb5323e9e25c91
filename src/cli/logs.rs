//! `logs`: the client reads the job's output file itself, so the daemon never touches it.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;

use super::client::Client;
use crate::job::{JobId, Report, State, Uid};
use crate::launch::{Account, Who};

/// File systems such as NFS send no word of growth.
const LOOK_EVERY: Duration = Duration::from_millis(100);

pub fn logs(id: JobId, follow: bool, stderr: bool, client: &Client) -> anyhow::Result<()> {
    let mut job = client.report(id)?;
    let path = if stderr { job.error.clone() } else { job.output.clone() };
    let path = path.with_context(|| {
        format!("job {id} has no output file; it writes to the `run` that started it")
    })?;
    if follow {
        job = await_start(id, client)?;
    }
    // Until the job has emptied it, a file of that name holds an earlier job's output.
    ensure!(
        job.started_at.is_some(),
        "job {id} has not started, and has no output: {}",
        job.verdict.reason
    );
    if geteuid().is_root() && job.uid != Uid::ROOT {
        // The path is the user's, and may be a link to anything. The owner may ask all that is left to ask.
        let entry = Account::look_up(&Who::Id(job.uid))?;
        entry
            .unwrap_or(Account::of_process(None, job.uid, job.uid.0))
            .assume()
            .context("cannot read as the job's user")?;
    }
    let mut tail = Tail { path: path.as_path(), file: None };
    if follow {
        tail.print_new()?;
        job = client.wait(id, LOOK_EVERY, || tail.print_new())?;
    }
    tail.print_new()?;
    if tail.file.is_none() {
        bail!("{path} does not exist; {}", super::render::ending(&job));
    }
    Ok(())
}

/// Returns once the job has opened its files, or has ended.
fn await_start(id: JobId, client: &Client) -> anyhow::Result<Report> {
    let mut events = client.events(None, Some(id))?;
    let is_launching = |job: &Report| {
        job.verdict.state == State::Running
            && job.steps.first().is_none_or(|step| step.verdict.state == State::Pending)
    };
    loop {
        let job = client.report(id)?;
        let patience = match job.verdict.state {
            State::Pending => Duration::from_secs(3600),
            _ if is_launching(&job) => LOOK_EVERY / 5,
            _ => return Ok(job),
        };
        if matches!(events.next(patience)?, super::client::Heard::HangUp) {
            events = client.events(None, Some(id))?;
        }
    }
}

struct Tail<'a> {
    path: &'a Path,
    file: Option<File>,
}

impl Tail<'_> {
    fn print_new(&mut self) -> anyhow::Result<()> {
        if self.file.is_none() {
            // Without O_NONBLOCK, opening a FIFO would wait for a writer.
            self.file = match File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(self.path)
            {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                opened => {
                    Some(opened.with_context(|| format!("cannot read {}", self.path.display()))?)
                }
            };
        }
        let Some(file) = &mut self.file else { return Ok(()) };
        let found = file.metadata()?;
        ensure!(found.is_file(), "{} is not a regular file", self.path.display());
        if found.size() < file.stream_position()? {
            file.rewind()?;
        }
        io::copy(file, &mut io::stdout())?;
        Ok(io::stdout().flush()?)
    }
}
