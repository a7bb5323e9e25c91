//! The hooks that run as the user, inside the job.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use nix::unistd::{AccessFlags, Pid, access, geteuid};

use super::Chain;
use super::answer::apply_task_prolog_output;
use super::variables::CONTEXT;
use crate::fence::JobDirectory;
use crate::launch::{Environment, LaunchError, Next};
use jobfence_types::OsText;

/// The last setup before a step's process executes the command: sets `TMPDIR` and runs the TaskProlog.
pub fn prepare_task(
    prolog: Option<&Chain>,
    env: &mut Environment,
    own_tmpdir: &Path,
) -> Result<(), LaunchError> {
    env.insert("SLURM_TASK_PID".to_owned(), Pid::this().to_string().into());
    settle_tmpdir(env, own_tmpdir);
    if let Some(prolog) = prolog {
        env.insert(CONTEXT.to_owned(), "prolog_task".into());
        prolog.run(env, None, |output, env| {
            let mut stdout = io::stdout();
            stdout.write_all(&apply_task_prolog_output(output, env)).and_then(|()| stdout.flush())
        })?;
        env.remove(CONTEXT);
        settle_tmpdir(env, own_tmpdir);
    }
    Ok(())
}

/// Keeps a `TMPDIR` that the user or a TaskProlog chose, creating it if missing as Slurm does. Else uses `own`.
fn settle_tmpdir(env: &mut Environment, own: &Path) {
    let make = |path: &Path| {
        if !path.is_dir() {
            // Another task may be creating the directory at the same time.
            DirBuilder::new()
                .mode(0o700)
                .create(path)
                .or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })?;
        }
        io::Result::Ok(access(path, AccessFlags::W_OK | AccessFlags::X_OK)?)
    };
    let is_chosen = |path: &&Path| {
        // Reject another job's directory, which is removed when that job ends.
        let is_anothers = JobDirectory::is_named_in(path) && !path.starts_with(own);
        ![Path::new(""), Path::new("/tmp"), own].contains(path) && !is_anothers
    };
    let chosen = env.get("TMPDIR").map(OsText::as_path).filter(is_chosen);
    let failure = match chosen.map(|path| (path, make(path))) {
        Some((_, Ok(()))) => return,
        Some((path, Err(error))) => {
            Some(format!("cannot use TMPDIR={}: {error}", OsText::from(path)))
        }
        None => None,
    };
    // An earlier step may have removed the job's directory, and another user may then have taken the name.
    let is_taken = || {
        JobDirectory::is_named_in(own)
            && !own.symlink_metadata().is_ok_and(|found| found.uid() == geteuid().as_raw())
    };
    let tmpdir = if make(own).is_ok() && !is_taken() { own } else { Path::new("/tmp") };
    if let Some(failure) = failure {
        // Ignore the error if stderr is closed.
        drop(writeln!(io::stderr(), "jobfence: {failure}; using {}", tmpdir.display()));
    }
    env.insert("TMPDIR".to_owned(), tmpdir.into());
}

/// Runs the `cleanup` command, if it is not empty, and then the hook.
pub fn run_task_epilog(
    (cleanup, epilog): (&[OsText], Option<&Chain>),
    env: &mut Environment,
    task: Pid,
    own_tmpdir: &Path,
) -> Result<Next, LaunchError> {
    env.insert("SLURM_TASK_PID".to_owned(), task.to_string().into());
    settle_tmpdir(env, own_tmpdir);
    if let [program, arguments @ ..] = cleanup {
        let mut command = std::process::Command::new(&program.0);
        command
            .args(arguments.iter().map(|word| &word.0))
            .envs(env.iter().map(|(name, value)| (name, &value.0)));
        // It prints its own errors, which reach the task's stderr.
        command.status().map_err(LaunchError::of_user("clean up after the task"))?;
    }
    env.insert(CONTEXT.to_owned(), "epilog_task".into());
    epilog.map_or(Ok(()), |chain| chain.run(env, None, |_, _| Ok(()))).map(|()| Next::Exit)
}
