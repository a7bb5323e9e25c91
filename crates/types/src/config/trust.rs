//! Rejects files that someone other than root could have written.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};

use crate::Uid;

/// The kernel's limit on symbolic links in one path lookup.
const MAX_LINKS: u32 = 40;

/// Like `ensure_trusted`, for a file that was already read. Also checks that `path` still leads to that file.
pub fn ensure_was_trusted(path: &Path, read: &Metadata, admin: Uid) -> anyhow::Result<()> {
    // Such as /dev/null, or a shell's `<(…)`, which has no parent directory to check.
    if read.file_type().is_char_device() || read.file_type().is_fifo() {
        check_owner(path, read, admin)?;
        ensure!(
            !read.file_type().is_fifo() || read.mode() & 0o022 == 0,
            "others than root may write to the pipe"
        );
        return Ok(());
    }
    ensure_trusted(path, admin)?;
    let now = fs::metadata(path)?;
    ensure!(
        (now.dev(), now.ino()) == (read.dev(), read.ino()),
        "it was replaced while it was read"
    );
    Ok(())
}

/// Checks the file, and every directory and link on the way to it. `admin` is trusted like root.
pub fn ensure_trusted(path: &Path, admin: Uid) -> anyhow::Result<()> {
    let mut links_left = MAX_LINKS;
    check_mode(&walk("/".into(), &std::path::absolute(path)?, admin, &mut links_left)?)
}

/// Resolves `rest` from `at`, checking each component, and returns the resolved path.
fn walk(mut at: PathBuf, rest: &Path, admin: Uid, links_left: &mut u32) -> anyhow::Result<PathBuf> {
    for part in rest.components() {
        match part {
            Component::ParentDir => {
                at.pop();
                continue;
            }
            Component::Normal(_) => check_mode(&at)?,
            _ => {}
        }
        let next = at.join(part);
        let found = fs::symlink_metadata(&next)?;
        check_owner(&next, &found, admin)?;
        at = if found.is_symlink() {
            *links_left = links_left.checked_sub(1).context("too many symbolic links")?;
            walk(at, &fs::read_link(next)?, admin, links_left)?
        } else {
            next
        };
    }
    Ok(at)
}

fn check_owner(path: &Path, found: &Metadata, admin: Uid) -> anyhow::Result<()> {
    let owner = Uid(found.uid());
    ensure!(
        owner == Uid::ROOT || owner == admin,
        "{} belongs to uid {owner}, who could make root run anything; give it to root",
        path.display()
    );
    Ok(())
}

fn check_mode(path: &Path) -> anyhow::Result<()> {
    let found = fs::metadata(path)?;
    let mode = found.mode() & 0o7777;
    // In a sticky directory, such as /tmp, other users cannot replace root's files.
    let is_sticky = found.is_dir() && mode & libc::S_ISVTX != 0;
    ensure!(
        is_sticky || mode & 0o022 == 0,
        "{} is writable by others than root (mode {mode:o}); run `chmod go-w` on it",
        path.display()
    );
    Ok(())
}
