//! Writes notices to the job's stderr, where its user looks first.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::life::Job;
use crate::hooks::node_name;
use crate::launch::{
    Command, Environment, HelperProcess, Launch, LaunchError, Next, Redirects, ToClient,
};
use jobfence_sys::Exit;
use jobfence_types::{Cause, Verdict};

/// Timeout for the write, since the file may be a FIFO, or on a server that is down.
const TIMEOUT: Duration = Duration::from_secs(2);

impl Job {
    pub fn tell_user(&mut self, text: String) -> anyhow::Result<()> {
        let Some(error) = self.run.command.redirects.error.clone() else {
            self.main.client.as_ref().map(|client| client.offer(&ToClient::Stderr { text }));
            return Ok(());
        };
        let redirects = Redirects { error: Some(error), append: true, ..Redirects::default() };
        let command = Command { chdir: "/".into(), redirects, ..self.run.command.clone() };
        let write = |_: &mut Environment| {
            io::stderr()
                .write_all(text.as_bytes())
                .map(|()| Next::Exit)
                .map_err(LaunchError::of_user("write"))
        };
        // Write as the user, but outside the job's limits, which may be used up.
        let launch = Launch::inside(&command, &self.fence.plan, None, self.namespaces.as_ref());
        let helper = HelperProcess::launch(Launch { prepare: Some(&write), ..launch }, "")?;
        let helper = self.wait_for_helper(helper, Instant::now() + TIMEOUT)?;
        anyhow::ensure!(
            helper.exit == Some(Exit::Code(0)),
            "the writer of a notice {}",
            helper.exit_summary()
        );
        Ok(())
    }

    /// Writes why a batch job ended, in Slurm's wording, since tools search stderr for those messages.
    pub fn tell_ending(&mut self, verdict: &Verdict) -> anyhow::Result<()> {
        if !self.report.requested.slurm_style
            || self.run.attached
            || self.main.launched.task_pid.is_none()
        {
            return Ok(());
        }
        let (id, node) = (self.report.id, node_name());
        let now = Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::system());
        let banner =
            |why| format!("*** JOB {id} ON {node} CANCELLED AT {}{why} ***", now.strftime("%FT%T"));
        let start = match verdict.cause {
            None | Some(Cause::Exit | Cause::Signal | Cause::Launch) => return Ok(()),
            Some(Cause::MemoryLimit | Cause::GpuMemoryLimit) => {
                format!(
                    "Detected {} oom_kill event in StepId={id}.batch.",
                    self.report.usage.oom_kills.max(1)
                )
            }
            Some(Cause::ProcessLimit | Cause::ScratchLimit) => format!("StepId={id}.batch failed."),
            Some(Cause::TimeLimit) => banner(" DUE TO TIME LIMIT"),
            Some(Cause::Preemption) => banner(" DUE TO PREEMPTION"),
            Some(Cause::NodeMemory | Cause::NodeFault | Cause::GpuFault) => {
                banner(" DUE TO NODE FAILURE")
            }
            Some(_) if self.report.requeue_mode.is_some() => banner(" DUE TO JOB REQUEUE"),
            Some(_) => banner(""),
        };
        self.tell_user(format!("jobfence: error: {start}\njobfence: {}\n", verdict.reason))
    }
}
