//! One test's directory, and its daemon.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::programs::probe;
use super::{Background, Ran, Report, RunExt, User, in_guest, level, read, until};

pub(super) const END_ALL_JOBS: &str = "ids=$(jobfence list --tasks | sed 1d | cut -d' ' -f1)
    for id in $ids; do jobfence cancel $id; jobfence signal --all $id KILL; done
    [ -z \"$ids\" ] || timeout 20 jobfence wait $ids";

pub struct Fixture {
    root: PathBuf,
    /// Where commands run; anyone may write there.
    pub work: PathBuf,
    pub socket: PathBuf,
    pub config: PathBuf,
    /// A command that the daemon is started through.
    pub wrapper: &'static str,
    daemon: Option<Background>,
}

impl Fixture {
    pub fn without_daemon() -> Self {
        // On a disk, since /tmp may be memory.
        let root =
            tempfile::Builder::new().prefix("jobfence-test-").tempdir_in("/var/tmp").unwrap();
        let fixture = Self::at(root.keep());
        fixture.configure("");
        fixture
    }

    /// The directory may be from an earlier boot. It is removed in the end.
    pub fn at(root: impl Into<PathBuf>) -> Self {
        let root: PathBuf = root.into();
        let [work, bin, socket, config] =
            ["work", "bin", "api.sock", "config.toml"].map(|name| root.join(name));
        for (directory, mode) in [(&root, 0o755), (&work, 0o777), (&bin, 0o755)] {
            fs::create_dir_all(directory).unwrap();
            fs::set_permissions(directory, Permissions::from_mode(mode)).unwrap();
        }
        if !in_guest() {
            // Other users may not reach the build. A child does the copy: one of our forks could
            // inherit a descriptor that is open for writing, and make the file busy.
            Command::new("install")
                .arg(env!("CARGO_BIN_EXE_jobfence"))
                .arg(probe())
                .arg(bin)
                .run()
                .ok();
        }
        Self { root, work, socket, config, wrapper: "", daemon: None }
    }

    pub fn new() -> Self {
        Self::with_config("")
    }

    pub fn with_config(more: &str) -> Self {
        let mut fixture = Self::without_daemon();
        fixture.configure(more);
        fixture.start_daemon();
        fixture
    }

    /// With `sbatch` and the others on the path.
    pub fn with_links(more: &str) -> Self {
        let fixture = Self::with_config(more);
        fixture.link();
        fixture
    }

    /// The guest has a real Slurm too.
    pub fn link(&self) {
        self.sh(User::Root, "jobfence slurm-links --force ../bin").ok();
    }

    /// Each hook is a key and its shell text, in which `log` adds a line to the file `log`.
    pub fn with_hooks(hooks: &[(&str, &str)], more: &str) -> Self {
        let mut fixture = Self::without_daemon();
        fixture.configure(&format!("{}{more}", fixture.install_hooks(hooks)));
        fixture.start_daemon();
        fixture
    }

    /// Returns their table.
    pub fn install_hooks(&self, hooks: &[(&str, &str)]) -> String {
        self.sh(User::Root, "touch log; chmod 666 log").ok();
        let line = |(key, text): &(&str, &str)| {
            let start = format!(
                "#!/bin/bash\nPATH={:?}:/usr/local/bin:/usr/bin:/bin; work={:?}",
                self.beside("bin"),
                self.work
            );
            self.install(key, &format!("{start}\nlog() {{ echo \"$*\" >> $work/log; }}\n{text}\n"));
            format!("{key} = {key:?}\n")
        };
        format!("[hooks]\n{}", hooks.iter().map(line).collect::<String>())
    }

    /// A path beside the configuration, where only root may write.
    pub fn beside(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Written by a child, as the programs are.
    pub fn install(&self, name: &str, text: &str) {
        Command::new("install")
            .args(["-D", "/dev/stdin"])
            .arg(self.beside(name))
            .feed(text.as_bytes())
            .ok();
    }

    /// Runs a shell line as root when the result is dropped.
    pub fn undo<'a>(&'a self, line: &'a str) -> Undo<'a> {
        Undo(self, line)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.root.join("state")
    }

    pub fn configure(&self, more: &str) {
        let level = if more.contains("minimum_level") {
            String::new()
        } else {
            format!("minimum_level = {:?}", level())
        };
        let metrics = if more.contains("metrics") { "" } else { "metrics.listen = 'off'" };
        // A quarter of the reserve is for shared memory. The host's other programs may hold more than the default's.
        let is_set =
            in_guest() || ["[node]", "reserved_memory", "slurm"].iter().any(|it| more.contains(it));
        let reserve = if is_set {
            String::new()
        } else {
            format!("node.reserved_memory = {}", total_mib() / 5)
        };
        fs::write(
            &self.config,
            format!(
                "socket = {:?}\nstate_dir = {:?}\n{level}\n{metrics}\n{reserve}\n{more}",
                self.socket,
                self.state_dir()
            ),
        )
        .unwrap();
    }

    pub fn start_daemon(&mut self) {
        self.start_daemon_after("");
    }

    /// The daemon inherits whatever this shell text sets up.
    pub fn start_daemon_after(&mut self, setup: &str) {
        let log = File::options().create(true).append(true).open(self.root.join("log")).unwrap();
        let line = format!(
            "{setup}\nexec {} $wrapper jobfence daemon --config {:?}",
            self.wrapper, self.config
        );
        let mut daemon = self.shell(User::Root, &line).stderr(log).background();
        until("the daemon listens", || {
            assert!(!daemon.has_exited(), "{}", self.log());
            UnixStream::connect(&self.socket).is_ok()
        });
        self.daemon = Some(daemon);
    }

    pub fn stop_daemon(&mut self, signal: Signal) {
        let mut daemon = self.daemon.take().unwrap();
        daemon.signal(signal);
        assert_eq!(daemon.wait().success(), signal == Signal::SIGTERM, "{}", self.log());
    }

    pub fn daemon_pid(&self) -> i64 {
        self.daemon.as_ref().unwrap().pid()
    }

    pub fn log(&self) -> String {
        read(self.root.join("log"))
    }

    /// A shell line, with `jobfence` and `probe` on its path.
    pub fn shell(&self, user: User, line: &str) -> Command {
        let account = user.account();
        let mut command = Command::new("bash");
        command
            .args(["-c", line])
            .current_dir(&self.work)
            .uid(account.uid.as_raw())
            .gid(account.gid.as_raw());
        let path =
            format!("{}/bin:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin", self.root.display());
        command
            .env_clear()
            .env("PATH", path)
            .env("JOBFENCE_SOCKET", &self.socket)
            .env("TERM", "dumb");
        command
    }

    pub fn sh(&self, user: User, line: &str) -> Ran {
        self.shell(user, line).run()
    }

    /// `jobfence ARGS` in the background, as the process itself.
    pub fn spawn(&self, user: User, args: &str) -> Background {
        self.shell(user, &format!("exec jobfence {args}")).background()
    }

    /// `jobfence run ARGS`, with its report.
    #[track_caller]
    pub fn run(&self, user: User, args: &str) -> (Ran, Value) {
        let ran = self
            .sh(user, &format!("rm -f report.json; exec jobfence run --report report.json {args}"));
        let report = serde_json::from_str(&self.file("report.json"))
            .unwrap_or_else(|_| panic!("no report: {ran:#?}"));
        (ran, report)
    }

    #[track_caller]
    pub fn submit(&self, user: User, args: &str) -> u64 {
        self.sh(user, &format!("jobfence submit {args}")).ok().parse().unwrap()
    }

    /// Submits a job that prints `ready`, and waits until it has.
    #[track_caller]
    pub fn start(&self, user: User, args: &str) -> u64 {
        let id = self.submit(user, args);
        until("the job is ready", || self.output(id).contains("ready"));
        id
    }

    /// Starts a well-behaved job that runs until `release`.
    #[track_caller]
    pub fn occupy(&self, user: User, options: &str) -> u64 {
        self.occupy_under(user, options, "")
    }

    #[track_caller]
    pub fn occupy_under(&self, user: User, options: &str, wrapper: &str) -> u64 {
        self.start(user, &format!("{options} -- {wrapper} sh -c 'mkfifo -m 666 gate.$JOBFENCE_JOB_ID; echo ready; read x < gate.$JOBFENCE_JOB_ID'"))
    }

    pub fn open_gate(&self, id: u64) {
        self.sh(User::Root, &format!("echo > gate.{id}")).ok();
    }

    #[track_caller]
    pub fn release(&self, id: u64) {
        assert_eq!(self.show(id)["state"], "RUNNING");
        self.open_gate(id);
        self.wait(id).assert_ended("COMPLETED", "exited with code 0");
    }

    #[track_caller]
    pub fn show(&self, id: u64) -> Value {
        self.sh(User::Root, &format!("jobfence show {id} --json")).json()
    }

    #[track_caller]
    pub fn wait(&self, id: u64) -> Value {
        self.sh(User::Root, &format!("jobfence wait {id} --json")).json()
    }

    #[track_caller]
    pub fn node(&self) -> Value {
        self.sh(User::Root, "jobfence node --json").json()
    }

    #[track_caller]
    pub fn await_node(&self, state: &str) -> Value {
        until(&format!("the node is {state}"), || self.node()["state"] == state);
        self.node()
    }

    pub fn main_pid(&self, id: u64) -> i64 {
        self.show(id)["steps"][0]["pid"].as_i64().unwrap()
    }

    pub fn cgroup(&self, id: u64) -> PathBuf {
        self.show(id).text("/allocation/cgroup").into()
    }

    /// Waits until the job's supervisor has stopped polling its limits, which it shows by holding this cgroup open.
    pub fn await_watch_on(&self, id: u64, cgroup: &std::path::Path) {
        let line = format!("readlink /proc/{}/fd/*", super::parent_of(self.main_pid(id)));
        until("the limits are watched", || {
            self.sh(User::Root, &line).out.lines().any(|it| cgroup == it)
        });
    }

    pub fn file(&self, name: &str) -> String {
        read(self.work.join(name))
    }

    pub fn output(&self, id: u64) -> String {
        self.file(&format!("jobfence-{id}.out"))
    }
}

fn total_mib() -> u64 {
    nix::sys::sysinfo::sysinfo().unwrap().ram_total() >> 20
}

pub struct Undo<'a>(&'a Fixture, &'a str);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        self.0.sh(User::Root, self.1);
    }
}

impl Drop for Fixture {
    /// Ends whatever a test left running, so that the daemon can remove its cgroups.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the daemon's log:\n{}", self.log());
        }
        if let Some(mut daemon) = self.daemon.take() {
            self.sh(User::Root, END_ALL_JOBS);
            daemon.signal(Signal::SIGTERM);
            daemon.wait();
        }
        Command::new("rm").args(["-rf", "--one-file-system"]).arg(&self.root).run();
    }
}
