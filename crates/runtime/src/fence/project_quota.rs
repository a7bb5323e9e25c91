//! A project quota on a job's directory. The kernel then counts its files, and stops even the
//! fastest writer before the disk is full.

use std::fs::File;
use std::io;

use nix::sys::statvfs::fstatvfs;

use super::disk_space::{Amount, Space, Unit};
use jobfence_sys::Project;
use jobfence_types::Bytes;

/// Our project ids are this plus a supervisor's pid, far above the ids that a site assigns.
const FIRST_PROJECT: u32 = 0x4a00_0000;
const PROJECTS: u32 = 1 << 22;

pub struct ProjectQuota {
    project: Project,
    /// The directory's parent, which the job cannot remove.
    disk: File,
    limits: Amount,
}

impl ProjectQuota {
    /// `None` if the file system enforces no project quotas, or the directory is already in one of the site's projects.
    pub fn start(disk: &File, directory: &File, space: Space) -> io::Result<Option<Self>> {
        let project = Project(FIRST_PROJECT + std::process::id() % PROJECTS);
        if !project.usage(disk).is_ok_and(|(_, files)| files == 0)
            || Project::of(directory)? != Project(0)
        {
            return Ok(None);
        }
        let mut quota = Self { project, disk: disk.try_clone()?, limits: Amount::default() };
        project.assign(directory)?;
        quota.follow(space, Amount::default())?;
        // If limits are enforced, and not only counted, `statvfs` on the directory reports them as its size.
        if fstatvfs(directory)?.blocks() < fstatvfs(disk)?.blocks() {
            return Ok(Some(quota));
        }
        Project(0).assign(directory)?;
        quota.lift().map(|()| None)
    }

    /// Finds the quota of a directory whose supervisor is gone.
    pub fn find(disk: File, directory: &File) -> Option<Self> {
        let is_ours = |it: &Project| (FIRST_PROJECT..FIRST_PROJECT + PROJECTS).contains(&it.0);
        let project = Project::of(directory).ok().filter(is_ours)?;
        Some(Self { project, disk, limits: Amount::default() })
    }

    pub fn held(&self) -> io::Result<Amount> {
        self.project.usage(&self.disk).map(|(bytes, files)| Amount { bytes: bytes.0, files })
    }

    /// Updates the limits so that the job can use half of the node's reserve, and always at least its fair share.
    pub fn follow(&mut self, space: Space, part: Amount) -> io::Result<()> {
        let held = self.held()?;
        let limits = Amount::from_each(|unit: Unit| {
            let (free, reserve) = (space.free.get(unit), space.reserve.get(unit));
            (held.get(unit) + free).saturating_sub(reserve / 2).max(part.get(unit)).max(1)
        });
        if std::mem::replace(&mut self.limits, limits) != limits {
            self.project.set_limits(&self.disk, Bytes(limits.bytes), limits.files)?;
        }
        Ok(())
    }

    pub fn lift(self) -> io::Result<()> {
        self.project.set_limits(&self.disk, Bytes(0), 0)
    }
}
