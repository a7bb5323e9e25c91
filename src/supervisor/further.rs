//! Further steps that clients ask for, and the job's CPUs and GPUs that they take for themselves.

use anyhow::ensure;

use super::life::Job;
use super::step::{Part, Step};
use crate::job::{Bytes, CpuSet, Ranks, StepId, StepSpec};
use crate::launch::{Channel, Command, Redirects, Terminal, ToClient};

const MOST_STEPS_AT_ONCE: usize = 64;
/// A script may start an `srun` for each of many inputs at once, and let them wait.
const MOST_SRUNS_AT_ONCE: usize = 512;
const MOST_WAITING: usize = 4096;
/// We keep them outside the job's limit.
const MOST_WEIGHT: Bytes = Bytes::mib(128);

pub struct Wish {
    spec: StepSpec,
    terminal: Option<Terminal>,
    client: Channel,
    weight: usize,
}

impl Job {
    pub fn check_is_open(&self) -> anyhow::Result<()> {
        ensure!(!self.is_ending(), "the job is ending");
        ensure!(self.main.is_launched, "the job is still starting");
        ensure!(!self.clock.is_paused(), "the job is suspended");
        Ok(())
    }

    /// The client is told of any refusal.
    pub fn take_wish(&mut self, spec: StepSpec, terminal: Option<Terminal>, client: Channel) {
        let weight = serde_json::to_vec(&spec).map_or(0, |text| text.len());
        let wish = Wish { spec, terminal, client, weight };
        match self.check_wish(&wish) {
            Ok(()) => self.wishes.push(wish),
            Err(reason) => {
                wish.client.offer(&ToClient::Refused { reason: reason.to_string() });
            }
        }
        self.grant_wishes();
    }

    fn further_steps(&self) -> usize {
        self.others.iter().filter(|step| step.role.is_none()).count()
    }

    fn check_wish(&self, wish: &Wish) -> anyhow::Result<()> {
        self.check_is_open()?;
        ensure!(self.is_furnished, "the job has not started a step on this node");
        let Some(ranks) = &wish.spec.ranks else {
            let most = MOST_STEPS_AT_ONCE;
            ensure!(self.further_steps() < most, "the job already has {most} further steps");
            return Ok(());
        };
        let (cpus, gpus) = (self.own_cpus().map(|cpus| cpus.count()), self.own_gpus().len());
        if let Some((asked, has)) = ranks.cpus().zip(cpus) {
            ensure!(
                asked <= has,
                "More processors requested than permitted: {asked}, and the job has {has}"
            );
        }
        let asked = ranks.gpus.unwrap_or_default();
        ensure!(asked as usize <= gpus, "the step asks for {asked} GPUs, and the job has {gpus}");
        let weight: usize = self.wishes.iter().chain([wish]).map(|wish| wish.weight).sum();
        ensure!(
            self.wishes.len() < MOST_WAITING && weight as u64 <= MOST_WEIGHT.0,
            "a job may have {MOST_WAITING} steps waiting, with {MOST_WEIGHT} of environments"
        );
        Ok(())
    }

    /// `None` for a job with a quota, whose CPUs change.
    fn own_cpus(&self) -> Option<&CpuSet> {
        self.report.allocation.as_ref().filter(|got| got.exclusive).map(|got| &got.cpus)
    }

    fn own_gpus(&self) -> Vec<&String> {
        let plan = &self.fence.plan;
        let cards = plan.gpus.iter().map(|gpu| &gpu.uuid).filter(|_| plan.slices.is_empty());
        plan.slices.iter().map(|slice| &slice.uuid).chain(cards).collect()
    }

    /// `None` while other steps have what it needs.
    fn find_part(&self, ranks: &Ranks) -> Option<Part> {
        let rivals = || {
            self.others.iter().map(|step| &step.part).filter(|it| !it.overlaps && !ranks.overlap)
        };
        let mut part = Part { overlaps: ranks.overlap, ..Part::default() };
        if let Some((count, all)) = ranks.cpus().zip(self.own_cpus()) {
            let taken: CpuSet =
                rivals().flat_map(|part| &part.cpus).flat_map(CpuSet::iter).collect();
            let free: CpuSet = all.without(&taken).iter().take(count as usize).collect();
            part.cpus = Some((free.count() == count).then_some(free)?);
        }
        if let Some(count) = ranks.gpus.map(|count| count as usize) {
            let is_free = |uuid: &&String| {
                !rivals().flat_map(|part| &part.gpus).any(|own| own.contains(uuid))
            };
            let free: Vec<String> =
                self.own_gpus().into_iter().filter(is_free).take(count).cloned().collect();
            part.gpus = Some((free.len() == count).then_some(free)?);
        }
        Some(part).filter(|_| self.further_steps() < MOST_SRUNS_AT_ONCE)
    }

    /// Starts those that have room, in the order in which they came.
    pub fn grant_wishes(&mut self) {
        if self.check_is_open().is_err() {
            return;
        }
        for wish in std::mem::take(&mut self.wishes) {
            match wish
                .spec
                .ranks
                .as_ref()
                .map_or(Some(Part::default()), |ranks| self.find_part(ranks))
            {
                Some(part) => self.add_step(wish, part),
                None => self.wishes.push(wish),
            }
        }
    }

    fn add_step(&mut self, Wish { spec, terminal, client, .. }: Wish, part: Part) {
        let id = self.next_step;
        self.next_step = StepId(id.0.saturating_add(1));
        let mut step = Step::unstarted(id, spec.display_name(), Some(client));
        step.part = part;
        let main = self.run.command.clone();
        let describes_job = |name: &str| name.starts_with("SLURM") || name == "JOBFENCE_SOCKET";
        let inherited =
            main.env.into_iter().filter(|(name, _)| !spec.replaces_env || describes_job(name));
        let command = Command {
            argv: spec.command,
            script: None,
            env: inherited.chain(spec.env).collect(),
            chdir: spec.chdir.unwrap_or(main.chdir),
            umask: spec.umask.unwrap_or(main.umask),
            rlimits: main.rlimits.into_iter().chain(spec.rlimits).collect(),
            redirects: Redirects::default(),
            logs_in: main.logs_in && !spec.replaces_env,
            follows_slurm: spec.ranks.is_some() || self.report.requested.assigned,
            ranks: spec.ranks,
            ..main
        };
        self.start_step(Some(step), command.into(), terminal);
    }
}
