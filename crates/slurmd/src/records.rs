//! Journalled state for each Slurm job: what is still to be reported to slurmctld, and which credentials are used.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot, watch};

use super::energy::Mark;
use super::gres::GresOrder;
use super::lock::lock;
use super::pam;
use super::refusal::Refusal;
use super::relay::{Reader, Srun, X11};
use jobfence_node::{self as node, StateEntry};
use jobfence_slurm_proto::wire::StepName;
use jobfence_slurm_proto::wire::numbers::{NONE, code, step};
use jobfence_types::{Cause, Span, StepId, TaskSet, Uid};

const VERSION: u32 = 1;
const DRAIN_KEY: &str = "slurm/drain";
const GRES_ORDER_KEY: &str = "slurm/gres-order";

/// A job's stored state. It is kept after the job ends, for as long as one of its credentials could be valid.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    /// Credentials created up to this Unix time are revoked.
    pub revoked_at: Option<i64>,
    /// The step number and creation time of each used credential.
    spent: BTreeSet<(u32, i64)>,
    pub run: Option<Run>,
    /// This node's parent in the tree of each recent wide step, by Slurm's step number. An entry outlasts its
    /// step and its job, since the nodes below may end later.
    #[serde(default)]
    parents: BTreeMap<u32, String>,
}

/// One attempt of a job, from its first launch here until its end has been reported to slurmctld.
#[derive(Clone, Serialize, Deserialize)]
pub struct Run {
    pub uid: Uid,
    pub restarts: u16,
    /// When slurmctld allocated this attempt, in Unix seconds.
    pub start: i64,
    /// This node's index among the job's nodes.
    pub position: u32,
    /// Why no step of the job can run here.
    pub refusal: Option<String>,
    pub has_main_step: bool,
    pub steps: BTreeMap<StepId, Step>,
    pub owes_prolog: bool,
    pub owes_extern_step: bool,
    /// A pending request from slurmctld: true to suspend, false to resume.
    pub to_suspend: Option<bool>,
    /// Whether slurmctld has been asked to requeue or cancel the job.
    pub is_given_up: bool,
    /// A node failure ended the batch script. Only omitting the job from a registration makes it NODE_FAIL.
    pub is_lost: bool,
    pub ending: Option<Ending>,
    /// The `unique` of the job's `StepName`s.
    #[serde(default)]
    pub unique: u64,
    /// Whether the main step is `salloc`'s shell, and no script.
    #[serde(default)]
    pub is_interactive: bool,
    #[serde(default)]
    pub energy: Option<Mark>,
    #[serde(default)]
    pub pam_session: Option<pam::Session>,
    #[serde(default)]
    pub x11: Option<X11>,
    /// The job and step by which other nodes name each of the last steps with MPI that have ended here.
    #[serde(default)]
    pub ended_mpi_steps: VecDeque<(u32, u32)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Step {
    /// Slurm's step number.
    pub number: u32,
    /// `None` for the batch script.
    pub srun: Option<Srun>,
    #[serde(default)]
    pub energy: Option<Mark>,
    #[serde(default)]
    pub readers: Vec<Reader>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub cause: Option<Cause>,
    pub reason: String,
    /// The text that follows the step's name in the cancellation line on its stderr.
    pub notice: Option<String>,
    /// slurmctld no longer has the job, so nothing about it is reported.
    pub is_abort: bool,
}

/// A drain that has been, or may have been, sent to slurmctld.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReportedDrain {
    pub reason: String,
    pub sets_down: bool,
    /// When slurmctld was last known to have the drain.
    pub known_at: Option<Timestamp>,
}

/// Maps Slurm's step number to the node's id. The node numbers steps other than the main step from 1.
pub fn step_id(number: u32) -> Option<StepId> {
    match number {
        step::BATCH | step::INTERACTIVE => Some(StepId::MAIN),
        _ => number.checked_add(1).map(StepId).filter(|id| *id < StepId::FIRST_UNASSIGNED),
    }
}

impl Run {
    pub fn new(
        uid: Uid,
        restarts: u16,
        position: usize,
        start: i64,
        refusal: Option<String>,
    ) -> Self {
        Self {
            uid,
            restarts,
            start,
            refusal,
            position: u32::try_from(position).unwrap_or(u32::MAX),
            has_main_step: false,
            steps: BTreeMap::new(),
            owes_prolog: false,
            owes_extern_step: false,
            to_suspend: None,
            is_given_up: false,
            is_lost: false,
            ending: None,
            unique: 0,
            is_interactive: false,
            energy: None,
            pam_session: None,
            x11: None,
            ended_mpi_steps: VecDeque::new(),
        }
    }

    pub fn remove_step(&mut self, id: StepId) {
        const KEPT: usize = 64;
        let mpi_name = |step: Step| Some((step.srun?.socket?.mpi_job?, step.number));
        self.ended_mpi_steps.extend(self.steps.remove(&id).and_then(mpi_name));
        self.ended_mpi_steps.drain(..self.ended_mpi_steps.len().saturating_sub(KEPT));
    }

    /// `step` is `NONE` for the whole job.
    pub fn name(&self, job: u32, step: u32) -> StepName {
        StepName { unique: self.unique, ..StepName::new(job, step) }
    }

    /// The node's id for a step whose end has not been reported to slurmctld yet.
    pub fn find(&self, number: u32) -> Option<StepId> {
        step_id(number).filter(|id| self.steps.get(id).is_some_and(|step| step.number == number))
    }
}

impl Record {
    pub fn set_parent(&mut self, step: u32, parent: Option<String>) {
        const KEPT: usize = 256;
        // An earlier attempt may have had other nodes.
        self.parents.remove(&step);
        self.parents.extend(parent.map(|name| (step, name)));
        if self.parents.len() > KEPT {
            self.parents.pop_first();
        }
    }

    pub fn parent_for(&self, step: u32) -> Option<String> {
        self.parents.get(&step).cloned()
    }

    pub fn ensure_not_revoked(&self, created: i64) -> Result<(), Refusal> {
        if self.revoked_at.is_some_and(|at| created <= at) {
            return Err(Refusal::new(
                code::REVOKED,
                "the job has been ended since its credential was made",
            ));
        }
        Ok(())
    }

    pub fn spend(
        &mut self,
        step: u32,
        created: i64,
        now: i64,
        lifetime: Span,
    ) -> Result<(), Refusal> {
        let has_expired =
            |created: i64| now > created.saturating_add_unsigned(lifetime.0.as_secs());
        if has_expired(created) {
            return Err(Refusal::new(
                code::EXPIRED,
                format!("the credential is older than {lifetime}"),
            ));
        }
        self.spent.retain(|(_, created)| !has_expired(*created));
        if self.spent.insert((step, created)) {
            Ok(())
        } else {
            Err(Refusal::new(code::REPLAYED, "the credential has been used before"))
        }
    }

    /// The Unix time after which every used or revoked credential has expired.
    pub fn needed_until(&self, lifetime: Span) -> i64 {
        let latest = self.spent.iter().map(|(_, created)| *created).chain(self.revoked_at).max();
        latest.map_or(0, |latest| latest.saturating_add_unsigned(lifetime.0.as_secs()))
    }

    pub fn state_entry(&self, job: u32) -> node::Result<StateEntry> {
        state_entry(
            format!("slurm/{job}"),
            Some(self).filter(|record| {
                record.run.is_some() || record.revoked_at.is_some() || !record.spent.is_empty()
            }),
        )
    }
}

/// The journal entry for a step's tasks. It is separate from the record, since it is large and never changes.
pub fn task_set_entry(
    job: u32,
    step: StepId,
    task_set: Option<&TaskSet>,
) -> node::Result<StateEntry> {
    state_entry(format!("slurm/{job}/{step}"), task_set)
}

pub fn drain_entry(drain: Option<&ReportedDrain>) -> node::Result<StateEntry> {
    state_entry(DRAIN_KEY.to_owned(), drain)
}

pub fn gres_order_entry(order: GresOrder) -> node::Result<StateEntry> {
    state_entry(GRES_ORDER_KEY.to_owned(), Some(&order))
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    body: T,
}

fn state_entry<T: Serialize>(key: String, body: Option<&T>) -> node::Result<StateEntry> {
    let text =
        body.map(|body| serde_json::to_string(&Versioned { version: VERSION, body })).transpose();
    Ok((key, text.map_err(node::Error::unavailable("encode a record"))?))
}

fn parse<T: DeserializeOwned>(key: &str, text: &str) -> anyhow::Result<T> {
    let read = || {
        let Versioned { version, body } =
            serde_json::from_str::<Versioned<serde_json::Value>>(text)?;
        ensure!(version == VERSION, "it has version {version}, from a later release");
        Ok(serde_json::from_value(body)?)
    };
    read().with_context(|| format!("the journal's controller state {key}"))
}

#[derive(Default)]
pub struct Entry {
    pub record: Record,
    /// The steps that may not have been sent to the supervisor yet.
    pub task_sets: BTreeMap<StepId, TaskSet>,
    /// Reply channels for the sruns whose launch requests are still unanswered.
    pub launch_replies: BTreeMap<StepId, oneshot::Sender<Result<(), Refusal>>>,
    /// The steps whose end has been reported to srun.
    pub told: BTreeSet<StepId>,
    /// `Request::is_answered` of the batch launch. A restart loses it.
    pub is_batch_answered: Option<watch::Receiver<bool>>,
}

#[derive(Default)]
pub struct Stored {
    pub jobs: BTreeMap<u32, Entry>,
    pub reported_drain: Option<ReportedDrain>,
    pub gres_order: Option<GresOrder>,
}

impl Stored {
    pub fn read(controller_state: BTreeMap<String, String>) -> anyhow::Result<Self> {
        let mut stored = Self::default();
        for (key, text) in &controller_state {
            match key.split('/').collect::<Vec<_>>()[..] {
                _ if key == DRAIN_KEY => stored.reported_drain = Some(parse(key, text)?),
                _ if key == GRES_ORDER_KEY => stored.gres_order = Some(parse(key, text)?),
                ["slurm", job] => {
                    stored.jobs.entry(job.parse()?).or_default().record = parse(key, text)?
                }
                ["slurm", job, step] => {
                    stored
                        .jobs
                        .entry(job.parse()?)
                        .or_default()
                        .task_sets
                        .insert(step.parse()?, parse(key, text)?);
                }
                _ => {}
            }
        }
        Ok(stored)
    }
}

pub struct Slot {
    pub job: u32,
    /// Held across a write to the journal, and never while talking to another host.
    pub entry: tokio::sync::Mutex<Entry>,
    pub wake: Notify,
}

impl Slot {
    fn new(job: u32, entry: Entry) -> Arc<Self> {
        Arc::new(Self { job, entry: entry.into(), wake: Notify::new() })
    }
}

pub struct JobTable {
    slots: Mutex<BTreeMap<u32, Arc<Slot>>>,
    /// Slots that have no reconcile task yet.
    unwatched: Mutex<Vec<Arc<Slot>>>,
    pub grew: Notify,
}

impl JobTable {
    pub fn new(jobs: BTreeMap<u32, Entry>) -> Self {
        let slots: BTreeMap<_, _> =
            jobs.into_iter().map(|(job, entry)| (job, Slot::new(job, entry))).collect();
        Self {
            unwatched: Mutex::new(slots.values().cloned().collect()),
            slots: Mutex::new(slots),
            grew: Notify::new(),
        }
    }

    pub fn find(&self, job: u32) -> Option<Arc<Slot>> {
        lock(&self.slots).get(&job).cloned()
    }

    pub fn find_or_add(&self, job: u32) -> Arc<Slot> {
        let add = || {
            let slot = Slot::new(job, Entry::default());
            lock(&self.unwatched).push(slot.clone());
            self.grew.notify_one();
            slot
        };
        lock(&self.slots).entry(job).or_insert_with(add).clone()
    }

    pub fn all(&self) -> Vec<Arc<Slot>> {
        lock(&self.slots).values().cloned().collect()
    }

    pub fn take_unwatched(&self) -> Vec<Arc<Slot>> {
        std::mem::take(&mut lock(&self.unwatched))
    }

    /// Returns false, and keeps the slot, if anyone but the caller still holds a reference to it.
    pub fn remove(&self, slot: &Arc<Slot>) -> bool {
        let mut slots = lock(&self.slots);
        Arc::strong_count(slot) == 2 && slots.remove(&slot.job).is_some()
    }

    /// The steps to list in a registration. An ended step is listed until its end has been reported to slurmctld.
    pub async fn live_steps(&self) -> Vec<StepName> {
        let mut live = Vec::new();
        for slot in self.all() {
            let entry = slot.entry.lock().await;
            let Some(run) = entry.record.run.as_ref().filter(|run| !run.is_lost) else { continue };
            let whole_job = (run.steps.is_empty() && run.ending.is_none()).then_some(NONE);
            let numbers = run.steps.values().map(|step| step.number).chain(whole_job);
            live.extend(numbers.map(|number| run.name(slot.job, number)));
        }
        live
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_version_1() {
        let journal = rusqlite::Connection::open_in_memory().unwrap();
        journal.execute_batch(include_str!("../../../tests/formats/journal-5.sql")).unwrap();
        let mut query = journal.prepare("SELECT key, body FROM memos").unwrap();
        let controller_state = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
        let stored = Stored::read(controller_state.map(Result::unwrap).collect()).unwrap();
        assert_eq!(stored.reported_drain.unwrap().reason, "jobfence: fan swap");
        let Entry { record, task_sets, .. } = &stored.jobs[&9];
        assert_eq!(
            (record.spent.len(), record.run.as_ref().unwrap().find(1)),
            (2, Some(StepId(2)))
        );
        let io_config =
            super::super::relay::IoConfig::deserialize(&task_sets[&StepId(2)].relay).unwrap();
        assert_eq!(io_config.files().0.last(), Some(&"/home/alice/out.1".into()));
    }

    #[test]
    fn a_credential_is_good_once_in_its_time_and_before_the_end() {
        let (mut record, lifetime) = (Record::default(), Span::seconds(120));
        let mut spend = |step, created, now| {
            record.spend(step, created, now, lifetime).err().map(|refusal| refusal.code)
        };
        assert_eq!(
            [spend(0, 100, 220), spend(0, 100, 220), spend(1, 100, 220), spend(2, 100, 221)],
            [None, Some(code::REPLAYED), None, Some(code::EXPIRED)]
        );
        record.revoked_at = Some(150);
        assert!(record.ensure_not_revoked(150).is_err() && record.ensure_not_revoked(151).is_ok());
        assert_eq!(record.needed_until(lifetime), 270);
    }
}
