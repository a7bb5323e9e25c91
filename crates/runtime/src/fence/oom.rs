//! Detects OOM kills in a job: how many there were, which limit caused them, and which process died.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::cgroup::{Error, Result, field, parse, unless_gone};
use super::oom_record::victim_in;
use super::{Controller, Fence, Process};
use jobfence_types::StepId;

#[derive(Clone, Debug, PartialEq)]
pub struct OomKill {
    /// Known only from the kernel log, which only root can read and which is rate-limited.
    pub victim: Option<Process>,
    /// True if the job hit its own limit; false if the node, or a cgroup above the job's, ran out of memory.
    pub at_job_limit: bool,
}

pub struct OomWatch {
    events: File,
    log: Option<File>,
    /// The victims in this job, each with its cgroup.
    victims: Vec<(String, Process)>,
    pub kills: u64,
    /// How often the job has hit its limit. `is_at_limit` is whether that count rose at the last `refresh`.
    limit_hits: u64,
    pub is_at_limit: bool,
}

/// Opens the kernel's log at its end.
pub fn open_kernel_log() -> io::Result<File> {
    let mut log = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
    log.seek(SeekFrom::End(0))?;
    Ok(log)
}

impl OomWatch {
    /// `None` where the kernel does not limit the job's memory.
    pub fn open(fence: &Fence) -> Result<Option<Self>> {
        let Some(work) = fence.work_with(Controller::Memory) else { return Ok(None) };
        let path = work.0.join("memory.events");
        let events = File::open(&path).map_err(|cause| Error::new("open", path, cause))?;
        Ok(Some(Self {
            events,
            log: open_kernel_log().ok(),
            victims: Vec::new(),
            kills: 0,
            limit_hits: 0,
            is_at_limit: false,
        }))
    }

    /// Raises `POLLPRI` when a counter changes.
    pub fn notifier(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    /// Reads the counters, which also clears the notification. True if there was a new kill.
    pub fn refresh(&mut self, fence: &Fence) -> Result<bool> {
        let Some(work) = fence.work() else { return Ok(false) };
        let path = work.0.join("memory.events");
        let mut buffer = [0; 512];
        let length = self
            .events
            .read_at(&mut buffer, 0)
            .map_err(|cause| Error::new("read", &path, cause))?;
        let events = String::from_utf8_lossy(&buffer[..length]);
        let hits = parse(field(&events, "max"), &path)?;
        self.is_at_limit = hits > std::mem::replace(&mut self.limit_hits, hits);
        let kills = parse(field(&events, "oom_kill"), path)?;
        let is_new = kills > std::mem::replace(&mut self.kills, kills);
        if is_new {
            self.read_log(&work.0);
        }
        Ok(is_new)
    }

    /// The first kill in a step, if it has had one.
    pub fn kill_in(&self, fence: &Fence, id: StepId) -> Result<Option<OomKill>> {
        let (Some(work), Some(step)) = (fence.work(), fence.step(id)) else { return Ok(None) };
        if unless_gone(step.counter("memory.events", "oom_kill"))?.unwrap_or(0) == 0 {
            return Ok(None);
        }
        let victim = self.victims.iter().find(|(cgroup, _)| is_within(cgroup, &step.0));
        // `oom_kill` counts in the victim's cgroup whatever the cause; a local `oom` in the cgroup whose limit was hit.
        let at_job_limit = work.counter("memory.events.local", "oom")? > 0;
        Ok(Some(OomKill { victim: victim.map(|(_, process)| process.clone()), at_job_limit }))
    }

    /// Whether a step has run into a limit of its own.
    pub fn has_hit_step_limit(fence: &Fence, id: StepId) -> Result<bool> {
        let count = fence.step(id).map(|step| step.counter("memory.events.local", "oom"));
        Ok(count.transpose()?.is_some_and(|count| count > 0))
    }

    fn read_log(&mut self, work: &Path) {
        let Some(log) = &mut self.log else { return };
        let mut record = [0; 8192];
        loop {
            match log.read(&mut record) {
                Ok(length @ 1..) => {
                    if let Some((cgroup, victim)) =
                        victim_in(&String::from_utf8_lossy(&record[..length]))
                        && is_within(&cgroup, work)
                        && self.victims.iter().all(|(known, _)| *known != cgroup)
                    {
                        self.victims.push((cgroup, victim));
                    }
                }
                // Records were overwritten before we read them; the next read goes on after them.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
                _ => return,
            }
        }
    }
}

/// Logged paths are relative to the true cgroup root, while `ours` starts with the cgroup mount point.
fn is_within(logged: &str, ours: &Path) -> bool {
    let inner = super::hierarchy_root().and_then(|top| ours.strip_prefix(top).ok());
    inner.is_some_and(|inner| Path::new(logged).ancestors().any(|above| above.ends_with(inner)))
}
