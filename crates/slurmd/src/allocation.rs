//! Extracts this node's allocation from a job credential, the only source of a job's identity and limits.

use std::os::unix::ffi::OsStrExt;

use super::gres::SHARED;
use super::refusal::Refusal;
use super::view::View;
use jobfence_node::Fraction;
use jobfence_slurm_proto::hostlist;
use jobfence_slurm_proto::wire::numbers::{code, step};
use jobfence_slurm_proto::wire::{Grant, GresRecord, JobCredential, Text};
use jobfence_types::{CpuSet, OsText};

pub fn os_text(text: &Text) -> OsText {
    std::ffi::OsStr::from_bytes(text.bytes()).into()
}

/// `None` if the string is absent or empty.
pub fn given(text: &Text) -> Option<OsText> {
    (!text.is_empty()).then(|| os_text(text))
}

/// The resources of a job, or of one step, on this node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeResources {
    pub cpus: CpuSet,
    /// In Slurm's numbering.
    pub cores: CpuSet,
    /// The number of CPUs by Slurm's count.
    pub cpu_count: u32,
    /// 0 means no limit.
    pub memory_mib: u64,
    /// Indices into the GPU list that the node registered.
    pub gpus: Vec<usize>,
    /// A GPU share: its kind as an index into `SHARED`, and its number of units.
    pub share: Option<(usize, u64)>,
}

pub struct Allocation {
    pub position: usize,
    pub job: NodeResources,
    pub step: NodeResources,
}

fn place_in(list: &Text, view: &View) -> Result<usize, Refusal> {
    let place = hostlist::position(&list.lossy(), &view.site.name).map_err(Refusal::malformed)?;
    place.ok_or_else(|| {
        Refusal::new(code::BAD_CREDENTIAL, format!("the credential is not for {}", view.site.name))
    })
}

impl Allocation {
    pub fn of(job_credential: &JobCredential, view: &View) -> Result<Self, Refusal> {
        let position = place_in(&job_credential.job_nodes, view)?;
        let cores = |bitmap| {
            job_credential.cores_at(position, bitmap).filter(|(_, cores)| !cores.is_empty())
        };
        let job_cores = cores(&job_credential.job_cores).ok_or_else(|| {
            Refusal::new(code::BAD_CREDENTIAL, "the credential grants no core here")
        })?;
        let job_cpu_count = job_credential.cpus.each().nth(position).map_or(1, u32::from);
        let on = |(width, cores): &(usize, Vec<usize>)| NodeResources {
            cpus: view.topology.cpus_of(*width, cores),
            cores: cores.iter().filter_map(|core| (*core).try_into().ok()).collect(),
            cpu_count: u32::try_from(job_cpu_count as usize * cores.len() / job_cores.1.len())
                .unwrap_or(1)
                .max(1),
            ..NodeResources::default()
        };
        let memory_place = if job_credential.step.step == step::BATCH { 0 } else { position };
        let mut job = NodeResources {
            memory_mib: job_credential.job_memory.each().nth(memory_place).unwrap_or(0),
            ..on(&job_cores)
        };
        job.take_gres(position, |id| job_credential.job_grants(id).collect());
        if [step::BATCH, step::EXTERN, step::INTERACTIVE].contains(&job_credential.step.step) {
            return Ok(Self { position, step: job.clone(), job });
        }
        let memory = job_credential
            .step_memory
            .each()
            .nth(place_in(&job_credential.step_nodes, view)?)
            .filter(|mib| *mib > 0);
        let mut step = NodeResources {
            memory_mib: memory.unwrap_or(job.memory_mib),
            ..on(cores(&job_credential.step_cores).as_ref().unwrap_or(&job_cores))
        };
        step.take_gres(position, |id| job_credential.step_grants(id).collect());
        Ok(Self { position, job, step })
    }
}

impl NodeResources {
    fn take_gres<'a>(&mut self, position: usize, grants: impl Fn(u32) -> Vec<&'a Grant>) {
        // The credential has a separate grant for each GPU model.
        let devices = |name| {
            grants(GresRecord::id_of(name))
                .into_iter()
                .flat_map(|grant| grant.on(position))
                .collect::<Vec<_>>()
        };
        self.gpus = devices("gpu").into_iter().map(|(index, _)| index).collect();
        for (kind, name) in SHARED.into_iter().enumerate() {
            for (index, units) in devices(name) {
                self.gpus.push(index);
                self.share = Some((kind, units));
            }
        }
        self.gpus.sort_unstable();
        self.gpus.dedup();
    }

    pub fn fraction(&self, view: &View) -> Option<Fraction> {
        let (kind, units) = self.share?;
        let count = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
        let of = view.gres.gpus.get(*self.gpus.first()?)?.units[kind].max(units).max(1);
        let thread_percent =
            if SHARED[kind] == "mps" { count(units.saturating_mul(100) / of).max(1) } else { 100 };
        Some(Fraction { parts: count(units), of: count(of), thread_percent })
    }
}

impl View {
    /// Maps GPU indices to UUIDs. A missing GPU gets a placeholder, so that the job waits for it and then fails.
    pub fn uuids(&self, gpus: &[usize]) -> Vec<String> {
        let uuid = |index: &usize| {
            self.gres
                .gpus
                .get(*index)
                .map_or_else(|| format!("Slurm's GPU {index}"), |gpu| gpu.device.uuid().to_owned())
        };
        gpus.iter().map(uuid).collect()
    }
}
