//! What `doctor` and `jobfence slurmd -C` or `-G` say of the node. Nothing here disturbs a slurmd that runs.

use std::fmt::Write;

use anyhow::Context;

use super::controllers::{Controllers, block_on};
use super::files::Files;
use super::gres::{self, GresOrder};
use super::plugins::Loaded;
use super::site::{self, Hardware, Site};
use super::topology::Topology;
use super::view::View;
use super::{energy, power, registration, step_sockets};
use jobfence_node::{Device, Gap, Probe, Severity};
use jobfence_slurm_proto::conf::logical_lines;
use jobfence_slurm_proto::wire::Version;
use jobfence_types::config::Config;

/// The name of the checks whose fix belongs to the moment when jobfence takes slurmd's place.
pub const AT_THE_SWITCH: &str = "at the switch";

pub struct Inspection {
    files: Files,
    /// Holds a configless site's files.
    _scratch: tempfile::TempDir,
}

/// The lines of a file that contain `part`, without comments.
fn lines_with(path: &str, part: &str) -> Vec<String> {
    let text = String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
    logical_lines(&text)
        .into_iter()
        .map(|(_, line)| line)
        .filter(|line| line.contains(part))
        .collect()
}

impl Inspection {
    /// Adds Slurm's settings to `config`.
    pub fn read(config: &mut Config) -> anyhow::Result<Self> {
        let scratch = tempfile::tempdir()?;
        let files = Files::for_inspection(config, scratch.path())?;
        *config = files.site.apply_to(config);
        Ok(Self { files, _scratch: scratch })
    }

    /// Asks slurmctld and looks at the node. Also returns the settings that are not obeyed.
    pub fn probe(&self) -> (Vec<Probe>, Vec<Gap>) {
        let site = &self.files.site;
        let mut gaps = site.gaps.clone();
        let plugins = block_on(async { Ok(Loaded::inspect(site).await) }).unwrap_or_default();
        gaps.extend(plugins.gaps());
        let source = if self.files.cache.is_some() {
            "slurmctld".to_owned()
        } else {
            site.path.display().to_string()
        };
        let dynamic = if site.flags.dynamic.is_some() { "dynamic " } else { "" };
        let node = format!(
            "{dynamic}node {} of the cluster {}, on {}, with settings from {source}",
            site.name, site.cluster, site.listen
        );
        let mut probes = vec![
            Probe { check: "controller", detail: node, problem: None },
            ask_slurmctld(site, &mut gaps),
        ];
        probes.extend(
            [
                spank(&plugins),
                Some(pmix(site)),
                xauth(site),
                reboot(site),
                rapl(site),
                running_steps(site),
                flags(site),
                logins(),
                health_check(),
            ]
            .into_iter()
            .flatten(),
        );
        (probes, gaps)
    }

    /// For `-G`.
    pub fn gres(self, devices: Vec<Device>) -> anyhow::Result<String> {
        let Files { site, own_config, .. } = self.files;
        let topology = Topology::read(&Hardware::cpus(&own_config)?, site.socket)?;
        let view = View::new(site, topology, devices, GresOrder::PciAddress);
        let (mut text, mut gpus) = (String::new(), view.gres.gpus.iter().map(|gpu| &gpu.device));
        for record in
            view.gres.registration(Version::NEWEST, &view.site, view.site.shape.cpus).records.0
        {
            let (name, model) = (record.name.lossy(), record.model.lossy());
            write!(
                text,
                "Gres Name={name} Type={} Count={}",
                if model.is_empty() { "(null)" } else { &model },
                record.amount
            )?;
            if let Some(device) = (name == "gpu").then(|| gpus.next()).flatten() {
                write!(text, " File=/dev/nvidia{} UniqueId={}", device.gpu.minor, device.uuid())?;
            }
            for (key, value) in [("Cores", record.near_cores), ("Links", record.links)]
                .iter()
                .filter(|it| !it.1.is_empty())
            {
                write!(text, " {key}={}", value.lossy())?;
            }
            text.push('\n');
        }
        Ok(text.trim_end().to_owned())
    }
}

/// For `-C`. `gpu_memory_mib` is the HBM that the kernel counts as the node's memory.
pub fn hardware(
    config: &Config,
    devices: &[Device],
    gpu_memory_mib: u64,
) -> anyhow::Result<String> {
    let words =
        config.slurm.flags.parameters.iter().flat_map(|list| list.split(',').map(str::to_owned));
    let Hardware { shape, memory_mib } =
        Hardware::read(config, site::socket_of(&Vec::from_iter(words)))?;
    let gres = Vec::from_iter(gres::count(devices)).join(",");
    let (name, memory) =
        (jobfence_runtime::hooks::node_name(), memory_mib.saturating_sub(gpu_memory_mib));
    let up = nix::sys::sysinfo::sysinfo()?.uptime().as_secs();
    let (days, hours, minutes) = (up / 86_400, up / 3600 % 24, up / 60 % 60);
    Ok(format!(
        "NodeName={name} {shape} RealMemory={memory}{}{gres}\nUpTime={days}-{hours:02}:{minutes:02}:{:02}",
        if gres.is_empty() { "" } else { " Gres=" },
        up % 60
    ))
}

/// For `-V`.
pub fn version() -> String {
    format!("slurm {}", registration::release(Version::NEWEST))
}

fn ask_slurmctld(site: &Site, gaps: &mut Vec<Gap>) -> Probe {
    const CHECK: &str = "slurmctld";
    let failed = |detail, fix: &str| Probe {
        check: CHECK,
        detail,
        problem: Some((Severity::Fatal, fix.to_owned())),
    };
    let introduction = match block_on(Controllers::default().introduce(&site.contact)) {
        Ok(introduction) => introduction,
        Err(error) => {
            return failed(
                format!("{error:#}"),
                "see that it runs, and that this node has its key and can reach it",
            );
        }
    };
    let unlisted =
        Vec::from_iter(site::refused_in(&introduction.settings).filter(|gap| !gaps.contains(gap)));
    gaps.extend(unlisted);
    if let Some(why) = introduction.unknown_release() {
        return failed(why, "keep slurmd on this node, or upgrade jobfence");
    }
    let ours = site.authentication.name();
    let release = introduction.release.unwrap_or("of an unknown release".to_owned());
    Probe {
        check: CHECK,
        detail: format!("Slurm {release} answers in {}, with {ours}", introduction.version),
        problem: None,
    }
}

fn spank(plugins: &Loaded) -> Option<Probe> {
    let names = Some(plugins.names()).filter(|names| !names.is_empty())?;
    Some(Probe {
        check: "SPANK",
        detail: format!("these plugins load: {}", names.join(", ")),
        problem: None,
    })
}

fn pmix(site: &Site) -> Probe {
    let is_default = site.settings.get("MpiDefault").is_some_and(|kind| kind.contains("pmix"));
    let (detail, problem) = match jobfence_pmi::pmix::library_version() {
        Ok(version) => {
            (format!("--mpi=pmix uses libpmix {version}, between jobfence nodes only"), None)
        }
        Err(error) => {
            let severity = if is_default { Severity::Fatal } else { Severity::Warning };
            (
                format!("--mpi=pmix is refused: {error}"),
                Some((severity, "install it, or add its directory to ld.so.conf".to_owned())),
            )
        }
    };
    Probe { check: "PMIx", detail, problem }
}

fn xauth(site: &Site) -> Option<Probe> {
    (site.settings.has_word("PrologFlags", "X11")
        && !std::path::Path::new("/usr/bin/xauth").exists())
    .then(|| Probe {
        check: "X11",
        detail: "there is no /usr/bin/xauth, so a job with --x11 fails".to_owned(),
        problem: Some((Severity::Warning, "install xauth".to_owned())),
    })
}

fn reboot(site: &Site) -> Option<Probe> {
    let is_ours = !site.settings.has_word("SlurmctldParameters", "reboot_from_controller");
    // An action that runs on slurmctld is not this node's to check.
    let command = power::reboot_command(site).filter(|_| is_ours)?.ok()?;
    let (detail, problem) = match power::ensure_runnable(site, command)
        .context("`scontrol reboot` would fail")
    {
        Ok(()) => (format!("`scontrol reboot` runs {command}"), None),
        Err(error) => {
            (format!("{error:#}"), Some((Severity::Warning, "correct RebootProgram".to_owned())))
        }
    };
    Some(Probe { check: "reboot", detail, problem })
}

fn rapl(site: &Site) -> Option<Probe> {
    (site.measures_energy() && !energy::has_counters()).then(|| Probe {
        check: "energy",
        detail: format!("{} has no RAPL counter, so energy is reported as 0", energy::POWERCAP),
        problem: Some((Severity::Warning, "run `modprobe intel_rapl_msr`".to_owned())),
    })
}

fn running_steps(site: &Site) -> Option<Probe> {
    let count = Some(step_sockets::count_slurmds_steps(site)).filter(|count| *count > 0)?;
    Some(Probe {
        check: AT_THE_SWITCH,
        detail: format!("slurmd runs {count} steps, which jobfence cannot adopt"),
        problem: Some((
            Severity::Warning,
            "drain the node first, and wait for its jobs".to_owned(),
        )),
    })
}

fn flags(site: &Site) -> Option<Probe> {
    let flags = site.flags.unlisted.as_ref()?;
    Some(Probe {
        check: AT_THE_SWITCH,
        detail: "slurmd has flags that jobfence-slurmd.service would not get".to_owned(),
        problem: Some((
            Severity::Warning,
            format!(
                "give jobfence these flags, as by SLURMD_OPTIONS in /etc/default/slurmd: {flags}"
            ),
        )),
    })
}

fn logins() -> Option<Probe> {
    const FILE: &str = "/etc/pam.d/sshd";
    let old = lines_with(FILE, "pam_slurm_adopt").pop()?;
    let program = std::env::current_exe().unwrap_or("/usr/bin/jobfence".into());
    let control =
        old.split_whitespace().nth(1).filter(|word| !word.starts_with('[')).unwrap_or("required");
    Some(Probe {
        check: AT_THE_SWITCH,
        detail: format!("{FILE} uses pam_slurm_adopt, which would deny every login"),
        problem: Some((
            Severity::Warning,
            format!(
                "in {FILE}, replace the pam_slurm_adopt line with `account {control} pam_exec.so quiet stdout {} adopt`",
                program.display()
            ),
        )),
    })
}

fn health_check() -> Option<Probe> {
    const FILE: &str = "/etc/nhc/nhc.conf";
    lines_with(FILE, "check_ps_service").iter().any(|line| line.split_whitespace().any(|word| word == "slurmd")).then(|| Probe {
        check: AT_THE_SWITCH,
        detail: format!("{FILE} looks for a process named slurmd, so NHC would drain the node"),
        problem: Some((Severity::Warning, format!("in {FILE}, make the slurmd line `check_ps_service -u root -d jobfence jobfence-slurmd`"))),
    })
}
