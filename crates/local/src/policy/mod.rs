//! Runs the site's policy, a Lua script with CraneSched's interface, on each submission and each change.
//! Every call gets a new helper process.

mod describe;
mod helper;
mod lua;
mod protocol;
mod records;
mod rewrite;
mod surroundings;
mod transcript;
mod turns;
mod values;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};

pub use lua::main as run_as_role;
pub use protocol::ROLE;
pub use surroundings::{Capacity, Surroundings};
pub use transcript::{Severity, Transcript};
pub use turns::UserTurn;

use jobfence_node as node;
use jobfence_runtime::launch::Account;
use jobfence_types::{Invalid, JobChange, Report, Spec, Summary, Uid, config, printable};
use protocol::{Call, Ending, Fault, Script, Task};
use records::{Job, JobDesc};
use turns::Turns;

pub struct Policy {
    script: Script,
    turns: Arc<Turns>,
}

/// The context of one policy call: the job's owner, the caller, and the node's state.
pub struct CallContext<'a, Jobs> {
    pub owner: &'a Account,
    pub caller: Uid,
    pub surroundings: &'a Surroundings<'a>,
    /// The pending and running jobs. Awaited only if the script reads them.
    pub jobs: Jobs,
}

pub trait LiveJobs: Future<Output = anyhow::Result<Vec<Summary>>> {}
impl<T: Future<Output = anyhow::Result<Vec<Summary>>>> LiveJobs for T {}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("the site's policy rejects this")]
    Rejected { code: String },
    #[error("the site's policy failed, which its admin must fix: {0}")]
    Failed(String),
    #[error("the site's policy made this invalid: {0}")]
    MadeInvalid(Invalid),
    #[error("cannot consult the site's policy: {0:#}")]
    Unavailable(anyhow::Error),
}

pub struct Ruling<T> {
    pub verdict: Result<T, Refusal>,
    pub transcript: Transcript,
}

impl Policy {
    /// `None` if the site has no policy script.
    pub fn configured(config: &config::Policy) -> Option<Self> {
        let admin = Uid(nix::unistd::geteuid().as_raw());
        config.script.as_deref().map(|path| Self::new(path, Some(admin), config))
    }

    /// For testing a script that anyone may own. The site's limits apply, and debug lines are kept.
    pub fn on_trial(path: &Path, config: &config::Policy) -> std::io::Result<Self> {
        Ok(Self::new(&std::path::absolute(path)?, None, config))
    }

    fn new(path: &Path, admin: Option<Uid>, config: &config::Policy) -> Self {
        let script = Script {
            path: path.to_owned(),
            admin,
            timeout: config.timeout,
            memory: config.memory,
            keeps_debug_lines: admin.is_none(),
        };
        Self { script, turns: Arc::new(Turns::new()) }
    }

    /// Takes over the old policy's locks, so that requests in progress still count after a reload.
    pub fn with_locks_of(self, old: Option<&Self>) -> Self {
        Self { turns: old.map_or(self.turns, |old| old.turns.clone()), ..self }
    }

    /// Fails unless the script's file is trusted, loads, and has both entry points. Starts its own tokio
    /// runtime, so the caller must not be in one.
    pub fn check(&self) -> anyhow::Result<()> {
        let task = Task { script: self.script.clone(), call: None };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ran = runtime.block_on(helper::run(&task, async { Ok(Vec::new()) }));
        match ran.context("policy.script")?.0 {
            Ending::Failed(fault) => bail!("policy.script: {}", self.place(&fault)),
            _ => Ok(()),
        }
    }

    pub async fn turn_of(&self, caller: Uid) -> node::Result<UserTurn> {
        let turn = self.turns.of_user(caller).await;
        turn.map_err(node::Error::unavailable("consult the site's policy"))
    }

    /// Runs the submit hook. `spec` must be valid; the result is validated too, except against the node.
    pub async fn submit(
        &self,
        spec: Spec,
        occasion: CallContext<'_, impl LiveJobs>,
    ) -> Ruling<Spec> {
        let Surroundings { queue, node } = occasion.surroundings;
        let mut before = describe::job_desc(&spec, occasion.owner, node);
        // As in CraneSched. Otherwise a rule for the default partition would miss jobs that name no partition.
        if spec.partition.is_none() {
            before.partition_id = queue.default_partition().to_owned();
        }
        self.consult(before.clone(), None, occasion).await.and_then(|after| {
            let spec = rewrite::spec(spec, &before, &after, &node.name)?;
            spec.validate().map(|()| spec)
        })
    }

    pub async fn modify(
        &self,
        change: JobChange,
        job: &Report,
        occasion: CallContext<'_, impl LiveJobs>,
    ) -> Ruling<JobChange> {
        let node = &occasion.surroundings.node;
        let asked = rewrite::spec_of_change(&change, &job.queue);
        let job = describe::job_in_full(job, node);
        let before = describe::job_desc(&asked, occasion.owner, node);
        let before = JobDesc { r#type: job.r#type, ..before };
        self.consult(before.clone(), Some(job), occasion).await.and_then(|after| {
            let granted = rewrite::spec(asked.clone(), &before, &after, &node.name)?;
            rewrite::change(change, &asked, &granted)
        })
    }

    async fn consult(
        &self,
        job_desc: JobDesc,
        job: Option<Job>,
        occasion: CallContext<'_, impl LiveJobs>,
    ) -> Ruling<JobDesc> {
        let CallContext { caller, surroundings, jobs, .. } = occasion;
        let (partitions, qos_priorities) =
            (surroundings.partitions(), surroundings.qos_priorities());
        let call = Call { job_desc, job, partitions, qos_priorities, caller };
        let task = Task { script: self.script.clone(), call: Some(call) };
        let jobs = async {
            Ok(jobs.await?.iter().map(|job| describe::job(job, &surroundings.node)).collect())
        };
        let run = async {
            let _place = self.turns.place().await?;
            helper::run(&task, jobs).await
        };
        let (ending, transcript) = match run.await {
            Ok(ran) => ran,
            Err(error) => {
                let verdict = Err(Refusal::Unavailable(error));
                return Ruling { verdict, transcript: Transcript::default() };
            }
        };
        let verdict = match ending {
            Ending::Accepted(job_desc) => Ok(*job_desc),
            Ending::Rejected { code } => Err(Refusal::Rejected { code }),
            Ending::Failed(fault) => Err(Refusal::Failed(self.place(&fault))),
            Ending::Loaded => Err(Refusal::Unavailable(anyhow::anyhow!("it was not called"))),
        };
        Ruling { verdict, transcript }
    }

    fn place(&self, fault: &Fault) -> String {
        let line = fault.line.map(|line| format!(":{line}")).unwrap_or_default();
        format!("{}{line}: {}", self.script.path.display(), fault.problem)
    }
}

impl<T> Ruling<T> {
    fn and_then<U>(self, apply: impl FnOnce(T) -> Result<U, Invalid>) -> Ruling<U> {
        let verdict = self.verdict.and_then(|value| apply(value).map_err(Refusal::MadeInvalid));
        Ruling { verdict, transcript: self.transcript }
    }

    /// Logs the script's output. Its messages for the user are returned with the value, or in the error.
    pub fn deliver(self, caller: Uid) -> node::Result<(T, Vec<String>)> {
        let Transcript { log, messages } = self.transcript;
        for line in log {
            match line.severity {
                Severity::Error => tracing::error!(uid = %caller, "policy: {}", line.text),
                Severity::Info => tracing::info!(uid = %caller, "policy: {}", line.text),
                Severity::Debug => tracing::debug!(uid = %caller, "policy: {}", line.text),
            }
        }
        let refusal = match self.verdict {
            Ok(value) => return Ok((value, messages)),
            Err(refusal) => refusal,
        };
        let text = match &refusal {
            Refusal::Rejected { code } if messages.is_empty() => format!("{refusal} ({code})"),
            Refusal::Rejected { .. } => format!("{refusal}: {}", messages.join("\n")),
            _ => refusal.to_string(),
        };
        if matches!(refusal, Refusal::Rejected { .. }) {
            tracing::info!(uid = %caller, "{}", printable(&text));
        } else {
            tracing::error!(uid = %caller, "{}", printable(&text));
        }
        Err(match refusal {
            Refusal::Rejected { .. } | Refusal::Failed(_) => node::Error::Forbidden(text),
            Refusal::MadeInvalid(invalid) => blame(invalid.into()),
            Refusal::Unavailable(_) => node::Error::Unavailable(text),
        })
    }
}

/// Notes in a validation error that the policy changed the job, since the user may not have set the field.
pub fn blame(error: node::Error) -> node::Error {
    let node::Error::Invalid(invalid) = error else { return error };
    let problem = format!("{} (after the site's policy changed the job)", invalid.problem);
    Invalid { problem, ..invalid }.into()
}
