//! Prepares claims, fences their containers, and releases them. Each of these may be repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use tokio::sync::watch;

use crate::api::Api;
use crate::records::{self, Record};
use crate::resource_claim::ClaimName;
use crate::{cdi, events};
use jobfence_node::{self as node, GpuAssignment, Node};
use jobfence_runtime::fence::has_processes;
use jobfence_types::{Cause, Container, JobId, Report, State};

/// Within kubelet's 45 s. After an error it would try again only a minute later.
const TIMEOUT: Duration = Duration::from_secs(35);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const REPORT_RETRY: Duration = Duration::from_secs(5);
const LOOK_FOR_DELETED: Duration = Duration::from_secs(60);

pub struct Claims {
    pub node: Node,
    pub api: Api,
    cdi: cdi::Writer,
    /// Has a tmpfs for each claim's MPS.
    mps_directories: PathBuf,
    /// The uids of the claims that are being worked on.
    busy: watch::Sender<BTreeSet<String>>,
}

struct Lock<'a>(&'a Claims, String);

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        self.0.busy.send_if_modified(|busy| busy.remove(&self.1));
    }
}

impl Claims {
    pub fn new(node: Node, api: Api, cdi: cdi::Writer, socket: &Path) -> Self {
        Self {
            node,
            api,
            cdi,
            mps_directories: socket.with_file_name("mps"),
            busy: watch::Sender::default(),
        }
    }

    fn try_lock(&self, uid: &str) -> Option<Lock<'_>> {
        self.busy
            .send_if_modified(|busy| busy.insert(uid.to_owned()))
            .then(|| Lock(self, uid.to_owned()))
    }

    async fn lock(&self, uid: &str) -> anyhow::Result<Lock<'_>> {
        let mut changes = self.busy.subscribe();
        loop {
            if let Some(lock) = self.try_lock(uid) {
                return Ok(lock);
            }
            changes.changed().await?;
        }
    }

    /// `None` if the journal no longer has it.
    async fn job(&self, id: Option<JobId>) -> anyhow::Result<Option<Report>> {
        let Some(id) = id else { return Ok(None) };
        match self.node.last_known(id).await {
            Err(node::Error::NoSuchJob(_)) => Ok(None),
            job => Ok(Some(job?)),
        }
    }

    pub async fn prepare(&self, name: ClaimName) -> anyhow::Result<Record> {
        name.check()?;
        let (deadline, _lock) = (Instant::now() + TIMEOUT, self.lock(&name.uid).await?);
        let old = Record::find(&self.node, &name.uid).await?;
        // After its own restart kubelet asks again for running pods, and the API server may be down.
        let is_running = |job: Report| job.verdict.state == State::Running;
        let mut record = match old {
            Some(old) if self.job(old.job).await?.is_some_and(is_running) => old,
            old => self.read_claim(name, old).await?,
        };
        self.run(&mut record, deadline).await?;
        Ok(record)
    }

    async fn read_claim(&self, name: ClaimName, old: Option<Record>) -> anyhow::Result<Record> {
        let claim =
            name.fetch(&self.api).await?.context("the claim is gone, or is not allocated")?;
        let gpus = claim.gpus(&self.node.assignable_cards().await?)?;
        let (pods, job, unreported) =
            old.map(|old| (old.pods, old.job, old.unreported)).unwrap_or_default();
        Ok(Record {
            version: records::VERSION,
            pod: claim.first_pod().unwrap_or(&name.name).to_owned(),
            claim: name,
            pods,
            devices: claim.devices(),
            gpus,
            wants_mps: claim.wants_mps()?,
            job,
            unreported,
        })
    }

    /// Sees to it that the claim has a job that takes containers, and a CDI file. Returns its id and its device nodes.
    async fn run(&self, record: &mut Record, deadline: Instant) -> anyhow::Result<(JobId, String)> {
        let mut is_new = false;
        let job = loop {
            let (id, obstacle) = match self.job(record.job).await? {
                Some(job) if job.verdict.state.has_ended() && is_new => bail!(job.verdict.reason),
                Some(job) if job.allocation.is_none() && !job.verdict.state.has_ended() => {
                    (job.id, self.node.start(job.id).await?.map(|wait| wait.to_string()))
                }
                Some(job) if !job.verdict.state.has_ended() => {
                    match self.node.report(job.id).await? {
                        job if job.verdict.state == State::Running
                            && job.timings.launch_seconds.is_some() =>
                        {
                            break job;
                        }
                        job => (job.id, Some(job.verdict.reason)),
                    }
                }
                _ => {
                    is_new = true;
                    (self.assign(record).await?, None)
                }
            };
            if let Some(obstacle) = obstacle.filter(|_| Instant::now() >= deadline) {
                self.node.abandon(id, Cause::Refused, obstacle.clone()).await?;
                bail!(obstacle);
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        let (got, uid) = (job.allocation.context("the job has no GPUs")?, &record.claim.uid);
        let directory = self.mps_directories.join(uid);
        if got.mps {
            mount_tmpfs(&directory)
                .with_context(|| format!("cannot make {}", directory.display()))?;
        }
        Ok((job.id, self.cdi.write(uid, &record.gpus, &got, &directory)?))
    }

    async fn assign(&self, record: &mut Record) -> anyhow::Result<JobId> {
        let ClaimName { namespace, name, uid } = &record.claim;
        let job = GpuAssignment {
            name: format!("{namespace}/{}", record.pod),
            // No account's name has a colon.
            owner: format!("ns:{namespace}"),
            comment: format!("ResourceClaim {name}"),
            gpus: record.gpus.clone(),
            mps_directory: record.wants_mps.then(|| self.mps_directories.join(uid)),
        };
        let old = record.clone();
        let with_job = move |id| Record {
            job: Some(id),
            unreported: [&old.unreported[..], &[id]].concat(),
            ..old.clone()
        };
        let to_store = with_job.clone();
        let id = self.node.assign_gpus(job, move |id| vec![to_store(id).entry()]).await?;
        *record = with_job(id);
        Ok(id)
    }

    /// Returns once the container may start. `nodes` are the device nodes that it was given.
    pub async fn fence(
        &self,
        uid: &str,
        nodes: &str,
        (pod, pod_uid): (String, String),
        container: Container,
    ) -> anyhow::Result<()> {
        let (deadline, _lock) = (Instant::now() + TIMEOUT, self.lock(uid).await?);
        let mut record =
            Record::find(&self.node, uid).await?.context("its claim is not prepared")?;
        self.check_other_claims(&record, &container).await?;
        if record.pods.insert(pod, pod_uid.clone()) != Some(pod_uid) {
            record.save(&self.node).await?;
        }
        let mut current = None;
        let job = loop {
            let id = match current {
                Some(id) => id,
                None => {
                    let (id, present) = self.run(&mut record, deadline).await?;
                    ensure!(
                        present == nodes,
                        "its slice has been made anew; it will have that at its next start"
                    );
                    *current.insert(id)
                }
            };
            let is_fenced = |job: &Report| {
                job.borrowed_cgroups.iter().any(|it| it.id == container.id && it.is_fenced)
            };
            match self.node.borrow(id, container.clone()).await {
                Ok(job) if is_fenced(&job) && job.verdict.state == State::Running => break job,
                Ok(_) => ensure!(Instant::now() < deadline, "its fence was not ready in time"),
                Err(refusal) => match self
                    .await_end(id, Instant::now() + Duration::from_secs(5))
                    .await?
                {
                    Some(job) if job.borrowed_cgroups.iter().any(|it| it.id == container.id) => {
                        bail!(job.verdict.reason)
                    }
                    // The job was ending as this container came.
                    Some(_) if Instant::now() < deadline => current = None,
                    _ => bail!(refusal),
                },
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        };
        let (count, pods) = (record.pods.len(), events::pods_of(&job));
        let has_earlier_job = record.unreported.len() > 1;
        record.pods.retain(|pod, _| has_earlier_job || pods.contains(&**pod));
        if record.pods.len() < count { record.save(&self.node).await } else { Ok(()) }
    }

    /// A share's limit is on all that a container holds of the card, and its MPS hides every other card.
    async fn check_other_claims(&self, own: &Record, container: &Container) -> anyhow::Result<()> {
        for other in Record::all(&self.node).await? {
            if other.claim.uid != own.claim.uid && (own.is_share() || other.is_share()) {
                let cgroups =
                    self.job(other.job).await?.map(|job| job.borrowed_cgroups).unwrap_or_default();
                ensure!(
                    cgroups.iter().all(|it| it.id != container.id),
                    "a container with a GPU share can have no other GPU"
                );
            }
        }
        Ok(())
    }

    /// `None` if the job still runs at the deadline.
    async fn await_end(&self, id: JobId, deadline: Instant) -> anyhow::Result<Option<Report>> {
        loop {
            let job = self.node.last_known(id).await?;
            if job.verdict.state.has_ended() || Instant::now() >= deadline {
                return Ok(Some(job).filter(|job| job.verdict.state.has_ended()));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub async fn unprepare(&self, uid: &str) -> anyhow::Result<()> {
        let _lock = self.lock(uid).await?;
        match Record::find(&self.node, uid).await? {
            Some(record) => self.release(record).await,
            None => Ok(()),
        }
    }

    async fn release(&self, mut record: Record) -> anyhow::Result<()> {
        if let Some(job) = self.job(record.job).await? {
            self.node
                .end(job.id, None, "its claim was released".to_owned(), true, Vec::new())
                .await?;
            self.await_end(job.id, Instant::now() + TIMEOUT)
                .await?
                .context("the claim's processes have not ended yet")?;
        }
        // While the API server is down this fails, and kubelet asks again.
        self.report_endings(&mut record).await?;
        cdi::remove(&record.claim.uid)?;
        let directory = self.mps_directories.join(&record.claim.uid);
        remove_tmpfs(&directory)
            .with_context(|| format!("cannot remove {}", directory.display()))?;
        record.delete(&self.node).await
    }

    async fn report_endings(&self, record: &mut Record) -> anyhow::Result<()> {
        for id in record.unreported.clone() {
            match self.job(Some(id)).await? {
                Some(job) if !job.verdict.state.has_ended() => continue,
                Some(job) => events::report_ending(&self.api, record, &job).await?,
                None => {}
            }
            record.unreported.retain(|other| *other != id);
            record.save(&self.node).await?;
        }
        Ok(())
    }

    /// Posts an event when a job has failed, and when the card of one that runs on is withdrawn.
    pub async fn keep_reporting(&self) -> anyhow::Result<()> {
        let (mut changes, mut warned) = (self.node.changes(), BTreeMap::new());
        loop {
            let records = Record::all(&self.node).await?;
            warned.retain(|id, _| records.iter().any(|record| record.job == Some(*id)));
            let mut is_done = true;
            for record in records {
                is_done &=
                    self.report(&record.claim.uid, &mut warned).await.unwrap_or_else(|error| {
                        tracing::debug!(
                            claim = record.claim.name,
                            "cannot post an event yet: {error:#}"
                        );
                        false
                    });
            }
            tokio::select! {
                changed = changes.changed() => changed?,
                () = tokio::time::sleep(REPORT_RETRY), if !is_done => {}
            }
            tokio::time::sleep(10 * POLL_INTERVAL).await;
        }
    }

    /// Returns false if the claim is busy. `warned` has the withdrawal that each job's pods have been told of.
    async fn report(
        &self,
        uid: &str,
        warned: &mut BTreeMap<JobId, String>,
    ) -> anyhow::Result<bool> {
        let Some(_lock) = self.try_lock(uid) else { return Ok(false) };
        let Some(mut record) = Record::find(&self.node, uid).await? else { return Ok(true) };
        self.report_endings(&mut record).await?;
        let Some(job) =
            self.job(record.job).await?.filter(|job| job.verdict.state == State::Running)
        else {
            return Ok(true);
        };
        let cards = self.node.assignable_cards().await?;
        let own = cards.into_iter().filter(|card| {
            job.allocation.iter().flat_map(|it| &it.gpus).any(|gpu| gpu.uuid == card.gpu.uuid)
        });
        if let Some(why) = own
            .filter_map(|card| card.withdrawn)
            .next()
            .filter(|why| warned.get(&job.id) != Some(why))
        {
            let message = format!("{why}, so it takes no further pod; this one runs on");
            events::post(&self.api, &record, &job, "GpuWithdrawn", &message).await?;
            warned.insert(job.id, why);
        }
        Ok(true)
    }

    /// Kubelet unprepares no claim that it has lost the record of.
    pub async fn keep_releasing_deleted(&self) -> anyhow::Result<()> {
        loop {
            for record in Record::all(&self.node).await? {
                if let Err(error) = self.release_if_deleted(&record.claim).await {
                    tracing::debug!(
                        claim = record.claim.name,
                        "cannot tell whether it is deleted: {error:#}"
                    );
                }
            }
            tokio::time::sleep(LOOK_FOR_DELETED).await;
        }
    }

    async fn release_if_deleted(&self, name: &ClaimName) -> anyhow::Result<()> {
        if name.fetch(&self.api).await?.is_some() {
            return Ok(());
        }
        let _lock = self.lock(&name.uid).await?;
        let Some(record) = Record::find(&self.node, &name.uid).await? else { return Ok(()) };
        // A pod that was deleted by force keeps its GPU while it runs.
        for cgroup in self.job(record.job).await?.iter().flat_map(|job| &job.borrowed_cgroups) {
            if has_processes(cgroup)? {
                return Ok(());
            }
        }
        // It may have been allocated again meanwhile.
        if name.fetch(&self.api).await?.is_none() { self.release(record).await } else { Ok(()) }
    }
}

/// It limits what a container can write there.
fn mount_tmpfs(directory: &Path) -> anyhow::Result<()> {
    use std::os::unix::fs::MetadataExt;
    std::fs::create_dir_all(directory)?;
    if directory.metadata()?.dev() == directory.join("..").metadata()?.dev() {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("tmpfs"), directory, Some("tmpfs"), flags, Some("size=4m,mode=700"))?;
    }
    Ok(())
}

fn remove_tmpfs(directory: &Path) -> anyhow::Result<()> {
    match umount2(directory, MntFlags::MNT_DETACH) {
        Ok(()) | Err(nix::Error::EINVAL | nix::Error::ENOENT) => {}
        Err(error) => bail!(error),
    }
    match std::fs::remove_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => Ok(removed?),
    }
}
