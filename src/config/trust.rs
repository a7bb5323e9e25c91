//! Refusing a file that someone other than root could have written.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};

use crate::job::Uid;

/// As in the kernel.
const MOST_LINKS: u32 = 40;

/// Checks the file, and every directory and link on the way to it. `admin` is trusted like root.
pub fn ensure_trusted(path: &Path, admin: Uid) -> anyhow::Result<()> {
    let target = fs::metadata(path)?;
    if target.file_type().is_char_device() {
        return Ok(());
    }
    // Such as a shell's `<(…)`, which has no place in a directory.
    if target.file_type().is_fifo() {
        return check(path, &target, admin);
    }
    let mut links_left = MOST_LINKS;
    check(Path::new("/"), &fs::metadata("/")?, admin)?;
    walk("/".into(), &std::path::absolute(path)?, admin, &mut links_left).map(drop)
}

fn walk(mut at: PathBuf, rest: &Path, admin: Uid, links_left: &mut u32) -> anyhow::Result<PathBuf> {
    for part in rest.components() {
        if part == Component::ParentDir {
            at.pop();
            continue;
        }
        let next = at.join(part);
        let found = fs::symlink_metadata(&next)?;
        check(&next, &found, admin)?;
        at = if found.is_symlink() {
            *links_left = links_left.checked_sub(1).context("too many symbolic links")?;
            walk(at, &fs::read_link(next)?, admin, links_left)?
        } else {
            next
        };
    }
    Ok(at)
}

fn check(path: &Path, found: &Metadata, admin: Uid) -> anyhow::Result<()> {
    let (shown, owner, mode) = (path.display(), Uid(found.uid()), found.mode() & 0o7777);
    ensure!(
        owner == Uid::ROOT || owner == admin,
        "{shown} belongs to uid {owner}, who could make root run anything; give it to root"
    );
    // In a sticky directory, such as /tmp, nobody can replace what is root's.
    let is_sticky = found.is_dir() && mode & libc::S_ISVTX != 0;
    ensure!(
        found.is_symlink() || is_sticky || mode & 0o022 == 0,
        "{shown} is writable by others than root (mode {mode:o}); run `chmod go-w` on it"
    );
    Ok(())
}
