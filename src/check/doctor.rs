//! The host checks of `jobfence doctor`. Each tries the real operation, in a temporary cgroup.

use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;
use procfs::process::LimitValue;
use serde::Serialize;

use super::finding::{Finding, Grade};
use super::gpu_findings::gpu_findings;
use super::slurm_findings::slurm_findings;
use jobfence_local::policy::Policy;
use jobfence_node::Inventory;
use jobfence_runtime::fence::{
    self, Controller, Fence, FencePlan, Host, Scope, Site, is_overpromised,
};
use jobfence_runtime::launch;
use jobfence_server::api::Credentials;
use jobfence_slurmd::Inspection;
use jobfence_sys as sys;
use jobfence_types::config::{Config, ControllerName};
use jobfence_types::{Bytes, CpuRequest, Enforcement, JobId, Level, Rlimit, Spec, StepId};

#[derive(Serialize)]
pub struct Diagnosis {
    pub ready: bool,
    #[serde(skip)]
    pub is_for_slurm: bool,
    pub minimum_level: Level,
    pub enforcement: Enforcement,
    pub findings: Vec<Finding>,
}

/// Why the daemon must not start with these cgroup controllers, and how to fix that. `None` if it may start.
pub fn shortfall(site: &Site, minimum: Level) -> Option<String> {
    let failing: Vec<Finding> =
        controllers(site, minimum).filter(|finding| finding.grade == Grade::Fail).collect();
    let gaps: String = failing
        .iter()
        .map(|finding| format!("\n  {}: {}", finding.check, finding.detail))
        .collect();
    let mut fixes: Vec<String> = failing.into_iter().filter_map(|finding| finding.fix).collect();
    fixes.dedup();
    (!gaps.is_empty()).then(|| {
        format!(
            "this host cannot hold jobs at minimum_level = \"{minimum}\":{gaps}\nTo fix it, {}.\n\
             To accept limits held by sampling, put minimum_level = \"watched\" in the configuration file.",
            fixes.join("; and ")
        )
    })
}

pub fn diagnose(mut config: Config) -> anyhow::Result<Diagnosis> {
    // Kept to the end, since it holds a configless site's hooks.
    let slurm = (config.controller == ControllerName::Slurm).then(|| Inspection::read(&mut config));
    let config = &config;
    let site = match config.cgroup_root.as_deref() {
        // If `cgroup_root` does not exist yet, test its parent, from which it would get its controllers.
        Some(root) => {
            Site::private_below(if root.exists() { root } else { root.parent().unwrap_or(root) })?
        }
        None => Site::find_private(),
    };
    let mut findings = vec![hierarchy(&site)];
    findings.extend(controllers(&site, config.minimum_level));
    findings.push(devices(&site));
    // Scan before `trial`, which removes the site's cgroup.
    let inventory = Inventory::scan_once(&config.gpu, &site);
    let host = Host::inspect(config, &site).and_then(|mut host| {
        host.detect_gpu_numa_nodes(&inventory.as_ref().map(Inventory::cards).unwrap_or_default());
        host.measure_memory(config, Bytes(0))?;
        Ok(host)
    });
    match host {
        Ok(host) => findings.extend([resources(&host, config), trial(&site, &host)]),
        Err(error) => findings.push(Finding::lacking(
            "resources",
            Grade::Fail,
            format!("{error:#}"),
            "correct the configuration",
        )),
    }
    site.remove()?;
    findings.extend(site.controllers.has(Controller::Memory).then(kernel_log));
    findings.extend(isolation(config));
    findings.push(hooks(config));
    findings.extend(policy(config));
    findings.extend(gpu_findings(config, &inventory?));
    findings.extend(slurm.iter().flat_map(slurm_findings));
    if config.controller == ControllerName::Kubernetes {
        findings.extend(jobfence_kubernetes::inspect(config).into_iter().map(Finding::from));
    }
    findings.extend(tls(config)?);
    // Under Slurm, slurmd may be running in the daemon's place. The daemon's unit then brings its limits.
    if slurm.is_none() || std::os::unix::net::UnixStream::connect(&config.socket).is_ok() {
        findings.extend([memlock(&config.socket), daemon(&config.socket)]);
    }
    Ok(Diagnosis {
        ready: findings.iter().all(|finding| finding.grade != Grade::Fail),
        is_for_slurm: slurm.is_some(),
        minimum_level: config.minimum_level,
        enforcement: site.best_enforcement(&config.isolation),
        findings,
    })
}

fn hierarchy(site: &Site) -> Finding {
    match site.path().and_then(Path::parent) {
        Some(parent) => {
            Finding::ok("cgroup", format!("cgroups can be made in {}", parent.display()))
        }
        None => Finding::lacking(
            "cgroup",
            Grade::Gap,
            "no cgroup v2 directory is ours, so a job is known only as its supervisor's descendants",
            "mount cgroup v2 writable, and run as root or in a delegated cgroup",
        ),
    }
}

fn controllers(site: &Site, minimum: Level) -> impl Iterator<Item = Finding> {
    Controller::ALL.into_iter().map(move |controller| {
        let level = site.controllers.level(controller);
        let Some((why, fix)) = site.gap(controller) else {
            return Finding::ok(controller.name(), format!("level {level}"));
        };
        // I/O limits are optional: a job that asks for one is refused.
        let grade =
            if controller != Controller::Io && level < minimum { Grade::Fail } else { Grade::Gap };
        Finding::lacking(
            controller.name(),
            grade,
            format!("level {level}; no v2 controller ({why})"),
            fix,
        )
    })
}

fn devices(site: &Site) -> Finding {
    match site.device_filter_problem() {
        None => Finding::ok("devices", "level kernel"),
        Some(why) => Finding::lacking(
            "devices",
            Grade::Gap,
            format!("level none, so the daemon offers no GPU ({why})"),
            "run as root, on a kernel with CONFIG_CGROUP_BPF",
        ),
    }
}

fn resources(host: &Host, config: &Config) -> Finding {
    let detail = format!(
        "jobs get CPUs {} ({} cores) and {} of {}",
        host.offer.cpus,
        host.cores.len(),
        host.job_memory,
        host.total_memory
    );
    let hbm = host.gpu_memory();
    if hbm.0 > 0 && config.node.promised_memory.0 > host.total_memory.0 + host.huge_pages.0 {
        return Finding::lacking(
            "resources",
            Grade::Fail,
            format!(
                "{detail}, but the controller hands out {}: {hbm} are the GPUs' own memory",
                config.node.promised_memory
            ),
            "lower RealMemory by that much",
        );
    }
    let promised = host.promisable(config.node.promised_memory);
    if is_overpromised(promised, host.job_memory, false) {
        return Finding::lacking(
            "resources",
            Grade::Fail,
            format!(
                "{detail}, but the controller hands out {promised}: {} are reserved as huge pages",
                host.huge_pages
            ),
            "lower RealMemory by that much",
        );
    }
    Finding::ok("resources", detail)
}

/// Builds a real fence, starts a process in it, freezes it and kills it.
fn trial(site: &Site, host: &Host) -> Finding {
    let attempt = || -> anyhow::Result<()> {
        let request = host.offer.resolve(&Spec { mem: Some(Bytes::mib(16)), ..Spec::default() })?;
        let request = jobfence_types::Request { cpu: CpuRequest::Any, ..request };
        let mut fence =
            Fence::new(FencePlan::private(site, JobId(0), request, Some(host.offer.cpus.clone())));
        fence.build()?;
        let step = fence.open_new(Scope::Step(StepId::MAIN))?;
        let child = sys::fork_into(step.as_ref().map(std::os::fd::AsFd::as_fd), |forked| {
            std::thread::sleep(Duration::from_secs(20));
            u8::from(forked.close_all_except(&[]).is_err())
        })?;
        let frozen = fence.set_frozen(true).and_then(|()| {
            let deadline = std::time::Instant::now() + Duration::from_secs(5);
            while !fence.is_frozen()? && std::time::Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
            fence.is_frozen()
        });
        fence.kill(Scope::Job)?;
        await_death(child)?;
        anyhow::ensure!(frozen?, "a process did not freeze");
        Ok(())
    };
    match attempt() {
        Ok(()) => Finding::ok("trial", "a process was started in a fence, frozen and killed"),
        Err(error) => Finding::lacking(
            "trial",
            Grade::Fail,
            format!("{error:#}"),
            "use Linux 5.9 or later, with no seccomp filter on pidfd calls",
        ),
    }
}

fn await_death(child: Pid) -> anyhow::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(5);
    while sys::reap(Some(child))?.is_none() {
        anyhow::ensure!(Instant::now() < deadline, "a process outlived SIGKILL");
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

fn isolation(config: &Config) -> [Finding; 4] {
    let try_mounting = || {
        let child = sys::fork_into(None, |_| fence::leave_host_mounts().is_err().into())?;
        anyhow::Ok(matches!(waitpid(child, None)?, WaitStatus::Exited(_, 0)))
    };
    let fix = "run as root with CAP_SYS_ADMIN, and with no profile that forbids mounts";
    let scratch = match (config.isolation.has_scratch(), fence::can_mount()) {
        (false, _) => Finding::lacking(
            "scratch",
            Grade::Gap,
            "level none, so jobs share /dev/shm, and their temporary files stay",
            "remove isolation.scratch = false",
        ),
        (_, false) => Finding::lacking(
            "scratch",
            Grade::Gap,
            "level none, so jobs share /dev/shm and IPC",
            fix,
        ),
        _ if matches!(try_mounting(), Ok(true)) => Finding::ok("scratch", "level kernel"),
        _ => Finding::lacking(
            "scratch",
            Grade::Fail,
            "a mount namespace cannot be made",
            format!("{fix}; or turn off all of [isolation]"),
        ),
    };
    let on_disk = match fence::disk_scratch_offer(&config.isolation, Bytes(0)) {
        Ok(total) => Finding::ok(
            "--tmp",
            format!("{total} in {}", config.isolation.disk_directory.display()),
        ),
        Err(why) => Finding::lacking(
            "--tmp",
            Grade::Gap,
            format!("refused, since {why}"),
            "it needs private scratch, loop devices and e2fsprogs",
        ),
    };
    [scratch, tmpdir(&config.isolation), on_disk, signals(&config.isolation)]
}

fn tmpdir(isolation: &jobfence_types::config::Isolation) -> Finding {
    let private = isolation.private_directories(false);
    let configured = &*isolation.disk_directory;
    let parent = if private.is_empty() { fence::tmpdir_parent(configured) } else { configured };
    let (place, fix) =
        (parent.display(), "set isolation.disk_directory to a directory on a local disk");
    match nix::sys::statfs::statfs(parent) {
        _ if !isolation.has_scratch() => Finding::ok("TMPDIR", "/tmp, which is the host's"),
        Ok(found) if found.filesystem_type() == nix::sys::statfs::TMPFS_MAGIC => Finding::lacking(
            "TMPDIR",
            Grade::Gap,
            format!("{place} is memory, so jobs' files there count as theirs"),
            fix,
        ),
        Err(errno) if !isolation.makes_disk_directory => {
            let grade = if private.is_empty() { Grade::Gap } else { Grade::Fail };
            Finding::lacking("TMPDIR", grade, format!("{place} cannot be used: {errno}"), fix)
        }
        _ if private.is_empty() => Finding::ok("TMPDIR", format!("each job's own, in {place}")),
        _ => Finding::ok("TMPDIR", format!("a private {}, kept in {place}", private[0].display())),
    }
}

fn signals(isolation: &jobfence_types::config::Isolation) -> Finding {
    let gap = match sys::SignalScope::unsupported_reason() {
        _ if !fence::can_mount() => Some(("the daemon lacks CAP_SYS_ADMIN", "run it as root")),
        _ if isolation.pids => None,
        _ if !isolation.signals => Some(("isolation.signals is off", "remove that line")),
        gap => gap.map(|why| {
            (why, "boot Linux 6.12 or later with landlock in lsm=, or set isolation.pids = true")
        }),
    };
    gap.map_or(Finding::ok("signals", "level kernel"), |(why, fix)| {
        let detail = format!("level none, so a job can kill its user's other jobs: {why}");
        Finding::lacking("signals", Grade::Gap, detail, fix)
    })
}

fn hooks(config: &Config) -> Finding {
    match config.ensure_trusted() {
        Ok(hooks) if hooks.is_empty() => Finding::ok("hooks", "none is configured"),
        Ok(hooks) => {
            let counts: Vec<String> =
                hooks.iter().map(|(key, programs)| format!("{key} ({})", programs.len())).collect();
            Finding::ok("hooks", format!("only root can change them: {}", counts.join(", ")))
        }
        Err(error) => Finding::lacking(
            "hooks",
            Grade::Fail,
            format!("{error:#}"),
            "the configuration and each hook must exist, and be root's alone",
        ),
    }
}

fn policy(config: &Config) -> Option<Finding> {
    Some(match Policy::configured(&config.policy)?.check() {
        Ok(()) => Finding::ok("policy", "the script loads, and only root can change it"),
        Err(error) => Finding::lacking(
            "policy",
            Grade::Fail,
            format!("{error:#}"),
            "fix the script; `jobfence policy test` tries it",
        ),
    })
}

fn tls(config: &Config) -> anyhow::Result<Vec<Finding>> {
    const CHECK: &str = "TLS";
    let Some(tls) = &config.api.tls else { return Ok(Vec::new()) };
    let credentials = match Credentials::read(tls, &config.api) {
        Ok(credentials) => credentials,
        Err(error) => {
            let detail = format!("{error:#}");
            return Ok(vec![Finding::lacking(CHECK, Grade::Fail, detail, "see docs/executor.md")]);
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let gap = |fix| move |detail| Finding::lacking(CHECK, Grade::Gap, detail, fix);
    let names: Vec<_> = tls.clients.iter().map(|client| client.name.as_str()).collect();
    let mut findings =
        vec![Finding::ok(CHECK, format!("{} is for {}", tls.listen, names.join(", ")))];
    findings.extend(
        credentials
            .validity_warnings()
            .into_iter()
            .map(gap("make a new one, and restart the daemon")),
    );
    let unfit = runtime.block_on(credentials.user_lookup_errors());
    findings.extend(unfit.into_iter().map(gap("correct its users; until then it is refused")));
    Ok(findings)
}

fn kernel_log() -> Finding {
    match fence::open_kernel_log() {
        Ok(_) => {
            Finding::ok("kernel log", "reports can name each process that the OOM killer takes")
        }
        Err(error) => Finding::lacking(
            "kernel log",
            Grade::Gap,
            format!(
                "cannot read /dev/kmsg ({error}), so of OOM victims only a main process can be named"
            ),
            "run as root, with CAP_SYSLOG and /dev/kmsg",
        ),
    }
}

/// `None` if no daemon listens, or its limits cannot be read.
fn memlock_of_daemon(socket: &Path) -> Option<LimitValue> {
    let stream = std::os::unix::net::UnixStream::connect(socket).ok()?;
    let pid = getsockopt(&stream, sockopt::PeerCredentials).ok()?.pid();
    Some(procfs::process::Process::new(pid).ok()?.limits().ok()?.max_locked_memory.hard_limit)
}

fn memlock(socket: &Path) -> Finding {
    let (whose, limit) = match memlock_of_daemon(socket) {
        Some(LimitValue::Unlimited) => ("the daemon", None),
        Some(LimitValue::Value(hard)) => ("the daemon", Some(hard)),
        None => ("a daemon started from here", launch::hard_limit(Rlimit::Memlock)),
    };
    match limit {
        None => Finding::ok("memlock", "jobs may lock as much memory as their submitters"),
        Some(hard) => Finding::lacking(
            "memlock",
            Grade::Gap,
            format!("{whose} lets jobs lock {}, too little for InfiniBand", Bytes(hard)),
            "start it with `LimitMEMLOCK=infinity` or after `ulimit -l unlimited`",
        ),
    }
}

fn daemon(socket: &Path) -> Finding {
    match std::os::unix::net::UnixStream::connect(socket) {
        Ok(_) => Finding::ok("daemon", format!("listening on {}", socket.display())),
        Err(_) => Finding::lacking(
            "daemon",
            Grade::Gap,
            format!(
                "none listens on {}, so there is no queue and no exclusive core",
                socket.display()
            ),
            "run `systemctl start jobfence`, or `jobfence daemon` as root",
        ),
    }
}
