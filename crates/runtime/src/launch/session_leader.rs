//! The session leader of a step that has a terminal.
//!
//! The kernel ignores Ctrl-Z for a process group that has no parent in its session, so the
//! command cannot lead the session itself. The leader stays outside the fence, and leaves the
//! command unreaped, so that the supervisor gets its true status.

use std::os::fd::{AsFd, OwnedFd};

use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, geteuid, seteuid, setpgid, setsid, tcsetpgrp};

use super::child::FromLeader;
use super::command::Progress;
use super::namespaces::fork_last_inside;
use super::terminal_name::TerminalName;
use super::{Descriptors, Launch, LaunchError, Namespaces, Terminal, ToClient, child};
use jobfence_sys::{self as sys, Channel, Forked};

pub(super) fn run(
    forked: &Forked,
    launch: &Launch,
    mode: Terminal,
    client: &Channel,
    progress: &Channel,
) -> u8 {
    let (command, held) = match start_command(forked, launch, mode, client, progress) {
        Ok(started) => started,
        Err(failure) => {
            progress.offer(&Progress::Failed(failure));
            return 1;
        }
    };
    progress.offer(&Progress::Forked(command.as_raw()));
    let kept: Vec<_> = held.iter().map(AsFd::as_fd).chain([client.as_fd()]).collect();
    let led = forked.close_all_except(&kept).is_ok()
        && lead(command, &held[0], mode, client, launch.cgroup.is_some()).is_ok();
    u8::from(!led)
}

/// Returns the command's pid and the descriptors to keep open: the pty, then any `TerminalName::master`.
fn start_command(
    forked: &Forked,
    launch: &Launch,
    mode: Terminal,
    client: &Channel,
    progress: &Channel,
) -> Result<(Pid, Vec<OwnedFd>), LaunchError> {
    let mut kept = launch.namespaces.map(Namespaces::descriptors).unwrap_or_default();
    kept.extend([client.as_fd(), progress.as_fd()].into_iter().chain(launch.cgroup));
    kept.extend(launch.kept);
    forked.close_all_except(&kept).map_err(LaunchError::of_node("close descriptors"))?;
    SigSet::all().thread_block().map_err(LaunchError::of_node("block signals"))?;
    setsid().map_err(LaunchError::of_node("start a session"))?;
    let descriptors = Descriptors::receive(client, 4)?;
    let pty = &descriptors.stdio[3];

    // The descriptor comes from the user and may not be a terminal, so do the ioctl without root's privileges.
    let own_uid = geteuid();
    seteuid(launch.command.account.uid.0.into())
        .map_err(LaunchError::of_node("act as the user"))?;
    sys::take_controlling_terminal(pty.as_fd())
        .map_err(LaunchError::of_user("take the terminal"))?;
    seteuid(own_uid).map_err(LaunchError::of_node("stop acting as the user"))?;

    let name = launch.namespaces.and_then(|namespaces| TerminalName::reserve(pty, namespaces));
    let command = fork_last_inside(launch.namespaces, launch.cgroup, |forked| {
        let foreground =
            |()| if mode == Terminal::Foreground { tcsetpgrp(pty, Pid::this()) } else { Ok(()) };
        if let Err(cause) = setpgid(Pid::this(), Pid::this()).and_then(foreground) {
            progress.offer(&Progress::Failed(LaunchError::of_user("take the terminal")(cause)));
            return 1;
        }
        child::run(
            forked,
            launch,
            Some(FromLeader { descriptors: &descriptors, name: name.as_ref() }),
            progress,
        )
    });
    let held = descriptors.stdio.into_iter().skip(3).chain(name.map(|name| name.master));
    Ok((command.map_err(|cause| launch.fork_failure(cause))?, held.collect()))
}

/// Notifies the client each time the command stops, until the command ends.
fn lead(
    command: Pid,
    pty: &OwnedFd,
    mode: Terminal,
    client: &Channel,
    has_freezer: bool,
) -> nix::Result<()> {
    let mut has_keyboard = mode == Terminal::Foreground;
    let peek = WaitPidFlag::WEXITED | WaitPidFlag::WSTOPPED | WaitPidFlag::WNOWAIT;
    while let Ok(WaitStatus::Stopped(_, signal)) = waitid(Id::Pid(command), peek) {
        waitid(Id::Pid(command), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG)?;
        if !has_keyboard && matches!(signal, Signal::SIGTTIN | Signal::SIGTTOU) {
            has_keyboard = true;
            client.offer(&ToClient::WantsKeyboard);
            tcsetpgrp(pty, command)?;
            killpg(command, Signal::SIGCONT)?;
        } else if signal != Signal::SIGSTOP || has_freezer {
            // Without a freezer the supervisor pauses a job with SIGSTOP, so that stop is not reported.
            client.offer(&ToClient::Stopped);
        }
    }
    // Take the foreground: when the leader exits, that group gets SIGHUP, which would cut its grace period short.
    tcsetpgrp(pty, Pid::this())
}
