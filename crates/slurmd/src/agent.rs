//! State shared by all parts of the Slurm controller.

use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;

use super::configless;
use super::controllers::Controllers;
use super::energy::EnergyMeter;
use super::files::Files;
use super::gres::GresOrder;
use super::records::{
    Entry, JobTable, Record, ReportedDrain, Run, Slot, Stored, gres_order_entry, task_set_entry,
};
use super::registrar::Registrar;
use super::settings::Settings;
use super::transfers::Transfers;
use jobfence_node::{self as node, Node};
use jobfence_slurm_proto::auth::SeenTokens;
use jobfence_slurm_proto::wire::numbers::kind;
use jobfence_slurm_proto::wire::{ConfigFiles, Wire};
use jobfence_types::{JobId, StepId, Uid};

/// How often a request handler polls while it waits for the job's reconcile task.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Agent {
    pub node: Node,
    pub settings: Settings,
    pub jobs: JobTable,
    pub controllers: Controllers,
    pub registrar: Registrar,
    pub reported_drain: tokio::sync::Mutex<Option<ReportedDrain>>,
    pub tokens: Mutex<SeenTokens>,
    pub energy: EnergyMeter,
    pub transfers: Transfers,
    pub shutdown: Notify,
}

impl Agent {
    pub async fn new(node: Node, files: Files) -> anyhow::Result<Self> {
        let stored = Stored::read(node.controller_state().await?)?;
        let gres_order = match stored.gres_order {
            Some(order) => order,
            // Earlier releases ordered GPUs by minor number, and slurmctld tracks running jobs' GPUs by index.
            None if stored.jobs.values().any(|job| job.record.run.is_some()) => GresOrder::Minor,
            None => {
                node.set_controller_state(vec![gres_order_entry(GresOrder::PciAddress)?]).await?;
                GresOrder::PciAddress
            }
        };
        Ok(Self {
            settings: Settings::new(node.clone(), files, gres_order).await?,
            jobs: JobTable::new(stored.jobs),
            controllers: Controllers::default(),
            registrar: Registrar::starting_now(),
            reported_drain: stored.reported_drain.into(),
            tokens: Mutex::new(SeenTokens::starting_now()),
            energy: EnergyMeter::default(),
            transfers: Transfers::default(),
            shutdown: Notify::new(),
            node,
        })
    }

    /// Changes a job's record, even if the journal write fails: a job must be able to end on a full disk.
    /// A restart then only repeats an action, or waits for slurmctld to repeat its request.
    pub async fn change_record<T>(&self, slot: &Slot, change: impl FnOnce(&mut Record) -> T) -> T {
        let mut entry = slot.entry.lock().await;
        let Entry { record, task_sets, launch_replies, told, .. } = &mut *entry;
        let result = change(record);
        let is_kept =
            |id: &StepId| record.run.as_ref().is_some_and(|run| run.steps.contains_key(id));
        launch_replies.retain(|id, _| is_kept(id));
        told.retain(is_kept);
        let gone = task_sets
            .extract_if(.., |id, _| !is_kept(id))
            .map(|(id, _)| task_set_entry(slot.job, id, None));
        let controller_state: node::Result<_> =
            gone.chain([record.state_entry(slot.job)]).collect();
        if let Err(error) = async { self.node.set_controller_state(controller_state?).await }.await
        {
            tracing::warn!(job = slot.job, "a restart would forget a change to the job: {error}");
        }
        slot.wake.notify_one();
        result
    }

    pub async fn run_of(&self, job: u32) -> Option<Run> {
        self.jobs.find(job)?.entry.lock().await.record.run.clone()
    }

    /// Reads Slurm's files again. A configless node first takes `files`, or else asks slurmctld for them.
    pub async fn read_files_again(&self, files: Option<ConfigFiles>) {
        let read = async {
            let contact = &self.settings.site().contact;
            match files {
                Some(files) => self.settings.store(files).await?,
                None if self.settings.cache.is_some() => {
                    self.settings
                        .store(configless::fetch(&self.controllers, contact).await?)
                        .await?
                }
                None => {}
            }
            self.settings.reconfigure(None).await
        };
        match read.await {
            Ok(_) => tracing::info!("read Slurm's configuration again"),
            Err(error) => {
                tracing::error!("keeping Slurm's old configuration: {error:#}");
                self.settings.unsupported.set_reconfigure_error(Some(&error));
            }
        }
    }

    pub async fn change_run(&self, slot: &Slot, change: impl FnOnce(&mut Run)) {
        self.change_record(slot, |record| record.run.as_mut().map(change)).await;
    }

    pub async fn log_request(&self, by: Uid, job: u32, what: &str) {
        // The job may be unknown: a request can arrive before its launch, or long after its end.
        let user = self.node.last_known(JobId(job.into())).await.ok().map(|job| job.user);
        tracing::info!(job, user, %by, "asked through Slurm to {what}");
    }

    /// Sends a message to slurmctld, and returns its return code.
    pub async fn tell(&self, kind: u16, body: &(impl Wire + Sync)) -> anyhow::Result<u32> {
        self.controllers.ask(&self.settings.site().contact, kind, body).await?.read(kind::CODE)
    }
}
