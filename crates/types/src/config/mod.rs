//! The TOML configuration file. Every key has a default, so there need be no file.

mod api;
mod gpu;
mod hooks;
mod kubernetes;
mod log;
mod metrics;
mod policy;
pub mod queue;
mod reload;
mod slurm;
mod trust;

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, ensure};
use serde::Deserialize;

pub use api::{Api, Tls, TlsClient};
pub use gpu::{Gpu, HARMLESS_XIDS};
pub use hooks::{HookSite, Hooks, Programs};
pub use kubernetes::Kubernetes;
pub use log::{Log, LogFormat, LogLevel};
pub use metrics::Metrics;
pub use policy::Policy;
pub use queue::{FairShare, Idle, Queue};
pub use reload::Changes;
pub use slurm::{Dynamic, Slurm, SlurmdFlags};
pub use trust::{ensure_trusted, ensure_was_trusted};

use crate::{Bytes, CpuSet, Invalid, Level, PortRange, Span, Uid, document};

pub const DEFAULT_FILE: &str = "/etc/jobfence/config.toml";
pub const DEFAULT_STATE_DIR: &str = "/var/lib/jobfence";
const DEFAULT_SOCKET: &str = "/run/jobfence/api.sock";
/// `sun_path`, less the final NUL.
const MAX_SOCKET_PATH: usize = 107;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    pub controller: ControllerName,
    pub minimum_level: Level,
    pub cgroup_root: Option<PathBuf>,
    pub node: Node,
    pub jobs: Jobs,
    pub queue: Queue,
    pub idle: Idle,
    pub isolation: Isolation,
    pub hooks: Hooks,
    pub policy: Policy,
    pub gpu: Gpu,
    pub journal: Journal,
    pub metrics: Metrics,
    pub log: Log,
    pub api: Api,
    pub slurm: Slurm,
    pub kubernetes: Kubernetes,
    /// The file that this configuration was read from.
    #[serde(skip)]
    file: Option<(PathBuf, Metadata)>,
    #[serde(skip)]
    is_from_stdin: bool,
    /// The raw keys of the file, which a reload compares with the new file's.
    #[serde(skip)]
    written: toml::Table,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControllerName {
    Local,
    Slurm,
    Kubernetes,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Node {
    pub name: Option<String>,
    pub cpus: Option<CpuSet>,
    pub reserved_memory: Option<Bytes>,
    /// What a job's `constraint` is matched against.
    pub features: Vec<String>,
    /// The memory that the controller allocates to jobs. The default `reserved_memory` shrinks to make room for it.
    #[serde(skip)]
    pub promised_memory: Bytes,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    pub default_mem_per_cpu: Option<Bytes>,
    pub default_pids_per_cpu: NonZeroU32,
    pub max_pids: Option<NonZeroU32>,
    pub kill_wait: Span,
    pub max_kill_wait: Span,
    /// The longest that preemption or idle reclaim waits after a job's `--signal` warning.
    pub max_signal_lead: Span,
    pub ports: PortRange,
    pub unkillable_after: Span,
    pub max_unfinished_per_user: NonZeroU32,
    /// Whether signals to a task also go to its children. The controller sets this.
    #[serde(skip)]
    pub signals_children: bool,
    /// Whether `default_pids_per_cpu` rises to each CPU's part of all that jobs may have. The controller sets this.
    #[serde(skip)]
    pub divides_pids: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Isolation {
    /// Unset, a job has its own `$TMPDIR` and `/dev/shm`. True adds `/tmp` and `/var/tmp`.
    scratch: Option<bool>,
    pub ipc: bool,
    pub user_services: bool,
    pub signals: bool,
    pub pids: bool,
    pub terminals: u32,
    pub disk_directory: PathBuf,
    pub disk_total: Option<Bytes>,
    /// This field and the next are set by the controller, not by the file.
    #[serde(skip)]
    pub makes_disk_directory: bool,
    #[serde(skip)]
    pub controllers_directories: Option<Vec<PathBuf>>,
}

impl Isolation {
    pub fn has_scratch(&self) -> bool {
        self.scratch != Some(false)
    }

    /// The directories of which a job gets a private copy on disk. `asks` is true for a job with `--tmp`.
    pub fn private_directories(&self, asks: bool) -> Vec<PathBuf> {
        let is_wanted = self.scratch.unwrap_or(asks);
        let own = ["/tmp", "/var/tmp"].into_iter().filter(|_| is_wanted).map(PathBuf::from);
        own.chain(self.controllers_directories.iter().flatten().cloned()).collect()
    }
}

impl Default for Isolation {
    fn default() -> Self {
        Self {
            scratch: None,
            ipc: true,
            user_services: true,
            signals: true,
            pids: false,
            disk_directory: "/var/tmp".into(),
            disk_total: None,
            terminals: 256,
            makes_disk_directory: false,
            controllers_directories: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Journal {
    pub keep_jobs: NonZeroU32,
    pub keep_for: Span,
    /// How long after its end a job can be queued again.
    pub keep_environment_for: Span,
}

const fn count<const N: u32>() -> NonZeroU32 {
    const { NonZeroU32::new(N).unwrap() }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: DEFAULT_SOCKET.into(),
            state_dir: DEFAULT_STATE_DIR.into(),
            controller: ControllerName::Local,
            minimum_level: Level::Kernel,
            cgroup_root: None,
            node: Node::default(),
            jobs: Jobs::default(),
            queue: Queue::default(),
            idle: Idle::default(),
            isolation: Isolation::default(),
            hooks: Hooks::default(),
            policy: Policy::default(),
            gpu: Gpu::default(),
            journal: Journal::default(),
            metrics: Metrics::default(),
            log: Log::default(),
            api: Api::default(),
            slurm: Slurm::default(),
            kubernetes: Kubernetes::default(),
            file: None,
            is_from_stdin: false,
            written: toml::Table::new(),
        }
    }
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            default_mem_per_cpu: None,
            default_pids_per_cpu: count::<1024>(),
            max_pids: None,
            kill_wait: Span::seconds(30),
            max_kill_wait: Span::seconds(600),
            max_signal_lead: Span::seconds(120),
            // Below the kernel's ephemeral ports and torchrun's default, and above those that Lightning chooses.
            ports: PortRange(25_000..=28_999),
            unkillable_after: Span::seconds(60),
            max_unfinished_per_user: count::<10_000>(),
            signals_children: false,
            divides_pids: false,
        }
    }
}

impl Default for Journal {
    fn default() -> Self {
        const DAY: u64 = 24 * 3600;
        Self {
            keep_jobs: count::<10_000>(),
            keep_for: Span::seconds(30 * DAY),
            keep_environment_for: Span::seconds(7 * DAY),
        }
    }
}

impl Config {
    /// Reads the named file, which must exist, or else the default one, which need not.
    pub fn load(named: Option<&Path>) -> anyhow::Result<Self> {
        let path = named.unwrap_or(Path::new(DEFAULT_FILE));
        if named.is_none() && matches!(path.try_exists(), Ok(false)) {
            return Ok(Self::default());
        }
        let (mut config, source) = read_with_source(path)
            .and_then(|(text, source)| {
                let config = Self::parse(&text)?;
                Ok((Self { written: document::from_toml(&text)?, ..config }, source))
            })
            .with_context(|| path.display().to_string())?;
        let file = std::path::absolute(path)?;
        let directory = file.parent().unwrap_or(&file);
        config.hooks.resolve_beside(directory);
        config.api.tls.iter_mut().for_each(|tls| tls.resolve_beside(directory));
        config.policy.resolve_beside(directory);
        config.is_from_stdin = source.is_none();
        config.file = source.map(|source| (file, source));
        Ok(config)
    }

    /// Fails if anyone but root or our own user could change the configuration or a hook. Returns each hook's programs.
    pub fn ensure_trusted(&self) -> anyhow::Result<Vec<(&'static str, Vec<PathBuf>)>> {
        let admin = Uid(nix::unistd::geteuid().as_raw());
        if let Some((file, source)) = &self.file {
            ensure_was_trusted(file, source, admin)
                .with_context(|| format!("the configuration {} is refused", file.display()))?;
        }
        self.hooks.inspect()
    }

    /// Whether the file has this key, such as `["jobs", "kill_wait"]`.
    pub fn sets(&self, path: &[&str]) -> bool {
        let [first, rest @ ..] = path else { return false };
        rest.iter().fold(self.written.get(*first), |table, key| table?.get(key)).is_some()
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let config: Self = document::from_toml(text)?;
        config.validate()?;
        Ok(config)
    }

    fn validate(&self) -> Result<(), Invalid> {
        let paths = [
            ("socket", Some(&self.socket)),
            ("state_dir", Some(&self.state_dir)),
            ("cgroup_root", self.cgroup_root.as_ref()),
            ("isolation.disk_directory", Some(&self.isolation.disk_directory)),
            ("metrics.dcgm_mapping_dir", self.metrics.dcgm_mapping_dir.as_ref()),
            ("slurm.conf", self.slurm.conf.as_ref()),
            ("kubernetes.kubeconfig", self.kubernetes.kubeconfig.as_ref()),
            ("kubernetes.kubelet_dir", Some(&self.kubernetes.kubelet_dir)),
        ];
        for (field, path) in paths {
            let unfit = |path: &&PathBuf| {
                path.is_relative() || path.components().any(|part| part == Component::ParentDir)
            };
            if let Some(path) = path.filter(unfit) {
                return Err(Invalid::new(
                    field,
                    format!("{path:?} must be an absolute path without `..`"),
                ));
            }
        }
        if self.socket.as_os_str().len() > MAX_SOCKET_PATH {
            let problem = format!(
                "{:?} is too long; a socket's path holds {MAX_SOCKET_PATH} bytes",
                self.socket
            );
            return Err(Invalid::new("socket", problem));
        }
        if self.minimum_level == Level::Hardware {
            return Err(Invalid::new(
                "minimum_level",
                "only GPUs reach \"hardware\"; use \"kernel\"",
            ));
        }
        let Jobs { kill_wait, max_kill_wait, .. } = self.jobs;
        if kill_wait > max_kill_wait {
            let problem = format!(
                "{kill_wait} is above jobs.max_kill_wait ({max_kill_wait}); raise that too"
            );
            return Err(Invalid::new("jobs.kill_wait", problem));
        }
        if let Some(name) =
            self.node.features.iter().find(|name| !crate::constraint::is_feature_name(name))
        {
            let problem =
                format!("{name:?} must be one name, of letters, digits and - _ . : = + /");
            return Err(Invalid::new("node.features", problem));
        }
        if !self.node.features.is_empty() && self.controller != ControllerName::Local {
            return Err(Invalid::new("node.features", "only the local queue reads them"));
        }
        self.api.tls.iter().try_for_each(Tls::validate)?;
        self.hooks.validate()?;
        self.policy.validate(self.controller)?;
        self.queue.validate()?;
        self.gpu.validate()
    }
}

/// Reads a user-supplied text file; `-` is standard input.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    read_with_source(path).map(|(text, _)| text)
}

/// Also returns the file's metadata, or `None` for stdin.
fn read_with_source(path: &Path) -> anyhow::Result<(String, Option<Metadata>)> {
    let (bytes, source) = read_bytes(path)?;
    Ok((document::decode(&bytes)?, source))
}

pub fn read_bytes(path: &Path) -> anyhow::Result<(Vec<u8>, Option<Metadata>)> {
    const LARGEST: Bytes = Bytes::mib(4);
    let file = (path != Path::new("-")).then(|| File::open(path)).transpose()?;
    let metadata = file.as_ref().map(File::metadata).transpose()?;
    let source: Box<dyn Read> = match file {
        Some(file) => Box::new(file),
        None => Box::new(io::stdin()),
    };
    let mut bytes = Vec::new();
    source.take(LARGEST.0 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST.0, "it is larger than {LARGEST}; is it the right file?");
    Ok((bytes, metadata))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_key_and_the_mend() {
        let cases = [
            (
                "minimum_level = \"Kernel\"",
                "minimum_level: unknown value `Kernel`; did you mean `kernel`?",
            ),
            (
                "[jobs]\nkil_wait = 3",
                "jobs.kil_wait: unknown key `kil_wait`; did you mean `kill_wait`?",
            ),
            ("controller = \"pbs\"", "controller: unknown value `pbs`; use one of local, slurm"),
            ("state_dir = \"state\"", "state_dir: \"state\" must be an absolute path"),
            ("[jobs]\nkill_wait = \"1h\"", "jobs.kill_wait: 1h is above"),
            ("[gpu.mig_layout]\n0 = [\"1g\"]", "gpu.mig_layout: \"1g\" is not a MIG profile"),
            ("[gpu.mig_layout]\nfirst = []", "gpu.mig_layout: \"first\" names no card"),
            ("[hooks]\nprolog = 3", "hooks.prolog: write a path in quotes"),
            ("[hooks]\ntimeout = 0", "hooks.timeout: it cannot be 0"),
            ("[policy]\ntimeout = \"1m\"", "policy.timeout: write a time from 1ms to 20s"),
            ("controller = \"slurm\"\npolicy.script = \"a\"", "policy.script: under Slurm"),
            ("[journal]\nkeep_jobs = 0", "journal.keep_jobs: invalid value: integer `0`"),
        ];
        for (text, start) in cases {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.starts_with(start), "{error}");
        }
    }

    #[test]
    fn the_manual_shows_the_true_defaults() {
        let manual = include_str!("../../../../docs/configuration.md");
        let example = manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
        assert_eq!(
            format!("{:?}", Config::parse(example).unwrap()),
            format!("{:?}", Config::default())
        );
    }
}
