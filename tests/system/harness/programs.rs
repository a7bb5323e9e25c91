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

/// Where `tests/mpi/fetch` installs it.
pub fn mpich() -> PathBuf {
    cache().join("mpich-1")
}

/// Likewise.
pub fn open_mpi() -> PathBuf {
    cache().join("openmpi-1")
}

/// Where `tests/kubernetes/fetch` builds it.
pub fn kubernetes_root() -> PathBuf {
    cache().join("kubernetes-1")
}

/// Where `tests/openapi/fetch` installs it.
pub fn schemathesis() -> PathBuf {
    cache().join("schemathesis-1")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Slurm {
    /// Debian 13's, from `tests/slurm/fetch`. The guest has it too.
    V24_11,
    /// That of Debian's testing suite, from `tests/slurm/fetch-testing`.
    V26_05,
    /// 24.11 with its own test suite, from `tests/slurm/upstream`.
    WithSuite,
}

impl Slurm {
    /// The one that `JOBFENCE_TEST_SLURM` names, or else the newest that is there.
    pub fn chosen() -> Self {
        match std::env::var("JOBFENCE_TEST_SLURM").as_deref() {
            Ok("24.11") => Self::V24_11,
            Ok("26.05") => Self::V26_05,
            Ok(other) => panic!("JOBFENCE_TEST_SLURM={other}; write 24.11 or 26.05"),
            Err(_) if Self::V26_05.root().exists() => Self::V26_05,
            Err(_) => Self::V24_11,
        }
    }

    pub fn root(self) -> PathBuf {
        match self {
            Self::V24_11 if in_guest() => "/".into(),
            Self::V24_11 => cache().join("slurm-4"),
            Self::V26_05 => cache().join("slurm-26.05-2"),
            Self::WithSuite => cache().join("slurm-upstream-1"),
        }
    }
}

/// A Debian 13 root.
pub fn slurm_root() -> PathBuf {
    Slurm::V24_11.root()
}
