//! Finding and executing the program, as a shell would, on the job's own `PATH`.

use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{execve, getpid};

use super::{Command, Environment, LaunchError};
use jobfence_types::OsText;

/// Where `execvp` looks if there is no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";
/// Lowest descriptor for the script's memfd: above those that scripts use themselves.
const SCRIPT_DESCRIPTOR: i32 = 100;

pub(super) fn search_path(env: &Environment) -> std::env::SplitPaths<'_> {
    std::env::split_paths(env.get("PATH").map_or(OsStr::new(DEFAULT_PATH), |path| &path.0))
}

/// The arguments of `execve`, allocated before the job's rlimits are set, since those may prevent allocation.
pub(super) struct Program {
    name: String,
    candidates: Vec<CString>,
    argv: Vec<CString>,
    env: Vec<CString>,
    exits_with_errno: bool,
}

impl Program {
    pub fn prepare(
        command: &Command,
        wrapper: &[OsText],
        env: &Environment,
    ) -> Result<Self, LaunchError> {
        let script = command.script.as_ref().map(|script| match &command.script_path {
            Some(path) => {
                copy_script(script, path).map_err(LaunchError::of_user("store the script"))
            }
            None => store_script(script).map_err(LaunchError::of_node("store the script")),
        });
        Self::build(command, wrapper, script.transpose()?, env)
            .map_err(LaunchError::of_node("prepare the command"))
    }

    fn build(
        command: &Command,
        wrapper: &[OsText],
        script: Option<OsText>,
        env: &Environment,
    ) -> io::Result<Self> {
        let argv: Vec<&OsText> = wrapper.iter().chain(&script).chain(&command.argv).collect();
        let program = argv.first().ok_or(io::ErrorKind::InvalidInput)?;
        let candidates = if program.as_bytes().contains(&b'/') {
            vec![program.as_path().to_owned()]
        } else {
            search_path(env)
                .chain(command.is_lenient.then(|| ".".into()))
                .map(|directory| directory.join(program.as_path()))
                .collect()
        };
        let variable = |(name, value): (&String, &OsText)| {
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
        };
        Ok(Self {
            name: if script.is_some() && wrapper.is_empty() {
                "the script".to_owned()
            } else {
                program.to_string()
            },
            candidates: candidates
                .iter()
                .map(|path| CString::new(path.as_os_str().as_bytes()))
                .collect::<Result<_, _>>()?,
            argv: argv
                .iter()
                .map(|argument| CString::new(argument.as_bytes()))
                .collect::<Result<_, _>>()?,
            exits_with_errno: command.is_lenient,
            env: env.iter().map(variable).collect::<Result<_, _>>()?,
        })
    }

    /// Returns only if nothing could be executed.
    pub fn execute(self) -> LaunchError {
        let (mut cause, mut code, mut last) = ("command not found".to_owned(), 127, Errno::ENOENT);
        for path in &self.candidates {
            let Err(mut errno) = execve(path, &self.argv, &self.env);
            if errno == Errno::ENOEXEC {
                let shell = c"/bin/sh";
                let argv: Vec<_> = [shell, path]
                    .into_iter()
                    .chain(self.argv.iter().skip(1).map(AsRef::as_ref))
                    .collect();
                Err(errno) = execve(shell, &argv, &self.env);
            }
            // Ignore errors from a `PATH` directory that we may not search: we could run nothing in it anyway.
            let exists = Path::new(OsStr::from_bytes(path.as_bytes())).exists();
            match errno {
                Errno::ENOENT if exists => {
                    (cause, code) = (
                        "its interpreter does not exist (check the #! line, and its line ending)"
                            .to_owned(),
                        126,
                    );
                }
                Errno::ENOENT | Errno::ENOTDIR => {}
                _ if exists || self.candidates.len() == 1 => {
                    (cause, code, last) = (io::Error::from(errno).to_string(), 126, errno)
                }
                _ => {}
            }
        }
        // Tools look for slurmd's words.
        if self.exits_with_errno && code == 127 {
            cause += " (No such file or directory)";
        }
        let code =
            if self.exits_with_errno { u8::try_from(last as i32).unwrap_or(code) } else { code };
        LaunchError { reason: format!("cannot run {}: {cause}", self.name), user_code: Some(code) }
    }
}

/// Stores the script in a memfd that is charged to the job, so that no copy can be left on disk.
fn store_script(script: &OsText) -> io::Result<OsText> {
    let mut file = File::from(memfd_create(c"script", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(script.as_bytes())?;
    // The copy stays open across `exec`, for the interpreter to read.
    let kept = fcntl(&file, FcntlArg::F_DUPFD(SCRIPT_DESCRIPTOR))?;
    Ok(format!("/proc/{}/fd/{kept}", getpid()).into())
}

pub fn copy_script(script: &OsText, path: &Path) -> io::Result<OsText> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o700)
        .open(path)?
        .write_all(script.as_bytes())?;
    Ok(path.into())
}
