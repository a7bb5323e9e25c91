//! Runs a job's GPU watcher from the supervisor, and turns its messages into usage, limit violations and faults.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::Pid;

use crate::fence::{self, Breach, Fence, FencePlan, Process, Scope};
use jobfence_gpu::watcher::{self, Assignment, FaultEvent, Hurry, News, Reading};
use jobfence_gpu::xid::{self, Recovery};
use jobfence_sys as sys;
use jobfence_sys::Channel;
use jobfence_types::{Bytes, Gpu, GpuFault, GpuUsage, Level, Signal, Slice, Xids, config};

/// A longer gap between readings counts as time unwatched.
const MAX_GAP: Duration = Duration::from_secs(3);
const LAST_READING_TIMEOUT: Duration = Duration::from_secs(2);
/// The report must fit the outcome file.
const MAX_FAULTS: usize = 32;
const RESTART_PAUSE: Duration = Duration::from_secs(1);

pub struct Monitor {
    config: config::Gpu,
    gpus: Vec<Gpu>,
    slices: Vec<Slice>,
    /// A share's memory limit. `uncharged` is the latest reading that has not been checked against it.
    limit: Option<Bytes>,
    uncharged: Reading,
    /// The job's processes in the last reading.
    charged: BTreeSet<Pid>,
    /// Set until the watcher is reaped. No second watcher starts meanwhile, as the first may be hung and unkillable.
    pub watcher: Option<Pid>,
    channel: Option<Channel>,
    /// When to give up on the watcher or, without one, to start the next.
    pub due: Instant,
    last_reading_at: Instant,
    /// The time between the last two readings, or 0 if that already counts as unwatched.
    last_interval: Duration,
    pub readings: u64,
    /// Whether GPU memory could not be read at the last attempt.
    pub is_memory_unreadable: bool,
    unwatched: Duration,
    usage: GpuUsage,
    /// The job's GPU memory at the last reading.
    held: Bytes,
    /// XID counts, by card UUID.
    pub xids: BTreeMap<String, Xids>,
    /// The sum of the utilisation readings, and their count.
    pub busy: (f64, f64),
    /// The faults that make a GPU unusable for further jobs.
    pub faults: Vec<GpuFault>,
    /// The UUIDs of cards with an ECC event. `contained_errors` has those with XID 94 in the job's card or slice.
    ecc_errors: BTreeSet<String>,
    contained_errors: BTreeSet<String>,
    /// The first fault that must end this job.
    pub fatal: Option<String>,
    /// Notes for the report: errors that the job's own programs caused, and what could not be monitored.
    pub notes: Vec<String>,
}

impl Monitor {
    pub fn new(config: config::Gpu, plan: &FencePlan, now: Instant) -> Self {
        Self {
            config,
            gpus: plan.gpus.clone(),
            slices: plan.slices.clone(),
            limit: plan.gpu_memory(),
            uncharged: Reading::default(),
            charged: BTreeSet::new(),
            watcher: None,
            channel: None,
            due: now,
            last_reading_at: now,
            last_interval: Duration::ZERO,
            readings: 0,
            is_memory_unreadable: false,
            unwatched: Duration::ZERO,
            usage: GpuUsage::default(),
            held: Bytes(0),
            xids: BTreeMap::new(),
            busy: (0.0, 0.0),
            faults: Vec::new(),
            ecc_errors: BTreeSet::new(),
            contained_errors: BTreeSet::new(),
            fatal: None,
            notes: Vec::new(),
        }
    }

    pub fn notifier(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(AsFd::as_fd)
    }

    /// Replaces a watcher that has died or hung. The job keeps running,
    /// and the time is reported as unwatched.
    pub fn poll(&mut self, now: Instant) {
        if now < self.due {
            return;
        }
        self.due = now + RESTART_PAUSE;
        let replaced =
            if self.watcher.is_some() { self.kill_watcher() } else { self.start_watcher(now) };
        if let Err(error) = replaced {
            self.note(format!("the GPU watcher could not be replaced: {error}"));
        }
    }

    /// Sums a share's memory over the job's processes, however many there are and whatever
    /// their environment says.
    pub fn charge(&mut self, fence: &Fence) -> Result<Option<Breach>, fence::Error> {
        let Reading { processes, busy_percent_by_pid, .. } = std::mem::take(&mut self.uncharged);
        let has_news = !processes.is_empty() || busy_percent_by_pid.is_some();
        let Some(limit) = self.limit.filter(|_| has_news) else { return Ok(None) };
        let (mut work, mps) = (fence.members(fence.programs())?, fence.members(Scope::Mps)?);
        // While a child holds a dead process's descriptors, its GPU memory is still listed under the dead pid.
        work.extend(&self.charged);
        self.charged = among(&processes, &work).map(|(_, pid)| pid).collect();
        if among(&processes, &work).any(|(bytes, _)| bytes.is_none()) {
            self.is_memory_unreadable = true;
            self.unwatched += self.last_interval;
            self.note(
                "the driver gave no figure for the GPU memory of one of the job's processes"
                    .to_owned(),
            );
        }
        let processes =
            processes.into_iter().filter_map(|(pid, bytes)| Some((pid, bytes?))).collect();
        if let Some(busy) = busy_percent_by_pid {
            // The driver attributes the utilisation of MPS clients to their server.
            let percent: u32 =
                among(&busy, &work).chain(among(&busy, &mps)).map(|(percent, _)| percent).sum();
            self.count_busy(percent.min(100));
        }
        let sum = |members| among(&processes, members).map(|(bytes, _)| bytes.0).sum::<u64>();
        let allowance = fence.plan.mps_allowance().0;
        let held = Bytes(sum(&work) + sum(&mps).saturating_sub(allowance));
        (self.held, self.usage.memory_peak_bytes) = (held, self.usage.memory_peak_bytes.max(held));
        // Do not kill a job for memory that the driver allowed under its own cgroup limit.
        let is_kernel = fence.plan.share_level() == Some(Level::Kernel);
        let slack = if is_kernel { allowance.saturating_sub(sum(&mps)) } else { 0 };
        let largest = among(&processes, &work)
            .chain(among(&processes, &mps))
            .max()
            .filter(|_| held.0 > limit.0 + slack);
        Ok(largest.map(|(_, pid)| Breach::GpuMemory { largest: Process::of(pid), held, limit }))
    }

    fn count_busy(&mut self, percent: u32) {
        self.busy = (self.busy.0 + f64::from(percent), self.busy.1 + 1.0);
    }

    /// Asks the watcher for faster readings. If the message is lost, the watcher keeps its current rate.
    pub fn hurry(&self) {
        self.channel.as_ref().map(|channel| channel.offer(&Hurry));
    }

    /// Asks for a last reading, since a fault may be why the job has just ended. Returns the deadline for it.
    pub fn request_last_reading(&self) -> io::Result<Instant> {
        if let Some(channel) = &self.channel {
            shutdown(channel.as_fd().as_raw_fd(), Shutdown::Write)?;
        }
        Ok(Instant::now() + LAST_READING_TIMEOUT)
    }

    /// Whether the watcher may send more.
    pub fn is_connected(&self) -> bool {
        self.channel.is_some()
    }

    pub fn usage(&self, now: Instant) -> GpuUsage {
        let (sum, count) = self.busy;
        GpuUsage {
            utilization: (count > 0.0).then(|| (sum / count).round() / 100.0),
            unwatched_seconds: (self.unwatched + self.gap(now)).as_millis() as f64 / 1e3,
            ..self.usage.clone()
        }
    }

    /// The job's current GPU memory, or `None` without a recent reading.
    pub fn held(&self, now: Instant) -> Option<Bytes> {
        (self.readings > 0 && !self.is_memory_unreadable && self.gap(now).is_zero())
            .then_some(self.held)
    }

    fn gap(&self, now: Instant) -> Duration {
        Some(now - self.last_reading_at).filter(|gap| *gap > MAX_GAP).unwrap_or_default()
    }

    fn start_watcher(&mut self, now: Instant) -> io::Result<()> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let channel = Channel::new(ours);
        channel.send(&Assignment {
            library: self.config.nvml_library.clone(),
            gpus: self.gpus.clone(),
            slices: self.slices.clone(),
            is_shared: self.limit.is_some(),
        })?;
        self.watcher = Some(sys::spawn_role(watcher::ROLE, None, &[theirs.as_fd()])?);
        (self.channel, self.due) = (Some(channel), now + self.config.timeout.0);
        Ok(())
    }

    pub fn kill_watcher(&mut self) -> io::Result<()> {
        self.channel = None;
        self.watcher.map_or(Ok(()), |watcher| sys::signal_child(watcher, false, Signal::KILL))
    }

    pub fn read(&mut self, now: Instant) {
        while let Some(channel) = &mut self.channel {
            match channel.receive() {
                Ok(News::Reading(reading)) => self.take(reading, now),
                Ok(News::FaultEvent { uuid, fault }) => self.classify_event(uuid, &fault),
                Ok(News::Gap(gap)) => self.note(gap),
                Ok(News::NoReading) => self.is_memory_unreadable = true,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) => {
                    (self.channel, self.due, self.is_memory_unreadable) =
                        (None, now + RESTART_PAUSE, true)
                }
            }
        }
    }

    fn take(&mut self, reading: Reading, now: Instant) {
        self.unwatched += self.gap(now);
        self.last_interval = (now - self.last_reading_at).saturating_sub(self.gap(now));
        (self.last_reading_at, self.due) = (now, now + self.config.timeout.0);
        self.usage.memory_peak_bytes = self.usage.memory_peak_bytes.max(reading.used);
        // A share's memory is summed in `charge`, unless the card has no process at all.
        if self.limit.is_none() || reading.processes.is_empty() {
            self.held = reading.used;
        }
        (self.readings, self.is_memory_unreadable) = (self.readings + 1, false);
        reading.busy_percent.iter().for_each(|percent| self.count_busy(*percent));
        self.charged.retain(|pid| reading.processes.contains_key(&pid.as_raw().cast_unsigned()));
        self.uncharged = reading;
    }

    fn classify_event(&mut self, uuid: String, fault: &FaultEvent) {
        let Some(minor) = self.gpus.iter().find(|gpu| gpu.uuid == uuid).map(|gpu| gpu.minor) else {
            return;
        };
        let (what, ends_job) = match *fault {
            FaultEvent::Xid { number, elsewhere, recovery } => {
                let needed = self.recovery_after(number, recovery);
                let is_harmless = needed == Recovery::NotNeeded;
                let seen = self.xids.entry(uuid.clone()).or_default();
                *(if is_harmless { &mut seen.harmless } else { &mut seen.fatal }) += 1;
                seen.last = number;
                if is_harmless && !elsewhere {
                    self.note(format!(
                        "GPU {minor} raised XID {number}, which is not counted as the card's fault"
                    ));
                }
                let place = if elsewhere { " in another slice" } else { "" };
                match needed {
                    Recovery::NotNeeded if number == xid::CONTAINED_ECC_ERROR && !elsewhere => {
                        self.contained_errors.insert(uuid.clone());
                        return self.check_contained_error(&uuid, minor);
                    }
                    Recovery::NotNeeded => return,
                    // No fault is recorded: each scan withholds the card while the driver requests this recovery.
                    Recovery::Elsewhere => {
                        let asked = "the driver asks for a reboot, or for peer traffic to be fixed";
                        return self.note(format!("GPU {minor} raised XID {number}, and {asked}"));
                    }
                    Recovery::AfterDrain => (format!("raised XID {number}{place}"), false),
                    Recovery::Now => (format!("raised the fatal XID {number}{place}"), !elsewhere),
                }
            }
            FaultEvent::UncorrectableEcc { elsewhere } => {
                self.ecc_errors.insert(uuid.clone());
                self.check_contained_error(&uuid, minor);
                ("had an uncorrectable ECC error".to_owned(), !elsewhere)
            }
            FaultEvent::NeedsReset => ("needs a reset".to_owned(), true),
            FaultEvent::Lost => ("fell off the bus".to_owned(), true),
        };
        let reason = format!("GPU {minor} {what}");
        if ends_job {
            self.fatal.get_or_insert_with(|| reason.clone());
        } else if self.fatal.is_none() {
            self.note(format!("{reason}, so it takes no further job"));
        }
        let fault = GpuFault { reason, uuid };
        if !self.faults.contains(&fault) && self.faults.len() < MAX_FAULTS {
            self.faults.push(fault);
        }
    }

    /// An ECC event does not identify the slice. The XID 94 that arrives before or after it does.
    fn check_contained_error(&mut self, uuid: &str, minor: u32) {
        if self.ecc_errors.contains(uuid) && self.contained_errors.contains(uuid) {
            self.fatal.get_or_insert_with(|| format!("GPU {minor} had an uncorrectable ECC error"));
        }
    }

    /// If neither the XID nor the driver gives an action, running jobs continue and the card takes no new job.
    fn recovery_after(&self, xid: u64, asked: Option<Recovery>) -> Recovery {
        if self.config.harmless_xids.contains(&xid) {
            Recovery::NotNeeded
        } else if xid::is_undecided(xid) {
            asked.unwrap_or(Recovery::AfterDrain)
        } else {
            Recovery::Now
        }
    }

    fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}

/// The figures of those processes that are among `members`.
fn among<T: Copy>(
    by_pid: &BTreeMap<u32, T>,
    members: &BTreeSet<Pid>,
) -> impl Iterator<Item = (T, Pid)> {
    let all = by_pid.iter().map(|(pid, figure)| (*figure, Pid::from_raw(pid.cast_signed())));
    all.filter(|(_, pid)| members.contains(pid))
}
