//! Turns a submitted spec into journalled jobs.

use super::Registry;
use crate::submission::Submission;
use jobfence_runtime::supervisor::Admitted;
use jobfence_types::{
    ArrayTask, GpuRequest, Invalid, JobId, Report, Request, Spec, Submitted, Uid,
};

use crate::quota::{QuotaUsage, SubmissionSize, terms_of};
use crate::{Error, Result};
use jobfence_runtime::launch::Account;

pub struct Accepted {
    /// For an array, the report of the task whose id is the array's id.
    pub report: Report,
    /// False if the idempotency key was already used, and `report` is the earlier job's.
    pub is_new: bool,
}

/// The jobs that a submission would create, not yet journalled.
pub struct Draft {
    admitted: Admitted,
    digest: Option<Vec<u8>>,
    bytes: u64,
    main: Report,
}

impl Draft {
    pub fn main(self) -> Report {
        self.main
    }

    /// Builds the reports of an array's other tasks. Done separately, since there can be many and a dry run needs none.
    fn others(&self) -> Result<Vec<Report>> {
        let (Some(all), Some(last)) = (&self.admitted.spec.array, self.main.queue.array) else {
            return Ok(Vec::new());
        };
        let report_of = |(id, index): (u64, &u32)| {
            let (request, task) =
                (self.main.requested.clone(), ArrayTask { index: *index, ..last });
            let report = self.admitted.report_without_notes(JobId(id), request, Some(task))?;
            Ok(Report { notes: self.main.notes.clone(), ..report })
        };
        let others = all.indices().split_last().map(|(_, others)| others).unwrap_or_default();
        (self.main.id.0 + 1..).zip(others).map(report_of).collect()
    }
}

fn size_of(admitted: &Admitted) -> Result<u64> {
    Ok(serde_json::to_vec(admitted).map_err(Error::unavailable("encode the job"))?.len() as u64)
}

impl Registry {
    pub fn job_with_key(
        &self,
        uid: Uid,
        key: &str,
        digest: Option<&[u8]>,
    ) -> Result<Option<Report>> {
        match self.journal.find_key(uid, key)? {
            // An empty digest was lost with a damaged journal, and matches any spec.
            Some((id, earlier)) if !earlier.is_empty() && Some(&*earlier) != digest => {
                Err(Error::Conflict(format!(
                    "key: {key:?} belongs to job {id}, which has another spec; use a new key"
                )))
            }
            found => found.map(|(id, _)| self.report(id)).transpose(),
        }
    }

    fn check_features_and_ports(&self, spec: &Spec) -> std::result::Result<(), Invalid> {
        let (features, ports) = (&self.config.node.features, self.config.jobs.ports.0.len());
        if let Some(asked) = spec.constraint.as_ref().filter(|asked| !asked.is_met_by(features)) {
            let has =
                if features.is_empty() { "no features".to_owned() } else { features.join(", ") };
            return Err(Invalid::new(
                "constraint",
                format!("{asked} is not met; this node has {has} (node.features)"),
            ));
        }
        if spec.ports.is_some_and(|count| count as usize > ports) {
            return Err(Invalid::new("ports", format!("this node has only {ports} for jobs")));
        }
        Ok(())
    }

    pub fn resolve(&self, spec: &Spec) -> Result<Request> {
        self.check_features_and_ports(spec)?;
        if spec.gpu_list.is_empty() {
            return Ok(self.host.offer.resolve(spec)?);
        }
        let refuse = |problem: String| Error::from(Invalid::new("gpu_list", problem));
        let (devices, mut uuids, mut profile) = (self.gpus.devices(), Vec::new(), None);
        for name in &spec.gpu_list {
            let slice =
                devices.iter().filter_map(|it| it.slice.as_ref()).find(|it| it.uuid == *name);
            let card = self.gpus.inventory.find(name).map(|known| &known.card.gpu.uuid);
            let uuid = slice.map(|slice| &slice.uuid).or(card).ok_or_else(|| {
                refuse(format!(
                    "there is no GPU or lasting slice {name:?}; `jobfence gpus` lists them"
                ))
            })?;
            let own = slice.map(|slice| slice.profile.clone());
            if uuids.contains(uuid)
                || profile.replace(own.clone()).is_some_and(|other| other != own)
            {
                return Err(refuse(
                    "name each once: whole cards, or slices of one profile".to_owned(),
                ));
            }
            uuids.push(uuid.clone());
        }
        let count = u32::try_from(uuids.len()).unwrap_or(u32::MAX);
        let named = GpuRequest { count, model: None, profile: profile.flatten() };
        let gpus = spec.gres.is_none().then_some(named);
        let mut offer = self.host.offer.clone();
        if gpus.as_ref().is_none_or(|named| named.profile.is_none()) {
            offer.gpus.cards.retain(|card| uuids.contains(&card.gpu.uuid));
            offer.gpus.limited_by = Some("of those in gpu_list".to_owned());
        }
        Ok(Request { assigned_gpus: uuids, ..offer.resolve(&Spec { gpus, ..spec.clone() })? })
    }

    pub fn draft(&mut self, submission: Submission) -> Result<Draft> {
        let Submission { spec, mut notes, account, digest } = submission;
        let request = self.resolve(&spec)?;
        self.check_state_disk()?;
        let admitted = Admitted::new(spec, account, self.host.offer.default_kill_wait);
        let (bytes, array) = (size_of(&admitted)?, admitted.spec.array.as_ref());
        let count = array.map_or(1, |array| array.indices().len());
        let most = self.config.jobs.max_unfinished_per_user.get();
        let terms = count * terms_of(admitted.spec.dependency.as_ref());
        self.jobs.quotas.check(
            &admitted.account,
            QuotaUsage { jobs: count, bytes, terms },
            most,
        )?;
        if admitted.spec.mail_type.is_some() && self.config.hooks.notify.is_empty() {
            notes.push("no mail will be sent, since this node has no notify hook".to_owned());
        }
        let first = self.journal.next_id()?;
        let task = array.and_then(|all| {
            Some(ArrayTask { job: first, index: *all.indices().last()?, limit: all.limit })
        });
        let mut main = admitted.first_report(first, request, task)?;
        notes.iter().for_each(|note| main.note(note));
        Ok(Draft { admitted, digest, bytes, main })
    }

    pub fn accept(&mut self, submission: Submission) -> Result<Accepted> {
        let Submission { spec, account, digest, .. } = &submission;
        let earlier =
            spec.key.as_ref().map(|key| self.job_with_key(account.uid, key, digest.as_deref()));
        if let Some(report) = earlier.transpose()?.flatten() {
            return Ok(Accepted { report, is_new: false });
        }
        let draft = self.draft(submission)?;
        let mut others = draft.others()?;
        let Draft { admitted, digest, bytes, main } = draft;
        let tasks = admitted.spec.array.as_ref().map(|_| others.len() + 1);
        others.insert(0, main.clone());
        let events = self.journal.insert(&others, &admitted, digest.as_deref(), &[])?;
        tracing::info!(job = %main.id, user = main.user, name = main.name, tasks, "submitted");
        events.into_iter().for_each(|event| self.announce(event));
        let weight = match tasks {
            Some(_) => SubmissionSize { own: 0, shared: bytes },
            None => SubmissionSize { own: bytes, shared: 0 },
        };
        others.into_iter().for_each(|report| self.add(report, admitted.spec.attach, weight));
        Ok(Accepted { report: main, is_new: true })
    }

    pub fn submitted(&self, id: JobId) -> Result<Option<Submitted>> {
        let runs_something = |spec: &Spec| !spec.command.is_empty() || spec.script.is_some();
        Ok(self
            .journal
            .kept_submission(id)?
            .map(|it| it.spec)
            .filter(runs_something)
            .map(Submitted::from))
    }

    pub fn owner_of(&self, id: JobId) -> Result<Account> {
        Ok(self.journal.submission(id)?.account)
    }
}
