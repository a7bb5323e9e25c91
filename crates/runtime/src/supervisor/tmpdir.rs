//! Creates and removes the job's temporary directory on disk.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context as _;

use super::context::{Awaited, Context};
use super::disk_watch::{DiskWatch, measurement, start_measuring};
use crate::fence::{JobDirectory, ProjectQuota};
use crate::launch::HelperProcess;
use jobfence_types::{Bytes, Level};

/// Gives the root hooks the directory's path.
const VARIABLE: &str = "JOBFENCE_TMPDIR";
/// The daemon later removes whatever is left after this timeout.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(600);

pub struct Tmpdir {
    pub directory: JobDirectory,
    /// `None` without root, and for a job whose supervisor was lost.
    pub watch: Option<DiskWatch>,
}

impl Tmpdir {
    /// `None` if the job gets no directory.
    pub fn create(cx: &mut Context) -> anyhow::Result<Option<Self>> {
        let (plan, account) = (&cx.fence.plan, &cx.run.command.account);
        if !plan.has_job_directory() {
            return Ok(None);
        }
        if cx.run.rules.makes_disk_directory {
            let parent = &plan.isolation.disk_directory;
            DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(parent)
                .with_context(|| format!("cannot make {}", parent.display()))?;
        }
        let (ids, socket) = ((account.uid, account.gid), &cx.run.rules.socket);
        let (directory, opened) = match JobDirectory::create(plan, cx.report.id, ids, socket) {
            Ok(made) => made,
            // A full or read-only disk must not stop the jobs that need no room on it.
            Err(error) if plan.isolation.private_directories.is_empty() => {
                let parent = JobDirectory::parent(plan).display();
                cx.report.note(format!(
                    "its TMPDIR is /tmp, since none can be made in {parent}: {error}"
                ));
                cx.report.enforcement.scratch = Level::None;
                return Ok(None);
            }
            Err(error) => {
                let parent = plan.isolation.disk_directory.display();
                anyhow::bail!("cannot make the job's private /tmp in {parent}: {error}")
            }
        };

        let mut tmpdir = Self::announce(cx, directory);
        if nix::unistd::geteuid().is_root() {
            let path = &tmpdir.directory.path;
            let watch = DiskWatch::start(path, &opened, &cx.report, &cx.run.rules)
                .with_context(|| format!("cannot watch {}", path.display()));
            let watch = match watch {
                Ok(watch) => watch,
                Err(error) => {
                    // The directory is still empty, but may have a quota already.
                    let removed = tmpdir.remove(cx, |_| ());
                    cx.note_failure(removed.map(drop));
                    return Err(error);
                }
            };
            if watch.has_quota() && cx.report.enforcement.scratch == Level::Watched {
                cx.report.enforcement.scratch = Level::Kernel;
            }
            tmpdir.watch = Some(watch);
        }
        Ok(Some(tmpdir))
    }

    /// Finds the existing directory of a job whose supervisor is gone.
    pub fn find(cx: &mut Context) -> Option<Self> {
        let (plan, job) = (&cx.fence.plan, &cx.report);
        let started_at = job.started_at.and_then(|at| at.try_into().ok());
        let found = started_at.filter(|_| plan.has_job_directory()).and_then(|started_at| {
            JobDirectory::find(plan, job.id, job.uid, &cx.run.rules.socket, started_at)
        });
        found.map(|directory| Self::announce(cx, directory))
    }

    /// Gives the path to the steps and the root hooks.
    fn announce(cx: &mut Context, directory: JobDirectory) -> Self {
        let private = &cx.fence.plan.isolation.private_directories;
        if private.is_empty() {
            cx.run.prolog_env.insert(VARIABLE.to_owned(), (&directory.path).into());
            cx.tmpdir.clone_from(&directory.path);
        } else if !private.iter().any(|path| path == Path::new("/tmp")) {
            cx.tmpdir.clone_from(&private[0]);
        }
        Self { directory, watch: None }
    }

    /// Removes an empty directory at once. Otherwise it calls `before_slow_removal`, and starts a helper.
    pub fn remove(
        mut self,
        cx: &mut Context,
        before_slow_removal: impl FnOnce(&Context),
    ) -> anyhow::Result<Option<Removal>> {
        let quota = match &mut self.watch {
            Some(watch) => watch.take_quota(),
            None => abandoned_quota(&self.directory.path),
        };
        if self.directory.remove_if_empty() {
            return quota
                .map_or(Ok(()), ProjectQuota::lift)
                .map(|()| None)
                .with_context(|| self.not_removed());
        }
        before_slow_removal(cx);
        let helper = start_measuring(cx, &self.directory, || self.directory.remove())
            .with_context(|| self.not_removed())?;
        let helper = cx.await_helper(helper, Instant::now() + REMOVAL_TIMEOUT);
        Ok(Some(Removal { tmpdir: self, quota, helper }))
    }

    fn not_removed(&self) -> String {
        format!("{} could not be removed", self.directory.path.display())
    }
}

pub struct Removal {
    /// Kept for its watch: while that exists, other jobs wait for this space.
    tmpdir: Tmpdir,
    quota: Option<ProjectQuota>,
    helper: Awaited,
}

impl Removal {
    /// Returns true once the files are gone.
    pub fn poll(&mut self, cx: &mut Context) -> anyhow::Result<bool> {
        let Some(helper) = cx.poll_helper(&self.helper).transpose() else { return Ok(false) };
        let finished = helper.and_then(|helper| self.finish(cx, &helper));
        finished.map(|()| true).with_context(|| self.tmpdir.not_removed())
    }

    fn finish(&mut self, cx: &mut Context, helper: &HelperProcess) -> anyhow::Result<()> {
        let (held, failure) = measurement(helper)?;
        anyhow::ensure!(failure.is_none(), "{}", failure.unwrap_or_default());
        let usage = &mut cx.report.usage;
        usage.scratch_disk_peak_bytes = usage.scratch_disk_peak_bytes.max(Bytes(held.bytes));
        if held.files > 0 {
            let private = &cx.fence.plan.isolation.private_directories;
            let place = if private.is_empty() { "$TMPDIR" } else { "private directories on disk" };
            cx.note_discarded(Bytes(held.bytes), place);
        }

        Ok(self.quota.take().map_or(Ok(()), ProjectQuota::lift)?)
    }
}

fn abandoned_quota(path: &Path) -> Option<ProjectQuota> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = File::options().read(true).custom_flags(flags).open(path).ok()?;
    ProjectQuota::find(File::open(path.parent()?).ok()?, &directory)
}
