//! A Slurm cluster of Debian's real programs, on a machine of its own with loopback only.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::programs::Slurm;
use super::{Background, Fixture, Ran, RunExt, User, level, read, until, until_shown};

/// Each node claims four CPUs, whatever the host has.
const SLURM_CONF: &str = "\
ClusterName=test
SlurmctldHost=ctl(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmctldPidFile=/var/lib/slurm/slurmctld/pid
SlurmdSpoolDir=/var/lib/slurm/%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdParameters=config_overrides
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1,bf_interval=1
DefMemPerCPU=100
ProctrackType=proctrack/linuxproc
MessageTimeout=30
KillWait=5
ReturnToService=2
GresTypes=gpu,mps,shard
MailProg=/bin/true
";
const SLURMDBD_CONF: &str = "DbdHost=localhost\nSlurmUser=slurm\nStorageType=accounting_storage/mysql\n\
    StorageHost=127.0.0.1\nStorageUser=root\nPidFile=/tmp/slurmdbd.pid\n";

pub const CONTROLLERS_DIRECTORY: &str = "/etc/ctl";

#[derive(Default)]
pub struct Layout<'a> {
    /// Beside `n1`. Node `nK` listens on port 7000 + K.
    pub more_nodes: u32,
    /// For the `NodeName` line.
    pub node: &'a str,
    pub slurm_conf: &'a str,
    /// Further files beside `slurm.conf`.
    pub files: &'a [(&'a str, &'a str)],
    /// Slurm's hook keys, each with its shell text as for `Fixture::with_hooks`.
    pub hooks: &'a [(&'a str, &'a str)],
    /// For each daemon's own file.
    pub config: &'a str,
    pub accounting: bool,
    /// The simulator's facts, for a node with GPUs.
    pub gpus: Option<&'a str>,
    /// The nodes that the test starts by itself, or not at all.
    pub absent: &'a [&'a str],
    /// Unset, it is `Slurm::chosen`.
    pub release: Option<Slurm>,
    /// A release that `chroot /other` runs.
    pub other_release: Option<Slurm>,
    /// Slurm's files are in `CONTROLLERS_DIRECTORY`, where no node looks. The test starts the nodes.
    pub is_configless: bool,
    /// `auth/slurm` and `cred/slurm`, with no munged.
    pub has_key: bool,
    /// No file lists the nodes.
    pub is_dynamic: bool,
    /// A directory that outlives a power cut, in place of a new one.
    pub place: Option<&'a str>,
}

pub struct Cluster {
    /// By the name of its log.
    daemons: BTreeMap<String, Background>,
    _machine: Background,
    config: String,
    directory: &'static str,
    pub fixture: Fixture,
}

impl Cluster {
    pub fn new() -> Self {
        Self::with(&Layout::default())
    }

    pub fn with(layout: &Layout) -> Self {
        let new = || layout.place.map_or_else(Fixture::without_daemon, Fixture::at);
        let fixture = layout.gpus.map_or_else(new, Fixture::with_gpus_only);
        fixture.install("machine.sh", include_str!("../../slurm/machine"));
        let release = layout.release.unwrap_or_else(Slurm::chosen);
        let machine = fixture
            .shell(User::Root, "exec \"$0\" hold \"$@\"")
            .args([fixture.beside("machine.sh"), release.root(), fixture.beside("")])
            .args(layout.other_release.map(Slurm::root))
            .background();
        assert_eq!(machine.line(), "ready");
        let mut cluster = Self {
            daemons: BTreeMap::new(),
            _machine: machine,
            config: layout.config.to_owned(),
            directory: if layout.is_configless { CONTROLLERS_DIRECTORY } else { "/etc/slurm" },
            fixture,
        };
        cluster.configure(layout);
        cluster.root("install -d -o munge /run/munge; install -d -o mysql /run/mysqld 2>/dev/null; rm -f /run/munge/*; mkdir -p /var/lib/slurm/n{1..9}");
        if layout.has_key {
            cluster.root(&format!(
                "head -c 1024 /dev/urandom > /tmp/key; install -d -o slurm /run/slurmctld
                install -m 600 -o slurm /tmp/key /etc/slurm/slurm.key; install -m 600 -o slurm /tmp/key {}/slurm.key",
                cluster.directory
            ));
        } else {
            cluster.start("munged", "munge", "munged --foreground --force");
            cluster.await_success("munge -n");
        }
        if layout.accounting {
            cluster.start_accounting();
        }
        cluster.start_controller();
        let names: Vec<String> =
            (1..=layout.more_nodes + 1).map(|number| format!("n{number}")).collect();
        let starts = |name: &&String| {
            !(layout.is_configless || layout.is_dynamic || layout.absent.contains(&name.as_str()))
        };
        for name in names.iter().filter(starts) {
            cluster.start_node(name);
            cluster.await_node(name, "idle");
        }
        cluster
    }

    /// jobfence as `n1`, and Slurm's own daemon as `n2`.
    pub fn beside_slurmd(layout: Layout) -> Self {
        let mut cluster = Self::with(&Layout { more_nodes: 1, absent: &["n2"], ..layout });
        cluster.start_slurmd("n2");
        cluster.await_node("n2", "idle");
        cluster
    }

    fn configure(&self, layout: &Layout) {
        let count = layout.more_nodes + 1;
        self.fixture.install_hooks(layout.hooks);
        let hooks: String = layout
            .hooks
            .iter()
            .map(|(key, _)| format!("{key}={}\n", self.fixture.beside(key).display()))
            .collect();
        let accounting = if layout.accounting {
            "AccountingStorageType=accounting_storage/slurmdbd\nJobAcctGatherType=jobacct_gather/linux\n"
        } else {
            ""
        };
        let addresses = vec!["127.0.0.1"; count as usize].join(",");
        let nodes = format!(
            "NodeName=n[1-{count}] NodeHostname=h[1-{count}] NodeAddr={addresses} Port=[7001-{}] CPUs=4 RealMemory=1200 {}\n\
             PartitionName=main Nodes=ALL Default=YES\n",
            7000 + count,
            layout.node
        );
        let nodes = if layout.is_dynamic {
            "MaxNodeCount=10\nPartitionName=main Nodes=ALL Default=YES\n"
        } else {
            &nodes
        };
        let key = if layout.has_key { "AuthType=auth/slurm\nCredType=cred/slurm\n" } else { "" };
        let configless =
            if layout.is_configless { "SlurmctldParameters=enable_configless\n" } else { "" };
        let main =
            [SLURM_CONF, &hooks, accounting, key, configless, nodes, layout.slurm_conf].concat();
        self.root(&format!("mkdir -p {}", self.directory));
        for (name, text) in [("slurm.conf", &*main), ("cgroup.conf", "CgroupPlugin=disabled\n")]
            .iter()
            .chain(layout.files)
        {
            self.write(&format!("{}/{name}", self.directory), text);
        }
    }

    pub fn write(&self, path: &str, text: &str) {
        self.enter("root", &format!("cat > {path}")).feed(text.as_bytes()).ok();
    }

    fn start_accounting(&mut self) {
        self.write("/etc/slurm/slurmdbd.conf", SLURMDBD_CONF);
        self.root("chown slurm /etc/slurm/slurmdbd.conf; chmod 600 /etc/slurm/slurmdbd.conf");
        self.start("mariadb", "mysql", "mariadbd --skip-grant-tables --innodb-log-file-size=4M");
        self.await_success("mariadb-admin ping");
        self.start("slurmdbd", "slurm", "slurmdbd -D");
        self.await_success("sacctmgr list cluster");
    }

    pub fn start_controller(&mut self) {
        let with_conf = format!("env SLURM_CONF={}/slurm.conf", self.directory);
        self.start("slurmctld", "slurm", &format!("{with_conf} slurmctld -D"));
        self.await_success(&format!("{with_conf} scontrol ping | grep -q UP"));
    }

    pub fn socket(&self, node: &str) -> PathBuf {
        self.fixture.beside(&format!("{node}.sock"))
    }

    /// Writes the node's configuration, and returns the arguments that name it.
    pub fn node_arguments(&self, name: &str) -> String {
        self.configure_node(name, "controller = \"slurm\"")
    }

    fn configure_node(&self, name: &str, first_line: &str) -> String {
        let (file, state) = (
            self.fixture.beside(&format!("{name}.toml")),
            self.fixture.beside(&format!("{name}.state")),
        );
        let start = format!(
            "{first_line}\nmetrics.listen = 'off'\nsocket = {:?}\nstate_dir = {state:?}\nminimum_level = {:?}",
            self.socket(name),
            level()
        );
        fs::write(&file, format!("{start}\n{}", self.config)).unwrap();
        format!("--config {file:?} -N {name}")
    }

    pub fn start_node(&mut self, name: &str) {
        self.start_jobfence(name, &format!("daemon {}", self.node_arguments(name)));
    }

    /// As `jobfence slurmd`, with a configuration that names no controller.
    pub fn start_node_with(&mut self, name: &str, flags: &str) {
        self.start_jobfence(name, &format!("slurmd -D {} {flags}", self.configure_node(name, "")));
    }

    /// Runs a command that takes `--config` and `-N`, with a configuration that names no controller.
    pub fn ask_node(&self, name: &str, command: &str) -> Ran {
        self.enter(
            "root",
            &format!(
                "{} jobfence {command} {}",
                self.fixture.wrapper,
                self.configure_node(name, "")
            ),
        )
        .run()
    }

    fn start_jobfence(&mut self, name: &str, arguments: &str) {
        self.start(name, "root", &format!("{} jobfence {arguments}", self.fixture.wrapper));
        until("the daemon listens", || {
            assert!(!self.has_exited(name), "{}", self.log(name));
            self.fixture
                .shell(User::Root, "jobfence node")
                .env("JOBFENCE_SOCKET", self.socket(name))
                .run()
                .status
                .success()
        });
    }

    /// Slurm's own daemon as this node. Its log is named `slurmd`.
    pub fn start_slurmd(&mut self, name: &str) {
        self.start_slurmd_with(name, "");
    }

    pub fn start_slurmd_with(&mut self, name: &str, flags: &str) {
        let log = if self.daemons.contains_key("slurmd") { "second-slurmd" } else { "slurmd" };
        self.start(log, "root", &format!("slurmd -D -N {name} {flags}"));
        until("slurmd registers", || {
            let version = self.enter("root", &format!("sinfo -h -n {name} -o %v")).run().out;
            version.starts_with("2") && !version.contains("jobfence")
        });
    }

    pub fn start(&mut self, name: &str, user: &str, line: &str) {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.fixture.beside(&format!("{name}.log")))
            .unwrap();
        let daemon = self.enter(user, &format!("exec {line} >&2")).stderr(log).background();
        self.daemons.insert(name.to_owned(), daemon);
    }

    pub fn has_exited(&mut self, name: &str) -> bool {
        self.daemons.get_mut(name).unwrap().has_exited()
    }

    pub fn signal(&mut self, name: &str, signal: Signal) {
        self.daemons.get_mut(name).unwrap().signal(signal);
    }

    pub fn stop(&mut self, name: &str, signal: Signal) {
        let mut daemon = self.daemons.remove(name).unwrap();
        if !daemon.has_exited() {
            daemon.signal(signal);
        }
        daemon.wait();
    }

    /// Kills a node's daemon once no request is open. A task can print before srun has the answer to its launch, and
    /// srun gives up a step if that answer never comes.
    pub fn crash_between_requests(&mut self, name: &str) {
        // Established, on the ports from 7001 to 7008.
        let open = "cat /proc/net/tcp* | awk '$4 == \"01\" && $2 ~ /:1B(5[9A-F]|60)$/'";
        until_shown("the nodes have answered", || self.root(open), str::is_empty);
        self.stop(name, Signal::SIGKILL);
    }

    pub fn log(&self, name: &str) -> String {
        read(self.fixture.beside(&format!("{name}.log")))
    }

    /// A shell line on the cluster's machine, in the work directory.
    pub fn enter(&self, user: &str, line: &str) -> Command {
        let mut command = self.fixture.shell(User::Root, "exec \"$0\" enter \"$@\"");
        command
            .args([self.fixture.beside("machine.sh"), self.fixture.beside("")])
            .args([user, "bash", "-c", line]);
        command.env("JOBFENCE_SOCKET", self.socket("n1"));
        command
    }

    pub fn alice(&self, line: &str) -> Ran {
        self.enter("alice", line).run()
    }

    #[track_caller]
    pub fn root(&self, line: &str) -> String {
        self.enter("root", line).run().ok()
    }

    #[track_caller]
    fn await_success(&self, line: &str) {
        until(line, || self.enter("root", line).run().status.success());
    }

    /// Returns the job's id. Its output goes to `out.ID`.
    #[track_caller]
    pub fn sbatch(&self, user: &str, options: &str, script: &str) -> u64 {
        let line = format!("sbatch --parsable -o out.%j {options}");
        self.enter(user, &line)
            .feed(format!("#!/bin/bash\n{script}\n").as_bytes())
            .ok()
            .parse()
            .unwrap()
    }

    /// Submits a script that runs `first`, waits for `Fixture::open_gate`, and runs `then`.
    #[track_caller]
    pub fn occupy(&self, user: &str, options: &str, first: &str, then: &str) -> u64 {
        let gate = "gate.$SLURM_JOB_ID";
        let id = self.sbatch(
            user,
            options,
            &format!(
                "{first}\nrm -f {gate}; mkfifo -m 666 {gate}; echo ready; read x < {gate}\n{then}"
            ),
        );
        self.await_output(id, "ready");
        id
    }

    /// Without what `srun` says when it starts before slurmctld has heard of the last step's end.
    pub fn output(&self, id: u64) -> String {
        let is_about_waiting = |line: &str| {
            line.starts_with("srun: Step created") || line.contains("temporarily disabled")
        };
        let text = self.fixture.file(&format!("out.{id}"));
        Vec::from_iter(text.split('\n').filter(|line| !is_about_waiting(line))).join("\n")
    }

    #[track_caller]
    pub fn await_output(&self, id: u64, part: &str) {
        until(&format!("job {id} prints {part:?}"), || self.output(id).contains(part));
    }

    /// A field of `scontrol show job`.
    #[track_caller]
    pub fn job(&self, id: u64, field: &str) -> String {
        let shown = self.root(&format!("scontrol show job {id}"));
        shown
            .split_whitespace()
            .find_map(|pair| pair.strip_prefix(field)?.strip_prefix('='))
            .unwrap_or_default()
            .to_owned()
    }

    #[track_caller]
    pub fn await_state(&self, id: u64, state: &str) {
        until(&format!("job {id} is {state}"), || self.job(id, "JobState") == state);
    }

    /// Its state and exit code, once it has ended and every node has cleaned up.
    #[track_caller]
    pub fn ending(&self, id: u64) -> String {
        until(&format!("job {id} ends"), || {
            !["PENDING", "RUNNING", "COMPLETING", "SUSPENDED"].contains(&&*self.job(id, "JobState"))
        });
        format!("{} {}", self.job(id, "JobState"), self.job(id, "ExitCode"))
    }

    #[track_caller]
    pub fn assert_completes(&self, id: u64, output: &str) {
        assert_eq!((&*self.ending(id), &*self.output(id)), ("COMPLETED 0:0", output));
    }

    /// Accounting lags, so this waits until it shows these rows.
    #[track_caller]
    pub fn await_sacct(&self, options: &str, rows: &[&str]) {
        until_shown(
            &format!("sacct {options} shows {rows:?}"),
            || self.root(&format!("sleep 0.1; sacct -a -nP {options}")),
            |shown| shown.lines().eq(rows.iter().copied()),
        );
    }

    /// Returns the reason that `sinfo` gives.
    #[track_caller]
    pub fn await_node(&self, name: &str, state: &str) -> String {
        // Asked about one node alone, slurmctld does not count its CPUs again, and can say `mix` for ever.
        let show = |format| {
            self.root(&format!("sinfo -hN -p main -o '%N {format}' | sed -n 's/^{name} //p'"))
        };
        // Backfill marks a node for which it has planned a job.
        let is_right = |shown: &str| shown.replace("plnd", "idle").trim_end_matches('-') == state;
        until_shown(&format!("{name} is {state}"), || show("%t"), is_right);
        show("%E")
    }

    /// The node's own report.
    #[track_caller]
    pub fn report(&self, node: &str, id: u64) -> Value {
        self.fixture
            .shell(User::Root, &format!("jobfence show {id} --json"))
            .env("JOBFENCE_SOCKET", self.socket(node))
            .run()
            .json()
    }

    /// Runs this on a thread in the machine's network.
    pub fn on_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let network =
            File::open(format!("/proc/{}/ns/net", read(self.fixture.beside("machine.pid"))))
                .unwrap();
        let enter = || {
            nix::sched::setns(network, nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }
}

impl Drop for Cluster {
    /// Ends whatever a test left running, so that each daemon can remove its cgroups.
    fn drop(&mut self) {
        let names: Vec<String> = self.daemons.keys().cloned().collect();
        if std::thread::panicking() {
            names
                .iter()
                .filter(|name| *name != "mariadb")
                .for_each(|name| eprintln!("the log of {name}:\n{}", self.log(name)));
            eprintln!("{}", self.fixture.sh(User::Root, "tail -n 20 log out.* err.*").out);
        }
        for name in names.iter().filter(|name| name.starts_with('n')) {
            self.fixture
                .shell(User::Root, super::fixture::END_ALL_JOBS)
                .env("JOBFENCE_SOCKET", self.socket(name))
                .run();
            self.stop(name, Signal::SIGTERM);
        }
    }
}
