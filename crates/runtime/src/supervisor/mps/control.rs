//! Runs the MPS control program inside the job.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context as _, ensure};

use crate::fence::{FencePlan, MARKER_VARIABLE, MPS_MOUNT_POINT, MpsPlan};
use crate::launch::{Command, HelperProcess, Launch, Redirects};
use crate::supervisor::context::{Awaited, Context};
use jobfence_gpu::mps::{self, Settings};
use jobfence_sys::Exit;
use jobfence_types::{OsText, Rlimit, Umask};

pub fn directory(plan: &MpsPlan) -> &Path {
    plan.temporary_directory.as_deref().unwrap_or(Path::new(MPS_MOUNT_POINT))
}

pub fn settings(plan: &FencePlan) -> Option<Settings> {
    Some(Settings::for_share(plan.gpu_memory()?, plan.mps.as_ref()?.thread_percent))
}

/// The variables that make a job's programs connect to its MPS daemon.
pub fn client_variables(plan: &FencePlan) -> Vec<(&'static str, String)> {
    let pipes =
        plan.mps.iter().map(|mps| (mps::PIPE_VARIABLE, directory(mps).display().to_string()));
    pipes.chain(settings(plan).into_iter().flat_map(Settings::variables)).collect()
}

/// Starts the MPS control program, with none of the submitter's environment.
pub fn launch(cx: &Context, arguments: &[&str], input: &str) -> anyhow::Result<HelperProcess> {
    let fence = &cx.fence.plan;
    let (plan, gpu) = fence.mps.as_ref().zip(fence.gpus.first()).context("the job has no MPS")?;
    let place = directory(plan).display().to_string();
    let env = [
        ("PATH", mps::search_path(&plan.control)),
        ("CUDA_VISIBLE_DEVICES", gpu.uuid.clone()),
        (mps::PIPE_VARIABLE, place.clone()),
        ("CUDA_MPS_LOG_DIRECTORY", place),
    ];
    // The server needs libcuda, which may be outside the loader's cache, beside NVML.
    let libraries = cx.run.rules.gpu.nvml_library.parent().filter(|path| path.is_absolute());
    let libraries = libraries.map(|path| ("LD_LIBRARY_PATH", path.display().to_string()));
    let marker = fence.marker().map(|marker| (MARKER_VARIABLE, marker.to_owned()));
    let command = Command {
        hard_rlimits: Default::default(),
        memory_policy: None,
        argv: [OsText::from(plan.control.clone())]
            .into_iter()
            .chain(arguments.iter().map(Into::into))
            .collect(),
        script: None,
        script_path: None,
        is_lenient: false,
        logs_in: false,
        env: env
            .into_iter()
            .chain(libraries)
            .chain(marker)
            .map(|(name, value)| (name.to_owned(), value.into()))
            .collect(),
        chdir: "/".into(),
        account: cx.run.command.account.clone(),
        assume_account: cx.run.command.assume_account,
        umask: Umask(0o077),
        // The server holds dozens of descriptors for each client.
        rlimits: BTreeMap::from([(Rlimit::Nofile, None)]),
        redirects: Redirects::default(),
    };
    let cgroup = cx.fence.open_mps()?;
    Ok(HelperProcess::launch(
        Launch {
            signal_scope: cx.signal_scope,
            ..Launch::inside(&command, fence, cgroup.as_ref(), cx.namespaces.as_ref())
        },
        input,
    )?)
}

/// Commands that have been sent to the job's MPS daemon.
pub struct Commands(Awaited);

impl Commands {
    pub fn send(cx: &mut Context, commands: &str, deadline: Instant) -> anyhow::Result<Self> {
        let client = launch(cx, &[], commands)?;
        Ok(Self(cx.await_helper(client, deadline)))
    }

    /// The daemon's replies, once they are complete.
    pub fn poll(&self, cx: &mut Context) -> anyhow::Result<Option<String>> {
        let Some(client) = cx.poll_helper(&self.0)? else { return Ok(None) };
        ensure!(
            client.exit == Some(Exit::Code(0)),
            "its control program {}",
            client.exit_summary()
        );
        Ok(Some(client.output()))
    }
}
