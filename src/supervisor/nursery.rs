//! The process from which a daemon's supervisors are forked.
//!
//! Each is spared an `exec`, and shares with the others the pages that loading the program writes.
//! Nobody waits for an answer: a supervisor that never comes shows as its socket's closing, as a dead one does.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::Context;
use nix::unistd::{Pid, setsid};

use super::{Plan, Relay};
use crate::job::Signal;
use crate::launch::Channel;
use crate::sys::{self, Inherited};

pub const ROLE: &CStr = c"supervise-jobs";

/// The daemon's side. The process starts with the first job, and ends when this is dropped.
#[derive(Default)]
pub struct Nursery {
    orders: Option<Channel>,
    /// Our children: that process, and the supervisors that were started without it.
    unreaped: Vec<Pid>,
}

impl Nursery {
    /// As `Plan::spawn`.
    pub fn spawn(
        &mut self,
        plan: &Plan,
        cgroup: Option<BorrowedFd>,
        descriptors: &[BorrowedFd],
    ) -> io::Result<()> {
        let file = plan.to_file()?;
        let all = [cgroup.as_slice(), &[file.as_fd()], descriptors].concat();
        match sys::send_with_descriptors(self.orders()?.as_fd(), &all) {
            Ok(()) => return Ok(()),
            // It is busy, or stopped.
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => self.orders = None,
        }
        plan.spawn(cgroup, descriptors).map(|supervisor| self.unreaped.push(supervisor))
    }

    fn orders(&mut self) -> io::Result<&Channel> {
        let orders = match self.orders.take() {
            Some(orders) => orders,
            None => {
                let (ours, theirs) = UnixStream::pair()?;
                let ours = Channel::untrusted(ours)?;
                self.unreaped.push(sys::spawn_role(ROLE, None, &[theirs.as_fd()])?);
                ours
            }
        };
        Ok(self.orders.insert(orders))
    }

    /// Reaps what has ended, and logs what has gone wrong there.
    pub fn tend(&mut self) {
        while let Some(Ok(trouble)) = self.orders.as_mut().map(Channel::receive::<String>) {
            tracing::error!("{trouble}");
        }
        self.unreaped.retain(|child| matches!(sys::reap(Some(*child)), Ok(None)));
    }
}

/// The entry point of the role.
pub fn main(relay: Relay) -> anyhow::Result<()> {
    let orders = Inherited::claim().next().context("this command is for jobfence's own use")?;
    let orders = Channel::new(orders.into());
    super::settle()?;
    // So the kernel reaps them.
    sys::ignore_signal(Signal(libc::SIGCHLD))?;
    if let Err(error) = sys::shed_memory() {
        orders.offer(&format!("cannot give back memory: {error}"));
    }
    loop {
        match sys::receive_with_descriptors(orders.as_fd()) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            received => {
                if let Err(error) = fork(received?, relay) {
                    orders.offer(&format!("cannot start a supervisor: {error}"));
                }
            }
        }
    }
}

fn fork(mut descriptors: Vec<OwnedFd>, relay: Relay) -> io::Result<Pid> {
    let is_directory = |fd: &OwnedFd| {
        nix::sys::stat::fstat(fd).is_ok_and(|found| found.st_mode & libc::S_IFMT == libc::S_IFDIR)
    };
    let cgroup = descriptors.first().is_some_and(is_directory).then(|| descriptors.remove(0));
    sys::fork_into(cgroup.as_ref().map(AsFd::as_fd), |forked| {
        let kept: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let is_alone = forked.close_all_except(&kept).is_ok() && setsid().is_ok();
        u8::from(!(is_alone && super::supervise(descriptors.into_iter(), relay).is_ok()))
    })
}
