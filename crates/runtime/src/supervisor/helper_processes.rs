//! Waits for a helper process, while still serving the job's clients and the daemon.

use std::time::Instant;

use super::life::Job;
use super::step::TaskEpilog;
use crate::launch::HelperProcess;

impl Job {
    /// Returns the helper once it has exited. At the deadline it is killed, and returned without an exit status.
    pub fn wait_for_helper(
        &mut self,
        helper: HelperProcess,
        deadline: Instant,
    ) -> anyhow::Result<HelperProcess> {
        self.fence.helpers.insert(helper.pid);
        self.helper = Some(helper);
        let waited = self.wait_until(deadline, |job| {
            job.helper.as_ref().is_none_or(|helper| helper.exit.is_some())
        });
        let helper =
            self.helper.take().ok_or_else(|| anyhow::anyhow!("a helper process was lost"))?;
        helper.kill()?;
        waited.map(|_| helper)
    }

    /// False if the deadline came first.
    pub fn wait_until(
        &mut self,
        deadline: Instant,
        is_done: impl Fn(&Self) -> bool,
    ) -> anyhow::Result<bool> {
        while !is_done(self) {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(false);
            };
            self.wait(left)?;
        }
        Ok(true)
    }

    pub fn helpers(&mut self) -> impl Iterator<Item = &mut HelperProcess> {
        let epilogs =
            [&mut self.main].into_iter().chain(&mut self.others).filter_map(|step| match &mut step
                .epilog
            {
                TaskEpilog::Running(helper, _) => Some(helper),
                _ => None,
            });
        let relays = self.sets.iter_mut().filter_map(|set| set.relay.as_mut());
        let measuring = self.disk_watch.as_mut().and_then(|watch| watch.helper.as_mut());
        self.helper.iter_mut().chain(measuring).chain(&mut self.mps).chain(epilogs).chain(relays)
    }
}
