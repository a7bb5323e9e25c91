//! Captures the environment of a user's login shell, for a job that exports none of its own.

use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::launch::{Account, Environment, LaunchError, split_variable};
use jobfence_sys as sys;

/// Marks the start of the environment in the shell's output, since profiles may print anything first.
const MARK: &str = "jobfence-environment";

/// Adds the login variables that `env` lacks. This runs the user's profile, so call it inside the fence.
pub fn log_in(account: &Account, env: &mut Environment) -> Result<(), LaunchError> {
    let output = run_shell(account)
        .map_err(LaunchError::of_user(format_args!("run the login shell {}", account.shell)))?;
    let mut entries = output.split(|byte| *byte == 0);
    let mut login = account.environment();
    // As `su -` sets it, through pam_mail.
    login.insert("MAIL".to_owned(), format!("/var/mail/{}", account.name).into());
    if entries.any(|entry| entry.ends_with(MARK.as_bytes())) {
        login.extend(entries.filter_map(split_variable));
    }
    login.retain(|name, _| !["_", "PWD", "OLDPWD", "SHLVL"].contains(&&**name));
    login.append(env);
    *env = login;
    Ok(())
}

fn run_shell(account: &Account) -> io::Result<Vec<u8>> {
    // Use a file: a pipe would be kept open by any agent that the profile starts.
    let (mut file, mut output) = (sys::memory_file(&[])?, Vec::new());
    let shell =
        if account.shell.0.is_empty() { "/bin/sh".as_ref() } else { account.shell.as_path() };
    let mut name = std::ffi::OsString::from("-");
    name.push(shell.file_name().unwrap_or_default());
    Command::new(shell)
        .arg0(name)
        .args(["-c", &format!("/usr/bin/printf '{MARK}\\0'; /usr/bin/env -0")])
        .env_clear()
        .envs(account.environment().iter().map(|(name, value)| (name, &value.0)))
        .stdin(Stdio::null())
        .stdout(file.try_clone()?)
        .stderr(Stdio::null())
        .status()?;
    file.rewind()?;
    file.read_to_end(&mut output)?;
    Ok(output)
}
