//! Waiting for a process of our own, while the job's clients and the daemon are still heard.

use std::time::Instant;

use super::life::Job;
use super::step::TaskEpilog;
use crate::launch::Errand;

impl Job {
    /// Returns it when it has ended or, at the deadline, killed and without an exit status.
    pub fn attend(&mut self, errand: Errand, deadline: Instant) -> anyhow::Result<Errand> {
        self.fence.helpers.insert(errand.pid);
        self.errand = Some(errand);
        let waited = self.wait_until(deadline, |job| {
            job.errand.as_ref().is_none_or(|errand| errand.exit.is_some())
        });
        let errand = self.errand.take().ok_or_else(|| anyhow::anyhow!("an errand was lost"))?;
        errand.kill()?;
        waited.map(|_| errand)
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

    pub fn errands(&mut self) -> impl Iterator<Item = &mut Errand> {
        let epilogs =
            [&mut self.main].into_iter().chain(&mut self.others).filter_map(|step| match &mut step
                .epilog
            {
                TaskEpilog::Running(errand, _) => Some(errand),
                _ => None,
            });
        let relays = self.sets.iter_mut().filter_map(|set| set.relay.as_mut());
        let measuring = self.disk_watch.as_mut().and_then(|watch| watch.helper.as_mut());
        self.errand.iter_mut().chain(measuring).chain(&mut self.mps).chain(epilogs).chain(relays)
    }
}
