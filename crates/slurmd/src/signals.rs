//! Handles requests about an existing job: signals, messages, suspension, memory and termination.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;

use super::agent::{Agent, POLL_INTERVAL};
use super::link::Reply;
use super::progress::MAX_RETRY;
use super::records::{Ending, Record};
use super::refusal::Refusal;
use super::requests::Request;
use jobfence_node as node;
use jobfence_slurm_proto::wire::numbers::{NONE, code, job_state, kind, signal, step};
use jobfence_slurm_proto::wire::{
    EndJob, MemoryChange, MemoryChanged, Notify, SignalStep, StepName, Suspend,
};
use jobfence_types::{Bytes, Cause, JobId, Reach, Signal, StepId, Uid, printable};

/// The cancellation line for a job's stderr. It uses Slurm's wording, since tools search for it.
pub fn cancel_notice(node: &str, job: u32, number: u32, rest: &str) -> String {
    let what =
        if number == step::BATCH { format!("JOB {job}") } else { format!("STEP {job}.{number}") };
    format!("jobfence: error: *** {what} ON {node} {rest} ***\n")
}

fn cancelled_now(due_to: &str) -> String {
    format!("CANCELLED AT {}{due_to}", jiff::ZonedDateTime::now().strftime("%FT%T"))
}

fn ending_of(message_kind: u16, state: u32) -> Ending {
    let (cause, reason, due_to) = match (message_kind, state & 0xff) {
        (kind::ABORT, _) => (Some(Cause::Cancel), "Slurm no longer has the job on this node", ""),
        (kind::TIME_LIMIT, _) | (_, job_state::TIMEOUT) => {
            (Some(Cause::TimeLimit), "the job reached its time limit", " DUE TO TIME LIMIT")
        }
        (kind::PREEMPT, _) | (_, job_state::PREEMPTED) => {
            (Some(Cause::Preemption), "Slurm preempted the job", " DUE TO PREEMPTION")
        }
        (_, job_state::REQUEUED) => {
            (Some(Cause::Cancel), "Slurm requeued the job", " DUE TO JOB REQUEUE")
        }
        (_, job_state::NODE_FAIL) => (
            Some(Cause::NodeFault),
            "Slurm ended the job, since one of its nodes failed",
            " DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS",
        ),
        (_, job_state::COMPLETED | job_state::FAILED | job_state::OUT_OF_MEMORY) => {
            (None, "the step was ended with its job", "")
        }
        _ => (Some(Cause::Cancel), "the job was cancelled in Slurm", ""),
    };
    Ending {
        cause,
        reason: reason.to_owned(),
        notice: Some(cancelled_now(due_to)),
        is_abort: message_kind == kind::ABORT,
    }
}

impl Agent {
    /// Ends a job or step. Even an unknown job's credentials are revoked, since its end can arrive before its launch.
    pub async fn end_job(
        &self,
        message_kind: u16,
        message: EndJob,
        by: Uid,
    ) -> Result<u32, Refusal> {
        let (job, ending) = (message.step.job, ending_of(message_kind, message.state));
        if ending.cause.is_some() {
            self.log_request(by, job, &format!("end it: {}", ending.reason)).await;
        }
        // An abort names a step that the node has registered, and means its whole job.
        if message.step.step != NONE && message_kind != kind::ABORT {
            let Some(id) = self.run_of(job).await.and_then(|run| run.find(message.step.step))
            else {
                return Ok(code::OK);
            };
            let (cause, reason) =
                (ending.cause.unwrap_or(Cause::Cancel), ending.reason.replace("job", "step"));
            return self.end_step(&message.step, id, cause, reason, ending.notice, true).await;
        }
        let slot = self.jobs.find_or_add(job);
        let change = |record: &mut Record| {
            record.revoked_at =
                record.revoked_at.max(Some(message.sent.min(Timestamp::now().as_second() + 300)));
            let Some(run) = &mut record.run else { return code::NOTHING_TO_END };
            // The first request sets the reason. The last decides whether the end is reported to slurmctld.
            let is_abort = ending.is_abort;
            run.ending.get_or_insert(ending).is_abort = is_abort;
            code::OK
        };
        let result = self.change_record(&slot, change).await;
        self.end_transfers(job, result == code::OK).await;
        Ok(if message_kind == kind::ABORT { code::OK } else { result })
    }

    async fn end_step(
        &self,
        name: &StepName,
        id: StepId,
        cause: Cause,
        reason: String,
        notice: Option<String>,
        with_grace: bool,
    ) -> Result<u32, Refusal> {
        let job = JobId(name.job.into());
        let notice = notice
            .map(|rest| cancel_notice(&self.settings.site().name, name.job, name.step, &rest));
        self.run_on_step(
            name.job,
            id,
            self.node.end_tasks(job, id, cause, reason, notice, with_grace),
        )
        .await
    }

    /// Runs a request on a step once the supervisor has that step, and converts the result to Slurm's code.
    async fn run_on_step<T>(
        &self,
        job: u32,
        id: StepId,
        operation: impl Future<Output = node::Result<T>>,
    ) -> Result<u32, Refusal> {
        let Some(slot) = self.jobs.find(job) else { return Ok(code::UNKNOWN_JOB) };
        // Wait briefly: the supervisor may already be launching the step, with its reply still in flight.
        let deadline = Instant::now() + self.settings.site().message_timeout / 5;
        while slot.entry.lock().await.task_sets.contains_key(&id) {
            if Instant::now() >= deadline {
                return Ok(code::STILL_STARTING);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        match operation.await {
            Ok(_) => Ok(code::OK),
            Err(node::Error::Conflict(_))
                if !self.node.last_known(JobId(job.into())).await?.verdict.state.has_ended() =>
            {
                Ok(code::STILL_STARTING)
            }
            Err(node::Error::Conflict(_)) => Ok(code::UNKNOWN_JOB),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn signal(&self, request: &Request) -> Result<u32, Refusal> {
        let SignalStep { step: name, flags, signal: number } = request.read()?;
        let Some(run) = self.run_of(name.job).await else { return Ok(code::UNKNOWN_JOB) };
        request.ensure_from(run.uid)?;
        self.log_request(request.sender, name.job, &format!("send signal {number}")).await;
        let has = |flag| flags & flag != 0;
        let is_meant = |candidate: u32| match candidate {
            _ if !has(signal::TO_SHELL | signal::TO_STEPS | signal::TO_SHELLS_GROUP) => {
                candidate == name.step
            }
            step::BATCH => has(signal::TO_SHELL | signal::TO_SHELLS_GROUP),
            _ => has(signal::TO_STEPS),
        };
        let number = if request.header.kind == kind::KILL_STEP {
            signal::KILL_AFTER_FAILURE
        } else {
            number
        };
        let mut result = code::UNKNOWN_JOB;
        for (&id, step) in run.steps.iter().filter(|(_, step)| is_meant(step.number)) {
            let name = StepName::new(name.job, step.number);
            let reach = match step.number {
                step::BATCH if has(signal::TO_SHELLS_GROUP) => Reach::Group,
                step::BATCH => Reach::Main,
                _ => Reach::Step,
            };
            let kill = |with_grace| {
                self.end_step(
                    &name,
                    id,
                    Cause::Cancel,
                    "the step was cancelled in Slurm".to_owned(),
                    Some(cancelled_now("")),
                    with_grace,
                )
            };
            result = match number {
                signal::TERM_THEN_KILL => kill(true).await?,
                9 | signal::KILL_AFTER_FAILURE => kill(false).await?,
                _ if signal::NOTICES.contains(&number)
                    && number != signal::END_OF_DEBUGGER_START =>
                {
                    code::OK
                }
                _ => {
                    let signal = match number {
                        signal::END_OF_DEBUGGER_START => Signal::CONT,
                        _ => number.to_string().parse().map_err(Refusal::malformed)?,
                    };
                    self.run_on_step(
                        name.job,
                        id,
                        self.node.signal_tasks(JobId(name.job.into()), id, signal, reach),
                    )
                    .await?
                }
            };
        }
        Ok(result)
    }

    pub async fn notify(&self, request: &Request) -> Result<(), Refusal> {
        let Notify { step: name, text } = request.read()?;
        let Some(run) = self.run_of(name.job).await else { return Ok(()) };
        request.ensure_from(run.uid)?;
        let text: String = printable(&text.lossy()).chars().take(4096).collect();
        self.node.tell(JobId(name.job.into()), StepId::MAIN, format!("jobfence: {text}\n")).await?;
        Ok(())
    }

    pub async fn suspend(&self, message: Suspend, by: Uid) -> Result<(), Refusal> {
        let job = message.job.0.job;
        self.log_request(by, job, if message.resumes == 0 { "suspend" } else { "resume" }).await;
        let Some(slot) = self.jobs.find(job) else { return Ok(()) };
        let change = |record: &mut Record| {
            record.run.iter_mut().for_each(|run| run.to_suspend = Some(message.resumes == 0))
        };
        self.change_record(&slot, change).await;
        Ok(())
    }

    /// Lowers a job's memory limit. slurmctld frees the difference once every node has agreed.
    pub async fn change_memory(self: &Arc<Self>, message: MemoryChange, by: Uid) -> Reply {
        let (MemoryChange { job, mib, reports_to_slurmctld }, site) =
            (message, self.settings.site());
        self.log_request(by, job.job, &format!("lower its memory to {mib} MiB")).await;
        let id = JobId(job.job.into());
        let lowered = match site.memory_rules.ram(mib) {
            // A node that the job has not used yet gets the new limit with its first step.
            _ if self.run_of(job.job).await.is_none() => Ok(()),
            Some(limit) => self.lower_memory(id, limit).await.map_err(|error| error.to_string()),
            None => Err("a limit cannot be lifted".to_owned()),
        };
        let code = lowered.map_or_else(
            |reason| {
                tracing::warn!(job = job.job, reason, "its memory limit stays");
                code::NO_MEMORY
            },
            |()| code::OK,
        );
        if reports_to_slurmctld == 0 {
            return Reply::code(code);
        }
        let (agent, node) = (self.clone(), (&site.name).into());
        let result = MemoryChanged { job, node, mib, is_for_all_nodes: 0, code };
        tokio::spawn(async move {
            while agent.tell(kind::MEMORY_CHANGED, &result).await.is_err()
                && agent.run_of(result.job.job).await.is_some()
            {
                tokio::time::sleep(MAX_RETRY).await;
            }
        });
        Reply::code(code::OK)
    }

    /// The node may have given the job less than Slurm did, and it then keeps that.
    async fn lower_memory(&self, id: JobId, limit: Bytes) -> node::Result<()> {
        let present = self.node.last_known(id).await?.requested.memory_bytes;
        self.node.lower_memory(id, limit.min(present)).await.map(drop)
    }
}
