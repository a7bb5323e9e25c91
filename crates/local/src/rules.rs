//! The site's defaults and limits, applied to a job as it is submitted or changed.

use std::collections::BTreeMap;

use super::queue::Need;
use jobfence_node::Supply;
use jobfence_types::config::Queue;
use jobfence_types::config::queue::Limits;
use jobfence_types::{Bytes, Invalid, QueueAttributes, Request, Spec};

fn unknown<T>(field: &str, name: &str, known: &BTreeMap<String, T>) -> Invalid {
    let names: Vec<&str> = known.keys().map(String::as_str).collect();
    let has = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
    Invalid::new(field, format!("there is no {name:?}; this node has {has}"))
}

/// Finds the account or QoS that a job names. Where the site has none, any name is only a label.
fn chosen<'a, T>(
    field: &str,
    name: Option<&String>,
    known: &'a BTreeMap<String, T>,
    may_use: impl Fn(&T) -> bool,
) -> Result<Option<&'a T>, Invalid> {
    let Some(name) = name.filter(|_| !known.is_empty()) else { return Ok(None) };
    match known.get(name) {
        Some(found) if may_use(found) => Ok(Some(found)),
        Some(_) => Err(Invalid::new(field, format!("the job's user may not use {name}"))),
        None => Err(unknown(field, name, known)),
    }
}

/// Checks the names in a spec, and fills in what it leaves out.
pub fn complete(
    config: &Queue,
    spec: &mut Spec,
    user: &str,
    may_exceed_time: bool,
) -> Result<(), Invalid> {
    let lists =
        |users: &Option<Vec<String>>| users.as_ref().map(|all| all.iter().any(|it| it == user));
    let name = spec.partition.get_or_insert_with(|| config.default_partition().to_owned());
    let partition = config
        .partitions
        .get(name)
        .ok_or_else(|| unknown("partition", name, &config.partitions))?;
    // Default to the user's own account. Otherwise omitting the account would bypass its limits.
    let own = config.accounts.iter().find(|(_, account)| lists(&account.users) == Some(true));
    spec.account = spec.account.take().or(own.map(|(name, _)| name.clone()));
    spec.qos = spec.qos.take().or(config.default_qos.clone());
    chosen("account", spec.account.as_ref(), &config.accounts, |it| {
        lists(&it.users) != Some(false)
    })?;
    chosen("qos", spec.qos.as_ref(), &config.qos, |it| lists(&it.users) != Some(false))?;

    let most = config.max_time(name, spec.qos.as_deref());
    let asked = spec.time;
    spec.time = asked.or(partition.default_time);
    match most.filter(|(most, _)| spec.time.unwrap_or_default().is_longer_than(*most)) {
        Some((most, _)) if asked.is_none() => spec.time = Some(most),
        Some((most, whose)) if !may_exceed_time => {
            let problem =
                format!("{} is too long; {whose} allows {most}", asked.unwrap_or_default());
            return Err(Invalid::new("time", problem));
        }
        _ => {}
    }
    if spec.mem.is_none() {
        spec.mem_per_cpu = spec.mem_per_cpu.or(partition.default_mem_per_cpu);
    }
    let mut licences = spec.licenses.iter().flat_map(|asked| asked.0.keys());
    if let Some(name) = licences.find(|name| !config.licenses.contains_key(*name)) {
        return Err(unknown("licenses", name, &config.licenses));
    }
    let size = config.max_array_size.get();
    if spec.array.as_ref().is_some_and(|array| array.greatest() >= size) {
        return Err(Invalid::new("array", format!("indices must be below {size} on this node")));
    }
    Ok(())
}

pub fn check_nice(nice: Option<i32>, present: i32, by_admin: bool) -> Result<(), Invalid> {
    if nice.is_some_and(|nice| nice < present.min(0)) && !by_admin {
        return Err(Invalid::new("nice", "only root may raise a job's priority; give 0 or more"));
    }
    Ok(())
}

/// Lowers a default or whole-node memory request to the job's limit. `None` if no change is needed.
pub fn lesser_memory(config: &Queue, spec: &Spec, request: &Request, user: &str) -> Option<Bytes> {
    let is_open = spec.mem_per_cpu.is_none() && spec.mem.is_none_or(|mem| mem.0 == 0);
    let most = tightest_limits(config, spec, user).mem.map(|most| Bytes::mib(1.max(most.0 >> 20)));
    most.filter(|most| is_open && request.memory_bytes > *most)
}

/// Lowers the CPU count that a job gets by default with its GPUs (in `default`), if a CPU limit or
/// the memory per CPU does not allow that many.
pub fn cpus_within_limits(
    config: &Queue,
    spec: &Spec,
    default: &Request,
    user: &str,
) -> Option<u32> {
    let (limits, cpus) = (tightest_limits(config, spec, user), default.cpu.share()?.cpus_needed());
    let memory = limits.mem.map_or(default.memory_bytes, |most| most.min(default.memory_bytes));
    let by_memory =
        spec.mem_per_cpu.and_then(|each| u32::try_from(memory.0.checked_div(each.0)?).ok());
    let most = limits.cpus.filter(|most| *most < cpus).into_iter().chain(by_memory).min()?;
    Some(most.clamp(1, cpus.max(1)))
}

fn tightest_limits(config: &Queue, spec: &Spec, user: &str) -> Limits {
    let attributes = QueueAttributes::of(spec);
    let mem = config.partitions.get(&attributes.partition).and_then(|found| found.max_mem);
    let all = [
        Some(Limits { mem, cpus: None, gpus: None }),
        Some(config.limits_of(user)),
        attributes.account.and_then(|name| Some(config.accounts.get(&name)?.limits())),
        attributes.qos.and_then(|name| Some(config.qos.get(&name)?.limits())),
    ];
    let all = || all.iter().flatten();
    Limits {
        cpus: all().filter_map(|limits| limits.cpus).min(),
        mem: all().filter_map(|limits| limits.mem).min(),
        gpus: all().filter_map(|limits| limits.gpus).min(),
    }
}

/// Rejects a job that could never run within the limits.
pub fn check(
    config: &Queue,
    spec: &Spec,
    request: &Request,
    user: &str,
    supply: &Supply,
) -> Result<(), Invalid> {
    let attributes = QueueAttributes::of(spec);
    let most = config.partitions.get(&attributes.partition).and_then(|found| found.max_mem);
    if let Some(most) = most.filter(|most| request.memory_bytes > *most) {
        let problem = format!(
            "{} is too much; the partition {} allows {most}",
            request.memory_bytes, attributes.partition
        );
        return Err(Invalid::new("mem", problem));
    }
    Need::of(request, user, &attributes, config, supply).excess().map_or(Ok(()), |claim| {
        Err(Invalid::new(
            claim.field(),
            format!("the job could never run: {}", claim.over_limit_message()),
        ))
    })
}
