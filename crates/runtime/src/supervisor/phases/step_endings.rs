//! Kills, judges and removes the additional steps and the tasks whose commands have ended.

use std::time::Instant;

use super::leftovers;
use crate::supervisor::job::Job;
use crate::supervisor::steps::KillStage;
use jobfence_types::Cause;

pub fn advance(job: &mut Job, now: Instant) -> anyhow::Result<()> {
    let mut is_measured = false;

    for index in (0..job.steps.others.len()).rev() {
        let step = &mut job.steps.others[index];
        let has_time = step.kill_at.is_none_or(|kill_at| now < kill_at);
        let goes_on = if step.is_over() { step.awaits_epilog() } else { has_time };
        if goes_on || lingers(job, index, now)? {
            continue;
        }
        let step = &mut job.steps.others[index];
        if step.is_task() && step.is_over() {
            job.check_oom()?;
            if !std::mem::replace(&mut is_measured, true) {
                job.update_usage()?;
            }
            let task = job.steps.others.remove(index);
            job.steps.finish_task(task, &mut job.cx.report);
            continue;
        }
        if step.kill_stage != KillStage::Sigkill {
            step.kill_stage = KillStage::EndingMpsClients;
            if !job.mps.end_clients(&mut job.cx, step.scope()) {
                continue;
            }
            step.kill_stage = KillStage::Sigkill;
        }
        let step = &job.steps.others[index];
        if step.awaits_epilog() || !(step.is_over() && job.cx.fence.is_empty(step.scope())?) {
            job.cx.fence.kill(step.scope())?;
            step.kill_strays()?;
            continue;
        }
        job.check_oom()?;
        job.update_usage()?;
        let mut step = job.steps.others.remove(index);
        job.cx.fence.remove(step.scope())?;
        let ended = step.judge(&mut job.cx.report);
        let is_for_the_log = ended.verdict.cause != Some(Cause::Exit);
        job.steps.note_ended(ended, &mut job.cx.report);
        job.list_steps();
        if is_for_the_log {
            job.publish();
        }
        step.tell_client(&job.cx.report);
    }
    Ok(())
}

/// Whether an additional step's command has ended, but its leftover processes are still in their grace period.
fn lingers(job: &mut Job, index: usize, now: Instant) -> anyhow::Result<bool> {
    let step = &job.steps.others[index];
    if !step.is_over() || step.kill_stage != KillStage::NotBegun {
        return Ok(false);
    }
    let is_task = step.is_task();
    let is_last = job.steps.others.iter().filter(|other| other.id == step.id).count() == 1;
    Ok(match step.kill_at.or(job.steps.main.kill_at) {
        // For a task, the step as a whole tracks the grace period.
        Some(kill_at) => !is_task && now < kill_at && !job.cx.fence.is_empty(step.scope())?,
        None => is_last && !leftovers::drain(job, index + 1, now)?,
    })
}
