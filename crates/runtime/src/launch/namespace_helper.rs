//! Creates a job's namespaces in a child process, since that accesses the user's paths and can hang.
//! With a PID namespace, the child then stays on as its init.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Pid, getgroups};

use super::namespaces::fork_after;
use super::{Command, LaunchError, Namespaces};
use crate::fence::{FencePlan, Kept, Mounts, Needs, Scratch};
use jobfence_sys::{self as sys, Channel, Forked};

const MAX_GROUPS: usize = 256;

pub struct NamespaceHelper {
    pub pid: Pid,
    answer: Channel,
}

pub struct NamespaceSetup {
    pub namespaces: Namespaces,
    pub scratch: Scratch,
    /// A temporary directory that stays shared with the host, because it is the job's working directory.
    pub left_shared: Option<PathBuf>,
    /// Notes for the user about the job's view of the file system.
    pub notes: Vec<String>,
    /// The user's groups. Empty if they were not looked up, or are too many for the reply.
    pub groups: Vec<u32>,
}

impl NamespaceHelper {
    pub fn start(plan: &FencePlan, command: &Command, needs: &Needs) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (answer, theirs) = (Channel::untrusted(ours)?, Channel::new(theirs));
        let child = |forked: &Forked| run(forked, plan, command, needs, &theirs);
        let pid = if plan.request.isolate_pids {
            fork_after(|| unshare(CloneFlags::CLONE_NEWPID), None, child)
        } else {
            sys::fork_into(None, child)
        }?;
        Ok(Self { pid, answer })
    }

    /// A descriptor to poll. It hangs up once the reply is complete.
    pub fn notifier(&self) -> BorrowedFd<'_> {
        self.answer.as_fd()
    }

    pub fn finish(mut self) -> Result<NamespaceSetup, LaunchError> {
        let mut receive = || {
            let [namespaces, scratch] =
                [(); 2].map(|()| sys::receive_with_descriptors(self.answer.as_fd()));
            io::Result::Ok(match self.answer.receive::<Result<_, LaunchError>>()? {
                Ok((left_shared, notes, groups)) => Ok(NamespaceSetup {
                    namespaces: Namespaces::from_descriptors(namespaces?)?,
                    scratch: Scratch::from_descriptors(scratch?)?,
                    left_shared,
                    notes,
                    groups,
                }),
                Err(failure) => Err(failure),
            })
        };
        receive().map_err(LaunchError::of_node("take over the job's namespaces"))?
    }
}

fn run(
    forked: &Forked,
    plan: &FencePlan,
    command: &Command,
    needs: &Needs,
    supervisor: &Channel,
) -> u8 {
    let namespace_setup = forked
        .close_all_except(&[supervisor.as_fd()])
        .map_err(LaunchError::of_node("close descriptors"))
        .and_then(|()| build(plan, command, needs));
    // Set PDEATHSIG after the last identity change, which clears it. An init's death kills its whole namespace.
    let answered = nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).is_ok()
        && answer(supervisor, &namespace_setup).is_ok();
    let stays = answered && namespace_setup.is_ok() && plan.request.isolate_pids;
    drop(namespace_setup);
    if stays && forked.close_all_except(&[]).is_ok() {
        // All signals are still blocked, as in the supervisor, and none from inside reaches an init anyway.
        while SigSet::from(Signal::SIGCHLD).wait().is_ok() {
            while matches!(sys::reap(None), Ok(Some(_))) {}
        }
    }
    u8::from(!answered)
}

fn build(
    plan: &FencePlan,
    command: &Command,
    needs: &Needs,
) -> Result<NamespaceSetup, LaunchError> {
    let unmade = |error: anyhow::Error| {
        LaunchError::of_node("make the job's private files ([isolation] can turn each part off)")(
            format!("{error:#}"),
        )
    };
    let mounts = Mounts::begin(plan, needs.directory.as_deref()).map_err(unmade)?;
    let account = &command.account;
    umask(Mode::from_bits_truncate(command.umask.0));
    let find = || Kept::find(&mounts.places(), needs, account.uid);
    let kept = if command.assume_account { account.with_effective_ids(find) } else { Ok(find()) }
        .map_err(LaunchError::of_node(format_args!("act as the user {}", account.name)))?
        .map_err(|error| LaunchError::of_user("open the output file")(format!("{error:#}")))?;
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let scratch = mounts.finish(&kept, account.uid.0, account.gid).map_err(unmade)?;
    let namespaces = Namespaces::of_this_process(plan.request.isolate_pids)
        .map_err(|error| unmade(error.into()))?;
    let groups = getgroups().ok().filter(|all| command.assume_account && all.len() <= MAX_GROUPS);
    let groups = groups.into_iter().flatten().map(Gid::as_raw).collect();
    Ok(NamespaceSetup { namespaces, scratch, left_shared: kept.whole, notes: kept.notes, groups })
}

fn answer(
    supervisor: &Channel,
    namespace_setup: &Result<NamespaceSetup, LaunchError>,
) -> io::Result<()> {
    let descriptors = namespace_setup.as_ref().map(|namespace_setup| {
        [namespace_setup.namespaces.descriptors(), namespace_setup.scratch.descriptors()]
    });
    for batch in descriptors.unwrap_or_default() {
        sys::send_with_descriptors(supervisor.as_fd(), &batch)?;
    }
    supervisor.send(&namespace_setup.as_ref().map(|namespace_setup| {
        (&namespace_setup.left_shared, &namespace_setup.notes, &namespace_setup.groups)
    }))
}
