//! Parsers that open files themselves. The input is written to a directory of its own.

use std::path::PathBuf;
use std::sync::LazyLock;

use crate::slurm::exports::{ExportTarget, Exports};
use crate::slurm::getopt::ParsedArgs;
use crate::slurmd::site::plugstack::Plugstack;
use jobfence_slurm_proto::conf::{Document, Line};
use jobfence_types::Uid;

/// Below the directory that `fuzz/run` works in.
static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = std::path::absolute("target/inputs").unwrap();
    std::fs::create_dir_all(&path).unwrap();
    path
});

/// Parts the input at NULs into the files `a`, `b` and `c`. `None` if it could name a file elsewhere.
fn write_three(bytes: &[u8]) -> Option<PathBuf> {
    let mut parts = Some(bytes).filter(|all| !all.contains(&b'/'))?.splitn(3, |byte| *byte == 0);
    for name in ["a", "b", "c"] {
        std::fs::write(DIRECTORY.join(name), parts.next().unwrap_or_default()).unwrap();
    }
    Some(DIRECTORY.join("a"))
}

pub fn include(bytes: &[u8]) {
    let Some(Ok(document)) = write_three(bytes).map(|path| Document::read(&path)) else { return };
    assert!(document.lines.iter().all(|line| line.place.starts_with(DIRECTORY.to_str().unwrap())));
}

pub fn plugstack(bytes: &[u8]) {
    let Some(path) = write_three(bytes) else { return };
    let settings =
        Line::parse("", &format!("PlugStackConfig=a PluginDir={:?}", *DIRECTORY)).unwrap();
    let stack = Plugstack::new(&path, &settings, Uid(nix::unistd::geteuid().as_raw()));
    for listed in stack.read().unwrap_or_default() {
        assert!(listed.file.is_err() || listed.plugin.path.starts_with(&*DIRECTORY));
        assert!(listed.plugin.arguments.iter().all(|word| !word.is_empty()));
    }
}

pub fn export_file(bytes: &[u8]) {
    let path = DIRECTORY.join("a");
    std::fs::write(&path, bytes).unwrap();
    let given = ParsedArgs { options: vec![("export-file", path.into())], words: Vec::new() };
    for (name, value) in Exports::read(&given, ExportTarget::Script).unwrap().env {
        assert!(!name.is_empty() && !name.contains(['=', '\0']) && !value.as_bytes().contains(&0));
    }
}
