//! Finds the host files that stay visible in a job's private directories: everything in `/dev/shm`, what
//! its Prolog created in `/run/user`, and the entries of a private `/tmp` that contain the job's own paths.
//! All of this runs as the job's user.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Context;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use jobfence_types::Uid;

pub(super) const SHARED_MEMORY: &str = "/dev/shm";
pub(super) const TERMINALS: &str = "/dev/pts";
pub(super) const USER_RUNTIME: &str = "/run/user";
/// Entries of a user's runtime directory through which a job could start processes outside its fence.
const SERVICE_SOCKETS: [&str; 2] = ["systemd", "bus"];
const MAX_LINKS: usize = 40;
/// Each entry needs a bind mount.
const MAX_SHARED_ENTRIES: usize = 512;

/// The paths on the host that a job must reach.
#[derive(Default)]
pub struct Needs {
    pub chdir: PathBuf,
    /// Created on the host if missing, since otherwise they would be deleted with the job's private directories.
    pub outputs: Vec<PathBuf>,
    pub others: Vec<PathBuf>,
    /// The job's own directory on disk.
    pub directory: Option<PathBuf>,
    /// When its Prolog began, if it has one.
    pub prolog_began: Option<SystemTime>,
}

pub(super) enum Entry {
    Directory(File),
    File(File),
    Link { target: PathBuf, owner: u32 },
}

impl Entry {
    fn of(handle: File) -> io::Result<Self> {
        let found = handle.metadata()?;
        Ok(if found.is_symlink() {
            Self::Link { target: nix::fcntl::readlinkat(&handle, "")?.into(), owner: found.uid() }
        } else if found.is_dir() {
            Self::Directory(handle)
        } else {
            Self::File(handle)
        })
    }
}

#[derive(Default)]
pub struct Kept {
    pub(super) entries: BTreeMap<PathBuf, Entry>,
    /// The temporary directory that is the job's working directory, and is therefore not made private.
    pub whole: Option<PathBuf>,
    /// Whether `/dev/pts` stays the host's, because one of the job's files is a terminal there.
    pub(super) terminals: bool,
    pub notes: Vec<String>,
}

impl Kept {
    /// `places` are canonical.
    pub fn find(places: &[&Path], needs: &Needs, uid: Uid) -> anyhow::Result<Self> {
        let whole = fs::canonicalize(&needs.chdir).ok().filter(|chdir| places.contains(&&**chdir));
        let terminals =
            needs.outputs.iter().chain(&needs.others).any(|it| it.starts_with(TERMINALS));
        let mut kept = Self { whole, terminals, ..Self::default() };
        let inputs = needs.others.iter().chain([&needs.chdir]).map(|path| (path, false));
        for (path, is_output) in needs.outputs.iter().map(|path| (path, true)).chain(inputs) {
            for path in [path.clone(), resolved(path)] {
                kept.keep(places, path.clone(), is_output)
                    .with_context(|| path.display().to_string())?;
            }
        }
        let shared = fs::canonicalize(SHARED_MEMORY).ok();
        if let Some(shared) =
            shared.filter(|it| places.contains(&&**it) && kept.whole.as_ref() != Some(it))
        {
            kept.keep_shared_memory(&shared).context(SHARED_MEMORY)?;
        }
        if let Some(began) = needs.prolog_began {
            kept.keep_runtime_files(uid, began).context(USER_RUNTIME)?;
        }
        Ok(kept)
    }

    fn keep_shared_memory(&mut self, place: &Path) -> io::Result<()> {
        let may =
            |path: &Path, access| faccessat(AT_FDCWD, path, access, AtFlags::AT_EACCESS).is_ok();
        let mut entries = entries_of(place);
        entries.retain(|(path, found)| {
            found.is_symlink()
                || may(path, if found.is_dir() { AccessFlags::X_OK } else { AccessFlags::R_OK })
                || may(path, AccessFlags::W_OK)
        });
        if entries.len() > MAX_SHARED_ENTRIES {
            let count = entries.len();
            self.notes.push(format!("of the {count} entries in the node's {SHARED_MEMORY}, the job sees the newest {MAX_SHARED_ENTRIES}"));
            entries.sort_by_key(|(_, found)| std::cmp::Reverse(changed_at(found)));
        }
        entries.into_iter().take(MAX_SHARED_ENTRIES).try_for_each(|(path, _)| self.keep_entry(path))
    }

    fn keep_runtime_files(&mut self, uid: Uid, prolog_began: SystemTime) -> io::Result<()> {
        let Ok(top) = fs::metadata(USER_RUNTIME) else { return Ok(()) };
        let own = Path::new(USER_RUNTIME).join(uid.to_string());
        for (path, found) in entries_of(Path::new(USER_RUNTIME)) {
            let is_a_logins = found.dev() != top.dev()
                || SERVICE_SOCKETS.iter().any(|name| path.join(name).symlink_metadata().is_ok());
            if !is_a_logins {
                self.keep_entry(path)?;
            } else if path == own {
                // Keep only what the Prolog created. The rest belongs to the login, such as its services' sockets.
                let is_the_prologs = |(path, found): &(PathBuf, fs::Metadata)| {
                    changed_at(found) >= prolog_began
                        && !SERVICE_SOCKETS.iter().any(|it| path.ends_with(it))
                };
                let mut made = entries_of(&path).into_iter().filter(is_the_prologs);
                made.try_for_each(|(path, _)| self.keep_entry(path))?;
            }
        }
        Ok(())
    }

    fn keep_entry(&mut self, path: PathBuf) -> io::Result<()> {
        match open_handle(&path).and_then(Entry::of) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            entry => entry.map(|entry| drop(self.entries.insert(path, entry))),
        }
    }

    fn keep(&mut self, places: &[&Path], mut path: PathBuf, is_output: bool) -> io::Result<()> {
        for _ in 0..MAX_LINKS {
            let private = places.iter().filter(|place| self.whole.as_deref() != Some(**place));
            let Some((place, inside)) =
                private.filter_map(|place| Some((*place, path.strip_prefix(place).ok()?))).next()
            else {
                return Ok(());
            };
            let mut parts = inside.components();
            let Some(Component::Normal(name)) = parts.next() else { return Ok(()) };
            let (top, below) = (place.join(name), parts.as_path());
            let handle = match open_handle(&top) {
                Err(error) if error.kind() == ErrorKind::NotFound && is_output => {
                    let made = if below.as_os_str().is_empty() {
                        File::create_new(&top).map(drop)
                    } else {
                        fs::create_dir(&top)
                    };
                    // Another job may have made it meanwhile.
                    open_handle(&top).or_else(|missing| made.and(Err(missing)))?
                }
                Err(error) if is_output => return Err(error),
                // If the job needs this path, the launch reports the error.
                Err(_) => return Ok(()),
                Ok(handle) => handle,
            };
            let entry = Entry::of(handle)?;
            let next = match &entry {
                Entry::Link { target, .. } => Some(place.join(target).join(below)),
                _ => None,
            };
            self.entries.insert(top, entry);
            let Some(next) = next else { return Ok(()) };
            path = next;
        }
        Ok(())
    }
}

/// The directory's entries, without those that the user cannot read or that vanish meanwhile.
fn entries_of(directory: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))).collect()
}

/// The file's ctime, rounded up, since file times come from a coarse clock that lags.
fn changed_at(file: &fs::Metadata) -> SystemTime {
    let exact = Duration::from_secs(file.ctime().unsigned_abs())
        + Duration::from_nanos(file.ctime_nsec().unsigned_abs());
    SystemTime::UNIX_EPOCH + exact + Duration::from_millis(10)
}

fn open_handle(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)
}

/// Resolves the symbolic links in the longest prefix of `path` that exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(fs::canonicalize(start).ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}
