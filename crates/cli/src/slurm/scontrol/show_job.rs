//! `scontrol show job`. Its keys come in Slurm's order; those that mean nothing here are left out.

use anyhow::ensure;

use super::record::Record;
use crate::client::Client;
use crate::slurm::view::entry::{self, Entry};
use crate::slurm::view::notation::{Units, clock, moment_or, or_null};
use crate::slurm::view::pick::JobSelector;
use crate::slurm::view::selection::{Detail, Lookback, Selection};
use crate::slurm::view::states::{self, ExitCode};
use jobfence_types::Report;

pub fn records(
    ids: Option<&str>,
    has_details: bool,
    client: &Client,
) -> anyhow::Result<Vec<Record>> {
    let picks = JobSelector::list(ids.unwrap_or_default())?;
    let reach = if picks.is_empty() { Lookback::recent()? } else { Lookback::Ever };
    let entries = entry::fold(Selection::of_picks(picks).fetch(client, reach, Detail::Reports)?);
    if entries.is_empty() {
        ensure!(ids.is_none(), "Invalid job id specified");
        return Ok(vec![Record::Remark("No jobs in the system")]);
    }
    let record = |entry: &Entry| {
        let details = entry.report.as_deref().filter(|_| has_details).map(|it| details(entry, it));
        let parts = [
            identity(entry),
            times(entry),
            resources(entry),
            details.unwrap_or_default(),
            texts(entry),
        ];
        Record::Block(parts.concat())
    };
    Ok(entries.iter().map(record).collect())
}

fn identity(entry: &Entry) -> Vec<String> {
    let (job, attributes) = (&entry.job, &entry.job.queue);
    let array = attributes.array.zip(entry.task_ids()).map(|(task, ids)| {
        let throttle = task.limit.map(|limit| format!(" ArrayTaskThrottle={limit}"));
        format!(" ArrayJobId={} ArrayTaskId={ids}{}", task.job, throttle.unwrap_or_default())
    });
    let group = or_null(entry.group().map(|(name, gid)| format!("{name}({gid})")));
    let flag = |key, value: Option<bool>| {
        value.map(|it| format!("{key}={} ", u8::from(it))).unwrap_or_default()
    };
    let (requeue, batch) =
        (flag("Requeue", entry.may_requeue()), flag("BatchFlag", entry.is_batch()));
    let [account, qos] = [&attributes.account, &attributes.qos].map(|name| or_null(name.as_ref()));
    vec![
        format!("JobId={}{} JobName={}", entry.raw_id(), array.unwrap_or_default(), job.name),
        format!("UserId={}({}) GroupId={group}", job.user, job.uid),
        format!(
            "Priority={} Nice={} Account={account} QOS={qos}",
            entry.priority(),
            attributes.nice
        ),
        format!(
            "JobState={} Reason={} Dependency={}",
            job.state,
            states::reason(job),
            entry.dependency()
        ),
        format!("{requeue}Restarts={} {batch}ExitCode={}", entry.restarts(), ExitCode::of_job(job)),
    ]
}

fn times(entry: &Entry) -> Vec<String> {
    let limit = entry.limit_seconds().map_or("UNLIMITED".to_owned(), clock);
    let moments = [entry.job.submitted_at, entry.eligible_at(), entry.start(), entry.end()];
    let [submit, eligible, start, end] = moments.map(|at| moment_or(at, "Unknown"));
    vec![
        format!("RunTime={} TimeLimit={limit}", clock(entry.elapsed_seconds())),
        format!("SubmitTime={submit} EligibleTime={eligible}"),
        format!("StartTime={start} EndTime={end}"),
    ]
}

fn resources(entry: &Entry) -> Vec<String> {
    let (attributes, tres) = (&entry.job.queue, entry.tres(Units::Fitting));
    let (cpus, tasks, each) = (entry.cpus(), entry.tasks(), entry.cpus_per_task());
    let [memory, scratch] =
        [entry.memory(), entry.job.requested.tmp_bytes].map(|size| Units::Fitting.asked(size));
    let place =
        [format!("Partition={}", attributes.partition), format!("NodeList={}", entry.node_list())];
    let host = entry.has_started().then(|| format!("BatchHost={}", entry.node));
    let amounts = [
        format!("NumNodes=1 NumCPUs={cpus} NumTasks={tasks} CPUs/Task={each}"),
        format!("ReqTRES={tres}"),
        format!("AllocTRES={}", or_null(entry.has_started().then_some(&tres))),
        format!("MinCPUsNode={each} MinMemoryNode={memory} MinTmpDiskNode={scratch}"),
        format!("Licenses={}", or_null(attributes.licenses.as_ref())),
    ];
    place.into_iter().chain(host).chain(amounts).collect()
}

fn details(entry: &Entry, job: &Report) -> Vec<String> {
    let derived = format!("DerivedExitCode={}", or_null(entry.derived_exit_code()));
    let placed = job.allocation.as_ref().map(|got| {
        let indices: Vec<_> = got.gpus.iter().map(|gpu| gpu.host_number().to_string()).collect();
        let gres = entry
            .gres()
            .map(|gres| format!("{}(IDX:{})", gres.trim_start_matches("gres/"), indices.join(",")));
        let memory = entry.memory().0.div_ceil(1 << 20);
        format!(
            "  Nodes={} CPU_IDs={} Mem={memory} GRES={}",
            entry.node,
            got.cpus,
            gres.unwrap_or_default()
        )
    });
    [derived].into_iter().chain(placed).collect()
}

/// Free-text fields. Each has its own line, since its value may contain spaces.
fn texts(entry: &Entry) -> Vec<String> {
    let (attributes, report) = (&entry.job.queue, entry.report.as_deref());
    let ending = report.map(|job| &job.verdict).filter(|verdict| verdict.state.has_ended());
    let pairs = [
        ("Command", entry.path(|job| &job.script_path)),
        ("WorkDir", entry.path(|job| &job.chdir)),
        ("Comment", attributes.comment.clone()),
        ("SystemComment", ending.map(|verdict| verdict.reason.clone())),
        ("StdErr", entry.path(|job| &job.error)),
        ("StdOut", entry.path(|job| &job.output)),
        ("TresPerNode", entry.gres()),
        ("TresPerTask", attributes.cpus_per_task.map(|cpus| format!("cpu={cpus}"))),
        ("MailUser", report.and_then(|job| job.mail_user.clone())),
        ("MailType", report.and_then(|job| Some(job.mail_type.as_ref()?.to_string()))),
    ];
    pairs.into_iter().filter_map(|(key, value)| Some(format!("{key}={}", value?))).collect()
}
