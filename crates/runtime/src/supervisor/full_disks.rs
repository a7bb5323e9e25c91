//! Checks whether a job ended with one of its file systems full. The job's own error message may be
//! lost, since its log is often on that file system.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::statvfs::{FsFlags, statvfs};

use super::context::{Awaited, Context};
use super::steps::Steps;
use crate::launch::{Command, Environment, HelperProcess, Launch, LaunchError, Next, Redirects};
use jobfence_sys::Exit;
use jobfence_types::{FullFileSystem, Lack, OsText, State};

/// Timeout for the check, since a network file system's server may be down.
const TIMEOUT: Duration = Duration::from_secs(3);
/// The check is skipped for a job that succeeds faster than this, to save the cost of the helper.
const CHECK_AFTER_SECONDS: f64 = 1.0;
const MAX_ARGUMENTS: usize = 16;
/// Less free space counts as full: file systems refuse writes early, and release reserved space afterwards.
const MIN_FREE_BYTES: u64 = 16 << 20;

pub struct FullDiskCheck {
    helper: Awaited,
    has_job_failed: bool,
}

impl FullDiskCheck {
    /// Call after the last sample and before the verdict, which quotes the findings. `None` if no check is needed.
    pub fn start(cx: &mut Context, steps: &Steps) -> anyhow::Result<Option<Self>> {
        let (has_run, has_failed) = match steps.main() {
            Some(main) => (main.record.has_run, !main.status.is_success()),
            None => {
                (cx.is_set_up, steps.ended.iter().any(|it| it.verdict.state != State::Completed))
            }
        };
        if !has_run || !(has_failed || cx.report.usage.elapsed_seconds >= CHECK_AFTER_SECONDS) {
            return Ok(None);
        }
        let paths = paths_in_use(cx);
        let look = |_: &mut Environment| {
            report_full(&paths, has_failed)
                .map(|()| Next::Exit)
                .map_err(LaunchError::of_user("write"))
        };
        let redirects = Redirects::default();
        let command = Command { chdir: "/".into(), redirects, ..cx.run.command.clone() };
        // Stay out of a job's PID namespace: no process can be started there once its init has exited.
        let namespaces = cx.namespaces.as_ref().filter(|_| !cx.report.requested.isolate_pids);
        // Run as the user, since these are the user's paths, but outside the job's limits.
        let launch = Launch::inside(&command, &cx.fence.plan, None, namespaces);
        let helper = HelperProcess::launch(Launch { prepare: Some(&look), ..launch }, "")?;

        let helper = cx.await_helper(helper, Instant::now() + TIMEOUT);
        Ok(Some(Self { helper, has_job_failed: has_failed }))
    }

    /// Returns true once the findings are in the report.
    pub fn poll(&self, cx: &mut Context) -> anyhow::Result<bool> {
        let Some(helper) = cx.poll_helper(&self.helper)? else { return Ok(false) };
        let output = helper.output();
        let found = output.lines().filter_map(|line| serde_json::from_str(line).ok());
        cx.report.usage.full_file_systems = found.take(4).collect();
        anyhow::ensure!(
            helper.exit == Some(Exit::Code(0)) || !self.has_job_failed,
            "the check for room on the job's file systems {}",
            helper.exit_summary()
        );
        Ok(true)
    }
}

/// Where the job is likely to have written.
fn paths_in_use(cx: &Context) -> Vec<PathBuf> {
    let Command { chdir, argv, env, account, .. } = &cx.run.command;
    let files = [&cx.report.output, &cx.report.error].into_iter().flatten();
    let directories = [chdir, env.get("HOME").unwrap_or(&account.home)];
    let own = files.chain(directories).chain(env.get("TMPDIR")).map(OsText::as_path);
    let named = argv.iter().skip(1).filter_map(|argument| {
        let value = argument.as_bytes().rsplit(|byte| *byte == b'=').next()?;
        value.starts_with(b"/").then(|| Path::new(std::ffi::OsStr::from_bytes(value)))
    });
    let temporary = [&cx.tmpdir, Path::new("/tmp"), Path::new("/var/tmp")];
    let all = own.chain(temporary).chain(named.take(MAX_ARGUMENTS));
    all.map(|path| chdir.as_path().join(path)).collect()
}

/// Prints each full file system as soon as it is found, since a later path may hang.
fn report_full(paths: &[PathBuf], tries_writing: bool) -> io::Result<()> {
    let (mut seen, mut named) = (BTreeSet::new(), BTreeSet::new());
    for path in paths {
        // Skip paths that the user cannot reach, since the job cannot have written there.
        let mut existing = path.ancestors().filter_map(|path| path.canonicalize().ok());
        let Some(directory) = existing.find(|path| path.is_dir()) else { continue };
        if !seen.insert(directory.clone()) {
            continue;
        }
        let quota = || (tries_writing && is_over_quota(&directory)).then_some(Lack::Quota);
        let Some(lacks) = lack_in(&directory).or_else(quota) else { continue };
        let mount_point = mount_point_of(&directory).to_string_lossy().into_owned();
        if named.insert(mount_point.clone()) {
            let line = serde_json::to_string(&FullFileSystem { mount_point, lacks })?;
            writeln!(io::stderr(), "{line}")?;
        }
    }
    Ok(())
}

fn lack_in(directory: &Path) -> Option<Lack> {
    let found = statvfs(directory).ok().filter(|it| !it.flags().contains(FsFlags::ST_RDONLY))?;
    let is_root = nix::unistd::geteuid().is_root();
    let free = if is_root { found.blocks_free() } else { found.blocks_available() };
    let [free, size] =
        [free, found.blocks()].map(|count| count.saturating_mul(found.fragment_size()));
    // A file system with no fixed size, or no fixed number of inodes, reports a total of 0.
    if free < MIN_FREE_BYTES.min(size / 50) {
        Some(Lack::Space)
    } else {
        (found.files() > 0 && found.files_available() == 0).then_some(Lack::Inodes)
    }
}

/// Tests with a write, since `statvfs` does not show user quotas. `O_TMPFILE` leaves no file behind.
fn is_over_quota(directory: &Path) -> bool {
    let file =
        File::options().write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(directory);
    // Write 1 MiB: a quota is seldom used up exactly, since a write that would exceed it is refused.
    let written = file.and_then(|mut file| file.write_all(&vec![0; 1 << 20]));
    written.is_err_and(|error| error.kind() == io::ErrorKind::QuotaExceeded)
}

fn mount_point_of(directory: &Path) -> &Path {
    let device = |path: &Path| fs::metadata(path).ok().map(|found| found.dev());
    let own = device(directory);
    directory.ancestors().take_while(|above| device(above) == own).last().unwrap_or(directory)
}
