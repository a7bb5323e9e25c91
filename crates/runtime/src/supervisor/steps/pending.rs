//! Queues the additional steps that clients request, and allocates the job's CPUs and GPUs to them.

use anyhow::ensure;

use super::step::{Step, StepLimits};
use super::{MAX_CONCURRENT_TASKS, Steps, ranks};
use crate::launch::{Command, Redirects, Terminal, ToClient};
use crate::supervisor::context::Context;
use jobfence_sys::Channel;
use jobfence_types::{Bytes, CpuSet, Ranks, StepId, StepSpec};

const MAX_CONCURRENT_STEPS: usize = 64;
/// A script may start an `srun` for each of many inputs at once, and let them wait.
const MAX_CONCURRENT_SRUNS: usize = 512;
const MAX_WAITING: usize = 4096;
/// Limit on the total size of the waiting steps' specs, which we hold outside the job's memory limit.
const MAX_REQUEST_BYTES: Bytes = Bytes::mib(128);

struct PendingStep {
    spec: StepSpec,
    terminal: Option<Terminal>,
    client: Channel,
    weight: usize,
}

/// The steps that are waiting for free CPUs or GPUs of the job.
pub struct PendingSteps {
    queue: Vec<PendingStep>,
    next_id: StepId,
}

impl PendingSteps {
    pub fn new(first_id: StepId) -> Self {
        Self { queue: Vec::new(), next_id: first_id }
    }

    pub fn clear(&mut self) {
        self.queue.clear();
    }

    /// Queues a step, or sends the client the reason for refusing it.
    pub fn push(
        &mut self,
        cx: &Context,
        steps: &Steps,
        spec: StepSpec,
        terminal: Option<Terminal>,
        client: Channel,
    ) {
        let weight = serde_json::to_vec(&spec).map_or(0, |text| text.len());
        let pending = PendingStep { spec, terminal, client, weight };
        match self.check(cx, steps, &pending) {
            Ok(()) => self.queue.push(pending),
            Err(reason) => {
                pending.client.offer(&ToClient::Refused { reason: reason.to_string() });
            }
        }
    }

    fn check(&self, cx: &Context, steps: &Steps, pending: &PendingStep) -> anyhow::Result<()> {
        steps.check_is_open(cx)?;
        ensure!(cx.is_set_up, "the job has not started a step on this node");
        let Some(ranks) = &pending.spec.ranks else {
            let most = MAX_CONCURRENT_STEPS;
            ensure!(client_step_count(steps) < most, "the job already has {most} further steps");
            return Ok(());
        };
        let (cpus, gpus) = (own_cpus(cx).map(|cpus| cpus.count()), own_gpus(cx).len());
        if let Some((asked, has)) = ranks.cpus().zip(cpus) {
            ensure!(
                asked <= has,
                "More processors requested than permitted: {asked}, and the job has {has}"
            );
        }
        let asked = ranks.gpus.unwrap_or_default();
        ensure!(asked as usize <= gpus, "the step asks for {asked} GPUs, and the job has {gpus}");
        let weight: usize = self.queue.iter().chain([pending]).map(|pending| pending.weight).sum();
        ensure!(
            self.queue.len() < MAX_WAITING && weight as u64 <= MAX_REQUEST_BYTES.0,
            "a job may have {MAX_WAITING} steps waiting, with {MAX_REQUEST_BYTES} of environments"
        );
        Ok(())
    }

    /// Starts the pending steps whose resources are free, in order of arrival.
    pub fn start_those_that_fit(&mut self, cx: &mut Context, steps: &mut Steps) {
        if steps.check_is_open(cx).is_err() {
            return;
        }
        for pending in std::mem::take(&mut self.queue) {
            match pending
                .spec
                .ranks
                .as_ref()
                .map_or(Some(StepLimits::default()), |ranks| pick_cpus_and_gpus(cx, steps, ranks))
            {
                Some(part) => self.start(cx, steps, pending, part),
                None => self.queue.push(pending),
            }
        }
    }

    fn start(
        &mut self,
        cx: &mut Context,
        steps: &mut Steps,
        PendingStep { spec, terminal, client, .. }: PendingStep,
        part: StepLimits,
    ) {
        let id = self.next_id;
        self.next_id = StepId(id.0.saturating_add(1));
        // A limit that is not below the job's could never be the one that is hit.
        // In whole MiB, so that the kernel's rounding to pages changes nothing.
        let memory = spec
            .mem
            .map(|own| Bytes::mib(own.0.div_ceil(1 << 20)))
            .filter(|own| own.0 > 0 && *own < cx.report.requested.memory_bytes);
        let limits = StepLimits { memory, time: spec.time.and_then(|limit| limit.0), ..part };
        let mut step = Step::new(id, spec.display_name(), limits, Some(client));
        let main = cx.run.command.clone();
        let describes_job = |name: &str| {
            ["SLURM", "JOBFENCE_SOCKET", "JOBFENCE_PORT"]
                .iter()
                .any(|start| name.starts_with(start))
        };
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
            is_lenient: spec.ranks.is_some() || steps.main().is_none(),
            ..main
        };
        ranks::launch(cx, &mut step, command, spec.container, spec.ranks.as_ref(), terminal);
        steps.live.push(step);
    }
}

fn client_step_count(steps: &Steps) -> usize {
    // A controller's steps, whose relays lie outside the job's limits, have a limit of their own.
    steps.further().filter(|step| step.relay.as_ref().is_none_or(|it| it.is_inside_job)).count()
}

/// The job's exclusive CPUs. `None` for a job with a CPU quota, whose CPUs change.
fn own_cpus(cx: &Context) -> Option<&CpuSet> {
    cx.report.allocation.as_ref().filter(|got| got.exclusive).map(|got| &got.cpus)
}

fn own_gpus(cx: &Context) -> Vec<&String> {
    let plan = &cx.fence.plan;
    let cards = plan.gpus.iter().map(|gpu| &gpu.uuid).filter(|_| plan.slices.is_empty());
    plan.slices.iter().map(|slice| &slice.uuid).chain(cards).collect()
}

/// Picks CPUs and GPUs for a step. `None` while other steps are using what it needs.
fn pick_cpus_and_gpus(cx: &Context, steps: &Steps, ranks: &Ranks) -> Option<StepLimits> {
    let rivals =
        || steps.further().map(|step| &step.limits).filter(|it| !it.overlaps && !ranks.overlap);
    let mut part = StepLimits { overlaps: ranks.overlap, ..StepLimits::default() };
    if let Some((count, all)) = ranks.cpus().zip(own_cpus(cx)) {
        let taken: CpuSet = rivals().flat_map(|part| &part.cpus).flat_map(CpuSet::iter).collect();
        let free: CpuSet = all.without(&taken).iter().take(count as usize).collect();
        part.cpus = Some((free.count() == count).then_some(free)?);
    }
    if let Some(count) = ranks.gpus.map(|count| count as usize) {
        let is_free =
            |uuid: &&String| !rivals().flat_map(|part| &part.gpus).any(|own| own.contains(uuid));
        let free: Vec<String> =
            own_gpus(cx).into_iter().filter(is_free).take(count).cloned().collect();
        part.gpus = Some((free.len() == count).then_some(free)?);
    }
    let tasks = steps.further().map(|step| step.tasks.len()).sum::<usize>() + ranks.count as usize;
    (client_step_count(steps) < MAX_CONCURRENT_SRUNS && tasks <= MAX_CONCURRENT_TASKS)
        .then_some(part)
}
