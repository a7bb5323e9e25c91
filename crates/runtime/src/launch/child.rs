//! The child's side of a launch: the steps between `clone3` and `exec`, in order.

use std::fs::File;
use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd, RawFd};

use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::command::Progress;
use super::descriptors::{create_output, open_input, path_here};
use super::program::Program;
use super::terminal_name::TerminalName;
use super::{Command, Descriptors, Launch, LaunchError, Namespaces, Next, Redirects, identity};
use jobfence_sys::{self as sys, Channel, Forked};
use jobfence_types::OsText;

/// What the session leader has already received from the client, for a step with a terminal.
#[derive(Clone, Copy)]
pub(super) struct FromLeader<'a> {
    pub descriptors: &'a Descriptors,
    pub name: Option<&'a TerminalName>,
}

pub(super) fn run(
    forked: &Forked,
    launch: &Launch,
    from_leader: Option<FromLeader>,
    progress: &Channel,
) -> u8 {
    let mut moved = None;
    let Err(failure) = become_command(forked, launch, from_leader, progress, &mut moved) else {
        return 0;
    };
    let code = failure.user_code.unwrap_or(125);
    if launch.client.is_none() {
        // Users look in the output file first. The report has the reason even if this write fails.
        drop(writeln!(io::stderr(), "jobfence: {}", failure.reason));
    }
    moved.as_ref().unwrap_or(progress).offer(&Progress::Failed(failure));
    code
}

/// `moved` is set to replace `progress`, whose descriptor number the client's extra descriptors may take.
fn become_command(
    forked: &Forked,
    launch: &Launch,
    from_leader: Option<FromLeader>,
    progress: &Channel,
    moved: &mut Option<Channel>,
) -> Result<(), LaunchError> {
    let command = launch.command;
    let client = launch.client.filter(|_| from_leader.is_none());
    let (given, name) = (from_leader.map(|it| it.descriptors), from_leader.and_then(|it| it.name));
    launch.stdio.map_or(Ok(()), |stdio| install(stdio))?;
    launch
        .namespaces
        .filter(|_| launch.as_root.is_none())
        .map_or(Ok(()), Namespaces::enter)
        .map_err(LaunchError::of_node("enter the job's namespaces"))?;
    name.map_or(Ok(()), TerminalName::attach).map_err(LaunchError::of_node("name the terminal"))?;
    let mut lasting = [launch.kept, &[progress.as_fd()]].concat();
    let mut kept = lasting.clone();
    kept.extend(client.map(AsFd::as_fd));
    kept.extend(given.iter().flat_map(|it| it.stdio.iter().map(AsFd::as_fd).chain(it.further())));
    forked.close_all_except(&kept).map_err(LaunchError::of_node("close descriptors"))?;
    if from_leader.is_none() {
        setsid().map_err(LaunchError::of_node("start a session"))?;
    }
    sys::reset_signals().map_err(LaunchError::of_node("reset signals"))?;
    if let Some(cpus) = launch.affinity {
        sys::set_affinity(Pid::this(), cpus)
            .map_err(LaunchError::of_node("set the CPU affinity"))?;
    }
    identity::set_hard_limits(&command.hard_rlimits)?;
    launch.as_root.map_or(Ok(()), |work| work())?;
    identity::drop_privileges(command, launch.cgroup.is_some())?;

    // From here on we run as the user, and may touch the user's paths and descriptors.
    // The received descriptors are never dropped, since they are closed or replaced by number.
    let received = ManuallyDrop::new(client.map(|it| Descriptors::receive(it, 3)).transpose()?);
    let descriptors = given.or(received.as_ref());
    descriptors.map_or(Ok(()), |descriptors| install(&descriptors.stdio))?;
    name.map_or(Ok(()), TerminalName::reopen_stdio)
        .map_err(LaunchError::of_user("open the terminal"))?;
    lasting.extend(descriptors.into_iter().flat_map(Descriptors::further));
    umask(Mode::from_bits_truncate(command.umask.0));
    let lost_directory = enter_directory(command)?;
    redirect(&command.redirects, descriptors.map_or(&[], |it| &it.further))?;
    // Ignore the error if stderr is closed.
    lost_directory.into_iter().for_each(|text| drop(writeln!(io::stderr(), "jobfence: {text}")));
    // Close descriptors again, since an NSS module may have left some open. A plugin may still need those that it opened.
    if launch.as_root.is_none() {
        forked.close_all_except(&lasting).map_err(LaunchError::of_node("close descriptors"))?;
    }
    command
        .memory_policy
        .iter()
        .try_for_each(sys::set_memory_policy)
        .map_err(LaunchError::of_user("bind the task's memory to its NUMA nodes"))?;
    let (mut env, mut wrapper) = (command.env.clone(), Vec::new());
    let variables = descriptors.map(Descriptors::read_variables).transpose();
    env.extend(
        variables
            .map_err(LaunchError::of_user("read the relay's variables"))?
            .into_iter()
            .flatten(),
    );
    if let Some(prepare) = launch.prepare {
        progress.offer(&Progress::Preparing(Pid::this().as_raw()));
        let Next::Execute(words) = prepare(&mut env)? else { return Ok(()) };
        wrapper = words;
    }
    if let Some(further) = descriptors.map(|it| &it.further).filter(|it| !it.is_empty()) {
        let kept = forked.renumber(further, progress.as_fd());
        let kept = kept.map_err(LaunchError::of_user("pass on the client's descriptors"))?;
        *moved = Some(Channel::new(kept.into()));
    }
    let program = Program::prepare(command, &wrapper, &env)?;
    let stopper = launch.stops_at_start.then(sys::stop_after_exec).transpose();
    // Closing it would stop us now.
    std::mem::forget(stopper.map_err(LaunchError::of_user("wait for the debugger"))?);
    identity::set_soft_limits(&command.rlimits)?;
    Err(program.execute())
}

/// Changes to the working directory. Returns a warning if it fell back to `/tmp`.
fn enter_directory(command: &Command) -> Result<Option<String>, LaunchError> {
    let (chdir, user) = (&command.chdir, &command.account.name);
    let entered = match std::env::set_current_dir(chdir.as_path()) {
        Err(error) if command.is_lenient => std::env::set_current_dir("/tmp")
            .map(|()| Some(format!("cannot enter {chdir}: {error}; going to /tmp instead"))),
        entered => entered.map(|()| None),
    };
    entered.map_err(LaunchError::of_user(format_args!(
        "enter the working directory {chdir} as {user} (--chdir picks another)"
    )))
}

fn install(stdio: &[OwnedFd]) -> Result<(), LaunchError> {
    let [input, output, error, ..] = stdio else { return Ok(()) };
    dup2_stdin(input)
        .and_then(|()| dup2_stdout(output))
        .and_then(|()| dup2_stderr(error))
        .map_err(LaunchError::of_node("install stdin, stdout and stderr"))
}

/// Opens the files as our own stdin, stdout and stderr.
pub fn redirect(files: &Redirects, further: &[(RawFd, OwnedFd)]) -> Result<(), LaunchError> {
    let create = |path| create_output(&path_here(path, further)?, files.append);
    let failed = |what, path: &OsText| {
        LaunchError::of_user::<io::Error>(format!("open the {what} file {path}"))
    };
    if let Some(path) = &files.output {
        create(path).and_then(|file| Ok(dup2_stdout(file)?)).map_err(failed("output", path))?;
    }
    if let Some(path) = &files.error {
        let file = if files.error == files.output {
            io::stdout().as_fd().try_clone_to_owned().map(File::from)
        } else {
            create(path)
        };
        file.and_then(|file| Ok(dup2_stderr(file)?)).map_err(failed("error", path))?;
    }
    if let Some(path) = &files.input {
        let file = path_here(path, further).and_then(|path| open_input(&path));
        file.and_then(|file| Ok(dup2_stdin(file)?)).map_err(failed("input", path))?;
    }
    Ok(())
}
