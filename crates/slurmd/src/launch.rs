//! Data and helpers shared by Prolog, batch and step launches.

use std::sync::Arc;

use super::allocation::Allocation;
use super::relay::{IO_CONFIG_VERSION, IoConfig, Streams};
use super::variables;
use super::view::View;
use jobfence_node::Assignment;
use jobfence_runtime::launch::Account;
use jobfence_runtime::supervisor::Handling;
use jobfence_slurm_proto::sack;
use jobfence_slurm_proto::wire::numbers::step;
use jobfence_slurm_proto::wire::{JobCredential, StepName, Version};
use jobfence_types::{JobId, OsText, OutputNames};

pub struct Launch<'a> {
    pub job_credential: &'a JobCredential,
    /// The credential's.
    pub version: Version,
    pub view: Arc<View>,
    pub allocation: Allocation,
    pub account: Account,
    pub name: String,
    pub directory: OsText,
}

impl Launch<'_> {
    pub fn output_names(&self) -> OutputNames<'_> {
        let (job, node) = (self.job_credential.step.job.into(), &self.view.site.name);
        OutputNames {
            job,
            name: &self.name,
            user: &self.account.name,
            node,
            array: None,
            step: None,
            node_index: 0,
            task: 0,
        }
    }

    pub fn path_of(&self, pattern: &OsText, names: &OutputNames) -> OsText {
        self.directory.as_path().join(names.expand(pattern).as_path()).into()
    }

    /// The `unique` of the job's `StepName`s.
    pub fn unique(&self) -> u64 {
        if self.version >= Version::V44 { self.job_credential.step.unique } else { 0 }
    }

    pub fn imex_channel(&self) -> Option<u32> {
        self.job_credential
            .imex_channel(self.version, &self.view.site.name)
            .filter(|_| self.view.site.assigns_imex_channels)
    }

    pub fn assignment(&self) -> Assignment {
        let (job, view, rules) = (&self.allocation.job, &self.view, &self.view.site.memory_rules);
        let mut hook_variables =
            variables::for_hooks(self.version, self.job_credential, &self.account, job, view);
        hook_variables
            .extend(variables::sluid(self.unique()).map(|id| ("SLURM_JOB_SLUID".to_owned(), id)));
        Assignment {
            id: JobId(self.job_credential.step.job.into()),
            name: self.name.clone(),
            account: self.account.clone(),
            chdir: self.directory.clone(),
            cpus: job.cpus.clone(),
            memory: rules.ram(job.memory_mib),
            swap: rules.swap(job.memory_mib),
            gpus: view.uuids(&job.gpus),
            share: job.fraction(view),
            has_own_imex_channel: view.site.assigns_imex_channels,
            handling: Handling {
                terms_only_tasks: true,
                continues_before_term: true,
                loses_largest_process: true,
                is_launch_lenient: true,
                has_script_file: true,
                may_idle: true,
                shares_cpus: true,
            },
            kill_wait: view.site.kill_wait,
            hook_variables,
        }
    }
}

impl IoConfig {
    pub fn new(launch: &Launch, open_mode: u8, tasks: Vec<Streams>) -> Self {
        let (site, StepName { job, step, .. }) = (&launch.view.site, &launch.job_credential.step);
        Self {
            version: IO_CONFIG_VERSION,
            node: site.name.clone(),
            step: match *step {
                step::BATCH => format!("{job}.batch"),
                step::INTERACTIVE => format!("{job}.interactive"),
                number => format!("{job}.{number}"),
            },
            uid: launch.account.uid,
            munge: site.authentication.munge.clone(),
            sack: site.authentication.key.as_ref().map(|_| sack::SOCKET.into()),
            srun: None,
            window: None,
            appends: open_mode == 1 || (open_mode == 0 && site.appends_output),
            is_buffered: true,
            label_width: None,
            remarks: Vec::new(),
            tasks,
            pmi: None,
        }
    }
}
