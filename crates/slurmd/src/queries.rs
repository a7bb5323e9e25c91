//! Answers questions about the node and its jobs: `sstat`, `scontrol show slurmd` and `pidinfo`, and memory use.

use std::sync::atomic::Ordering;

use super::accounting;
use super::agent::Agent;
use super::link::Reply;
use super::refusal::Refusal;
use super::registration;
use super::requests::Request;
use jobfence_slurm_proto::wire::numbers::{NONE, code, kind, step};
use jobfence_slurm_proto::wire::{
    DaemonStatus, JobName, JobOfPid, MemoryUse, Pids, Statistics, StepName, Text, Version,
};
use jobfence_types::{JobId, StepId, TasksReport};

impl Agent {
    async fn measure(&self, job: u32, id: StepId) -> Option<TasksReport> {
        self.node.measure(JobId(job.into()), id).await.ok()?.step(id)?.tasks.clone()
    }

    pub async fn statistics(&self, request: &Request) -> Result<Reply, Refusal> {
        let name: StepName = request.read()?;
        let unknown = Ok(Reply::code(code::UNKNOWN_JOB));
        let Some(run) = self.run_of(name.job).await else { return unknown };
        request.ensure_from(run.uid)?;
        let (tasks, step) = match run.find(name.step) {
            Some(id) => (self.measure(name.job, id).await, run.steps.get(&id)),
            None if name.step == step::EXTERN && run.owes_extern_step => {
                (Some(accounting::logins(&self.node.report(JobId(name.job.into())).await?)), None)
            }
            None => (None, None),
        };
        let Some(tasks) = tasks else { return unknown };
        let pids = Pids {
            node: (&self.settings.site().name).into(),
            pids: tasks.pids.iter().map(|pid| pid.cast_unsigned()).collect(),
        };
        if request.header.kind == kind::PIDS {
            return Ok(request.reply(kind::PIDS_REPLY, &pids));
        }
        let accounting = Some(self.accounting(&tasks, &run, step));
        Ok(request.reply(
            kind::STATISTICS_REPLY,
            &Statistics { code: code::OK, task_count: tasks.count, accounting, pids },
        ))
    }

    pub async fn job_of_pid(&self, request: &Request) -> Result<Reply, Refusal> {
        let pid = request.read::<u32>()?.cast_signed();
        let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
        let find = async || {
            let path = cgroups.lines().find_map(|line| line.strip_prefix("0::"))?;
            let (job, step) = path.rsplit_once("/job_")?.1.split_once("/work/step_")?;
            let (job, step) = (job.parse().ok()?, step.split('/').next()?);
            let run = self.run_of(job).await?;
            let number = if step == "extern" {
                step::EXTERN
            } else {
                run.steps.get(&step.parse().ok()?)?.number
            };
            Some(JobOfPid { job: JobName(run.name(job, number)), code: code::OK })
        };
        Ok(find().await.map_or(Reply::code(code::UNKNOWN_JOB), |found| {
            request.reply(kind::JOB_OF_PID_REPLY, &found)
        }))
    }

    /// Gives the most that the job has held, so that a limit that is derived from it has room for that again.
    pub async fn memory_use(&self, request: &Request) -> Result<Reply, Refusal> {
        let job: StepName = request.read()?;
        if self.run_of(job.job).await.is_none() {
            return Ok(Reply::code(code::UNKNOWN_JOB));
        }
        let held =
            self.node.report(JobId(job.job.into())).await?.usage.held_peak().unwrap_or_default();
        Ok(request.reply(
            kind::MEMORY_USE_REPLY,
            &MemoryUse { job, mib: held.0.div_ceil(1 << 20).max(1) },
        ))
    }

    pub async fn daemon_status(&self, request: &Request) -> Result<Reply, Refusal> {
        let view = self.settings.view();
        let (site, shape) = (&view.site, view.topology.shape());
        let describe = |name: &StepName| match name.step {
            NONE | step::BATCH => name.job.to_string(),
            step::INTERACTIVE => format!("{}.interactive", name.job),
            number => format!("{}.{number}", name.job),
        };
        let steps = Vec::from_iter(self.jobs.live_steps().await.iter().map(describe)).join(", ");
        let status = DaemonStatus {
            started: self.registrar.daemon_started.as_second(),
            last_request: self.registrar.last_request.load(Ordering::Relaxed),
            // Slurm's `info` and `debug`.
            log_level: if tracing::enabled!(tracing::Level::DEBUG) { 5 } else { 3 },
            cpus: shape.cpus,
            boards: shape.boards,
            sockets: shape.sockets,
            cores_per_socket: shape.cores_per_socket,
            threads_per_core: shape.threads_per_core,
            memory_mib: self.real_memory_mib().await?,
            disk_mib: site.real_disk_mib,
            pid: std::process::id(),
            node: (&site.name).into(),
            log_file: site
                .log_file()
                .map(|path| path.as_os_str().as_encoded_bytes().into())
                .unwrap_or_default(),
            steps: Text::from(if steps.is_empty() { "NONE" } else { &steps }),
            release: registration::release(self.controllers.version().unwrap_or(Version::NEWEST))
                .into(),
        };
        Ok(request.reply(kind::DAEMON_STATUS_REPLY, &status))
    }
}
