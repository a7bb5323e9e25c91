//! Reads `plugstack.conf`, and finds each plugin's file. No plugin is loaded.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Context;

use jobfence_slurm_proto::conf::{Line, logical_lines, text_of};
use jobfence_types::{Plugin, Uid, config};

const MAX_INCLUDE_DEPTH: u32 = 16;

#[derive(Clone)]
pub struct Plugstack {
    path: PathBuf,
    /// Where a plugin without a directory is looked for.
    directories: Vec<PathBuf>,
    admin: Uid,
}

#[derive(Clone, PartialEq)]
pub struct Listed {
    pub plugin: Plugin,
    /// When its file was changed, or why that may not be loaded.
    pub file: Result<SystemTime, String>,
}

impl Plugstack {
    pub fn new(slurm_conf: &Path, settings: &Line, admin: Uid) -> Self {
        // Slurm's own default is built in, so these are the ones of Debian, of its RPM and of a plain `make install`.
        let usual = format!(
            "/usr/lib/{}-linux-gnu/slurm-wlm:/usr/lib64/slurm:/usr/lib/slurm:/usr/local/lib/slurm",
            std::env::consts::ARCH
        );
        Self {
            path: slurm_conf
                .with_file_name("")
                .join(settings.get("PlugStackConfig").unwrap_or("plugstack.conf")),
            directories: settings
                .get("PluginDir")
                .unwrap_or(&usual)
                .split(':')
                .map(PathBuf::from)
                .collect(),
            admin,
        }
    }

    /// May block. An error counts as a required plugin that cannot load, since the file may list one.
    pub fn read(&self) -> anyhow::Result<Vec<Listed>> {
        self.read_file(&self.path, MAX_INCLUDE_DEPTH)
    }

    fn read_file(&self, path: &Path, depth_left: u32) -> anyhow::Result<Vec<Listed>> {
        // Slurm ignores a missing file.
        if path.try_exists().is_ok_and(|exists| !exists) {
            return Ok(Vec::new());
        }
        let (bytes, source) =
            config::read_bytes(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut all = Vec::new();
        for (_, line) in logical_lines(&text_of(&bytes)?) {
            let mut words = line.split_whitespace();
            let (Some(keyword), Some(name)) = (words.next(), words.next()) else { continue };
            match &*keyword.to_ascii_lowercase() {
                "include" => all.extend(self.include(path, name, depth_left)?),
                kind @ ("required" | "optional") => all.push(self.find(
                    name,
                    words.map(str::to_owned).collect(),
                    kind == "required",
                )),
                _ => {}
            }
        }
        if let Some(source) = source.filter(|_| !all.is_empty()) {
            config::ensure_was_trusted(path, &source, self.admin)
                .with_context(|| format!("{} is refused", path.display()))?;
        }
        Ok(all)
    }

    fn include(&self, from: &Path, pattern: &str, depth_left: u32) -> anyhow::Result<Vec<Listed>> {
        let context = || format!("{}: include {pattern}", from.display());
        let depth_left = depth_left
            .checked_sub(1)
            .with_context(|| format!("{}: the files include each other without end", context()))?;
        let directory = glob::Pattern::escape(&from.with_file_name("").to_string_lossy());
        let files = glob::glob(&Path::new(&directory).join(pattern).to_string_lossy());
        let mut all = Vec::new();
        for file in files.with_context(context)? {
            all.extend(self.read_file(&file.with_context(context)?, depth_left)?);
        }
        Ok(all)
    }

    fn find(&self, name: &str, arguments: Vec<String>, is_required: bool) -> Listed {
        let found = self
            .directories
            .iter()
            .map(|directory| directory.join(name))
            .find(|path| path.is_absolute() && path.is_file());
        let check = || {
            let path = found
                .as_ref()
                .with_context(|| format!("there is no {name}, and PluginDir has none"))?;
            config::ensure_trusted(path, self.admin)?;
            anyhow::Ok(path.metadata()?.modified()?)
        };
        let file = check().map_err(|error| format!("{error:#}"));
        Listed {
            plugin: Plugin { path: found.unwrap_or(name.into()), arguments, is_required },
            file,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(files: &[(&str, &[u8])]) -> Result<Vec<Listed>, String> {
        let directory = tempfile::Builder::new().prefix("slurm[1]").tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(directory.path().join(name), text).unwrap();
        }
        let settings = Line {
            pairs: vec![("PluginDir".into(), format!("/none:{}", directory.path().display()))],
            ..Line::default()
        };
        let plugstack = Plugstack::new(
            &directory.path().join("slurm.conf"),
            &settings,
            Uid(nix::unistd::geteuid().as_raw()),
        );
        plugstack.read().map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_plugin_is_found_however_it_is_written() {
        for text in [
            &b"required jail.so root=/a"[..],
            b"# caf\xe9\n\tRequired  jail.so root=/a # why\r\n",
            b"\xef\xbb\xbfrequired \\\n jail.so root=/a",
            b"# required other.so\ninclude missing/*\ninclude *.d",
        ] {
            let all = read(&[
                ("plugstack.conf", text),
                ("more.d", b"required jail.so root=/a"),
                ("jail.so", b""),
            ])
            .unwrap();
            let [Listed { plugin, file: Ok(_) }] = &all[..] else { panic!("{text:?}") };
            assert!(
                plugin.is_required && plugin.path.is_absolute() && plugin.arguments == ["root=/a"],
                "{plugin:?}"
            );
        }
        assert!(read(&[]).unwrap().is_empty());
        let missing = read(&[("plugstack.conf", b"optional other.so")]).unwrap();
        assert_eq!(missing[0].file, Err("there is no other.so, and PluginDir has none".to_owned()));
    }

    #[test]
    fn a_list_that_cannot_be_read_is_an_error() {
        let with = |text: &str| read(&[("plugstack.conf", text.as_bytes())]).err().unwrap();
        assert!(with("include plugstack.conf").ends_with("include each other without end"));
        assert!(with("include /").starts_with("cannot read /: Is a directory"));
        assert!(with("include [").contains("include [: "));
    }
}
