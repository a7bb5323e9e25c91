//! Sets up the mounts in a job's private mount namespace.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::disk::Disk;
use super::kept::{Entry, Kept, SHARED_MEMORY, TERMINALS, USER_RUNTIME};
use super::plan::{SPOOL, source_name};
use super::{FencePlan, Imex, MpsPlan, Scratch, imex};

/// Each job has its own small tmpfs here. The path must be short: at 88 bytes the MPS daemon
/// exits without an error message.
pub const MPS_MOUNT_POINT: &str = "/run/jobfence-mps";
/// A temporary mount point for each new file system. Any directory that every host has would do.
const STAGE: &str = "/etc";
const ST_NOSYMFOLLOW: u64 = 0x2000;
const NONE: Option<&str> = None;
const NOSUID_NODEV: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);

/// Moves this process into a mount namespace of its own.
pub fn leave_host_mounts() -> nix::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    // Slave propagation, so that the host's autofs mounts still appear here and ours never reach the host.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
}

struct Place {
    path: PathBuf,
    is_on_disk: bool,
}

pub struct Mounts<'a> {
    plan: &'a FencePlan,
    places: Vec<Place>,
    /// The storage behind the on-disk places: the file system of `--tmp`, or else the job's directory.
    disk: Option<Disk>,
    directory: Option<File>,
}

impl<'a> Mounts<'a> {
    /// Moves this process into new namespaces, and mounts nothing yet.
    pub fn begin(plan: &'a FencePlan, job_directory: Option<&Path>) -> anyhow::Result<Self> {
        let (size, directory) = (plan.request.tmp_bytes, &plan.isolation.disk_directory);
        let disk = (size.0 > 0).then(|| Disk::make(directory, size)).transpose();
        let disk = disk.with_context(|| format!("{size} of scratch in {}", directory.display()))?;
        leave_host_mounts().context("a mount namespace")?;
        if plan.isolation.ipc {
            unshare(CloneFlags::CLONE_NEWIPC).context("an IPC namespace")?;
        }
        let mut places: Vec<Place> = Vec::new();
        let on_disk = plan.isolation.private_directories.iter().map(|path| (&**path, true));
        for (name, is_on_disk) in on_disk.chain([(Path::new(SHARED_MEMORY), false)]) {
            // A directory may be missing, or be a symbolic link into another of them.
            let path = fs::canonicalize(name).ok().filter(|path| {
                plan.isolation.scratch && places.iter().all(|place| !path.starts_with(&place.path))
            });
            places.extend(path.map(|path| Place { path, is_on_disk }));
        }
        let directory = job_directory.filter(|_| places.iter().any(|place| place.is_on_disk));
        let directory = directory.map(File::open).transpose().context("the job's directory")?;
        Ok(Self { plan, places, disk, directory })
    }

    pub fn places(&self) -> Vec<&Path> {
        self.places.iter().map(|place| &*place.path).collect()
    }

    /// Makes the mounts. No process of the job runs in this namespace yet, so the user cannot swap these paths.
    pub fn finish(mut self, kept: &Kept, uid: u32, gid: u32) -> anyhow::Result<Scratch> {
        self.places.retain(|place| Some(&place.path) != kept.whole.as_ref());
        let size = self.plan.request.memory_bytes.0 + self.plan.request.swap_bytes.0;
        // An inode takes about 1 KiB, which only level `kernel` would charge to the job.
        let options = format!("size={size},nr_inodes={},mode=755", size / 1024);
        mount_new("tmpfs", STAGE, &options)?;
        if self.plan.isolation.user_services && Path::new(USER_RUNTIME).is_dir() {
            bind_from_stage(0o755, Path::new(USER_RUNTIME))?;
            let own = Path::new(USER_RUNTIME).join(uid.to_string());
            if !kept.entries.contains_key(&own) {
                make_directory(&own, 0o700)?;
                chown(own, Some(uid), Some(gid))?;
            }
        }
        if self.plan.has_spool() {
            fs::create_dir_all(SPOOL).context(SPOOL)?;
            bind_from_stage(0o700, Path::new(SPOOL))?;
            chown(SPOOL, Some(uid), Some(gid))?;
        }
        let memory = self.bind_places(false)?;
        let disk = self.disk.as_ref().map(|disk| {
            disk.mount(Path::new(STAGE), NOSUID_NODEV).context("the scratch disk")?;
            self.bind_places(true)
        });
        let disk = disk.transpose()?;
        if let Some(directory) = &self.directory {
            bind(&by_descriptor(directory), Path::new(STAGE)).context("the job's directory")?;
            self.bind_places(true)?;
        }
        for (path, entry) in &kept.entries {
            restore(path, entry).with_context(|| path.display().to_string())?;
        }
        if let Some(mps) = self.plan.mps.as_ref().filter(|_| self.plan.mounts_mps()) {
            mount_for_mps(mps, uid, gid)?;
        }
        if self.plan.imex != Imex::Any {
            imex::mount_directory()?;
        }
        if self.plan.isolation.ipc && Path::new("/dev/mqueue").is_dir() {
            mount_new("mqueue", "/dev/mqueue", "")?;
        }
        if self.plan.isolation.terminals > 0 && !kept.terminals && Path::new(TERMINALS).is_dir() {
            mount_terminals(self.plan.isolation.terminals).context(TERMINALS)?;
        }
        if self.plan.request.isolate_pids {
            mount_new("proc", "/proc", "")?;
        }
        Ok(Scratch::new(memory, disk)?)
    }

    /// Bind-mounts a directory of the staged file system over each place, and unmounts `STAGE`. Returns its root.
    fn bind_places(&self, on_disk: bool) -> anyhow::Result<File> {
        for place in self.places.iter().filter(|place| place.is_on_disk == on_disk) {
            bind_from_stage(0o1777, &place.path)?;
        }
        let root = File::open(STAGE)?;
        umount2(STAGE, MntFlags::MNT_DETACH)?;
        Ok(root)
    }
}

fn mount_for_mps(mps: &MpsPlan, uid: u32, gid: u32) -> anyhow::Result<()> {
    fs::create_dir_all(MPS_MOUNT_POINT).context(MPS_MOUNT_POINT)?;
    let borrowed = mps.borrowed_directory.as_ref().zip(mps.borrowed_shared_memory.as_ref());
    let Some((pipes, shared_memory)) = borrowed else {
        return mount_new(
            "tmpfs",
            MPS_MOUNT_POINT,
            &format!("size=4m,mode=700,uid={uid},gid={gid}"),
        );
    };
    // MPS sees the node's files, and a container must not point its logs at one of them.
    let no_links = MsFlags::from_bits_retain(libc::MS_NOSYMFOLLOW);
    let flags = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | NOSUID_NODEV | no_links;
    for (source, target) in [(pipes, MPS_MOUNT_POINT), (shared_memory, SHARED_MEMORY)] {
        let is_read_only = statvfs(source)?.f_flag.contains(StatVfsMountFlags::RDONLY);
        let flags = if is_read_only { flags | MsFlags::MS_RDONLY } else { flags };
        mount(Some(source), target, NONE, MsFlags::MS_BIND, NONE)
            .and_then(|()| mount(NONE, target, NONE, flags, NONE))
            .with_context(|| source.display().to_string())?;
        ensure!(
            statvfs(target)?.f_flag.bits() & ST_NOSYMFOLLOW != 0,
            "MPS for a container needs Linux 5.10"
        );
    }
    // An earlier job's containers, or its MPS, may have left anything there.
    for entry in fs::read_dir(MPS_MOUNT_POINT)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?
        } else {
            fs::remove_file(entry.path())?
        }
    }
    Ok(chown(MPS_MOUNT_POINT, Some(uid), Some(gid))?)
}

fn mount_new(kind: &str, at: &str, options: &str) -> anyhow::Result<()> {
    mount(Some(kind), at, Some(kind), NOSUID_NODEV, Some(options))
        .with_context(|| format!("mount -t {kind} -o {options:?}"))
}

/// Group 5 is `tty` on every distribution; systemd and container runtimes assume that too.
fn mount_terminals(limit: u32) -> nix::Result<()> {
    let options = format!("newinstance,max={limit},gid=5,mode=620,ptmxmode=666");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
    mount(Some("devpts"), TERMINALS, Some("devpts"), flags, Some(&*options))?;
    // In a container, `/dev/ptmx` may be a mount of the host's.
    bind(&Path::new(TERMINALS).join("ptmx"), Path::new("/dev/ptmx"))
}

fn make_directory(path: &Path, mode: u32) -> std::io::Result<()> {
    fs::create_dir(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn bind_from_stage(mode: u32, place: &Path) -> anyhow::Result<()> {
    let source = Path::new(STAGE).join(source_name(place));
    match make_directory(&source, mode) {
        // Left by the namespace setup of an earlier step that failed to start.
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        made => made?,
    }
    bind(&source, place).with_context(|| place.display().to_string())
}

fn bind(source: &Path, target: &Path) -> nix::Result<()> {
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
}

fn by_descriptor(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn restore(path: &Path, entry: &Entry) -> std::io::Result<()> {
    let (handle, made) = match entry {
        // Keep the owner, which `fs.protected_symlinks` checks for links in a sticky directory.
        Entry::Link { target, owner } => {
            return symlink(target, path).and_then(|()| lchown(path, Some(*owner), None));
        }
        Entry::Directory(handle) => (handle, fs::create_dir(path)),
        Entry::File(handle) => (handle, File::create_new(path).map(drop)),
    };
    match made.map(|()| bind(&by_descriptor(handle), path))? {
        // The host's file was removed after we opened it.
        Err(nix::Error::ENOENT) if path.is_dir() => fs::remove_dir(path),
        Err(nix::Error::ENOENT) => fs::remove_file(path),
        // Stop propagation, since a later login mounts a runtime directory here with its service manager's sockets.
        Ok(()) if path.starts_with(USER_RUNTIME) => {
            Ok(mount(NONE, path, NONE, MsFlags::MS_PRIVATE, NONE)?)
        }
        bound => Ok(bound?),
    }
}
