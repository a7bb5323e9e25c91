//! Parses the `export`, `unset` and `print` lines in a TaskProlog's output.

use crate::launch::{Environment, split_variable};

/// The kernel's `MAX_ARG_STRLEN`.
const MAX_ENTRY: usize = 128 * 1024;

/// Applies `export` and `unset` lines to `env`, and returns the text of `print` lines. Other lines are ignored.
pub fn apply_task_prolog_output(output: &[u8], env: &mut Environment) -> Vec<u8> {
    let mut printed = Vec::new();
    for line in output.split(|byte| *byte == b'\n') {
        let after = |keyword: &[u8]| line.strip_prefix(keyword).map(<[u8]>::trim_ascii_start);
        if let Some(text) = after(b"print ").filter(|text| !text.is_empty()) {
            printed.extend(text.iter().chain(b"\n"));
        } else if let Some(name) = after(b"unset ") {
            env.remove(&*String::from_utf8_lossy(name.trim_ascii_end()));
        } else if let Some(entry) =
            after(b"export ").filter(|entry| entry.len() < MAX_ENTRY && !entry.contains(&0))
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
        let printed =
            String::from_utf8(apply_task_prolog_output(output.as_bytes(), &mut env)).unwrap();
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
        let long = format!("export A={}", "x".repeat(MAX_ENTRY));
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
