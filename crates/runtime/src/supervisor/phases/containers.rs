//! Raises the fence around each container that a job borrows: the driver's limit, and for the first the MPS daemon.

use anyhow::{bail, ensure};

use super::setup::Setup;
use crate::fence::takes_driver_limit;
use crate::launch::Account;
use crate::supervisor::driver_limit::DriverLimit;
use crate::supervisor::isolation::Files;
use crate::supervisor::job::Job;
use jobfence_types::{BorrowedCgroup, Level};

/// For the first container that is not fenced yet.
#[derive(Default)]
pub enum Fencing {
    #[default]
    Idle,
    DriverLimit(String, Option<DriverLimit>),
    Mps(String, Setup),
}

impl Fencing {
    /// An error ends the job, so that the container does not start.
    pub fn advance(&mut self, job: &mut Job) -> anyhow::Result<()> {
        while !job.steps.is_ending() {
            *self = match self {
                Self::Idle => {
                    let all = &job.cx.report.borrowed_cgroups;
                    let Some(next) = all.iter().find(|it| !it.is_fenced).cloned() else { break };
                    let change = start_driver_limit(job, &next).or_else(|error| {
                        rely_on_watchdog(job, &format!("{error:#}")).map(|()| None)
                    })?;
                    Self::DriverLimit(next.id, change)
                }
                Self::DriverLimit(id, change) => {
                    match change.as_ref().map(|change| change.poll(&mut job.cx)) {
                        Some(Ok(false)) => break,
                        Some(Err(error)) => rely_on_watchdog(job, &format!("{error:#}"))?,
                        Some(Ok(true)) if job.cx.report.borrowed_cgroups.len() > 1 => {
                            rely_on_watchdog(job, "the driver limits each container by itself")?
                        }
                        Some(Ok(true)) | None => {}
                    }
                    match start_mps(job)? {
                        Some(setup) => Self::Mps(id.clone(), setup),
                        None => finish(job, id),
                    }
                }
                Self::Mps(id, setup) => match setup.advance(job, false)? {
                    None => break,
                    Some(Err(failure)) => bail!(failure.reason),
                    Some(Ok(())) => finish(job, id),
                },
            };
        }
        Ok(())
    }
}

fn start_driver_limit(
    job: &mut Job,
    cgroup: &BorrowedCgroup,
) -> anyhow::Result<Option<DriverLimit>> {
    let plan = &job.cx.fence.plan;
    ensure!(
        plan.share_level() != Some(Level::Kernel) || takes_driver_limit(cgroup, plan)?,
        "the container's cgroup lacks the dmem or misc controller"
    );
    DriverLimit::set_on(&mut job.cx, cgroup.path.as_path())
}

fn rely_on_watchdog(job: &mut Job, why: &str) -> anyhow::Result<()> {
    let report = &mut job.cx.report;
    if report.requested.gpu_share.is_some_and(|share| share.least_level > Level::Watched) {
        bail!("the node demands more than level watched, and {why}");
    }
    report.enforcement.gpu = Level::Watched;
    report.note(format!("the share is held at level watched, since {why}"));
    Ok(())
}

fn start_mps(job: &mut Job) -> anyhow::Result<Option<Setup>> {
    let client = job.containers.mps_client.as_ref().filter(|_| !job.cx.is_set_up);
    let Some((client, mps)) = client.zip(job.cx.fence.plan.mps.as_mut()) else { return Ok(None) };
    mps.borrowed_shared_memory = Some(client.shared_memory.as_path().to_owned());
    job.cx.run.command.account = Account::of_process(None, client.uid, client.gid);
    let (command, files) =
        (job.cx.run.command.clone(), Files { outputs: Vec::new(), inputs: Vec::new() });
    Setup::begin(job, &command, &files).map(Some)
}

fn finish(job: &mut Job, id: &str) -> Fencing {
    let all = job.cx.report.borrowed_cgroups.iter_mut();
    all.filter(|it| it.id == id).for_each(|it| it.is_fenced = true);
    job.publish();
    Fencing::Idle
}
