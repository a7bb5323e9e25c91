//! `run` without a daemon: the same supervisor, in a cgroup made for this one job.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::Context;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, getegid, geteuid};

use super::foreground::{AttachOutcome, Foreground};
use jobfence_node::{Caller, Inventory, choose_ports, place_near};
use jobfence_runtime::fence::{FencePlan, Host, Site};
use jobfence_runtime::launch::{Account, Terminal, ToClient};
use jobfence_runtime::supervisor::{Admitted, Plan, Rules};
use jobfence_sys::Channel;
use jobfence_types::config::Config;
use jobfence_types::{Bytes, CpuRequest, JobId, Offer, Report, Spec, Uid};

pub fn run(
    spec: Spec,
    foreground: &mut Foreground,
    tell: impl Fn(String),
) -> anyhow::Result<Report> {
    let needs_queue = [
        ("dependency", spec.dependency.is_some()),
        ("begin", spec.begin.is_some()),
        ("licenses", spec.licenses.is_some()),
        ("partition", spec.partition.is_some()),
        ("qos", spec.qos.is_some()),
        ("constraint", spec.constraint.is_some()),
        ("gpu_list", !spec.gpu_list.is_empty()),
    ];
    if let Some((field, _)) = needs_queue.iter().find(|(_, is_given)| *is_given) {
        anyhow::bail!("{field}: this needs the node's daemon; start it, or leave that out");
    }
    let caller = Caller { uid: Uid(geteuid().as_raw()), gid: getegid().as_raw() };
    let user = spec.user.as_deref();
    let account = caller.account_for(
        user,
        Account::look_up(&caller.who(user)).context("cannot look up the user")?,
    )?;

    // Block signals until the supervisor owns the cgroup: dying before then would leak the cgroup.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let site = Site::find_private();
    let started = start(spec, account, &site, foreground.terminal());
    if started.is_err() {
        site.remove()?;
    }
    mask.thread_set_mask()?;
    let (plan, supervisor, step) = started?;

    let place = if site.path().is_some() { "" } else { " and no cgroup" };
    tell(format!(
        "no daemon{place}; job {} is held at: {}",
        plan.report.id, plan.report.enforcement
    ));
    if let AttachOutcome::Ended(_, report) = foreground.follow_step(step, plan.report.uid, || ())? {
        return reap(supervisor).map(|()| *report);
    }
    let (supervisor, mut step) =
        spawn(&plan.into_cleanup("the job's supervisor died, so the job was killed"))?;
    match step
        .receive()
        .context("the job's supervisor died, and so did the one that was to clean up")?
    {
        ToClient::Ended { report, .. } => reap(supervisor).map(|()| *report),
        other => anyhow::bail!("the clean-up ended with {other:?}"),
    }
}

/// Waits for the exiting supervisor, since a container's init might never reap it.
fn reap(supervisor: Pid) -> anyhow::Result<()> {
    match waitpid(supervisor, None) {
        Ok(_) | Err(nix::Error::ECHILD) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

fn spawn(plan: &Plan) -> anyhow::Result<(Pid, Channel)> {
    let (ours, theirs) = UnixStream::pair()?;
    let supervisor =
        plan.spawn(None, &[theirs.as_fd()]).context("cannot start the job's supervisor")?;
    Ok((supervisor, Channel::new(ours)))
}

fn start(
    spec: Spec,
    account: Account,
    site: &Site,
    terminal: Option<Terminal>,
) -> anyhow::Result<(Plan, Pid, Channel)> {
    let config = Config::default();
    let mut host = Host::inspect(&config, site)?;
    let inventory = spec
        .wants_gpus()
        .then(|| Inventory::scan_once(&config.gpu, site))
        .transpose()?
        .unwrap_or_default();
    host.detect_gpu_numa_nodes(&inventory.cards());
    host.measure_memory(&config, Bytes(0))?;
    let offer = Offer {
        default_cpu: CpuRequest::Any,
        gpus: inventory.offer(&config.gpu, false),
        ..host.offer
    };
    let request = offer.resolve(&spec)?;
    let id = JobId(std::process::id().into());
    let pick = inventory.pick_unqueued(&request, &offer.cpus).context(
        "the GPUs that fit the request are in use, and without a daemon there is no queue",
    )?;
    let cpus = match &request.cpu {
        CpuRequest::Cores { count } => {
            // With no allocator, rotate by pid, so that concurrent runs at least do not all pick the same core.
            let mut cores: Vec<_> = host.cores.iter().collect();
            cores.rotate_left(std::process::id() as usize % host.cores.len().max(1));
            Some(place_near(&cores, *count, &pick.gpus).context("the cores changed under us")?)
        }
        CpuRequest::Named { list } => Some(list.clone()),
        CpuRequest::Share { .. } | CpuRequest::Any => None,
    };
    let admitted = Admitted::new(spec, account, offer.default_kill_wait);
    let ports = choose_ports(&config.jobs.ports, request.ports, id, &Default::default())
        .context("no port is free")?;
    let report = Report { ports, ..admitted.first_report(id, request.clone(), None)? };
    let mut fence = FencePlan::private(site, id, request, cpus);
    (fence.gpus, fence.slices) = (pick.gpus, pick.slices);
    fence.plan_mps(inventory.mps_control.clone());
    fence.plan_memory_nodes(&inventory.cards())?;
    let rules = Rules::new(&config, inventory.with_nvml_path(&config.gpu), &report);
    let plan = admitted.into_plan(report, fence, terminal, false, rules)?;
    let (supervisor, step) = spawn(&plan)?;
    Ok((plan, supervisor, step))
}
