//! `jobfence slurm-links`: symlinks named after Slurm's commands. Only made on request, lest they shadow a real Slurm.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::COMMANDS;
use crate::args::LinksArgs;
use crate::say;

/// Compares only the file name, so that a link still counts as ours after the program has moved.
fn is_ours(path: &Path, program: &Path) -> bool {
    fs::read_link(path).is_ok_and(|target| target.file_name() == program.file_name())
}

pub fn link(LinksArgs { directory, force, remove }: LinksArgs) -> anyhow::Result<()> {
    let program = std::env::current_exe()?;
    let links = COMMANDS.map(|(name, _)| directory.join(name));
    let is_foreign = |path: &PathBuf| path.symlink_metadata().is_ok() && !is_ours(path, &program);
    let search_path =
        Vec::from_iter(std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()));
    if !remove {
        if let Some(other) = links.iter().find(|link| is_foreign(link)) {
            anyhow::bail!(
                "{} is another program, and is left alone; choose another directory",
                other.display()
            );
        }
        let other = search_path
            .iter()
            .map(|place| place.join("sbatch"))
            .find(is_foreign)
            .unwrap_or_default();
        ensure!(
            force || other.as_os_str().is_empty(),
            "{} is on the PATH, and the links could shadow it; --force makes them anyway",
            other.display()
        );
        fs::create_dir_all(&directory).with_context(|| directory.display().to_string())?;
    }
    for link in links.iter().filter(|link| !is_foreign(link)) {
        match fs::remove_file(link) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ if remove => Ok(()),
            _ => std::os::unix::fs::symlink(&program, link),
        }
        .with_context(|| link.display().to_string())?;
    }
    let place = fs::canonicalize(&directory).ok();
    if !remove && !search_path.iter().any(|entry| fs::canonicalize(entry).ok() == place) {
        say(format!("{} is not on the PATH; add it to use them", directory.display()));
    }
    Ok(())
}
