//! Data and helpers shared by Prolog, batch and step launches.

use std::sync::Arc;

use anyhow::Context;

use super::allocation::{Allocation, given};
use super::oci::Container;
use super::plugins::Loaded;
use super::relay::{IO_CONFIG_VERSION, IoConfig, Streams, X11};
use super::variables;
use super::view::View;
use jobfence_node::Assignment;
use jobfence_runtime::launch::{Account, Environment};
use jobfence_runtime::supervisor::Handling;
use jobfence_slurm_proto::sack;
use jobfence_slurm_proto::wire::numbers::{step, x11};
use jobfence_slurm_proto::wire::{self, JobCredential, StepName, Text, Version};
use jobfence_types::{JobId, OsText, OutputNames, StepPlugins, Wrapper};

pub struct Launch<'a> {
    pub job_credential: &'a JobCredential,
    /// The credential's.
    pub version: Version,
    pub view: Arc<View>,
    pub allocation: Allocation,
    pub account: Account,
    pub name: String,
    pub directory: OsText,
    pub plugins: Arc<Loaded>,
    /// What plugins have set for the Prolog and the Epilog.
    pub plugin_env: &'a [Text],
    /// Set if the step gets a display.
    pub x11: Option<X11>,
}

/// `sbcast` puts a file in a directory under this name, and `srun --bcast` runs it.
pub fn broadcast_name(mut path: OsText, step: &StepName, node: &str) -> OsText {
    if path.as_bytes().ends_with(b"/") {
        path.0.push(format!("slurm_bcast_{}.{}_{node}", step.job, step.step));
    }
    path
}

impl Launch<'_> {
    /// `bundle` is that of `--container`.
    pub fn wrapper(&self, bundle: &Text, has_terminal: bool) -> anyhow::Result<Option<Wrapper>> {
        let Some(bundle) = given(bundle) else { return Ok(None) };
        let (site, StepName { job, step, .. }) =
            (&self.view.site, self.job_credential.step.clone());
        // Without its container, the command would run on the host's software.
        let runtime = site
            .oci
            .clone()
            .context("--container needs an oci.conf with a runtime, which this node lacks")?;
        let (bundle, user) =
            (self.directory.as_path().join(bundle.as_path()), self.account.name.clone());
        let container = Container {
            runtime,
            bundle,
            node: site.name.clone(),
            user,
            uid: self.account.uid,
            job,
            step,
            has_terminal,
        };
        Ok(Some(container.into_wrapper()?))
    }

    /// Adds what the credential says to `facts`. `None` if the node has no plugins.
    pub fn step_plugins(
        &self,
        facts: StepPlugins,
        env: &Environment,
    ) -> anyhow::Result<Option<StepPlugins>> {
        if let Some(why) = self.plugins.failure() {
            anyhow::bail!(why);
        }
        jobfence_spank::ensure_claimed(&facts.options, env, &self.plugins.names())?;
        let Allocation { job, step, .. } = &self.allocation;
        let facts = StepPlugins {
            plugins: self.plugins.plugins(),
            step: self.job_credential.step.step,
            cpu_count: step.cpu_count,
            job_cores: job.cores.to_string(),
            step_cores: step.cores.to_string(),
            job_memory_mib: job.memory_mib,
            step_memory_mib: step.memory_mib,
            restarts: self.job_credential.restarts.into(),
            ..facts
        };
        Ok(Some(facts).filter(|it| !it.plugins.is_empty()))
    }

    pub fn wants_x11(&self) -> bool {
        let (flags, position) = (self.job_credential.x11, self.allocation.position);
        let is_first = position == 0 && flags & (x11::FIRST | x11::BATCH) != 0;
        let is_last =
            position + 1 == self.job_credential.node_count as usize && flags & x11::LAST != 0;
        flags & x11::ALL != 0 || is_first || is_last
    }

    /// Takes what a Prolog's launch says, in its own `protocol`. `None` if that names no display.
    pub fn read_x11(&self, given: &wire::X11, protocol: Version) -> Option<X11> {
        let (cookie, settings) = (given.cookie.lossy(), &self.view.site.settings);
        let is_short = [&given.host, &given.target, &given.cookie]
            .iter()
            .all(|text| text.bytes().len() <= 256);
        (self.wants_x11()
            && is_short
            && !cookie.is_empty()
            && cookie.bytes().all(|digit| digit.is_ascii_hexdigit()))
        .then(|| X11 {
            allocator: (given.host.lossy(), given.port),
            protocol,
            job: self.job_credential.step.job,
            target: (given.target.lossy(), given.target_port),
            cookie,
            authority: settings
                .has_word("X11Parameters", "home_xauthority")
                .then(|| self.account.home.as_path().join(".Xauthority").into()),
        })
    }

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
        hook_variables.extend(variables::of_plugins(self.plugin_env));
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
            hook_plugins: self.plugins.for_hooks(),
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
            is_debugged: false,
            tasks,
            mpi: None,
            x11: launch.x11.clone(),
        }
    }
}
