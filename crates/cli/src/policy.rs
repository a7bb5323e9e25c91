//! `jobfence policy test`: what a script would do with a job.

use std::collections::BTreeMap;

use anyhow::Context;
use nix::unistd::{Pid, getegid, geteuid, gethostname};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::args::PolicyTestArgs;
use super::client::{Client, ListParams};
use super::render::{self, Output};
use super::say;
use jobfence_local::policy::{
    CallContext, Capacity, Policy, Refusal, Ruling, Severity, Surroundings, Transcript,
};
use jobfence_runtime::launch::{Account, Who};
use jobfence_sys as sys;
use jobfence_types::config::{Config, read_text};
use jobfence_types::{Bytes, JobChange, Spec, Uid, document};

#[derive(Serialize)]
struct Trial {
    accepted: bool,
    /// Why the job was not accepted.
    reason: Option<String>,
    /// By field of the spec; a variable is `env.NAME`.
    changes: BTreeMap<String, Change>,
    #[serde(flatten)]
    transcript: Transcript,
}

#[derive(Serialize)]
struct Change {
    from: Value,
    to: Value,
}

pub fn test(args: PolicyTestArgs, client: &Client, out: Output) -> anyhow::Result<u8> {
    let config = Config::load(args.config.as_deref())?;
    let policy = Policy::on_trial(&args.script, &config.policy)?;
    let (node, live) = match client.status() {
        Ok(status) => {
            (Capacity::of(&status, &client.gpus()?), client.jobs(&ListParams::default())?)
        }
        Err(error) => {
            say(format!("the script sees an idle node without GPUs ({error})"));
            (idle_host(&config)?, Vec::new())
        }
    };
    let surroundings = &Surroundings { queue: &config.queue, node };
    let occasion =
        |owner| CallContext { owner, caller: owner.uid, surroundings, jobs: async { Ok(live) } };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let trial = match args.modify {
        None => {
            let spec: Spec = read(&args)?;
            spec.validate().with_context(|| args.spec.display().to_string())?;
            let owner = account(spec.user.as_deref())?;
            Trial::of(&spec, runtime.block_on(policy.submit(spec.clone(), occasion(&owner))))?
        }
        Some(id) => {
            let (change, job): (JobChange, _) = (read(&args)?, client.report(id)?);
            let owner = account(Some(&job.uid.to_string()))?;
            let ruling = runtime.block_on(policy.modify(change.clone(), &job, occasion(&owner)));
            Trial::of(&change, ruling)?
        }
    };
    out.show(&trial, Trial::render)?;
    Ok(u8::from(!trial.accepted))
}

fn read<T: DeserializeOwned>(args: &PolicyTestArgs) -> anyhow::Result<T> {
    read_text(&args.spec)
        .and_then(|text| Ok(document::from_file(&args.spec, &text)?))
        .with_context(|| args.spec.display().to_string())
}

/// Anyone may try a job as another user, since nothing is submitted.
fn account(user: Option<&str>) -> anyhow::Result<Account> {
    let Some(name) = user else {
        let uid = Uid(geteuid().as_raw());
        return Ok(Account::of_process(Account::look_up(&Who::Id(uid))?, uid, getegid().as_raw()));
    };
    Account::look_up(&Who::Name(name.to_owned()))?
        .with_context(|| format!("user: there is no user {name:?}; `getent passwd` lists them"))
}

fn idle_host(config: &Config) -> anyhow::Result<Capacity> {
    let name = config.node.name.clone().unwrap_or(gethostname()?.to_string_lossy().into_owned());
    let cpus = config.node.cpus.clone().unwrap_or(sys::affinity(Pid::this())?);
    Ok(Capacity::idle(name, cpus.count(), Bytes(nix::sys::sysinfo::sysinfo()?.ram_total())))
}

impl Trial {
    fn of<T: Serialize>(given: &T, ruling: Ruling<T>) -> anyhow::Result<Self> {
        let mut changes = BTreeMap::new();
        if let Ok(granted) = &ruling.verdict {
            compare(
                "",
                &serde_json::to_value(given)?,
                &serde_json::to_value(granted)?,
                &mut changes,
            );
        }
        let reason = ruling.verdict.err().map(|refusal| match refusal {
            Refusal::Rejected { code } => format!("the script returned {code}"),
            Refusal::Failed(fault) => fault,
            other => other.to_string(),
        });
        Ok(Self { accepted: reason.is_none(), reason, changes, transcript: ruling.transcript })
    }

    fn render(&self) -> String {
        let row = |kind: &str, text: String| [kind.to_owned(), text];
        let log = self.transcript.log.iter().map(|line| {
            let kind = match line.severity {
                Severity::Error => "error",
                Severity::Info => "info",
                Severity::Debug => "debug",
            };
            row(kind, line.text.clone())
        });
        let messages = self.transcript.messages.iter().map(|text| row("user", text.clone()));
        let changes = self
            .changes
            .iter()
            .map(|(field, Change { from, to })| row("changed", format!("{field}: {from} -> {to}")));
        let verdict = match &self.reason {
            None => row("accepted", String::new()),
            Some(reason) => row("rejected", reason.clone()),
        };
        render::table(log.chain(messages).chain(changes).chain([verdict]))
    }
}

fn compare(path: &str, from: &Value, to: &Value, changes: &mut BTreeMap<String, Change>) {
    match (from, to) {
        (Value::Object(old), Value::Object(new)) => {
            for key in old.keys().chain(new.keys()) {
                let path = if path.is_empty() { key.clone() } else { format!("{path}.{key}") };
                compare(&path, &from[key], &to[key], changes);
            }
        }
        _ if from == to => {}
        _ => changes.extend([(path.to_owned(), Change { from: from.clone(), to: to.clone() })]),
    }
}
