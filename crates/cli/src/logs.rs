//! `logs`: the client reads the job's output file itself, so the daemon never touches it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::unistd::geteuid;

use super::client::Client;
use super::events::{EventStream, StreamItem, await_end};
use super::render::{ending, print};
use super::say;
use super::target::Target;
use jobfence_runtime::launch::{Account, Who};
use jobfence_types::{JobId, Report, State, Uid, printable};

/// Poll interval for new output. File systems such as NFS send no inotify events.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// For an array, prints each task's file under its name, as `tail` does for several.
pub fn logs(target: Target, follow: bool, stderr: bool, client: &Client) -> anyhow::Result<u8> {
    let jobs = target.jobs(client)?;
    if let [only] = &jobs[..] {
        let mut tail = Tail::of(&client.report(only.id)?, stderr)?;
        return print_log(only.id, &mut tail, follow, client).map(|()| 0);
    }
    let ids = jobs.iter().filter(|task| follow || task.started_at.is_some() || task.attempt > 1);
    let ids = Vec::from_iter(ids.map(|task| task.id));
    let (mut status, mut printed, mut open) = (0, BTreeSet::new(), None::<Tail>);
    for id in &ids {
        let task = client.report(*id)?;
        let own = Tail::of(&task, stderr)?;
        // Tasks may share a file. It is printed once, and followed until the last of them has ended.
        let tail = match &mut open {
            Some(tail) if tail.path == own.path => tail,
            _ if !printed.insert(own.path.clone()) => continue,
            _ => {
                print(&printable(&format!("==> {} <==", own.path.display())))?;
                open.insert(own)
            }
        };
        match print_log(*id, tail, follow, client) {
            // Writing to our own stdout failed, so stop for all tasks.
            Err(error) if error.chain().count() == 1 && error.is::<io::Error>() => {
                return Err(error);
            }
            Err(error) => {
                say(format!("{error:#}"));
                status = 1;
            }
            Ok(()) => {}
        }
    }
    if let unstarted @ 1.. = jobs.len() - ids.len() {
        say(format!(
            "{unstarted} of the {} tasks have not started, and have no output",
            jobs.len()
        ));
    }
    Ok(status.max(ids.is_empty().into()))
}

fn print_log(id: JobId, tail: &mut Tail, follow: bool, client: &Client) -> anyhow::Result<()> {
    let mut job = if follow { await_start(id, client)? } else { client.report(id)? };
    // Until the job has started and truncated it, the file may hold an earlier job's output.
    ensure!(
        job.started_at.is_some() || job.attempt > 1,
        "job {} has not started, and has no output: {}",
        job.reference(),
        job.verdict.reason
    );
    if geteuid().is_root() && job.uid != Uid::ROOT {
        // Drop root: the user chose the path, which may be a link to anything. The later API calls work as the owner.
        let entry = Account::look_up(&Who::Id(job.uid))?;
        entry
            .unwrap_or(Account::of_process(None, job.uid, job.uid.0))
            .assume()
            .context("cannot read as the job's user")?;
    }
    if follow {
        tail.print_new()?;
        job = await_end(client, id, LOOK_EVERY, || tail.print_new())?;
    }
    tail.print_new()?;
    if tail.file.is_none() {
        bail!("{} does not exist; {}", tail.path.display(), ending(&job));
    }
    Ok(())
}

/// Returns once the job has opened its files, or has ended.
fn await_start(id: JobId, client: &Client) -> anyhow::Result<Report> {
    let mut events = EventStream::open(client, None, Some(id))?;
    let is_launching = |job: &Report| {
        job.verdict.state == State::Running
            && job.steps.first().is_none_or(|step| step.verdict.state == State::Pending)
    };
    loop {
        let job = client.report(id)?;
        let timeout = match job.verdict.state {
            State::Pending => Duration::from_secs(3600),
            _ if is_launching(&job) => LOOK_EVERY / 5,
            _ => return Ok(job),
        };
        if matches!(events.next(timeout)?, StreamItem::HangUp) {
            events = EventStream::open(client, None, Some(id))?;
        }
    }
}

struct Tail {
    path: PathBuf,
    file: Option<File>,
}

impl Tail {
    fn of(job: &Report, stderr: bool) -> anyhow::Result<Self> {
        let path = if stderr { &job.error } else { &job.output }.as_ref().with_context(|| {
            format!("job {} has no output file; it writes to the `run` that started it", job.id)
        })?;
        Ok(Self { path: path.as_path().to_owned(), file: None })
    }

    fn print_new(&mut self) -> anyhow::Result<()> {
        if self.file.is_none() {
            // Without O_NONBLOCK, opening a FIFO would wait for a writer.
            self.file = match File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
                .open(&self.path)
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
