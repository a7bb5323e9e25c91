//! Handles launch requests: verifies the credential, and journals the job and step before replying.

use jiff::Timestamp;
use tokio::sync::{MutexGuard, oneshot};

use super::agent::{Agent, POLL_INTERVAL};
use super::allocation::{Allocation, given};
use super::launch::Launch;
use super::records::{self, Ending, Entry, Record, Run, Slot, Step};
use super::refusal::Refusal;
use super::requests::Request;
use super::srun::Translation;
use super::step_tree::parent_in;
use super::{batch, lacking, pam, rlimits};
use jobfence_node::{self as node, Assignment};
use jobfence_runtime::launch::Account;
use jobfence_slurm_proto::auth::Purpose;
use jobfence_slurm_proto::wire::numbers::{code, step};
use jobfence_slurm_proto::wire::{
    BatchLaunch, Credential, JobCredential, PrologLaunch, StepLaunch, Text, Version,
    VersionedCredential,
};
use jobfence_types::{Cause, StepId, TaskSet, Uid, printable};

/// Slurm's uid for "nobody", and the -1 that the kernel treats as "leave unchanged".
const NO_USER: [u32; 2] = [99, u32::MAX];

/// Limits the total size of a job's steps not yet sent to its supervisor, which rejects requests above 32 MiB.
const MAX_TASK_SET_BYTES: usize = 24 << 20;

/// An atomic change to a job's record. It takes effect only once all of it is journalled.
struct Change<'a> {
    slot: &'a Slot,
    entry: MutexGuard<'a, Entry>,
    record: Record,
    run: Run,
    /// Set only for the job's first launch on this node.
    assignment: Option<Assignment>,
}

impl Change<'_> {
    /// Asks PAM at a job's first launch. Call it once the request has passed its checks, and then `commit`.
    async fn open_pam_session(&mut self, launch: &Launch<'_>) {
        let site = &launch.view.site;
        if !site.settings.is_yes("UsePAM")
            || self.assignment.is_none()
            || self.run.refusal.is_some()
        {
            return;
        }
        match pam::open(&launch.account.name, site.message_timeout / 2).await {
            Ok(Ok(session)) => self.run.pam_session = Some(session),
            Ok(Err(why)) => self.run.refusal = Some(why),
            Err(error) => self.run.refusal = Some(format!("{error:#}")),
        }
    }

    async fn commit(self, agent: &Agent, step: Option<(Step, TaskSet)>) -> Result<(), Refusal> {
        let (job, new_session) =
            (self.slot.job, self.run.pam_session.clone().filter(|_| self.assignment.is_some()));
        let written = self.write(agent, step).await;
        if let Some(session) = new_session.filter(|_| written.is_err()) {
            session.close(job, agent.settings.site().message_timeout / 2).await;
        }
        written
    }

    async fn write(
        mut self,
        agent: &Agent,
        mut step: Option<(Step, TaskSet)>,
    ) -> Result<(), Refusal> {
        let (job, mut controller_state) = (self.slot.job, Vec::new());
        if let Some((step, task_set)) = &mut step {
            rlimits::fill_in(task_set, self.run.pam_session.as_ref());
            self.run.has_main_step |= task_set.id == StepId::MAIN;
            self.run.steps.insert(task_set.id, step.clone());
            let state_entry = records::task_set_entry(job, task_set.id, Some(task_set))?;
            let waiting: usize = self.entry.task_sets.values().map(TaskSet::weight).sum();
            if waiting + state_entry.1.as_ref().map_or(0, String::len) > MAX_TASK_SET_BYTES {
                return Err(Refusal::malformed(
                    "the script and environments of the job's starting steps are too large",
                ));
            }
            controller_state.push(state_entry);
        }
        self.record.run = Some(self.run);
        controller_state.push(self.record.state_entry(job)?);
        match self.assignment {
            Some(assignment) => agent.node.assign(assignment, controller_state).await?,
            None => agent.node.set_controller_state(controller_state).await?,
        }
        self.entry.record = self.record;
        self.entry.task_sets.extend(step.map(|(_, task_set)| (task_set.id, task_set)));
        self.slot.wake.notify_one();
        Ok(())
    }
}

impl Agent {
    pub async fn launch_prolog(
        &self,
        version: Version,
        message: PrologLaunch,
    ) -> Result<(), Refusal> {
        let launch = self
            .read_launch(
                version,
                &message.credential,
                "allocation",
                (&message.directory, &message.plugin_env),
            )
            .await?;
        let slot = self.jobs.find_or_add(launch.job_credential.step.job);
        let mut change = self.begin_change(&slot, &launch).await?;
        (change.run.owes_prolog, change.run.owes_extern_step) =
            (true, launch.view.site.has_extern_step);
        change.run.x11 = launch.read_x11(&message.x11, version);
        let parent = parent_in(&launch.job_credential.job_nodes, &launch.view.site.name);
        change.record.set_parent(step::EXTERN, parent);
        change.open_pam_session(&launch).await;
        change.commit(self, None).await
    }

    pub async fn launch_batch(&self, request: &Request) -> Result<(), Refusal> {
        let message: BatchLaunch = request.read()?;
        let mut launch = self
            .read_launch(
                message.credential.version,
                &message.credential.credential,
                &batch::job_name(&message),
                (&message.directory, &message.plugin_env),
            )
            .await?;
        let lacks_x11 = self.find_x11(&mut launch).await.err();
        let slot = self.jobs.find_or_add(launch.job_credential.step.job);
        let mut change = self.begin_change(&slot, &launch).await?;
        change.entry.is_batch_answered = Some(request.is_answered.subscribe());
        // A retry: slurmctld did not receive the earlier reply.
        if change.run.has_main_step {
            return Ok(());
        }
        change.open_pam_session(&launch).await;
        let task_set = batch::step(&message, &launch, change.run.refusal.as_deref().or(lacks_x11))?;
        change
            .commit(
                self,
                Some((
                    Step {
                        number: step::BATCH,
                        srun: None,
                        energy: self.energy.mark(),
                        readers: Vec::new(),
                    },
                    task_set,
                )),
            )
            .await
    }

    /// Returns once the tasks have started or failed to start, or after half of srun's message timeout.
    pub async fn launch_step(&self, request: &Request) -> Result<(), Refusal> {
        let message: StepLaunch = request.read()?;
        if let Some(why) = lacking::for_step(&message) {
            return Err(Refusal::unsupported(why));
        }
        let VersionedCredential { version, credential, .. } = &message.credential;
        let job_credential = &credential.job_credential;
        self.check_signature(&credential.signature, &credential.signed_bytes, Purpose::Credential)
            .await?;
        request.ensure_from(Uid(job_credential.uid))?;
        let is_its_own = (job_credential.step.job, job_credential.step.step)
            == (message.step.job, message.step.step)
            && job_credential.step.step != step::BATCH;
        let id = records::step_id(job_credential.step.step).filter(|_| is_its_own);
        let id = id.ok_or_else(|| {
            Refusal::new(code::BAD_CREDENTIAL, "the credential is for another step")
        })?;
        let name = message
            .env
            .iter()
            .find_map(|entry| entry.bytes().strip_prefix(b"SLURM_JOB_NAME="))
            .unwrap_or(b"srun");
        let mut launch = self
            .read_launch(
                *version,
                credential,
                &String::from_utf8_lossy(name),
                (&message.directory, &message.plugin_env),
            )
            .await?;
        self.find_x11(&mut launch).await.map_err(Refusal::unsupported)?;
        let mpi =
            self.plan_mpi(&message, request.origin.ip()).await.map_err(Refusal::unsupported)?;
        let translation =
            Translation::new(request.reply_version(), &message, &launch, request.origin.ip(), mpi)
                .map_err(Refusal::malformed)?;
        let step = Step {
            number: job_credential.step.step,
            srun: Some(translation.srun().map_err(Refusal::malformed)?),
            energy: self.energy.mark(),
            readers: Vec::new(),
        };
        let libraries = self.transfers.library_directories(
            launch.account.uid,
            job_credential.step.job,
            step.number,
        );
        let task_set = translation.step(id, libraries).map_err(Refusal::malformed)?;

        let (slot, site) = (self.jobs.find_or_add(job_credential.step.job), &launch.view.site);
        let mut change = self.begin_change(&slot, &launch).await?;
        change.record.spend(
            job_credential.step.step,
            job_credential.created,
            Timestamp::now().as_second(),
            site.credential_lifetime,
        )?;
        change.open_pam_session(&launch).await;
        if let Some(why) = &change.run.refusal {
            return Err(Refusal::unsupported(why));
        }
        if change.run.steps.contains_key(&id) || (id == StepId::MAIN && change.run.has_main_step) {
            return Err(Refusal::new(code::REPLAYED, "the job has already had this step"));
        }
        change.run.is_interactive |= id == StepId::MAIN;
        change.record.set_parent(step.number, parent_in(&job_credential.step_nodes, &site.name));
        let (asker, answer) = oneshot::channel();
        change.entry.launch_replies.insert(id, asker);
        change.commit(self, Some((step, task_set))).await?;
        // After the timeout, a launch failure is sent to srun as a separate message.
        match tokio::time::timeout(site.message_timeout / 2, answer).await {
            Ok(Ok(answer)) => answer,
            _ => Ok(()),
        }
    }

    /// The credential passes through the user, so it is trusted only if slurmctld signed exactly these bytes.
    pub async fn check_signature(
        &self,
        signature: &Text,
        signed_bytes: &[u8],
        purpose: Purpose,
    ) -> Result<(), Refusal> {
        let site = self.settings.site();
        // Ignore munged's replay flag: another node on this host may have decoded it. `Record::spend` detects replays.
        match site.authenticator().decode_token(signature, purpose).await {
            Ok(token) if site.is_privileged(token.uid) && token.payload == signed_bytes => Ok(()),
            Ok(_) => Err(Refusal::new(
                code::BAD_CREDENTIAL,
                "the controller has not signed this credential",
            )),
            Err(error) if error.has_expired => Err(Refusal::new(code::EXPIRED, error)),
            Err(error) => Err(Refusal::new(
                code::BAD_CREDENTIAL,
                format!("the credential's signature: {error}"),
            )),
        }
    }

    async fn read_launch<'a>(
        &self,
        version: Version,
        credential: &'a Credential,
        name: &str,
        (directory, plugin_env): (&Text, &'a [Text]),
    ) -> Result<Launch<'a>, Refusal> {
        let (view, job_credential) = (self.settings.view(), &credential.job_credential);
        let JobCredential { uid, gid, user, home, shell, groups, .. } = job_credential;
        let account = self.account_of((*uid, *gid), [user, home, shell], groups).await?;
        let directory = given(directory)
            .filter(|path| path.as_path().is_absolute() && path.as_bytes().len() < 4000);
        Ok(Launch {
            job_credential,
            version,
            allocation: Allocation::of(job_credential, &view)?,
            account,
            name: printable(if name.is_empty() { "job" } else { name }).chars().take(200).collect(),
            directory: directory.unwrap_or_else(|| "/tmp".into()),
            view,
            plugins: self.settings.load_plugins().await,
            plugin_env,
            x11: None,
        })
    }

    /// Takes what a credential says of its user. The name service is asked only if that is too little.
    pub async fn account_of(
        &self,
        (uid, gid): (u32, u32),
        [name, home, shell]: [&Text; 3],
        groups: &[u32],
    ) -> Result<Account, Refusal> {
        if NO_USER.contains(&uid) || gid == u32::MAX {
            return Err(Refusal::new(code::BAD_CREDENTIAL, "the credential names no user"));
        }
        let account = match (given(home), given(shell)) {
            (Some(home), Some(shell)) if !name.is_empty() => {
                Account::vouched(Uid(uid), gid, name.lossy(), home, shell)
            }
            _ => self.node.account(Uid(uid), gid).await?,
        };
        Ok(account.with_groups(groups.to_vec()))
    }

    /// Only the Prolog's launch names the display, and a step may arrive just before it.
    async fn find_x11(&self, launch: &mut Launch<'_>) -> Result<(), &'static str> {
        let deadline = tokio::time::Instant::now() + launch.view.site.message_timeout / 3;
        while launch.wants_x11() {
            let run = self
                .run_of(launch.job_credential.step.job)
                .await
                .filter(|run| run.uid == launch.account.uid);
            launch.x11 = run.and_then(|run| run.x11);
            if launch.x11.is_some() {
                break;
            } else if tokio::time::Instant::now() >= deadline {
                return Err(
                    "slurmctld has given this node no X11 display for the job; that needs PrologFlags=X11",
                );
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn begin_change<'a>(
        &self,
        slot: &'a Slot,
        launch: &Launch<'_>,
    ) -> Result<Change<'a>, Refusal> {
        let job_credential = launch.job_credential;
        self.catch_up_on_drains().await;
        let entry = self.end_earlier_attempt(slot, launch).await?;
        let record = entry.record.clone();
        if let Some(run) = record.run.clone() {
            return Ok(Change { slot, entry, record, run, assignment: None });
        }
        let mut assignment = launch.assignment();
        let refusal = match self.node.check_gpus(&assignment).await {
            Err(node::Error::Invalid(invalid)) => Some(invalid.problem),
            checked => checked.map(|()| None)?,
        };
        if refusal.is_some() {
            (assignment.gpus, assignment.share) = (Vec::new(), None);
        }
        let mut run = Run::new(
            Uid(job_credential.uid),
            job_credential.restarts,
            launch.allocation.position,
            job_credential.start,
            refusal,
        );
        (run.unique, run.energy) = (launch.unique(), self.energy.mark());
        Ok(Change { slot, entry, record, run, assignment: Some(assignment) })
    }

    /// Ends any earlier attempt first. After losing contact, slurmctld may requeue a job that still runs here.
    async fn end_earlier_attempt<'a>(
        &self,
        slot: &'a Slot,
        launch: &Launch<'_>,
    ) -> Result<MutexGuard<'a, Entry>, Refusal> {
        let (job_credential, deadline) = (
            launch.job_credential,
            tokio::time::Instant::now() + launch.view.site.message_timeout / 2,
        );
        loop {
            let entry = slot.entry.lock().await;
            entry.record.ensure_not_revoked(job_credential.created)?;
            let is_same = |run: &Run| {
                (run.uid, run.restarts) == (Uid(job_credential.uid), job_credential.restarts)
                    && run.ending.is_none()
            };
            let Some(run) = entry.record.run.as_ref().filter(|run| !is_same(run)) else {
                return Ok(entry);
            };
            // A credential that is not newer than the running attempt must not end that attempt.
            if job_credential.start <= run.start || tokio::time::Instant::now() >= deadline {
                return Err(Refusal::new(
                    code::REVOKED,
                    "another attempt of the job is still on this node",
                ));
            }
            let (is_aborted, start) =
                (run.ending.as_ref().is_some_and(|ending| ending.is_abort), run.start);
            drop(entry);
            if !is_aborted {
                let reason = "Slurm has started the job anew".to_owned();
                let ending =
                    Ending { cause: Some(Cause::Cancel), reason, notice: None, is_abort: true };
                let abort = |run: &mut Run| {
                    run.ending = (run.start == start).then_some(ending).or(run.ending.take())
                };
                self.change_run(slot, abort).await;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
