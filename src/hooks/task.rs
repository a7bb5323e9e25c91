//! The hooks that run as the user, inside the job.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;

use nix::unistd::{AccessFlags, Pid, access};

use super::Chain;
use super::answer::obey;
use super::variables::CONTEXT;
use crate::launch::{Environment, Failure, Next};

/// What a step's process does last before it executes the command.
pub fn prepare_task(
    prolog: Option<&Chain>,
    env: &mut Environment,
    fallback_tmpdir: &str,
) -> Result<Next, Failure> {
    env.insert("SLURM_TASK_PID".to_owned(), Pid::this().to_string().into());
    settle_tmpdir(env, fallback_tmpdir);
    if let Some(prolog) = prolog {
        env.insert(CONTEXT.to_owned(), "prolog_task".into());
        prolog.run(env, None, |output, env| {
            let mut stdout = io::stdout();
            stdout.write_all(&obey(output, env)).and_then(|()| stdout.flush())
        })?;
        env.remove(CONTEXT);
        settle_tmpdir(env, fallback_tmpdir);
    }
    Ok(Next::Execute)
}

/// As in Slurm, one that is missing is made.
fn settle_tmpdir(env: &mut Environment, fallback: &str) {
    let is_usable = env.get("TMPDIR").is_some_and(|tmpdir| {
        let path = tmpdir.as_path();
        (path.is_dir() || DirBuilder::new().mode(0o700).create(path).is_ok())
            && access(path, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
    });
    if !is_usable {
        env.insert("TMPDIR".to_owned(), fallback.into());
    }
}

pub fn run_task_epilog(
    epilog: &Chain,
    env: &mut Environment,
    task: Pid,
    fallback_tmpdir: &str,
) -> Result<Next, Failure> {
    env.insert("SLURM_TASK_PID".to_owned(), task.to_string().into());
    settle_tmpdir(env, fallback_tmpdir);
    env.insert(CONTEXT.to_owned(), "epilog_task".into());
    epilog.run(env, None, |_, _| Ok(())).map(|()| Next::Exit)
}
