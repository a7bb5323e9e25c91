//! Applies a script's changes to `job_desc` to the job's spec. Fields that it did not change stay exactly as given.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::describe::Attributes;
use super::records::{Devices, GPU, JobDesc, UNLIMITED_SECONDS, View};
use jobfence_types::{
    Bytes, GpuRequest, Gres, Invalid, JobChange, Licences, QueueAttributes, Spec, TimeLimit,
};

/// The new value of a field, if the script changed it.
macro_rules! changed {
    ($before:ident, $after:ident.$($field:ident).+) => {
        ($before.$($field).+ != $after.$($field).+).then(|| $after.$($field).+.clone())
    };
}

/// 0 and the empty string unset a field.
fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

fn refuse(field: &str, problem: impl Into<String>) -> Invalid {
    Invalid::new(format!("job_desc.{field}"), problem)
}

pub fn spec(
    mut spec: Spec,
    before: &JobDesc,
    after: &JobDesc,
    node: &str,
) -> Result<Spec, Invalid> {
    if let Some(field) = before.forbidden_change(after) {
        return Err(refuse(field, "it cannot be changed"));
    }
    check_placement(after, node)?;
    rewrite_resources(&mut spec, before, after)?;
    let time = changed!(before, after.time_limit).map(time_limit).transpose()?;
    let begin = changed!(before, after.begin_time).map(begin_time).transpose()?;
    let licenses = changed!(before, after.licenses_count).map(licences).transpose()?;
    Ok(Spec {
        name: changed!(before, after.name).map_or(spec.name, given),
        partition: changed!(before, after.partition_id).map_or(spec.partition, given),
        account: changed!(before, after.account).map_or(spec.account, given),
        qos: changed!(before, after.qos).map_or(spec.qos, given),
        chdir: changed!(before, after.cwd).map_or(spec.chdir, given),
        comment: changed!(before, after.extra_attr).map(comment).map_or(spec.comment, given),
        requeue: changed!(before, after.requeue_if_failed).or(spec.requeue),
        time: time.unwrap_or(spec.time),
        begin: begin.unwrap_or(spec.begin),
        licenses: licenses.map_or(spec.licenses, given),
        login: after.get_user_env,
        env: after.env.clone(),
        ..spec
    })
}

/// Expresses a change as a spec with only the changed fields, plus the CPU and task counts that they multiply.
pub fn spec_of_change(change: &JobChange, job: &QueueAttributes) -> Spec {
    let mut base = Spec::default();
    if change.cpus_per_task.or(change.ntasks).is_some() || change.mem_per_cpu.is_some() {
        (base.cpus_per_task, base.ntasks) = (job.cpus_per_task, job.ntasks);
    }
    change.clone().apply_to(base)
}

/// Copies the script's edits into `change`. `before` and `after` are its `spec_of_change` without and with them.
pub fn change(change: JobChange, before: &Spec, after: &Spec) -> Result<JobChange, Invalid> {
    let fixed = [
        ("env", before.env != after.env),
        ("cwd", before.chdir != after.chdir),
        ("exclusive", before.exclusive != after.exclusive),
        ("get_user_env", before.login != after.login),
    ];
    if let Some((field, _)) = fixed.into_iter().find(|(_, differs)| *differs) {
        return Err(refuse(field, "only crane_job_submit can change it"));
    }
    let gres = after.gpus.clone().map(Gres::whole).or(after.gres.clone());
    Ok(JobChange {
        time: changed!(before, after.time).unwrap_or(change.time),
        comment: changed!(before, after.comment).unwrap_or(change.comment),
        name: changed!(before, after.name).unwrap_or(change.name),
        partition: changed!(before, after.partition).unwrap_or(change.partition),
        account: changed!(before, after.account).unwrap_or(change.account),
        qos: changed!(before, after.qos).unwrap_or(change.qos),
        licenses: changed!(before, after.licenses).unwrap_or(change.licenses),
        begin: changed!(before, after.begin).unwrap_or(change.begin),
        requeue: changed!(before, after.requeue).unwrap_or(change.requeue),
        mem: changed!(before, after.mem).unwrap_or(change.mem),
        mem_per_cpu: changed!(before, after.mem_per_cpu).unwrap_or(change.mem_per_cpu),
        cpus_per_task: changed!(before, after.cpus_per_task).unwrap_or(change.cpus_per_task),
        ntasks: changed!(before, after.ntasks).unwrap_or(change.ntasks),
        gres,
        ..change
    })
}

fn check_placement(job: &JobDesc, node: &str) -> Result<(), Invalid> {
    let only = || format!("{node} is the only node");
    if job.node_num > 1 {
        Err(refuse("node_num", only()))
    } else if job.included_nodes.iter().any(|name| name != node) {
        Err(refuse("included_nodes", only()))
    } else if job.excluded_nodes.iter().any(|name| name == node) {
        Err(refuse("excluded_nodes", only()))
    } else if !job.reservation.is_empty() {
        Err(refuse("reservation", "this node has no reservations"))
    } else {
        Ok(())
    }
}

fn rewrite_resources(spec: &mut Spec, before: &JobDesc, after: &JobDesc) -> Result<(), Invalid> {
    let tasks = changed!(before, after.ntasks_per_node)
        .or(changed!(before, after.ntasks_per_node_max))
        .or(changed!(before, after.ntasks_per_node_min));
    spec.ntasks = tasks.map_or(spec.ntasks, given);
    let views = [
        ("requested_node_res_view", &after.requested_node_res_view),
        ("req_node_res_view", &after.req_node_res_view),
        ("req_total_res_view", &after.req_total_res_view),
    ];
    for (field, view) in views {
        rewrite_whole_job(spec, &before.req_total_res_view, view)
            .map_err(|problem| refuse(field, problem))?;
    }
    if let Some(cpus) = changed!(before, after.cpus_per_task)
        .or(changed!(before, after.req_task_res_view.cpu_count))
    {
        set_cpus_per_task(spec, cpus);
    }
    if let Some(bytes) = changed!(before, after.req_task_res_view.memory_bytes) {
        let each = bytes.div_ceil(spec.cpus_per_task.unwrap_or(1).max(1).into());
        (spec.mem, spec.mem_per_cpu) = (None, given(Bytes(each)));
    }
    if !after.req_task_res_view.device_map.is_empty() {
        return Err(refuse("req_task_res_view", "GPUs belong in req_node_res_view"));
    }
    spec.exclusive = changed!(before, after.exclusive).unwrap_or(spec.exclusive);
    if spec.exclusive {
        (spec.cpu_list, spec.cpus) = (None, None);
    }
    Ok(())
}

fn rewrite_whole_job(spec: &mut Spec, before: &View, after: &View) -> Result<(), String> {
    if let Some(cpus) = changed!(before, after.cpu_count) {
        let tasks = spec.ntasks.unwrap_or(1).max(1);
        if !cpus.is_multiple_of(tasks) {
            return Err(format!("{cpus} CPUs cannot be divided among {tasks} tasks"));
        }
        set_cpus_per_task(spec, cpus / tasks);
    }
    if let Some(bytes) = changed!(before, after.memory_bytes) {
        (spec.mem, spec.mem_per_cpu) = (given(Bytes(bytes)), None);
    }
    if let Some(devices) = changed!(before, after.device_map) {
        spec.gpus = gpus(before.device_map.get(GPU).cloned().unwrap_or_default(), devices)?;
        (spec.gres, spec.gpu_mem, spec.gpu_isolation) = (None, None, None);
        spec.gpu_list.clear();
    }
    Ok(())
}

fn set_cpus_per_task(spec: &mut Spec, cpus: u32) {
    (spec.cpus_per_task, spec.cpu_list, spec.cpus, spec.exclusive) =
        (given(cpus), None, None, false);
}

fn gpus(before: Devices, mut map: BTreeMap<String, Devices>) -> Result<Option<GpuRequest>, String> {
    let mut after = map.remove(GPU).unwrap_or_default();
    if let Some(name) = map.keys().next() {
        return Err(format!("there is no device {name:?}; use \"{GPU}\""));
    }
    after.typed.retain(|_, count| *count > 0);
    let of_model = after.typed.pop_first();
    if !after.typed.is_empty() {
        return Err("a job's GPUs must be of one type".to_owned());
    }
    let sum = after.untyped_count.saturating_add(of_model.as_ref().map_or(0, |(_, count)| *count));
    // A total of 0 may only mean that the script built a new entry without `total_count`.
    let count = match changed!(before, after.total_count) {
        Some(0) if after.untyped_count != before.untyped_count => sum,
        Some(0) if of_model.as_ref().is_some_and(|(kind, n)| before.typed.get(kind) != Some(n)) => {
            sum
        }
        total => total.unwrap_or(sum),
    };
    let text = of_model.map_or(count.to_string(), |(kind, _)| format!("{kind}:{count}"));
    (count > 0).then(|| text.parse()).transpose().map_err(|error| format!("{error}"))
}

fn time_limit(seconds: u64) -> Result<Option<TimeLimit>, Invalid> {
    let text =
        if seconds >= UNLIMITED_SECONDS { "unlimited".into() } else { format!("{seconds}s") };
    let limit = given(seconds).map(|_| text.parse()).transpose();
    limit.map_err(|_| refuse("time_limit", format!("{seconds} seconds is over a hundred years")))
}

fn begin_time(seconds: u64) -> Result<Option<Timestamp>, Invalid> {
    let time = |seconds: u64| Timestamp::from_second(seconds.try_into().unwrap_or(i64::MAX));
    given(seconds).map(time).transpose().map_err(|error| refuse("begin_time", error.to_string()))
}

fn licences(mut counts: BTreeMap<String, u32>) -> Result<Licences, Invalid> {
    counts.retain(|_, count| *count > 0);
    let licences = Licences(counts);
    // Licences are stored as text, so they must survive formatting and parsing.
    if licences.to_string().parse().as_ref() == Ok(&licences) {
        Ok(licences)
    } else {
        Err(refuse("licenses_count", "its keys must be the names of licences"))
    }
}

/// Extracts the comment from `extra_attr`. Text in any other format becomes the comment unchanged.
fn comment(extra_attr: String) -> String {
    serde_json::from_str::<Attributes>(&extra_attr).map_or(extra_attr, |found| found.comment)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::super::describe::job_desc;
    use super::super::surroundings::Capacity;
    use super::*;
    use jobfence_runtime::launch::Account;
    use jobfence_types::Uid;

    fn read(fields: Value) -> Spec {
        serde_json::from_value(fields).unwrap()
    }

    fn described(spec: &Spec) -> JobDesc {
        let node = Capacity::idle("gpu1".into(), 16, Bytes::mib(1024));
        job_desc(spec, &Account::of_process(None, Uid(7), 7), &node)
    }

    fn rewritten(fields: Value, edit: impl Fn(&mut JobDesc)) -> Result<Spec, Invalid> {
        let given = read(fields);
        let before = described(&given);
        let mut after = before.clone();
        edit(&mut after);
        spec(given, &before, &after, "gpu1")
    }

    #[test]
    fn every_way_to_ask_shows_in_the_totals_and_survives() {
        let cases = [
            (json!({"time": "1500ms", "comment": "a\"b"}), (0, 0, 0)),
            (json!({"cpus": 0.5, "mem_per_cpu": 8, "gres": "mps:25"}), (1, 8, 1)),
            (json!({"ntasks": 3, "cpus_per_task": 2, "mem_per_cpu": 8, "gpus": 2}), (6, 48, 2)),
            (json!({"exclusive": true, "mem": 0, "gres": "gpu:a100:3"}), (16, 1024, 3)),
            (json!({"cpu_list": "0-3", "gpu_list": ["0", "1"]}), (4, 0, 2)),
            (json!({"ntasks": 2, "gpu_mem": "1G"}), (2, 0, 1)),
        ];
        for (fields, totals) in cases {
            let view = described(&read(fields.clone())).req_total_res_view;
            let gpus = view.device_map.get(GPU).map_or(0, |gpus| gpus.total_count);
            assert_eq!((view.cpu_count, view.memory_bytes >> 20, gpus), totals, "{fields}");
            assert_eq!(rewritten(fields.clone(), |_| ()).unwrap(), read(fields));
        }
    }

    #[test]
    fn a_new_figure_replaces_the_whole_choice() {
        let spec = rewritten(json!({"cpus": 0.5, "mem_per_cpu": 8, "gres": "gpu:a100:4"}), |job| {
            job.cpus_per_task = 2;
            job.req_node_res_view.memory_bytes = 64 << 20;
            job.req_total_res_view.device_map.get_mut(GPU).unwrap().total_count = 1;
        });
        assert_eq!(spec.unwrap(), read(json!({"cpus_per_task": 2, "mem": 64, "gpus": "a100:1"})));
        let spec = rewritten(json!({"gpus": 4}), |job| {
            let two = Devices { untyped_count: 2, ..Devices::default() };
            job.requested_node_res_view.device_map.insert(GPU.into(), two);
        });
        assert_eq!(spec.unwrap(), read(json!({"gpus": 2})));
    }

    #[test]
    fn what_cannot_be_obeyed_is_refused() {
        let field = |edit: fn(&mut JobDesc)| rewritten(json!({}), edit).unwrap_err().field;
        assert_eq!(field(|job| job.uid = 0), "job_desc.uid");
        assert_eq!(field(|job| job.node_num = 2), "job_desc.node_num");
        assert_eq!(field(|job| job.begin_time = u64::MAX), "job_desc.begin_time");
        assert_eq!(field(|job| job.time_limit = 1 << 35), "job_desc.time_limit");
        assert_eq!(
            field(|job| job.licenses_count = [("a,b".into(), 1)].into()),
            "job_desc.licenses_count"
        );
    }
}
