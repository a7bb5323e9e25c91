//! Stands in for `fence::cgroup`, so that every file of `/proc` and of a cgroup has the input as its text.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

pub(super) use super::kernel_text::{Error, Result, field, parse, unless_gone};
use super::{huge_pages, memory_stat, node_memory, processes};

thread_local!(static TEXT: RefCell<String> = RefCell::default());

pub(super) fn read_file(_: impl AsRef<Path>) -> Result<String> {
    Ok(TEXT.with_borrow(Clone::clone))
}

pub struct Cgroup(pub PathBuf);

impl Cgroup {
    pub fn read(&self, file: &str) -> Result<String> {
        read_file(file)
    }
}

pub fn read_all(bytes: &[u8]) {
    // The kernel's amounts are far from overflow, and a job chooses only names, of at most 15 bytes.
    if bytes.split(|byte| !byte.is_ascii_digit()).any(|digits| digits.len() > 15) {
        return;
    }
    let text = String::from_utf8_lossy(bytes).into_owned();
    TEXT.set(text.clone());
    let (pid, cgroup) = (Pid::from_raw(i32::MAX), Cgroup(PathBuf::new()));
    for status in processes::Status::read_all([pid].into()).unwrap() {
        assert!(text.contains("RssAnon:") && status.memory.held().0 >= status.memory.anonymous);
        status.proportional_memory().held();
    }
    assert!(!processes::Process::of(pid).to_string().contains(char::is_control));
    assert!(processes::innermost_pid(pid).is_none() || text.contains("NSpid:"));
    assert!(huge_pages::mapped_by(&[pid].into()).is_none_or(|mapped| mapped.largest == pid));
    assert!(memory_stat::MemoryStat::read(&cgroup).is_err() || text.contains("active_file"));
    assert!(memory_stat::stall_seconds(&cgroup, 1, 2).is_none_or(|seconds| seconds >= 0.0));
    assert!(node_memory::MemInfo::read().is_err() || text.contains("MemTotal:"));
    drop((node_memory::Unreclaimable::of_cgroup(&cgroup.0), node_memory::tmpfs_usage()));

    // A job names its processes, and no name may move the fields that follow it.
    let name = &bytes[..bytes.len().min(15)];
    let line = [b"7 (", name, b") S 3 ", "1 ".repeat(48).as_bytes()].concat();
    let stat = <procfs::process::Stat as procfs::FromRead>::from_read(&line[..]).unwrap();
    assert_eq!((stat.pid, stat.state, stat.ppid), (7, 'S', 3));
}
