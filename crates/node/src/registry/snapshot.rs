//! Stores the supervisors' usage samples, and builds the node's snapshot.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Registry;
use crate::Result;
use crate::jobs::{Live, Observed, Phase};
use crate::snapshot::{Backlog, JobsByGpu, RunningJob, Snapshot};
use crate::state_dir::Attempt;
use jobfence_types::{Enforcement, JobId, Level, Reading};

impl Registry {
    pub fn take_reading(&mut self, id: JobId, reading: Reading) {
        if !self.jobs.has_started(id) {
            return;
        }
        let earlier = self.jobs.readings.remove(&id).map(|earlier| earlier.xids_before);
        let xids_before = earlier.unwrap_or_else(|| self.counters.xids.clone());
        for (uuid, seen) in &reading.xids {
            self.counters.count_xids(
                uuid,
                xids_before.get(uuid).copied().unwrap_or_default(),
                *seen,
            );
        }
        self.jobs.readings.insert(id, Observed { reading, xids_before });
    }

    pub(super) fn started_jobs(&self) -> impl Iterator<Item = &Live> {
        self.allocator.holder_ids().filter_map(|id| self.jobs.get(&id))
    }

    pub fn read_on_demand(&self) -> Vec<Attempt> {
        self.started_jobs()
            .map(|job| &job.report)
            .filter(|job| job.is_read_on_demand())
            .map(Attempt::of)
            .collect()
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        let gpus = self.gpu_list();
        self.gpus.note_scrape();
        let running = |job: &Live| {
            let report = job.report_now();
            Some(RunningJob {
                job: report.public_summary(),
                reading: self.jobs.reading(report.id).cloned(),
                enforcement: report.enforcement,
                allocation: report.allocation?,
            })
        };
        let (least, isolation) = (self.config.minimum_level, &self.config.isolation);
        Ok(Snapshot {
            status: self.status()?,
            minimum: Enforcement {
                memory: least,
                cpu: least,
                pids: least,
                gpu: self.config.gpu.minimum_level,
                scratch: if isolation.has_scratch() { Level::Watched } else { Level::None },
                ..Enforcement::default()
            },
            jobs: self.started_jobs().filter_map(running).collect(),
            backlogs: self.backlogs(),
            gpus,
            scan_age: self.gpus.inventory.age(),
            xids: self.counters.xids.clone(),
            counters: self.counters.gather(),
        })
    }

    fn backlogs(&self) -> BTreeMap<String, Backlog> {
        let (now, partitions) = (Timestamp::now(), self.config.queue.partitions.keys());
        let mut backlogs: BTreeMap<&str, _> =
            partitions.map(|name| (&**name, Backlog::default())).collect();
        for Live { report, .. } in
            self.jobs.values().filter(|job| !matches!(job.phase, Phase::Started(_)))
        {
            let backlog = backlogs.entry(&report.queue.partition).or_default();
            if report.held {
                backlog.held += 1;
            } else {
                let waited = now.duration_since(report.submitted_at).try_into().unwrap_or_default();
                (backlog.waiting, backlog.longest_wait) =
                    (backlog.waiting + 1, backlog.longest_wait.max(waited));
            }
        }
        backlogs.into_iter().map(|(name, backlog)| (name.to_owned(), backlog)).collect()
    }

    pub fn jobs_by_gpu(&self) -> JobsByGpu {
        let mut jobs_by_gpu = JobsByGpu::new();
        for Live { report, .. } in self.started_jobs() {
            let Some(got) = &report.allocation else { continue };
            let cards =
                got.gpus.iter().filter(|_| got.slices.is_empty()).map(|gpu| (&gpu.uuid, None));
            let slices = got.slices.iter().map(|slice| (&slice.spot.gpu, Some(slice.gpu_instance)));
            for (uuid, instance) in cards.chain(slices) {
                let place = self
                    .gpus
                    .inventory
                    .find(uuid)
                    .map(|known| (known.card.gpu.host_number(), instance));
                place
                    .into_iter()
                    .for_each(|place| jobs_by_gpu.entry(place).or_default().push(report.id));
            }
        }
        jobs_by_gpu
    }
}
