//! Keeps a job's directory from filling the node's disk.
//!
//! Nothing is polled until the job uses its directory. Then, while the disk has room, only its free space is polled.
//! Once it is nearly full, the job's files are measured. A job over its fair share is frozen until there is room
//! again, or until it is known to be the job furthest over, in which case it is killed.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context as _;
use nix::fcntl::{OFlag, openat};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::sys::statvfs::fstatvfs;
use nix::unistd::{SysconfVar, sysconf};

use super::context::{Awaited, Context};
use super::plan::Rules;
use super::steps::Steps;
use super::verdict::Failure;
use crate::fence::{Amount, JobDirectory, ProjectQuota, Ranking, Scope, Space, Unit};
use crate::launch::HelperProcess;
use jobfence_sys::{self as sys, Exit};
use jobfence_types::{Bytes, Cause, CpuShare, Report, Usage};

/// Assumed write rate of a job. It sets the poll interval: the fuller the disk, the sooner the next check.
const FILL_BYTES_PER_SECOND: f64 = 4e9;
const MIN_INTERVAL: Duration = Duration::from_millis(20);
/// Poll interval for a job that uses no CPU, on a disk with little room.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// `fallocate` is faster than any assumed rate.
const MAX_INTERVAL: Duration = Duration::from_secs(5);
pub const DIRECTORY_CHANGED: Signal = Signal::SIGURG;
/// When a measurement goes stale. Free space can hide this job's growth, since other jobs may free as much.
const MEASUREMENT_LIFETIME: Duration = Duration::from_secs(10);
/// How long a frozen job waits for another job's files to be measured and removed.
const RANKING_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the last measurement of a job may take.
const LAST_MEASUREMENT_TIMEOUT: Duration = Duration::from_secs(30);

struct Measurement {
    held: Amount,
    /// The disk's free space when the measurement began.
    free: Amount,
    taken_at: Instant,
    took: Duration,
}

pub struct DiskWatch {
    due: Instant,
    /// The directory, until `DIRECTORY_CHANGED` says that it has been used.
    unused: Option<File>,
    pub helper: Option<HelperProcess>,
    helper_began: Option<(Instant, Amount)>,
    parent: PathBuf,
    disk: File,
    part: Amount,
    quota: Option<ProjectQuota>,
    /// When the quota last followed a shortage. ext4 takes an extent from the free space before it charges the
    /// quota, so such a limit can refuse the extent, and leave the disk with room again.
    tightened: Option<(Instant, Unit)>,
    /// Joined only after the launch, since the job cannot update its entry while its Prolog runs.
    ranking: Option<Ranking>,
    measurement: Option<Measurement>,
    frozen_at: Option<Instant>,
    /// The job's CPU time, and when it was last seen to rise.
    activity: (Duration, Instant),
    peak: Bytes,
    has_hit_limit: bool,
}

impl DiskWatch {
    pub fn start(path: &Path, opened: &File, job: &Report, rules: &Rules) -> anyhow::Result<Self> {
        let parent = path.parent().context("it has no parent")?.to_owned();
        let (disk, now) = (File::open(&parent)?, Instant::now());
        let space = Space::of(&fstatvfs(&disk)?);
        let node_cpus = match rules.node_cpus {
            Some(count) => count,
            None => sysconf(SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1).try_into()?,
        };
        let all = CpuShare::whole(node_cpus).thousandths();
        let part = space
            .fair_disk_share(job.requested.cpu.share().map_or(all, CpuShare::thousandths), all);
        let mut quota = ProjectQuota::start(&disk, opened, space).context("its project quota")?;
        quota.iter_mut().try_for_each(|quota| quota.follow(space, part))?;
        Ok(Self {
            due: now,
            // A quota's limits follow the disk's free space.
            unused: quota.is_none().then(|| watch_if_empty(path, opened)).flatten(),
            helper: None,
            helper_began: None,
            parent,
            disk,
            part,
            quota,
            tightened: None,
            ranking: None,
            measurement: None,
            frozen_at: None,
            activity: (Duration::ZERO, now),
            peak: Bytes(0),
            has_hit_limit: false,
        })
    }

    pub fn has_quota(&self) -> bool {
        self.quota.is_some()
    }

    pub fn take_quota(&mut self) -> Option<ProjectQuota> {
        self.quota.take()
    }

    fn holds_job(&self) -> bool {
        self.frozen_at.is_some()
    }

    pub fn describe(&self, usage: &mut Usage) {
        usage.scratch_disk_peak_bytes = usage.scratch_disk_peak_bytes.max(self.peak);
        usage.scratch_limit_hit |= self.has_hit_limit;
    }

    fn record(&mut self, held: Amount, (began, free): (Instant, Amount)) {
        self.peak = self.peak.max(Bytes(held.bytes));
        let (taken_at, took) = (Instant::now(), began.elapsed());
        self.measurement = Some(Measurement { held, free, taken_at, took });
    }

    fn needs_measuring(&self, space: Space, unit: Unit, now: Instant) -> bool {
        let Some(last) = &self.measurement else { return true };
        let age = now.saturating_duration_since(last.taken_at);
        let growth = last.free.get(unit).saturating_sub(space.free.get(unit));
        let may_be_over = growth > 0 && last.held.get(unit) + growth > self.part.get(unit);
        let is_old = age >= MEASUREMENT_LIFETIME && self.activity.1 >= last.taken_at;
        // Wait ten times as long as the last measurement took, so that measuring uses at most a tenth of a CPU.
        (may_be_over || is_old) && age >= last.took * 10
    }

    /// How far the job was over its fair share, in files or in KiB.
    fn excess(&self, unit: Unit) -> Option<u64> {
        let excess = self.measurement.as_ref()?.held.get(unit).saturating_sub(self.part.get(unit));
        Some(if unit == Unit::Bytes { excess.div_ceil(1024) } else { excess })
    }

    fn failure(&mut self, unit: Unit) -> Failure {
        self.has_hit_limit = true;
        let held = self.measurement.as_ref().map(|it| it.held).unwrap_or_default();
        let [held, part] = [held, self.part].map(|amount| match unit {
            Unit::Bytes => Bytes(amount.bytes).to_string(),
            Unit::Files => format!("{} files", amount.files),
        });
        let reason = format!(
            "the disk of {} was nearly full, and the job had {held} of scratch there, \
             over its fair part of {part}",
            self.parent.display()
        );
        Failure::Ordered(Cause::ScratchLimit, reason)
    }

    fn schedule(&mut self, space: Space, cpu: Duration, now: Instant) {
        if cpu > self.activity.0 {
            self.activity = (cpu, now);
        }
        let room = match space.shortage() {
            Some(_) if self.holds_job() || self.helper.is_some() => 0,
            Some(_) => space.free.bytes / 2,
            None => space.spare(Unit::Bytes),
        };
        let to_fill = Duration::from_secs_f64(room as f64 / FILL_BYTES_PER_SECOND);
        let idle = (now.saturating_duration_since(self.activity.1) / 2).min(IDLE_INTERVAL);
        self.due = now + to_fill.max(idle).clamp(MIN_INTERVAL, MAX_INTERVAL);
    }

    pub fn note_use(&mut self) {
        self.unused = None;
    }

    pub fn due(&self) -> Option<Instant> {
        self.unused.is_none().then_some(self.due)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.due().is_some_and(|due| now >= due)
            || self.helper.as_ref().is_some_and(|helper| helper.exit.is_some())
    }

    /// Returns a failure if the job must be killed. `cpu` is the job's CPU time.
    pub fn check(
        &mut self,
        cx: &mut Context,
        directory: &JobDirectory,
        cpu: Duration,
        now: Instant,
    ) -> anyhow::Result<Option<Failure>> {
        let looked = self.look(cx, directory, cpu, now);
        if std::mem::replace(&mut cx.freeze.is_over_disk_share, self.holds_job())
            != self.holds_job()
        {
            cx.update_freezer()?;
        }
        looked.context("the job's scratch cannot be watched")
    }

    fn look(
        &mut self,
        cx: &mut Context,
        directory: &JobDirectory,
        cpu: Duration,
        now: Instant,
    ) -> anyhow::Result<Option<Failure>> {
        let space = Space::of(&fstatvfs(&self.disk)?);
        let mut ranking = match self.ranking.take() {
            Some(ranking) => ranking,
            None => Ranking::join(self.disk.metadata()?.dev())?,
        };
        if let Some(helper) = self.helper.take_if(|helper| helper.exit.is_some()) {
            let began = self.helper_began.take().unwrap_or((now, space.free));
            self.record(measurement(&helper)?.0, began);
        }
        if let Some(quota) = &mut self.quota {
            quota.follow(space, self.part)?;
            self.tightened = space.shortage().map(|unit| (now, unit)).or(self.tightened);
            // Used only for reporting, never for a verdict, since users can move their files between quota projects.
            self.peak = self.peak.max(Bytes(quota.held()?.bytes));
        }
        let mut verdict = None;
        match space.shortage() {
            None => {
                (self.measurement, self.frozen_at) = (None, None);
                ranking.forget_excess()?;
            }
            Some(unit) => {
                if self.helper.is_none() && self.needs_measuring(space, unit, now) {
                    let helper = start_measuring(cx, directory, || Ok(()))?;
                    cx.fence.helpers.insert(helper.pid);
                    (self.helper, self.helper_began) = (Some(helper), Some((now, space.free)));
                }
                if let Some(excess) = self.excess(unit) {
                    let has_largest_excess = ranking.has_largest_excess(excess)?;
                    self.frozen_at = (excess > 0).then(|| self.frozen_at.unwrap_or(now));
                    if self
                        .frozen_at
                        .is_some_and(|at| has_largest_excess || now >= at + RANKING_TIMEOUT)
                    {
                        verdict = Some(self.failure(unit));
                    }
                }
            }
        }
        self.ranking = Some(ranking);
        self.schedule(space, cpu, now);
        Ok(verdict)
    }

    /// Starts a final check, after the job's processes are gone: a failed job may have filled the disk between
    /// two polls. `None` if no check is needed.
    pub fn start_last_check(
        &mut self,
        cx: &mut Context,
        directory: &JobDirectory,
    ) -> anyhow::Result<Option<LastCheck>> {
        self.helper.take().map_or(Ok(()), |helper| helper.kill())?;
        (self.frozen_at, cx.freeze.is_over_disk_share) = (None, false);
        if self.has_hit_limit {
            return Ok(None);
        }
        let ranking = self.ranking.take();
        let (space, began) = (Space::of(&fstatvfs(&self.disk)?), Instant::now());
        let lately = self.tightened.filter(|(at, _)| at.elapsed() < MAX_INTERVAL);
        let Some(unit) = space.shortage().or(lately.map(|(_, unit)| unit)) else { return Ok(None) };
        let mut ranking = ranking.map_or_else(|| Ranking::join(self.disk.metadata()?.dev()), Ok)?;
        ranking.forget_excess()?;
        self.ranking = Some(ranking);
        let helper = start_measuring(cx, directory, || Ok(()))?;
        let helper = cx.await_helper(helper, began + LAST_MEASUREMENT_TIMEOUT);
        Ok(Some(LastCheck { helper, began: (began, space.free), unit }))
    }

    /// Returns true once the check is over.
    pub fn poll_last_check(
        &mut self,
        cx: &mut Context,
        steps: &mut Steps,
        check: &LastCheck,
    ) -> anyhow::Result<bool> {
        let Some(helper) = cx.poll_helper(&check.helper).transpose() else { return Ok(false) };
        let ranking = self.ranking.take();
        self.record(measurement(&helper?)?.0, check.began);
        let (Some(excess @ 1..), Some(mut ranking)) = (self.excess(check.unit), ranking) else {
            return Ok(true);
        };
        // Publish the excess, so that jobs with a smaller one wait until these files are removed.
        ranking.has_largest_excess(excess)?;
        self.ranking = Some(ranking);
        let status = steps.status();
        if status.exit.is_some_and(|exit| exit != Exit::Code(0)) && !status.has_failure() {
            steps.record_failure(&self.failure(check.unit));
        }
        Ok(true)
    }
}

/// `None` also on a kernel without dnotify.
fn watch_if_empty(path: &Path, opened: &File) -> Option<File> {
    // Not a `dup`, since closing `opened` would then cancel the signal.
    let directory =
        File::from(openat(opened, ".", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty()).ok()?);
    sys::signal_next_change(&directory, DIRECTORY_CHANGED).ok()?;
    std::fs::read_dir(path).ok()?.next().is_none().then_some(directory)
}

pub struct LastCheck {
    helper: Awaited,
    /// When the measurement began, and the disk's free space then.
    began: (Instant, Amount),
    /// What the disk is short of.
    unit: Unit,
}

/// Starts a helper process that measures the directory's contents and then runs `more`.
pub fn start_measuring(
    cx: &Context,
    directory: &JobDirectory,
    more: impl FnOnce() -> anyhow::Result<()>,
) -> anyhow::Result<HelperProcess> {
    let pids = Vec::from_iter(cx.fence.members(Scope::Job)?);
    let mounted_at = &cx.fence.plan.isolation.private_directories;
    Ok(HelperProcess::fork(|| {
        let held = Amount::held_in(&directory.path, mounted_at, &pids);
        let failure = more().err().map(|error| format!("{error:#}"));
        serde_json::to_string(&(held, failure)).unwrap_or_default()
    })?)
}

/// Parses the output of `start_measuring`'s helper: the amount measured, and any error from `more`.
pub fn measurement(helper: &HelperProcess) -> anyhow::Result<(Amount, Option<String>)> {
    serde_json::from_str(&helper.output())
        .ok()
        .with_context(|| format!("its helper {}", helper.exit_summary()))
}
