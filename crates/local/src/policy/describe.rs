//! Converts job specs and reports to the records that a policy script reads.

use std::collections::BTreeMap;
use std::ffi::OsStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::records::{
    BATCH, Devices, GPU, INTERACTIVE, Job, JobDesc, UNLIMITED_SECONDS, View, status_code,
};
use super::surroundings::Capacity;
use jobfence_runtime::launch::Account;
use jobfence_types::{Bytes, GpuRequest, OsText, Report, Span, Spec, State, Summary, TimeLimit};

/// `extra_attr`, which in CraneSched is JSON.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attributes {
    pub comment: String,
}

pub fn job_desc(spec: &Spec, owner: &Account, node: &Capacity) -> JobDesc {
    let whole = whole_job(spec, node);
    let tasks = spec.ntasks.unwrap_or(u32::from(whole.cpu_count > 0));
    let cpus_per_task = whole.cpu_count.div_ceil(tasks.max(1));
    let mem_per_cpu = spec.mem_per_cpu.unwrap_or_default().0;
    JobDesc {
        r#type: if spec.attach { INTERACTIVE } else { BATCH },
        uid: owner.uid.0,
        gid: owner.gid,
        username: owner.name.clone(),
        array_tasks: spec.array.as_ref().map_or(0, |array| array.indices().len() as u64),
        name: spec.name.clone().unwrap_or_default(),
        partition_id: spec.partition.clone().unwrap_or_default(),
        account: spec.account.clone().unwrap_or_default(),
        qos: spec.qos.clone().unwrap_or_default(),
        time_limit: spec.time.map_or(0, seconds),
        begin_time: unix_time(spec.begin),
        node_num: 1,
        ntasks_per_node: tasks,
        ntasks_per_node_min: tasks,
        ntasks_per_node_max: tasks,
        cpus_per_task,
        req_task_res_view: View {
            cpu_count: cpus_per_task,
            memory_bytes: mem_per_cpu.saturating_mul(cpus_per_task.max(1).into()),
            device_map: BTreeMap::new(),
        },
        requested_node_res_view: whole.clone(),
        req_node_res_view: whole.clone(),
        req_total_res_view: whole,
        requeue_if_failed: spec.requeue == Some(true),
        get_user_env: spec.login,
        exclusive: spec.exclusive,
        cmd_line: command_line(spec),
        cwd: spec.chdir.clone().unwrap_or_default(),
        env: spec.env.clone(),
        extra_attr: extra_attr(spec.comment.as_deref()),
        licenses_count: spec.licenses.clone().unwrap_or_default().0,
        ..JobDesc::default()
    }
}

/// The job's total resources. Every way to request a resource is counted, so that none bypasses a script's limit.
fn whole_job(spec: &Spec, node: &Capacity) -> View {
    let cpu_count = match (&spec.cpu_list, spec.cpus, spec.cpus_per_task, spec.ntasks) {
        _ if spec.exclusive => node.total.cpu_count,
        (Some(list), ..) => list.count(),
        (_, Some(share), ..) => share.cpus_needed(),
        (.., None, None) => 0,
        (.., each, tasks) => each.unwrap_or(1).saturating_mul(tasks.unwrap_or(1)),
    };
    let memory_bytes = match (spec.mem, spec.mem_per_cpu) {
        (Some(Bytes(0)), _) => node.total.memory_bytes,
        (Some(mem), _) => mem.0,
        (None, each) => each.unwrap_or_default().0.saturating_mul(cpu_count.max(1).into()),
    };
    let gres = spec.gres.as_ref();
    let shared = spec.gpu_mem.is_some() || gres.is_some_and(|gres| gres.whole_gpus().is_none());
    let named = u32::try_from(spec.gpu_list.len()).unwrap_or(u32::MAX);
    let any = GpuRequest { count: 0, model: None, profile: None };
    let asked = spec.gpus.as_ref().or(gres.map(|gres| gres.request())).unwrap_or(&any);
    let count = if shared { 1 } else { asked.count.max(named) };
    let gpus = spec.wants_gpus().then(|| GpuRequest { count, ..asked.clone() });
    View { cpu_count, memory_bytes, device_map: device_map(gpus.as_ref(), shared) }
}

fn device_map(request: Option<&GpuRequest>, shared: bool) -> BTreeMap<String, Devices> {
    let Some(request) = request else { return BTreeMap::new() };
    let text = request.to_string();
    let typed: BTreeMap<_, _> = text
        .split_once(':')
        .map(|(kind, _)| (kind.to_owned(), request.count))
        .into_iter()
        .collect();
    let untyped_count = if typed.is_empty() { request.count } else { 0 };
    [(GPU.to_owned(), Devices { total_count: request.count, untyped_count, typed, shared })].into()
}

fn command_line(spec: &Spec) -> OsText {
    let script = spec.script.as_ref().map(|_| spec.display_name());
    let words = script.iter().map(OsStr::new).chain(spec.command.iter().map(|word| &*word.0));
    OsText(words.collect::<Vec<_>>().join(OsStr::new(" ")))
}

fn extra_attr(comment: Option<&str>) -> String {
    let json = |comment: &str| serde_json::json!(Attributes { comment: comment.to_owned() });
    comment.map(|comment| json(comment).to_string()).unwrap_or_default()
}

fn seconds(limit: TimeLimit) -> u64 {
    limit
        .0
        .map_or(UNLIMITED_SECONDS, |span| span.0.as_secs() + u64::from(span.0.subsec_nanos() > 0))
}

fn unix_time(time: Option<Timestamp>) -> u64 {
    time.and_then(|time| time.as_second().try_into().ok()).unwrap_or(0)
}

pub fn job_in_full(report: &Report, node: &Capacity) -> Job {
    Job {
        r#type: if report.output.is_none() { INTERACTIVE } else { BATCH },
        cwd: report.chdir.clone().unwrap_or_default(),
        ..job(&report.summary(), node)
    }
}

pub fn job(summary: &Summary, node: &Capacity) -> Job {
    let (request, attributes, pending_reason) =
        (&summary.requested, &summary.queue, &summary.pending_reason);
    let requested = View {
        cpu_count: request.cpu.share().map_or(0, |share| share.cpus_needed()),
        memory_bytes: request.memory_bytes.0,
        device_map: device_map(request.gpus.as_ref(), request.gpu_share.is_some()),
    };
    let waits = summary.state == State::Pending;
    let allocated = if waits { View::default() } else { requested.clone() };
    let nodes = if waits { Vec::new() } else { vec![node.name.clone()] };
    let time_limit = seconds(TimeLimit::from_seconds(request.time_limit_seconds));
    let due = summary.started_at.map_or(0, |start| unix_time(Some(start)) + time_limit);
    let reason =
        pending_reason.as_ref().filter(|_| waits).map(|pending_reason| pending_reason.code.clone());
    Job {
        job_id: summary.id.0,
        task_id: summary.id.0,
        r#type: BATCH,
        name: summary.name.clone(),
        partition: attributes.partition.clone(),
        uid: summary.uid.0,
        username: summary.user.clone(),
        account: attributes.account.clone().unwrap_or_default(),
        qos: attributes.qos.clone().unwrap_or_default(),
        time_limit,
        submit_time: unix_time(summary.submitted_at),
        end_time: if summary.ended_at.is_some() { unix_time(summary.ended_at) } else { due },
        elapsed_time: Span::coarse(summary.elapsed_seconds).0.as_secs(),
        node_num: 1,
        extra_attr: extra_attr(attributes.comment.as_deref()),
        held: summary.held,
        status: status_code(summary.state),
        exit_code: summary.exit_code.unwrap_or(0).into(),
        priority: pending_reason.as_ref().map_or(0, |pending_reason| pending_reason.priority),
        pending_reason: reason.unwrap_or_default(),
        craned_list: nodes.concat(),
        execution_node: nodes,
        exclusive: requested.cpu_count == node.total.cpu_count,
        licenses_count: attributes.licenses.clone().unwrap_or_default().0,
        req_res_view: requested.clone(),
        req_total_res_view: requested,
        alloc_res_view: allocated.clone(),
        allocated_res_view: allocated,
        ..Job::default()
    }
}
