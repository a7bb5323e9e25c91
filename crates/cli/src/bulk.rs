//! Holds, releases, changes or requeues jobs, with one request for all that get the same.

use std::collections::BTreeMap;

use super::client::{Client, ListParams};
use super::render::Output;
use super::say;
use super::target::own_job;
use jobfence_server::api::{Action, MAX_BULK_JOBS};
use jobfence_types::{JobId, Report, Summary};

#[derive(Default)]
pub struct Done {
    pub refused: BTreeMap<JobId, anyhow::Error>,
    pub notes: Vec<String>,
    /// Of the jobs that had a request of their own.
    reports: BTreeMap<JobId, Report>,
}

/// Goes on after a refusal.
pub fn act(mut work: Vec<(&Summary, Action)>, client: &Client) -> Done {
    // The job that we run in comes last and alone, since the request may kill this process too.
    let own = own_job();
    let batch = |job: &Summary| (Some(job.id) == own, job.uid);
    work.sort_by_key(|(job, _)| batch(job));
    let mut done = Done::default();
    let batches = work.chunk_by(|one, next| batch(one.0) == batch(next.0) && one.1 == next.1);
    for batch in batches.flat_map(|batch| batch.chunks(MAX_BULK_JOBS)) {
        let ids = Vec::from_iter(batch.iter().map(|(job, _)| job.id));
        let result = match batch {
            [(job, action)] => done.act_on_one(job.id, action, client),
            _ => client.bulk(ids.clone(), batch[0].1.clone()).map(|answer| {
                done.refused.extend(answer.refused.into_iter().map(|it| (it.id, it.error.into())));
                done.notes.extend(answer.notes);
            }),
        };
        if let Err(error) = result {
            done.refused.extend(ids.into_iter().map(|id| (id, anyhow::anyhow!("{error:#}"))));
        }
    }
    done
}

impl Done {
    fn act_on_one(&mut self, id: JobId, action: &Action, client: &Client) -> anyhow::Result<()> {
        let job = match action {
            Action::Hold => client.act(id, "hold")?,
            Action::Release => client.act(id, "release")?,
            Action::Requeue(request) => client.requeue(id, request)?,
            Action::Change(change) => {
                let known = client.report(id)?.notes;
                let job = client.change(id, change)?;
                self.notes.extend(job.notes.iter().filter(|note| !known.contains(note)).cloned());
                job
            }
        };
        self.reports.insert(id, job);
        Ok(())
    }

    /// Prints the notes and the refusals, and with `--json` each changed job. `jobs` are of one array, if several.
    pub fn print(mut self, jobs: &[&Summary], client: &Client, out: Output) -> anyhow::Result<u8> {
        let mut errors = Vec::from_iter(self.refused.values().map(|error| format!("{error:#}")));
        errors.dedup();
        self.notes.iter().chain(&errors).for_each(say);
        if let ([first, _, ..], true) = (jobs, out.json) {
            let array = ListParams {
                all: true,
                ids: vec![first.reference().job.into()],
                ..ListParams::default()
            };
            self.reports.extend(client.reports(&array)?.into_iter().map(|job| (job.id, job)));
        }
        let changed = jobs.iter().filter(|job| !self.refused.contains_key(&job.id));
        changed.filter_map(|job| self.reports.get(&job.id)).try_for_each(|job| out.confirm(job))?;
        Ok(u8::from(!errors.is_empty()))
    }
}
