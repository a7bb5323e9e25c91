//! Creates, measures and removes the job's temporary directory on disk.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::disk_watch::DiskWatch;
use super::life::Job;
use crate::fence::{Amount, JobDirectory, ProjectQuota};
use crate::launch::HelperProcess;
use jobfence_types::{Bytes, Level, Report};

/// Gives the root hooks the directory's path.
const VARIABLE: &str = "JOBFENCE_TMPDIR";
/// The daemon later removes whatever is left after this timeout.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(600);

impl Job {
    pub fn make_directory_on_disk(&mut self) -> anyhow::Result<()> {
        let (plan, account) = (&self.fence.plan, &self.run.command.account);
        if !plan.has_job_directory() {
            return Ok(());
        }
        if self.run.rules.makes_disk_directory {
            let parent = &plan.isolation.disk_directory;
            DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(parent)
                .with_context(|| format!("cannot make {}", parent.display()))?;
        }
        let (ids, socket) = ((account.uid, account.gid), &self.run.rules.socket);
        let (directory, opened) = match JobDirectory::create(plan, self.report.id, ids, socket) {
            Ok(made) => made,
            // A full or read-only disk must not stop the jobs that need no room on it.
            Err(error) if plan.isolation.private_directories.is_empty() => {
                let parent = JobDirectory::parent(plan).display();
                self.report.note(format!(
                    "its TMPDIR is /tmp, since none can be made in {parent}: {error}"
                ));
                self.report.enforcement.scratch = Level::None;
                return Ok(());
            }
            Err(error) => {
                let parent = plan.isolation.disk_directory.display();
                anyhow::bail!("cannot make the job's private /tmp in {parent}: {error}")
            }
        };
        self.take_directory(directory.clone());
        if nix::unistd::geteuid().is_root() {
            let watch = DiskWatch::start(&directory.path, &opened, &self.report, &self.run.rules)
                .with_context(|| format!("cannot watch {}", directory.path.display()))?;
            if watch.has_quota() && self.report.enforcement.scratch == Level::Watched {
                self.report.enforcement.scratch = Level::Kernel;
            }
            self.disk_watch = Some(watch);
        }
        Ok(())
    }

    /// Finds the existing directory of a job whose supervisor is gone.
    pub fn find_directory_on_disk(&mut self) {
        let (plan, job) = (&self.fence.plan, &self.report);
        let started_at = job.started_at.and_then(|at| at.try_into().ok());
        let found = started_at.filter(|_| plan.has_job_directory()).and_then(|started_at| {
            JobDirectory::find(plan, job.id, job.uid, &self.run.rules.socket, started_at)
        });
        found.into_iter().for_each(|directory| self.take_directory(directory));
    }

    fn take_directory(&mut self, directory: JobDirectory) {
        let private = &self.fence.plan.isolation.private_directories;
        if private.is_empty() {
            self.run.prolog_env.insert(VARIABLE.to_owned(), (&directory.path).into());
            self.tmpdir.clone_from(&directory.path);
        } else if !private.iter().any(|path| path == Path::new("/tmp")) {
            self.tmpdir.clone_from(&private[0]);
        }
        self.directory = Some(directory);
    }

    /// Starts a helper process that measures the directory's contents and then runs `more`.
    pub fn start_measuring(
        &self,
        directory: &JobDirectory,
        more: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<HelperProcess> {
        let pids = Vec::from_iter(self.fence.members(crate::fence::Scope::Job)?);
        let mounted_at = &self.fence.plan.isolation.private_directories;
        Ok(HelperProcess::fork(|| {
            let held = Amount::held_in(&directory.path, mounted_at, &pids);
            let failure = more().err().map(|error| format!("{error:#}"));
            serde_json::to_string(&(held, failure)).unwrap_or_default()
        })?)
    }

    pub fn remove_directory_on_disk(&mut self, awaits_epilog: bool) {
        let Some(directory) = self.directory.take() else { return };
        let removed = self.remove(&directory, awaits_epilog);
        let path = directory.path.display();
        self.note_failure(removed.with_context(|| format!("{path} could not be removed")));
    }

    fn remove(&mut self, directory: &JobDirectory, awaits_epilog: bool) -> anyhow::Result<()> {
        // Keep the watch until the files are removed: while it exists, other jobs wait for this space.
        let mut watch = self.disk_watch.take();
        let quota = match &mut watch {
            Some(watch) => watch.take_quota(),
            None => abandoned_quota(&directory.path),
        };
        if !directory.remove_if_empty() {
            // Save the verdict first, since removal can take minutes and we may crash meanwhile.
            if let Some(verdict) = self.verdict.clone() {
                let ended_at = (!awaits_epilog).then(jiff::Timestamp::now);
                self.link
                    .save(&mut Report { verdict, ended_at, ..self.report.clone() }, awaits_epilog);
            }
            let helper = self.start_measuring(directory, || directory.remove())?;
            let helper = self.wait_for_helper(helper, Instant::now() + REMOVAL_TIMEOUT)?;
            let (held, failure) = measurement(&helper)?;
            anyhow::ensure!(failure.is_none(), "{}", failure.unwrap_or_default());
            let usage = &mut self.report.usage;
            usage.scratch_disk_peak_bytes = usage.scratch_disk_peak_bytes.max(Bytes(held.bytes));
            if held.files > 0 {
                let private = &self.fence.plan.isolation.private_directories;
                let place =
                    if private.is_empty() { "$TMPDIR" } else { "private directories on disk" };
                self.note_discarded(Bytes(held.bytes), place);
            }
        }
        Ok(quota.map_or(Ok(()), ProjectQuota::lift)?)
    }

    pub fn note_discarded(&mut self, bytes: Bytes, place: &str) {
        self.report.usage.scratch_discarded_bytes.0 += bytes.0;
        self.report.note(match bytes {
            Bytes(0) => format!("empty files in its {place} were discarded"),
            _ => format!("{bytes} of files in its {place} were discarded"),
        });
    }
}

/// Parses the output of `start_measuring`'s helper: the amount measured, and any error from `more`.
pub fn measurement(helper: &HelperProcess) -> anyhow::Result<(Amount, Option<String>)> {
    serde_json::from_str(&helper.output())
        .ok()
        .with_context(|| format!("its helper {}", helper.exit_summary()))
}

fn abandoned_quota(path: &Path) -> Option<ProjectQuota> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = File::options().read(true).custom_flags(flags).open(path).ok()?;
    ProjectQuota::find(File::open(path.parent()?).ok()?, &directory)
}
