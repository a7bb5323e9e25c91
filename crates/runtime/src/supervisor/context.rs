//! What every part of the supervisor works with: the job's report, fence, clock and namespaces, and the
//! helper processes and timers that the loop waits for.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context as _;

use super::clock::Clock;
use super::plan::Run;
use crate::fence::Fence;
use crate::launch::{HelperProcess, Namespaces};
use jobfence_sys::SignalScope;
use jobfence_types::{Bytes, Report, TimeLimit};

/// Poll interval for processes that are expected to exit. SIGCHLD usually arrives first.
pub const RECHECK: Duration = Duration::from_millis(100);
/// After this long, a process that SIGKILL has not ended is named in the report.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Context {
    pub report: Report,
    pub run: Run,
    pub fence: Fence,
    pub clock: Clock,
    pub namespaces: Option<Namespaces>,
    pub signal_scope: Option<SignalScope>,
    /// Default `TMPDIR`, for a step that has not chosen one.
    pub tmpdir: PathBuf,
    /// Whether the job's namespaces and GPU share have been set up.
    pub is_set_up: bool,
    pub freeze: FreezeReasons,
    helpers: BTreeMap<u64, HelperProcess>,
    helpers_started: u64,
    wakeup: Option<Instant>,
}

/// The reasons to keep the job frozen, besides a stopped clock.
#[derive(Default)]
pub struct FreezeReasons {
    /// The job has used up its CPU quota.
    pub throttled_until: Option<Instant>,
    pub is_over_disk_share: bool,
    pub is_being_suspended: bool,
}

/// A helper process that has been started. `Context::poll_helper` gives its result.
pub struct Awaited {
    number: u64,
    deadline: Instant,
}

impl Context {
    pub fn new(report: Report, run: Run, fence: Fence) -> Self {
        Self {
            report,
            run,
            fence,
            clock: Clock::default(),
            namespaces: None,
            signal_scope: None,
            tmpdir: "/tmp".into(),
            is_set_up: false,
            freeze: FreezeReasons::default(),
            helpers: BTreeMap::new(),
            helpers_started: 0,
            wakeup: None,
        }
    }

    /// Makes the next poll return by `at`. It holds for one poll only.
    pub fn wake_at(&mut self, at: Instant) {
        self.wakeup = Some(self.wakeup.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn take_wakeup(&mut self) -> Option<Instant> {
        self.wakeup.take()
    }

    /// Whether `deadline` has passed. If not, the next poll returns by then.
    pub fn has_reached(&mut self, deadline: Instant) -> bool {
        let has_passed = Instant::now() >= deadline;
        if !has_passed {
            self.wake_at(deadline);
        }
        has_passed
    }

    pub fn await_helper(&mut self, helper: HelperProcess, deadline: Instant) -> Awaited {
        self.fence.helpers.insert(helper.pid);
        self.helpers_started += 1;
        self.helpers.insert(self.helpers_started, helper);
        self.wake_at(deadline);
        Awaited { number: self.helpers_started, deadline }
    }

    /// Returns the helper once it has exited. At its deadline it is killed, and returned without an exit status.
    pub fn poll_helper(&mut self, awaited: &Awaited) -> anyhow::Result<Option<HelperProcess>> {
        let is_running = self.helpers.get(&awaited.number).is_some_and(|it| it.exit.is_none());
        if is_running && !self.has_reached(awaited.deadline) {
            return Ok(None);
        }
        let helper = self.helpers.remove(&awaited.number).context("a helper process was lost")?;
        helper.kill()?;
        Ok(Some(helper))
    }

    pub fn helpers(&self) -> impl Iterator<Item = &HelperProcess> {
        self.helpers.values()
    }

    pub fn helpers_mut(&mut self) -> impl Iterator<Item = &mut HelperProcess> {
        self.helpers.values_mut()
    }

    pub fn update_freezer(&self) -> anyhow::Result<()> {
        let FreezeReasons { throttled_until, is_over_disk_share, is_being_suspended } = self.freeze;
        let is_held = throttled_until.is_some() || is_over_disk_share || is_being_suspended;
        Ok(self.fence.set_frozen(self.clock.is_paused() || is_held)?)
    }

    /// Whether the job is suspended, or is freezing in order to be.
    pub fn is_suspended(&self) -> bool {
        self.clock.is_paused() || self.freeze.is_being_suspended
    }

    pub fn time_limit(&self) -> TimeLimit {
        TimeLimit::from_seconds(self.report.requested.time_limit_seconds)
    }

    pub fn gpu_deadline(&self) -> Instant {
        Instant::now() + self.run.rules.gpu.timeout.0
    }

    pub fn note_failure(&mut self, result: anyhow::Result<()>) {
        if let Err(error) = result {
            self.report.note(format!("{error:#}"));
        }
    }

    pub fn note_discarded(&mut self, bytes: Bytes, place: &str) {
        self.report.usage.scratch_discarded_bytes.0 += bytes.0;
        self.report.note(match bytes {
            Bytes(0) => format!("empty files in its {place} were discarded"),
            _ => format!("{bytes} of files in its {place} were discarded"),
        });
    }
}
