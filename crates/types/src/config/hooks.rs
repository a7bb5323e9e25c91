//! The `[hooks]` table.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::ensure_trusted;
use crate::{HookPlugins, Invalid, Span, Uid};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    pub prolog: Programs,
    pub epilog: Programs,
    pub task_prolog: Programs,
    pub task_epilog: Programs,
    pub health_check: Programs,
    pub notify: Programs,
    pub timeout: Span,
    /// For the Prolog, the TaskProlog and the Epilog, in place of `timeout`.
    pub prolog_epilog_timeout: Option<Span>,
    pub health_check_interval: Span,
    pub health_check_drains: bool,
    /// Whether the controller triggers health checks, instead of `health_check_interval`.
    #[serde(skip)]
    pub health_check_on_request: bool,
    #[serde(skip)]
    pub site: HookSite,
}

/// What a controller's own files say about how root's hooks run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct HookSite {
    /// Who else than root may own a hook, such as SlurmUser. Unset, it is the daemon's user.
    pub owner: Option<Uid>,
    /// Their working directory. Unset, it is `/`.
    pub directory: Option<PathBuf>,
    /// A file that each Prolog and Epilog locks, so that only one runs at a time.
    pub lock: Option<PathBuf>,
    /// These come before the timeouts of the `[hooks]` table.
    pub prolog_timeout: Option<Span>,
    pub epilog_timeout: Option<Span>,
    pub health_check_timeout: Option<Span>,
    /// One job's. They run before the programs.
    pub plugins: HookPlugins,
}

impl HookSite {
    pub fn admin(&self) -> Uid {
        self.owner.unwrap_or(Uid(nix::unistd::geteuid().as_raw()))
    }
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            prolog: Programs::default(),
            epilog: Programs::default(),
            task_prolog: Programs::default(),
            task_epilog: Programs::default(),
            health_check: Programs::default(),
            notify: Programs::default(),
            timeout: Span::seconds(300),
            prolog_epilog_timeout: None,
            health_check_interval: Span::seconds(300),
            health_check_drains: true,
            health_check_on_request: false,
            site: HookSite::default(),
        }
    }
}

impl Hooks {
    pub fn has_prolog(&self) -> bool {
        !(self.prolog.is_empty() && self.site.plugins.prolog.is_empty())
    }

    /// For work that may be long, such as staging a job's data.
    pub fn long_timeout(&self) -> Span {
        self.prolog_epilog_timeout.unwrap_or(self.timeout)
    }

    fn by_key(&mut self) -> [(&'static str, &mut Programs); 6] {
        [
            ("prolog", &mut self.prolog),
            ("epilog", &mut self.epilog),
            ("task_prolog", &mut self.task_prolog),
            ("task_epilog", &mut self.task_epilog),
            ("health_check", &mut self.health_check),
            ("notify", &mut self.notify),
        ]
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let spans = [
            ("hooks.timeout", self.timeout),
            ("hooks.prolog_epilog_timeout", self.long_timeout()),
            ("hooks.health_check_interval", self.health_check_interval),
        ];
        match spans.into_iter().find(|(_, span)| span.0.is_zero()) {
            Some((key, _)) => Err(Invalid::new(key, "it cannot be 0; write a time such as \"5m\"")),
            None => Ok(()),
        }
    }

    pub(super) fn resolve_beside(&mut self, directory: &Path) {
        for (_, programs) in self.by_key() {
            let patterns = std::mem::take(&mut programs.0);
            programs.prepend(patterns, directory);
        }
    }

    /// Each configured hook's key and programs. Fails if a program is missing, not executable or not trusted.
    pub fn inspect(&self) -> anyhow::Result<Vec<(&'static str, Vec<PathBuf>)>> {
        let admin = self.site.admin();
        let find = |(key, programs): (&'static str, &mut Programs)| {
            Ok((key, programs.find(admin).with_context(|| format!("hooks.{key}"))?))
        };
        self.clone()
            .by_key()
            .into_iter()
            .filter(|(_, programs)| !programs.is_empty())
            .map(find)
            .collect()
    }
}

/// Paths, each of which may be a glob.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "OneOrMany")]
pub struct Programs(Vec<String>);

#[derive(Deserialize)]
#[serde(untagged, expecting = "write a path in quotes, or a list of them")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

impl From<OneOrMany> for Programs {
    fn from(paths: OneOrMany) -> Self {
        match paths {
            OneOrMany::One(path) if path.is_empty() => Self::default(),
            OneOrMany::One(path) => Self(vec![path]),
            OneOrMany::Many(paths) => Self(paths),
        }
    }
}

impl Programs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Relative paths are taken from `directory`.
    pub fn prepend(&mut self, patterns: impl IntoIterator<Item = String>, directory: &Path) {
        let directory = glob::Pattern::escape(&directory.to_string_lossy());
        let resolve = |pattern: String| {
            if pattern.starts_with('/') { pattern } else { format!("{directory}/{pattern}") }
        };
        self.0.splice(..0, patterns.into_iter().map(resolve));
    }

    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    /// Lists the programs in run order: a glob's matches are in reverse order, as in Slurm. This can block
    /// on a hung file system.
    pub fn find(&self, admin: Uid) -> anyhow::Result<Vec<PathBuf>> {
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let mut all = Vec::new();
        for pattern in &self.0 {
            let matches = glob::glob_with(pattern, options).with_context(|| pattern.clone())?;
            let mut matches = matches.collect::<Result<Vec<_>, _>>()?;
            ensure!(!matches.is_empty(), "there is no file {pattern}");
            matches.sort();
            all.extend(matches.into_iter().rev());
        }
        for program in &all {
            ensure_runnable(program, admin).with_context(|| program.display().to_string())?;
        }
        Ok(all)
    }
}

fn ensure_runnable(program: &Path, admin: Uid) -> anyhow::Result<()> {
    let found = program.metadata()?;
    ensure!(found.is_file(), "it is not a file; for all in a directory, end the path with /*");
    ensure!(
        std::os::unix::fs::MetadataExt::mode(&found) & 0o111 != 0,
        "it is not executable; run `chmod +x` on it"
    );
    ensure_trusted(program, admin)
}
