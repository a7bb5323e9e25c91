//! Reads the site's `slurm.conf`, and the files beside it.

mod authentication;
mod container;
mod node_line;
mod plugstack;
mod reserved_cores;
mod support;

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};

pub use authentication::Authentication;
use jobfence_slurm_proto::conf::{
    self, Document, Endpoint, Line, MemoryRules, Nodes, Resource, Shape, controllers, listening,
};
pub use node_line::{Hardware, socket_of};
pub use plugstack::{Listed, Plugstack};
pub use support::refused_in;

use crate::controllers::{Contact, pinned_version};
use crate::oci::Runtime;
use crate::topology::Socket;
use container::Container;
use jobfence_node::{Gap, Severity};
use jobfence_runtime::launch::{Account, Who};
use jobfence_slurm_proto::auth::Authenticator;
use jobfence_slurm_proto::wire::CredType;
use jobfence_types::config::{Config, HookSite, LogFormat, LogLevel, SlurmdFlags};
use jobfence_types::{Bytes, CpuSet, HookPlugins, Span, Uid};

pub const DEFAULT_FILE: &str = "/etc/slurm/slurm.conf";
/// Long, since slurmd has no limit by default, and a site's Prolog may stage data for hours.
const DEFAULT_HOOK_TIMEOUT: Span = Span::seconds(24 * 3600);

#[derive(Clone)]
pub struct Site {
    pub path: PathBuf,
    pub cluster: String,
    pub name: String,
    pub flags: SlurmdFlags,
    /// The `NodeName` line of a node that describes itself.
    pub dynamic_line: Option<Line>,
    pub contact: Contact,
    pub nodes: BTreeMap<String, Endpoint>,
    pub listen: Endpoint,
    pub slurm_user: Uid,
    pub authentication: Authentication,
    pub credentials: CredType,
    pub credential_lifetime: Span,
    pub spool: PathBuf,
    pub message_timeout: Duration,
    pub kill_wait: Span,
    pub appends_output: bool,
    pub has_extern_step: bool,
    pub shape: Shape,
    pub socket: Socket,
    /// In Slurm's numbering of cores.
    pub reserved_cores: CpuSet,
    pub memory: Bytes,
    pub reserved_mib: u32,
    pub disk_mib: u32,
    pub real_disk_mib: u32,
    /// Whether the node registers its configured resources instead of its real hardware (`config_overrides`).
    pub overrides_hardware: bool,
    /// Whether `AutoDetect` is on, so that GPUs that `gres.conf` does not list are offered too.
    pub detects_gpus: bool,
    /// Whether slurmctld gives each job an IMEX channel.
    pub assigns_imex_channels: bool,
    pub counted: Vec<Resource>,
    pub placed: Vec<Resource>,
    pub memory_rules: MemoryRules,
    pub plugstack: Plugstack,
    /// `None` without `oci.conf`.
    pub oci: Option<Runtime>,
    /// Unsupported settings, except those of `plugstack.conf`, which may change without a reconfiguration.
    pub gaps: Vec<Gap>,
    pub settings: Line,
    /// The `PowerAction` lines.
    pub power_actions: Vec<Line>,
    /// `SlurmdParameters`, with the node's own.
    parameters: Vec<String>,
    signals_children: bool,
    container: Option<Container>,
    promised_memory: Bytes,
    hook_timeout: Option<Span>,
}

impl Site {
    /// May block on file reads and NSS lookups.
    pub fn load(config: &Config) -> anyhow::Result<Self> {
        let path = std::path::absolute(named_file(config).unwrap_or_else(|| DEFAULT_FILE.into()))?;
        let main = Document::read(&path).context(
            "cannot read Slurm's configuration (-f, or slurm.conf in the [slurm] table, names it)",
        )?;
        let settings = main.settings(&path);
        let slurm_user = slurm_user(&settings)?;
        let [gres, cgroup] = ["gres.conf", "cgroup.conf"]
            .map(|name| Document::read_if_present(&path.with_file_name(name)));
        let (gres, cgroup) = (gres?, cgroup?);
        [&main, &gres, &cgroup]
            .iter()
            .try_for_each(|document| document.ensure_trusted(slurm_user))?;
        let cgroup = cgroup.settings(&path.with_file_name("cgroup.conf"));

        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let port = settings.number("SlurmdPort")?.unwrap_or(6818);
        let flags = &config.slurm.flags;
        let of_flags = flags.parameters.iter().flat_map(|list| list.split(','));
        let mut parameters =
            Vec::from_iter(settings.words("SlurmdParameters").chain(of_flags).map(str::to_owned));
        let (Nodes { endpoints, own_name, own }, dynamic_line) =
            node_line::read(config, &main, port, &host, socket_of(&parameters))
                .with_context(|| path.display().to_string())?;
        parameters.extend(own.words("Parameters").map(str::to_owned));
        let (shape, reserved_mib) = (Shape::of(&own)?, own.number("MemSpecLimit")?.unwrap_or(0));
        let placed = Resource::placed(&gres.lines, &own_name)?;
        let memory = own.number::<u32>("RealMemory")?.unwrap_or(1);
        let seconds =
            |key| anyhow::Ok(settings.number::<u32>(key)?.map(|count| Span::seconds(count.into())));
        let container = Container::read(&path, &settings, (&own_name, &host), slurm_user)?;
        let mut gaps = support::gaps(&settings, &own, &cgroup, &gres.lines, &placed);
        gaps.extend(support::unsupported_parameters(&parameters));
        gaps.extend(container.iter().flat_map(Container::gaps));
        let auth_info = conf::authentication(&settings);
        let authentication =
            Authentication::read(&settings, &auth_info, &path.with_file_name(""), slurm_user)?;
        let message_timeout = seconds("MessageTimeout")?
            .map_or(Duration::from_secs(10), |span| span.0.max(Duration::from_secs(1)));
        let mut site = Self {
            cluster: settings.get("ClusterName").unwrap_or_default().to_lowercase(),
            flags: flags.clone(),
            dynamic_line,
            contact: Contact {
                hosts: controllers(&settings)?,
                authenticator: authentication.authenticator(),
                reader: slurm_user,
                timeout: message_timeout,
                pinned: pinned_version(config)?,
            },
            listen: listening(
                &settings,
                endpoints.get(&own_name).context("the node has no address")?,
            ),
            slurm_user,
            authentication,
            credentials: if authentication::names(&settings, "CredType", "slurm") {
                CredType::Slurm
            } else {
                CredType::Munge
            },
            credential_lifetime: Span::seconds(
                auth_info.number::<u32>("cred_expire")?.unwrap_or(120).into(),
            ),
            spool: expand_path(
                settings.get("SlurmdSpoolDir").unwrap_or("/var/spool/slurmd"),
                &own_name,
            ),
            message_timeout,
            kill_wait: seconds("KillWait")?
                .map_or(Span::seconds(30), |span| Span(span.0.max(Duration::from_secs(5)))),
            hook_timeout: seconds("PrologEpilogTimeout")?.filter(|span| !span.0.is_zero()),
            appends_output: settings.is_yes("JobFileAppend"),
            has_extern_step: ["Contain", "X11", "RunInJob"]
                .iter()
                .any(|flag| settings.has_word("PrologFlags", flag)),
            shape,
            socket: socket_of(&parameters),
            reserved_cores: reserved_cores::read(
                &own,
                shape,
                settings.has_word("SchedulerParameters", "spec_cores_first"),
            )?,
            reserved_mib,
            memory: Bytes::mib(memory.into()),
            promised_memory: Bytes::mib(memory.saturating_sub(reserved_mib).into()),
            disk_mib: own.number("TmpDisk")?.unwrap_or(0),
            real_disk_mib: size_in_mib(settings.get("TmpFS").unwrap_or("/tmp")),
            overrides_hardware: parameters
                .iter()
                .any(|it| it.eq_ignore_ascii_case("config_overrides")),
            detects_gpus: Resource::are_detected(&gres.lines, &own_name),
            assigns_imex_channels: ["switch/nvidia_imex", "nvidia_imex"]
                .iter()
                .any(|name| settings.has_word("SwitchType", name)),
            counted: Resource::counted(&own),
            signals_children: cgroup.is_yes("SignalChildrenProcesses")
                || ["proctrack/linuxproc", "proctrack/pgid"]
                    .iter()
                    .any(|kind| settings.has_word("ProctrackType", kind)),
            memory_rules: MemoryRules::read(&cgroup)?,
            plugstack: Plugstack::new(&path, &settings, slurm_user),
            oci: Runtime::read(&path.with_file_name("oci.conf"), slurm_user)?,
            power_actions: main
                .lines
                .iter()
                .filter(|line| line.starts_with("PowerAction"))
                .cloned()
                .collect(),
            parameters,
            gaps,
            placed,
            container,
            nodes: endpoints,
            name: own_name,
            settings,
            path,
        };
        if let Some(file) = site.log_file().filter(|file| !site.is_safe_for_logs(file)) {
            site.gaps.push(Gap {
                setting: format!("the log file {}", file.display()),
                consequence: "it is not written, since its directory is missing, or is not root's or SlurmUser's alone",
                severity: Severity::Warning,
            });
        }
        Ok(site)
    }

    pub fn ensure_supported(&self) -> anyhow::Result<()> {
        match self.gaps.iter().find(|gap| gap.severity == Severity::Fatal) {
            Some(gap) => bail!("{}: {gap}", self.path.display()),
            None => Ok(()),
        }
    }

    /// Returns `config` with Slurm's settings added. Slurm's hooks run before jobfence's own.
    pub fn apply_to(&self, config: &Config) -> Config {
        let unless_set = (!config.sets(&["hooks", "timeout"])).then_some(DEFAULT_HOOK_TIMEOUT);
        let (mut config, directory) =
            (config.clone(), self.path.parent().unwrap_or(Path::new("/")));
        let hooks = &mut config.hooks;
        if hooks.health_check.is_empty() {
            // slurmctld schedules HealthCheckProgram itself, and Slurm ignores its exit status.
            (hooks.health_check_on_request, hooks.health_check_drains) = (true, false);
        }
        let checks_health =
            self.settings.get("HealthCheckInterval").is_some_and(|interval| interval != "0")
                || ["START_ONLY", "REBOOT_ONLY"]
                    .iter()
                    .any(|word| self.settings.has_word("HealthCheckNodeState", word));
        let programs = [
            ("Prolog", &mut hooks.prolog),
            ("Epilog", &mut hooks.epilog),
            ("TaskProlog", &mut hooks.task_prolog),
            ("TaskEpilog", &mut hooks.task_epilog),
            ("HealthCheckProgram", &mut hooks.health_check),
        ];
        for (key, programs) in
            programs.into_iter().filter(|(key, _)| checks_health || *key != "HealthCheckProgram")
        {
            programs.prepend(
                self.settings.all(key).filter(|path| !path.is_empty()).map(str::to_owned),
                directory,
            );
        }
        hooks.prolog_epilog_timeout =
            self.hook_timeout.or(hooks.prolog_epilog_timeout).or(unless_set);
        let log_file = self.log_file().filter(|path| self.is_safe_for_logs(path));
        let log_directory = log_file.as_deref().and_then(Path::parent).unwrap_or(&self.spool);
        let timeout = |key| {
            let seconds = self.settings.number::<std::num::NonZeroU16>(key).ok().flatten()?;
            Some(Span::seconds(seconds.get().into()))
        };
        hooks.site = HookSite {
            prolog_timeout: timeout("PrologTimeout"),
            epilog_timeout: timeout("EpilogTimeout"),
            health_check_timeout: timeout("HealthCheckTimeout"),
            owner: Some(self.slurm_user),
            plugins: HookPlugins::default(),
            directory: if self.flags.enters_log_directory {
                Some(log_directory.to_owned())
            } else {
                config.slurm.start_directory.clone()
            },
            lock: self
                .settings
                .has_word("PrologFlags", "Serial")
                .then(|| config.state_dir.join("hooks.lock")),
        };
        if self.flags.detaches && log_file.is_none() {
            config.log.format = LogFormat::Journald;
        }
        config.log.file = log_file;
        if self.flags.is_verbose {
            config.log.level = LogLevel::Debug;
        }
        // slurmd limits no job's processes.
        config.jobs.divides_pids = !config.sets(&["jobs", "default_pids_per_cpu"]);
        (config.node.name, config.node.promised_memory) =
            (Some(self.name.clone()), self.promised_memory);
        self.container.iter().for_each(|container| container.apply_to(&mut config.isolation));
        config.jobs.signals_children = self.signals_children;
        config.slurm.conf = Some(self.path.clone());
        config
    }

    pub fn authenticator(&self) -> &dyn Authenticator {
        &*self.contact.authenticator
    }

    pub fn has_parameter(&self, word: &str) -> bool {
        self.parameters.iter().any(|it| it.eq_ignore_ascii_case(word))
    }

    /// A path from `slurm.conf`, with this node's name and host filled in.
    pub fn own_path(&self, key: &str) -> Option<PathBuf> {
        self.settings.get(key).map(|pattern| expand_path(pattern, &self.name))
    }

    pub fn log_file(&self) -> Option<PathBuf> {
        self.flags.log_file.clone().or(self.own_path("SlurmdLogFile"))
    }

    /// Less strict than for hooks, since Ubuntu's `/var/log` is its group's to write to.
    fn is_safe_for_logs(&self, file: &Path) -> bool {
        let is_ours =
            |path: &Path| path.symlink_metadata().is_ok_and(|it| self.is_privileged(Uid(it.uid())));
        let is_closed =
            |directory: &Path| directory.metadata().is_ok_and(|it| it.mode() & 0o002 == 0);
        file.ancestors().skip(1).all(is_ours) && file.parent().is_some_and(is_closed)
    }

    /// How long a used credential, or a launch that was sent to us, could be accepted again.
    pub fn replay_window(&self) -> Span {
        self.credential_lifetime.max(Span::seconds(self.authentication.munge.ttl.into()))
    }

    pub fn reserved_cpus(&self) -> CpuSet {
        reserved_cores::as_cpus(&self.reserved_cores, self.shape)
    }

    pub fn measures_energy(&self) -> bool {
        authentication::names(&self.settings, "AcctGatherEnergyType", "rapl")
    }

    pub fn is_privileged(&self, uid: Uid) -> bool {
        uid == Uid::ROOT || uid == self.slurm_user
    }
}

/// The `slurm.conf` that a flag, the configuration or the environment names.
pub fn named_file(config: &Config) -> Option<PathBuf> {
    config.slurm.conf.clone().or_else(|| std::env::var_os("SLURM_CONF").map(PathBuf::from))
}

pub fn expand_path(pattern: &str, node: &str) -> PathBuf {
    pattern.replace("%n", node).replace("%h", &jobfence_runtime::hooks::node_name()).into()
}

/// The size of the directory's file system, or 0 if the directory is missing.
fn size_in_mib(directory: &str) -> u32 {
    let size = nix::sys::statvfs::statvfs(directory)
        .map_or(0, |disk| disk.blocks() * disk.fragment_size());
    u32::try_from(size >> 20).unwrap_or(u32::MAX)
}

pub fn slurm_user(settings: &Line) -> anyhow::Result<Uid> {
    let Some(name) = settings.get("SlurmUser") else { return Ok(Uid::ROOT) };
    let account = Account::look_up(&Who::Name(name.to_owned()))?;
    let uid = account.map(|account| account.uid).or(name.parse().ok());
    uid.with_context(|| {
        format!("{}: SlurmUser={name}, but this node has no such user", settings.place)
    })
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn site(node: &str, files: &[(&str, &[u8])]) -> anyhow::Result<Site> {
        let directory = tempfile::tempdir()?;
        files
            .iter()
            .try_for_each(|(name, text)| std::fs::write(directory.path().join(name), text))?;
        let mut config = Config::default();
        (config.node.name, config.slurm.conf) =
            (Some(node.to_owned()), Some(directory.path().join("slurm.conf")));
        Site::load(&config)
    }

    const MAIN: &str = "clustername=Lab\nSlurmctldHost=a(10.0.0.1)\nSLURMCTLDHOST=b\nSlurmctldPort=7000-7003\n\
        Prolog=/one\nprolog=two.d/*\nKillWait=1\nAuthInfo=socket=/m,cred_expire=9\nInclude %c.conf\n";
    const NODES: &str = "NodeName=DEFAULT ThreadsPerCore=2 RealMemory=900 Port=1\n\
        NodeName=g[08-10] NodeAddr=10.1.0.[1-3] \\\n Port=7008-7010 CPUs=16 CoresPerSocket=4 Gres=gpu:a100:2,mps:1K,nic\n\
        NodeName=c1 NodeHostname=other\nPartitionName=main Nodes=ALL KillWait=99\n";

    #[test]
    fn reads_a_site_however_it_was_saved() {
        let with_crlf =
            |text: &str| format!("\u{feff}{}", text.replace('\n', " \t\r\n")).into_bytes();
        let with_latin_1 = |text: &str| [b"# caf\xe9\n", text.trim_end().as_bytes()].concat();
        for save in [|text: &str| text.as_bytes().to_vec(), with_crlf, with_latin_1] {
            let site =
                site("g09", &[("slurm.conf", &save(MAIN)), ("lab.conf", &save(NODES))]).unwrap();
            let all: Vec<String> = site
                .contact
                .hosts
                .iter()
                .chain(site.nodes.values())
                .chain([&site.listen])
                .map(Endpoint::to_string)
                .collect();
            assert_eq!(
                all.join(" "),
                "10.0.0.1:7000 b:7000 other:1 10.1.0.1:7008 10.1.0.2:7009 10.1.0.3:7010 0.0.0.0:7009"
            );
            assert_eq!(
                site.shape,
                Shape { cpus: 16, boards: 1, sockets: 2, cores_per_socket: 4, threads_per_core: 2 }
            );
            assert_eq!(
                (site.kill_wait, site.credential_lifetime, site.memory),
                (Span::seconds(5), Span::seconds(9), Bytes::mib(900))
            );
            let counted: Vec<_> = site
                .counted
                .iter()
                .map(|gres| (&*gres.name, gres.model.as_deref(), gres.count))
                .collect();
            assert_eq!(
                counted,
                [("gpu", Some("a100"), Some(2)), ("mps", None, Some(1024)), ("nic", None, Some(1))]
            );
            let hooks = site.apply_to(&Config::default()).hooks;
            assert_eq!(
                hooks.prolog.patterns().collect::<Vec<_>>(),
                ["/one", site.path.with_file_name("two.d/*").to_str().unwrap()]
            );
        }
    }

    #[test]
    fn errors_name_the_place() {
        let cases = [
            ("NodeName=n1\nInclude slurm.conf", "include each other"),
            ("SlurmctldHost=a\n\nNodeName=n1 CPUs=many", "slurm.conf, line 3: CPUs=many"),
            (
                "SlurmctldHost=a\nNodeName=n[1-3] NodeAddr=a,b",
                "line 2: NodeAddr has 2 values for 3 nodes",
            ),
            ("SlurmctldHost=a\nNodeName=n2", "no NodeName line has \"n1\""),
            ("NodeName=\"n1 CPUs=2\"", "line 1: the quotes of NodeName take in other keys"),
            ("NodeName=n1", "it has no SlurmctldHost"),
            ("NodeName n1", "line 1: \"NodeName n1\" is not of the form"),
        ];
        for (text, part) in cases {
            let error =
                format!("{:#}", site("n1", &[("slurm.conf", text.as_bytes())]).err().unwrap());
            assert!(error.contains(part), "{error}");
        }
    }

    #[test]
    fn a_prolog_has_a_day_unless_somebody_set_a_limit() {
        let limit = |line: &str, own: &str| {
            let text = format!("SlurmctldHost=a\nNodeName=n1\n{line}");
            let site = site("n1", &[("slurm.conf", text.as_bytes())]).unwrap();
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, own).unwrap();
            let hooks = site.apply_to(&Config::load(Some(file.path())).unwrap()).hooks;
            hooks.prolog_epilog_timeout.unwrap_or(hooks.timeout).0.as_secs()
        };
        let text = b"SlurmctldHost=a\nNodeName=n1\nEpilogTimeout=7\nPrologTimeout=0";
        let own =
            site("n1", &[("slurm.conf", text)]).unwrap().apply_to(&Config::default()).hooks.site;
        assert_eq!([own.prolog_timeout, own.epilog_timeout], [None, Some(Span::seconds(7))]);
        assert_eq!(limit("", ""), 86_400);
        assert_eq!(limit("", "hooks.timeout = '5m'"), 300);
        assert_eq!(limit("", "hooks.prolog_epilog_timeout = '1h'"), 3600);
        assert_eq!(limit("PrologEpilogTimeout=9", "hooks.prolog_epilog_timeout = '1h'"), 9);
    }

    #[test]
    fn cgroup_conf_scales_the_limit() {
        let files = [
            ("slurm.conf", &b"SlurmctldHost=a\nNodeName=n1"[..]),
            ("cgroup.conf", b"allowedramspace=101.5\nAllowedSwapSpace=10"),
        ];
        let rules = site("n1", &files).unwrap().memory_rules;
        assert_eq!(
            [0, 1, 200].map(|mib| rules.ram(mib)),
            [None, Some(Bytes::mib(30)), Some(Bytes::mib(203))]
        );
        assert_eq!(rules.swap(200), Bytes::mib(20));
    }
}
