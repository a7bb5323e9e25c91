//! What a job keeps of the host's temporary directories: each entry that holds one of its paths.
//! All of this runs as the job's user.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::Context;

const MOST_LINKS: usize = 40;

/// The paths on the host that a job must reach.
#[derive(Default)]
pub struct Needs {
    pub chdir: PathBuf,
    /// Made if they are missing, since otherwise they would go with the job.
    pub outputs: Vec<PathBuf>,
    pub others: Vec<PathBuf>,
}

pub(super) enum Entry {
    Directory(File),
    File(File),
    Link { target: PathBuf, owner: u32 },
}

#[derive(Default)]
pub struct Kept {
    pub(super) entries: BTreeMap<PathBuf, Entry>,
    /// The temporary directory in which the job works, and which therefore stays the host's.
    pub whole: Option<PathBuf>,
}

impl Kept {
    /// `places` are canonical.
    pub fn find(places: &[&Path], needs: &Needs) -> anyhow::Result<Self> {
        let whole = fs::canonicalize(&needs.chdir).ok().filter(|chdir| places.contains(&&**chdir));
        let mut kept = Self { entries: BTreeMap::new(), whole };
        let inputs = needs.others.iter().chain([&needs.chdir]).map(|path| (path, false));
        for (path, is_output) in needs.outputs.iter().map(|path| (path, true)).chain(inputs) {
            for path in [path.clone(), resolved(path)] {
                kept.keep(places, path.clone(), is_output)
                    .with_context(|| path.display().to_string())?;
            }
        }
        Ok(kept)
    }

    fn keep(&mut self, places: &[&Path], mut path: PathBuf, is_output: bool) -> io::Result<()> {
        for _ in 0..MOST_LINKS {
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
                // The launch says so, if it matters.
                Err(_) => return Ok(()),
                Ok(handle) => handle,
            };
            let found = handle.metadata()?;
            let kind = found.file_type();
            if !kind.is_symlink() {
                self.entries.insert(
                    top,
                    if kind.is_dir() { Entry::Directory(handle) } else { Entry::File(handle) },
                );
                return Ok(());
            }
            let target = PathBuf::from(nix::fcntl::readlinkat(&handle, "")?);
            path = place.join(&target).join(below);
            self.entries.insert(top, Entry::Link { target, owner: found.uid() });
        }
        Ok(())
    }
}

fn open_handle(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path)
}

/// Without links, as far as it exists.
fn resolved(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(fs::canonicalize(start).ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.to_owned())
}
