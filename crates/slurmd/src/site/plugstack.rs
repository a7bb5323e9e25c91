//! Lists the SPANK plugins in `plugstack.conf` as unsupported settings. No plugin is loaded.

use std::path::Path;

use anyhow::Context;

use jobfence_node::{Gap, Severity};
use jobfence_slurm_proto::conf::{logical_lines, text_of};

const MAX_INCLUDE_DEPTH: u32 = 16;

/// Returns an entry for each plugin. An unreadable file counts as a required plugin, since it may list one.
pub fn plugin_gaps(plugstack: &Path) -> Vec<Gap> {
    read(plugstack, MAX_INCLUDE_DEPTH).unwrap_or_else(|error| {
        vec![Gap {
            setting: format!("{error:#}"),
            consequence: "it may list a required SPANK plugin",
            severity: Severity::Drain,
        }]
    })
}

fn read(path: &Path, depth_left: u32) -> anyhow::Result<Vec<Gap>> {
    // Slurm ignores a missing file.
    if path.try_exists().is_ok_and(|exists| !exists) {
        return Ok(Vec::new());
    }
    let (bytes, _) = jobfence_types::config::read_bytes(path)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let mut gaps = Vec::new();
    for (_, line) in logical_lines(&text_of(&bytes)?) {
        let mut words = line.split_whitespace();
        let (Some(keyword), Some(name)) = (words.next(), words.next()) else { continue };
        match &*keyword.to_ascii_lowercase() {
            "include" => gaps.extend(include(path, name, depth_left)?),
            "required" => gaps.push(Gap {
                setting: format!("required SPANK plugin {name}"),
                consequence: "SPANK plugins are not loaded, and no job may run without this one",
                severity: Severity::Drain,
            }),
            "optional" => gaps.push(Gap {
                setting: format!("optional SPANK plugin {name}"),
                consequence: "it is not loaded, and a job that uses its options is refused",
                severity: Severity::Warning,
            }),
            _ => {}
        }
    }
    Ok(gaps)
}

fn include(from: &Path, pattern: &str, depth_left: u32) -> anyhow::Result<Vec<Gap>> {
    let context = || format!("{}: include {pattern}", from.display());
    let depth_left = depth_left
        .checked_sub(1)
        .with_context(|| format!("{}: the files include each other without end", context()))?;
    let directory = glob::Pattern::escape(&from.with_file_name("").to_string_lossy());
    let files = glob::glob(&Path::new(&directory).join(pattern).to_string_lossy());
    let mut gaps = Vec::new();
    for file in files.with_context(context)? {
        gaps.extend(read(&file.with_context(context)?, depth_left)?);
    }
    Ok(gaps)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draining(files: &[(&str, &[u8])]) -> String {
        let directory = tempfile::Builder::new().prefix("slurm[1]").tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        let gaps = plugin_gaps(&directory.path().join("plugstack.conf"));
        let draining = gaps.into_iter().filter(|gap| gap.severity == Severity::Drain);
        draining.map(|gap| gap.setting).collect()
    }

    #[test]
    fn a_required_plugin_is_found_however_it_is_written() {
        for text in [
            &b"required jail.so"[..],
            b"# caf\xe9\n\tRequired  jail.so root=/a # why\r\n",
            b"\xef\xbb\xbfrequired \\\n jail.so",
            b"optional other.so\ninclude *.d",
        ] {
            let files = [("plugstack.conf", text), ("more.d", b"required jail.so")];
            assert_eq!(draining(&files), "required SPANK plugin jail.so");
        }
        assert_eq!(draining(&[]), "");
        let none = b"# required jail.so\noptional other.so\ninclude missing/*";
        assert_eq!(draining(&[("plugstack.conf", none)]), "");
    }

    #[test]
    fn a_list_that_cannot_be_read_counts_as_a_required_plugin() {
        let with = |text: &str| draining(&[("plugstack.conf", text.as_bytes())]);
        assert!(with("include plugstack.conf").ends_with("include each other without end"));
        assert!(with("include /").starts_with("cannot read /: Is a directory"));
        assert!(with("include [").contains("include [: "));
    }
}
