//! What the system tests share.

mod cluster;
mod fixture;
mod gpu_fixture;
mod kubernetes;
mod process;
mod programs;
mod scrape;
mod screen;

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use cluster::{CONTROLLERS_DIRECTORY, Cluster, Layout};
pub use fixture::Fixture;
pub use gpu_fixture::{A30, H100};
pub use kubernetes::Kubernetes;
pub use process::{Background, Ran, RunExt};
pub use programs::{Slurm, apptainer, clients, fetched, mpich, open_mpi, schemathesis, slurm_root};
pub use scrape::{ANY_PORT, http_get};
pub use screen::Screen;

/// Only ever spent by a test that is about to fail.
pub const TIMEOUT: Duration = Duration::from_secs(120);
pub const MIB: f64 = 1_048_576.0;

#[derive(Clone, Copy, PartialEq)]
pub enum User {
    Root,
    /// Two ordinary users: the guest's own, or natively two accounts that every Debian has.
    Alice,
    Bob,
}

impl User {
    pub fn account(self) -> nix::unistd::User {
        let name = match (self, in_guest()) {
            (Self::Root, _) => "root",
            (Self::Alice, true) => "alice",
            (Self::Bob, true) => "bob",
            (Self::Alice, false) => "daemon",
            (Self::Bob, false) => "nobody",
        };
        nix::unistd::User::from_name(name).unwrap().unwrap()
    }

    pub fn name(self) -> String {
        self.account().name
    }
}

pub fn in_guest() -> bool {
    std::env::var_os("JOBFENCE_TEST_GUEST").is_some()
}

/// Long tests are cut short under emulation, unless `JOBFENCE_TEST_FULL` is set.
pub fn full_or_short(full: u64, short: u64) -> u64 {
    if in_guest() && std::env::var_os("JOBFENCE_TEST_FULL").is_none() { short } else { full }
}

pub fn hierarchy() -> &'static Path {
    let hybrid = Path::new("/sys/fs/cgroup/unified");
    if hybrid.exists() { hybrid } else { Path::new("/sys/fs/cgroup") }
}

/// The level that this host should give, found without asking the product.
pub fn level() -> &'static str {
    if read(hierarchy().join("cgroup.controllers")).contains("memory") {
        "kernel"
    } else {
        "watched"
    }
}

/// Why a test cannot run here.
pub fn obstacle(test: &str) -> Option<&'static str> {
    let writable =
        nix::unistd::access(&hierarchy().join("cgroup.procs"), nix::unistd::AccessFlags::W_OK);
    if test.starts_with("guest::") && !in_guest() {
        Some("needs the guest, which tests/run boots")
    } else if test.starts_with("upgrade::") && std::env::var_os("JOBFENCE_TEST_RELEASE").is_none() {
        Some("needs the last release, which tests/upgrade/run builds")
    } else if test.starts_with("upstream::") && std::env::var_os("JOBFENCE_TEST_UPSTREAM").is_none()
    {
        Some("needs Slurm's own suite, which tests/slurm/upstream fetches")
    } else if test.contains("pmix::") && !open_mpi().exists() {
        Some("needs Open MPI, which tests/mpi/fetch installs")
    } else if test.starts_with("kubernetes::") && !programs::kubernetes_root().exists() {
        Some("needs Kubernetes and containerd, which tests/kubernetes/fetch installs")
    } else if test.contains("nvidia::") && !fetched().exists() {
        Some("needs NVIDIA's own programs, which tests/fetch downloads")
    } else if test.contains("clients::") && !clients().exists() {
        Some("needs workflow engines from PyPI, which tests/clients/fetch installs")
    } else if test.contains("containers::") && !(apptainer().exists() && slurm_root().exists()) {
        Some("needs Apptainer and a Debian root, from tests/apptainer/fetch and tests/slurm/fetch")
    } else if test.contains("openapi::") && !schemathesis().exists() {
        Some("needs schemathesis from PyPI, which tests/openapi/fetch installs")
    } else if test.contains("prometheus::") && !Path::new("/usr/bin/promtool").exists() {
        Some("needs Debian's package prometheus")
    } else if test.contains("slurm::") && !programs::slurm_root().exists() {
        Some("needs Debian 13's Slurm, which tests/slurm/fetch installs in a root of its own")
    } else if test.contains("mpi::") && !mpich().exists() {
        Some("needs MPICH, which tests/mpi/fetch installs")
    } else if test.contains("newest::") && !Slurm::V26_05.root().exists() {
        Some("needs Slurm 26.05, which tests/slurm/fetch-testing installs while Debian has it")
    } else if test.contains("stalls::")
        && !["/usr/bin/bindfs", "/dev/fuse"].iter().all(|it| Path::new(it).exists())
    {
        Some("needs /dev/fuse, and Debian's package bindfs")
    } else if !nix::unistd::geteuid().is_root() || writable.is_err() {
        Some("needs root and a writable cgroup v2 hierarchy")
    } else {
        None
    }
}

/// Each batch script's name and text, and what Slurm made of it.
pub fn recorded_cases() -> Vec<(String, Vec<u8>, Value)> {
    let tests =
        if in_guest() { "/usr/local/lib" } else { concat!(env!("CARGO_MANIFEST_DIR"), "/tests") };
    let file = |name: &str| fs::read(format!("{tests}/cases/sbatch/{name}")).unwrap();
    let expected: serde_json::Map<_, _> = serde_json::from_slice(&file("expected.json")).unwrap();
    expected
        .into_iter()
        .map(|(name, result)| (name.clone(), file(&format!("{name}.sbatch")), result))
        .collect()
}

/// Empty if the file is missing.
pub fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).trim_end().to_owned()
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(holds_in_time(&mut holds), "gave up waiting until {what}");
}

/// Like `until`, but a failure also says what was shown last.
#[track_caller]
pub fn until_shown(what: &str, mut show: impl FnMut() -> String, is_right: impl Fn(&str) -> bool) {
    let mut shown = String::new();
    let holds = holds_in_time(|| {
        shown = show();
        is_right(&shown)
    });
    assert!(holds, "gave up waiting until {what}; the last look showed\n{shown}");
}

fn holds_in_time(mut holds: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let looked = Instant::now();
        if holds() {
            return true;
        } else if Instant::now() >= deadline {
            return false;
        }
        // Under emulation a look can cost more than what it waits for.
        std::thread::sleep(
            looked.elapsed().clamp(Duration::from_millis(20), Duration::from_secs(1)),
        );
    }
}

pub fn is_alive(pid: impl std::fmt::Display) -> bool {
    let status = read(format!("/proc/{pid}/status"));
    !status.is_empty() && !status.contains("State:\tZ")
}

pub fn kill(pid: i64, signal: nix::sys::signal::Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.try_into().unwrap()), signal).unwrap();
}

pub fn parent_of(pid: i64) -> i64 {
    let status = read(format!("/proc/{pid}/status"));
    status.lines().find_map(|line| line.strip_prefix("PPid:\t")).unwrap().parse().unwrap()
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "{part:?} is not in {:?}", text.as_ref());
}

/// Shorthands for a job's JSON report.
pub trait Report {
    fn text(&self, pointer: &str) -> &str;
    fn number(&self, pointer: &str) -> f64;
    fn assert_ended(&self, state: &str, reason: &str);
    fn assert_within(&self, pointer: &str, range: std::ops::Range<f64>);
}

impl Report for Value {
    #[track_caller]
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_else(|| panic!("no text at {pointer}: {self:#}"))
    }

    #[track_caller]
    fn number(&self, pointer: &str) -> f64 {
        self.pointer(pointer)
            .and_then(Value::as_f64)
            .unwrap_or_else(|| panic!("no number at {pointer}: {self:#}"))
    }

    /// Also that the job's cgroup is gone, which the kernel allows only once its processes are.
    #[track_caller]
    fn assert_ended(&self, state: &str, reason: &str) {
        assert_eq!(self["state"], state, "{self:#}");
        assert_has(self.text("/reason"), reason);
        if let Some(cgroup) = self["allocation"]["cgroup"].as_str() {
            assert!(!Path::new(cgroup).exists(), "{cgroup} is left");
        }
    }

    #[track_caller]
    fn assert_within(&self, pointer: &str, range: std::ops::Range<f64>) {
        assert!(range.contains(&self.number(pointer)), "{pointer} is not in {range:?}: {self:#}");
    }
}
