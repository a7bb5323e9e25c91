//! The programs that tests use beside the product. The guest has no compiler, and is given them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use super::{RunExt, in_guest};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests");

/// Builds in a directory of its own, since another test process may be copying the last build.
fn build(name: &str, command: impl FnOnce(&Path) -> Command) -> PathBuf {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let fresh = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    command(fresh.path()).current_dir(SOURCES).run().ok();
    fs::create_dir_all(&home).unwrap();
    for file in fs::read_dir(&fresh).unwrap().map(Result::unwrap) {
        fs::rename(file.path(), home.join(file.file_name())).unwrap();
    }
    home
}

pub fn probe() -> PathBuf {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let compile = |out: &Path| {
        let mut cc = Command::new("cc");
        cc.args(["-O1", "-static", "-pthread", "probe.c", "-o"]).arg(out.join("probe"));
        cc
    };
    BUILT.get_or_init(|| build("programs", compile)).join("probe")
}

pub fn gpu_simulator() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    let compile = |out: &Path| {
        let mut script = Command::new(Path::new(SOURCES).join("gpu-simulator/build"));
        script.arg(out);
        script
    };
    if in_guest() {
        return Path::new("/usr/local/lib/gpu-simulator");
    }
    BUILT.get_or_init(|| build("gpu-simulator", compile))
}

fn cache() -> PathBuf {
    let home = || Path::new(&std::env::var_os("HOME").unwrap_or_default()).join(".cache");
    std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("jobfence")
}

/// Where `tests/fetch` puts NVIDIA's own programs.
pub fn fetched() -> PathBuf {
    if in_guest() { "/usr/local/lib".into() } else { cache() }.join("nvidia-1")
}

/// Where `tests/clients/fetch` installs the workflow engines.
pub fn clients() -> PathBuf {
    cache().join("clients-1")
}

/// Where `tests/apptainer/fetch` installs it.
pub fn apptainer() -> PathBuf {
    cache().join("apptainer-1")
}

/// Where `tests/openapi/fetch` installs it.
pub fn schemathesis() -> PathBuf {
    cache().join("schemathesis-1")
}

/// A root that has Slurm: the guest's own, or the one that `tests/slurm/fetch` builds.
pub fn slurm_root() -> PathBuf {
    if in_guest() { "/".into() } else { cache().join("slurm-2") }
}
