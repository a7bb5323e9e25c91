//! Opens the journal, and replaces one that is damaged. Lost records of unfinished jobs are rebuilt from their supervisors.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;

use super::accounts::own_uid;
use super::allocator::Grant;
use super::journal::{Journal, Placement, Replacement, Serials, Unfinished, damage};
use super::state_dir::{Attempt, StateDir};
use super::status::{Drain, DrainCause};
use super::supervisor_query;
use super::supervisor_query::SupervisorAnswer;
use jobfence_runtime::fence::{FencePlan, Tree};
use jobfence_types::config::Config;
use jobfence_types::{Event, Happening, JobId, Report};

pub const SPEC_IS_LOST: &str = "the job's spec was lost with a damaged journal; submit it again";

pub const RUN_IS_LOST: &str =
    "the job had started, but its supervisor died and its record was lost with a damaged journal";

/// The delay between recovery attempts. It doubles each time, since each attempt is slow and leaves a backup file.
const FIRST_PAUSE: Duration = Duration::from_secs(5);

const MAX_NAMED: usize = 20;

/// State for monitoring the journal file and recovering it.
pub struct JournalMonitor {
    pub inode: u64,
    pub saved_serials: Option<Serials>,
    /// Jobs whose submissions are lost. `maintain_journal` ends those that have not started.
    pub lost_submissions: Vec<JobId>,
    /// The subset of those jobs that had started, although the journal has no record of the start.
    pub lost_runs: Vec<JobId>,
    pub next_try: Instant,
    pub pause: Duration,
}

pub struct Opened {
    pub journal: Journal,
    pub unfinished: Vec<Unfinished>,
    pub drains: Vec<Drain>,
    pub journal_monitor: JournalMonitor,
}

/// Opens the journal. Replaces it if it is damaged, missing, or lacks jobs that have run.
pub fn open(state_dir: &StateDir, config: &Config, tree: &Tree) -> anyhow::Result<Opened> {
    let path = &state_dir.journal;
    Replacement::resume(path)?;
    let is_empty = match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => true,
        file => file?.len() == 0,
    };
    let (cause, is_behind) = if is_empty && Serials::saved_serials(path).is_some() {
        ("it is missing or empty".to_owned(), true)
    } else {
        let checked = Journal::open(path).and_then(|journal| {
            let opened = read(path, journal)?;
            Ok((staleness_of(&opened, state_dir)?, opened))
        });
        match checked {
            Ok((None, opened)) => return Ok(opened),
            Ok((Some(gap), _)) => (gap, true),
            Err(error) => match error.downcast_ref().filter(|error| damage::is_damage(error)) {
                Some(error) => (damage::describe(error), false),
                None => return Err(error),
            },
        }
    };
    let rebuild = || {
        let mut new = Replacement::begin(path, Journal::open_damaged(path).as_ref())?;
        new.is_loss_known &= !is_behind;
        let (boot_id, mut lost_runs) = (procfs::sys::kernel::random::boot_id()?, Vec::new());
        for (attempt, report) in unknown_runs(state_dir, &new.journal)? {
            match report.and_then(|job| Some((placement_of(&job, config, tree, &boot_id)?, job))) {
                Some((placement, job)) => {
                    new.restore(&job, Some(&placement))?;
                    tracing::warn!(job = %job.id, user = job.user, "taken over from its supervisor");
                }
                None => {
                    new.forget_submission(attempt.id)?;
                    lost_runs.push(attempt.id);
                    tracing::error!(job = %attempt.id, "lost with both its supervisor and its record; what is left of it is killed");
                }
            }
        }
        let (lost_submissions, drains) = (new.finalize()?, new.journal.drains()?);
        let (journal, _) = install(new, path, &cause, drains)?;
        let mut opened = read(path, journal)?;
        (opened.journal_monitor.lost_submissions, opened.journal_monitor.lost_runs) =
            (lost_submissions, lost_runs);
        anyhow::Ok(opened)
    };
    rebuild().with_context(|| format!("it is damaged ({cause}), and cannot be replaced"))
}

pub fn read(path: &Path, journal: Journal) -> anyhow::Result<Opened> {
    // Detect damage in these tables now: the daemon reads them later, and would exit on an error.
    journal.withdrawn("")?;
    journal.own_slices("")?;
    journal.controller_state()?;
    Serials::of(&journal)?;
    let journal_monitor = JournalMonitor {
        inode: fs::metadata(path)?.ino(),
        saved_serials: Serials::saved_serials(path),
        lost_submissions: Vec::new(),
        lost_runs: Vec::new(),
        next_try: Instant::now(),
        pause: FIRST_PAUSE,
    };
    Ok(Opened {
        unfinished: journal.unfinished()?,
        drains: journal.drains()?,
        journal,
        journal_monitor,
    })
}

/// Describes the evidence, if any, that an undamaged journal is out of date.
fn staleness_of(opened: &Opened, state_dir: &StateDir) -> anyhow::Result<Option<String>> {
    if let Some((attempt, _)) = unknown_runs(state_dir, &opened.journal)?.first() {
        return Ok(Some(format!("it lacks the start of job {}", attempt.id)));
    }
    let serials = Serials::of(&opened.journal)?;
    let later = opened
        .journal_monitor
        .saved_serials
        .filter(|saved_serials| serials.is_behind(*saved_serials));
    Ok(later.map(|saved_serials| {
        format!("it ends at event {} of {}", serials.cursor, saved_serials.cursor)
    }))
}

/// The attempts that began, though the journal has neither their start nor their end.
fn unknown_runs(
    state_dir: &StateDir,
    journal: &Journal,
) -> anyhow::Result<Vec<(Attempt, Option<Report>)>> {
    let mut unknown = Vec::new();
    for attempt in state_dir.attempts()? {
        let is_known = journal.report(attempt.id)?.is_some_and(|job| {
            let (latest, is_waiting) =
                (Attempt::of(&job), job.started_at.or(job.ended_at).is_none());
            latest > attempt || (latest == attempt && !is_waiting)
        });
        if !is_known {
            match supervisor_query::query_attempt(state_dir, attempt)? {
                SupervisorAnswer::NeverBegan => {}
                SupervisorAnswer::Began(report) => unknown.push((attempt, Some(*report))),
                SupervisorAnswer::Lost => unknown.push((attempt, None)),
            }
        }
    }
    Ok(unknown)
}

fn placement_of(job: &Report, config: &Config, tree: &Tree, boot_id: &str) -> Option<Placement> {
    let got = job.allocation.as_ref()?;
    let grant = Grant::from_allocation(&job.requested, got);
    let mut fence = FencePlan::new(
        &tree.site,
        &config.isolation,
        tree.job_cgroup(job.id, !grant.own_cpus.is_empty()),
        job.requested.clone(),
        Some(got.cpus.clone()),
    );
    fence.gpus.clone_from(&got.gpus);
    fence.slices.clone_from(&got.slices);
    fence.plan_mps(got.mps.then(|| config.gpu.mps_control.clone()));
    Some(Placement { boot_id: boot_id.to_owned(), grant, fence })
}

/// Installs the new journal. If the loss is unknown it may include a drain or a failed GPU, so the node is drained.
pub fn install(
    mut new: Replacement,
    path: &Path,
    cause: &str,
    mut drains: Vec<Drain>,
) -> anyhow::Result<(Journal, Option<Event>)> {
    let damaged = format!("the journal {} was damaged ({cause}), and is replaced", path.display());
    let named = new.unreadable.iter().take(MAX_NAMED).map(|(table, row)| format!("{table} {row}"));
    let (mut event, named) = (None, named.collect::<Vec<_>>().join(", "));
    let message = if new.is_loss_known {
        format!("{damaged}; running jobs go on, and unreadable records are left out")
    } else {
        let reason = format!(
            "{damaged}; running jobs go on, but other jobs, drains and withdrawn GPUs may be \
             forgotten; check the disk and the queue, then run `jobfence resume`"
        );
        let (by, since, cause) = (own_uid(), Timestamp::now(), DrainCause::DamagedJournal);
        drains.retain(|drain| drain.cause != cause);
        drains.push(Drain { reason: reason.clone(), cause, job: None, by, since });
        drains.sort_by_key(|drain| drain.cause);
        let what = Happening::Drained { by, reason: reason.clone() };
        event = Some(new.journal.set_drains(&drains, what)?);
        reason
    };
    let (journal, kept) = new.install()?;
    let (kept_as, unreadable) =
        (kept.as_deref().and_then(Path::to_str), (!named.is_empty()).then_some(named));
    tracing::error!(kept_as, unreadable, "{message}");
    Ok((journal, event))
}
