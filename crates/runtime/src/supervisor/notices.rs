//! Writes notices to the job's stderr, where its user looks first.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::ensure;

use super::context::{Awaited, Context};
use super::steps::Step;
use crate::hooks::node_name;
use crate::launch::{Command, Environment, HelperProcess, Launch, LaunchError, Next, Redirects};
use jobfence_sys::Exit;
use jobfence_types::{Cause, Verdict};

/// Timeout for the write, since the file may be a FIFO, or on a server that is down.
const TIMEOUT: Duration = Duration::from_secs(2);

/// The notices for a job whose stderr is a file. A helper process writes each, in order.
#[derive(Default)]
pub struct Notices {
    queue: VecDeque<String>,
    writer: Option<Awaited>,
}

impl Notices {
    pub fn tell(&mut self, cx: &mut Context, main: Option<&Step>, text: String) {
        if cx.run.command.redirects.error.is_some() {
            self.queue.push_back(text);
            self.advance(cx);
        } else if let Some(main) = main {
            main.tell(text);
        }
    }

    pub fn are_written(&self) -> bool {
        self.writer.is_none()
    }

    pub fn advance(&mut self, cx: &mut Context) {
        if let Some(writer) = &self.writer {
            let Some(ended) = cx.poll_helper(writer).transpose() else { return };
            self.writer = None;
            cx.note_failure(ended.and_then(|writer| {
                let is_written = writer.exit == Some(Exit::Code(0));
                ensure!(is_written, "the writer of a notice {}", writer.exit_summary());
                Ok(())
            }));
        }
        while self.writer.is_none()
            && let Some(text) = self.queue.pop_front()
        {
            let started = start_writer(cx, &text).map(|writer| self.writer = Some(writer));
            cx.note_failure(started);
        }
    }
}

fn start_writer(cx: &mut Context, text: &str) -> anyhow::Result<Awaited> {
    let error = cx.run.command.redirects.error.clone();
    let redirects = Redirects { error, append: true, ..Redirects::default() };
    let command = Command { chdir: "/".into(), redirects, ..cx.run.command.clone() };
    let write = |_: &mut Environment| {
        io::stderr()
            .write_all(text.as_bytes())
            .map(|()| Next::Exit)
            .map_err(LaunchError::of_user("write"))
    };
    // Write as the user, but outside the job's limits, which may be used up.
    let launch = Launch::inside(&command, &cx.fence.plan, None, cx.namespaces.as_ref());
    let helper = HelperProcess::launch(Launch { prepare: Some(&write), ..launch }, "")?;
    Ok(cx.await_helper(helper, Instant::now() + TIMEOUT))
}

/// Says why a batch job ended, in Slurm's wording, since tools search stderr for those messages.
pub fn ending_notice(cx: &Context, main: Option<&Step>, verdict: &Verdict) -> Option<String> {
    if !(cx.run.logs_ending && main?.record.has_run) {
        return None;
    }
    let (id, node) = (cx.report.id, node_name());
    // Only a banner looks up the time zone, which lists all of /usr/share/zoneinfo.
    let banner = |why| {
        let now = jiff::ZonedDateTime::now();
        format!("*** JOB {id} ON {node} CANCELLED AT {}{why} ***", now.strftime("%FT%T"))
    };
    let start = match verdict.cause {
        None | Some(Cause::Exit | Cause::Signal | Cause::Launch) => return None,
        Some(Cause::MemoryLimit | Cause::GpuMemoryLimit) => {
            format!(
                "Detected {} oom_kill event in StepId={id}.batch.",
                cx.report.usage.oom_kills.max(1)
            )
        }
        Some(Cause::ProcessLimit | Cause::ScratchLimit) => format!("StepId={id}.batch failed."),
        Some(Cause::TimeLimit) => banner(" DUE TO TIME LIMIT"),
        Some(Cause::Preemption) => banner(" DUE TO PREEMPTION"),
        Some(Cause::NodeMemory | Cause::NodeFault | Cause::GpuFault) => {
            banner(" DUE TO NODE FAILURE")
        }
        Some(_) if cx.report.requeue_mode.is_some() => banner(" DUE TO JOB REQUEUE"),
        Some(_) => banner(""),
    };
    Some(format!("jobfence: error: {start}\njobfence: {}\n", verdict.reason))
}
