//! The hooks that run as the user, inside the job, and the lines with which a TaskProlog answers.

use std::fs::DirBuilder;
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;

use nix::unistd::{AccessFlags, Pid, access};

use super::Chain;
use super::variables::CONTEXT;
use crate::launch::{Environment, Failure, Next, split_variable};

/// The kernel's `MAX_ARG_STRLEN`.
const LONGEST_ENTRY: usize = 128 * 1024;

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

/// Carries out `export` and `unset`, and returns what `print` asks for. Other lines mean nothing.
fn obey(output: &[u8], env: &mut Environment) -> Vec<u8> {
    let mut printed = Vec::new();
    for line in output.split(|byte| *byte == b'\n') {
        let after = |keyword: &[u8]| line.strip_prefix(keyword).map(<[u8]>::trim_ascii_start);
        if let Some(text) = after(b"print ").filter(|text| !text.is_empty()) {
            printed.extend(text.iter().chain(b"\n"));
        } else if let Some(name) = after(b"unset ") {
            env.remove(&*String::from_utf8_lossy(name.trim_ascii_end()));
        } else if let Some(entry) =
            after(b"export ").filter(|entry| entry.len() < LONGEST_ENTRY && !entry.contains(&0))
            && let Some((name, value)) = split_variable(entry)
        {
            env.insert(name.trim_ascii_end().to_owned(), value);
        }
    }
    printed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(output: &str) -> (Option<String>, usize, String) {
        let mut env = Environment::from([("A".to_owned(), "old".into())]);
        let printed = String::from_utf8(obey(output.as_bytes(), &mut env)).unwrap();
        (env.get("A").map(|value| value.0.to_str().unwrap().to_owned()), env.len(), printed)
    }

    #[test]
    fn exports_as_slurm_does() {
        let cases = [
            ("export A=b=c\n", "b=c"),
            ("export A = b", " b"),
            ("export A=", ""),
            ("export   A=1 B=2", "1 B=2"),
            ("export A=\"x $HOME\"\r\n", "\"x $HOME\"\r"),
        ];
        for (output, value) in cases {
            assert_eq!(after(output), (Some(value.to_owned()), 1, String::new()), "{output:?}");
        }
    }

    #[test]
    fn ignores_what_slurm_does() {
        let long = format!("export A={}", "x".repeat(LONGEST_ENTRY));
        for output in [
            " export A=1",
            "EXPORT A=1",
            "export\tA=1",
            "export A",
            "export =x",
            "export A=\0",
            "unset A B",
            "print",
            "print  \nhello",
            &long,
        ] {
            assert_eq!(after(output), (Some("old".to_owned()), 1, String::new()), "{output:?}");
        }
    }

    #[test]
    fn unsets_and_prints() {
        assert_eq!(
            after("unset A  \nprint    padded \nprint é"),
            (None, 0, "padded \né\n".to_owned())
        );
    }
}
