//! A daemon with Slurm's commands on the path, for the tests of those that show and steer jobs.

use std::ops::Deref;

use crate::harness::{Fixture, User};

const CONFIG: &str = "
[node]
name = \"n1\"
[queue]
default_partition = \"main\"
licenses = { matlab = 8 }
[queue.partitions.main]
[queue.partitions.shortpartition]
max_time = 90
default_time = 10
";
/// Many of these fit on any machine.
pub const SMALL: &str = "--cpus 0.1 --mem 100";

pub struct QueueFixture(Fixture);

impl Deref for QueueFixture {
    type Target = Fixture;

    fn deref(&self) -> &Fixture {
        &self.0
    }
}

impl QueueFixture {
    pub fn new() -> Self {
        let fixture = Fixture::with_config(CONFIG);
        fixture.sh(User::Root, "jobfence slurm-links --force ../bin").ok();
        Self(fixture)
    }

    /// Alice's, until its gate is opened.
    #[track_caller]
    pub fn running(&self, options: &str) -> u64 {
        self.occupy(User::Alice, &format!("{SMALL} {options}"))
    }

    #[track_caller]
    pub fn held(&self, options: &str) -> u64 {
        self.submit(User::Alice, &format!("{SMALL} --hold {options} -- true"))
    }

    /// Runs a line of bash, which has no single quote, to its end.
    #[track_caller]
    pub fn ended(&self, options: &str, script: &str) -> u64 {
        let id = self.submit(User::Alice, &format!("{SMALL} {options} -- bash -c '{script}'"));
        self.wait(id);
        id
    }

    /// Its state and exit code, as `scontrol` shows them.
    #[track_caller]
    pub fn ending(&self, id: u64) -> String {
        let pick = r"grep -oP '\b(JobState|ExitCode)=\K\S+' | xargs";
        self.sh(User::Alice, &format!("scontrol show job {id} | {pick}")).ok()
    }

    /// All that the line prints, and that it succeeds without a word on stderr.
    #[track_caller]
    pub fn prints_for(&self, user: User, line: &str, lines: &[&str]) {
        let ran = self.sh(user, line);
        assert_eq!((ran.status.code(), &*ran.err), (Some(0), ""), "{line}");
        assert_eq!(ran.out.lines().collect::<Vec<_>>(), lines, "{line}");
    }

    #[track_caller]
    pub fn prints(&self, line: &str, lines: &[&str]) {
        self.prints_for(User::Alice, line, lines);
    }

    #[track_caller]
    pub fn refuses(&self, line: &str, message: &str) {
        self.sh(User::Alice, line).fails(1, message);
    }
}
