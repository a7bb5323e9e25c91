//! Running the files of `tests/cases/idioms`, and comparing what they give.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::Mutex;

use crate::harness::{Fixture, Ran, RunExt, User, until};

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cases/idioms");
const CONCURRENCY: usize = 4;
/// What the caller's shell has set, for the idiom to inherit.
const CALLER: &str =
    "umask 027; ulimit -Sn 500; ulimit -Sc 0; export SHELL=/bin/sh FROM_CALLER='two words'";
/// Describes all that an idiom has left in its directory and in the host's temporary ones.
const LIST_FILES: &str = r#"for place in . "$IN_TMP" "$IN_VAR_TMP"; do (
    cd "$place" && find . -printf '%p %y %m %u %l\n' | sort && find . -type f | sort | xargs -r md5sum
) || exit; done"#;

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Bare,
    Run,
    Sbatch,
}

struct Idiom {
    name: String,
    /// A line that it prints only if it has worked.
    proof: String,
    status: i32,
}

#[derive(PartialEq)]
struct Outcome {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    /// As a shell gives it: 128 plus the signal, if one ended it.
    status: i32,
    files: String,
}

impl Idiom {
    fn all() -> Vec<Self> {
        let read = |entry: fs::DirEntry| {
            let (name, text) = (
                entry.file_name().into_string().unwrap(),
                fs::read_to_string(entry.path()).unwrap(),
            );
            let header = |key| text.lines().find_map(|line| line.strip_prefix(key));
            Self {
                proof: header("# Prints: ")
                    .unwrap_or_else(|| panic!("{name} has no `# Prints:`"))
                    .to_owned(),
                status: header("# Status: ").map_or(0, |status| status.parse().unwrap()),
                name,
            }
        };
        fs::read_dir(DIRECTORY).unwrap().map(Result::unwrap).map(read).collect()
    }

    fn has_worked(&self, outcome: &Outcome) -> bool {
        outcome.status == self.status
            && String::from_utf8_lossy(&outcome.stdout).lines().any(|line| line == self.proof)
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { stdout, stderr, status, files } = self;
        let [end, stderr] = [stdout, stderr]
            .map(|bytes| String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(200)..]));
        let length = stdout.len();
        write!(
            f,
            "status {status}; {length} bytes, ending {end:?}; stderr {stderr:?}; files {files:?}"
        )
    }
}

/// Where the idioms run.
pub struct Machine<'a> {
    pub fixture: &'a Fixture,
    /// Makes an ordinary user's shell line, in the work directory.
    pub shell: &'a dyn Fn(&str) -> Command,
}

impl Machine<'_> {
    pub fn compare_with_bare_shell(&self, way: Way) {
        let idioms = Idiom::all();
        assert!(idioms.len() >= 30);
        self.fixture
            .shell(User::Root, "cp -r \"$0\" ../idioms; chmod -R 755 ../idioms")
            .arg(DIRECTORY)
            .run()
            .ok();

        // Batch jobs are only submitted here, and run beside the bare shells.
        let [started, bare] = [way, Way::Bare]
            .map(|way| self.run_each(&idioms, way, |idiom| self.start_line(idiom, way)));
        let (bare, jobs) =
            (self.outcomes(&idioms, Way::Bare, bare), self.outcomes(&idioms, way, started));

        let mut faults = Vec::new();
        for ((idiom, bare), job) in idioms.iter().zip(bare).zip(jobs) {
            if !idiom.has_worked(&bare) {
                faults.push(format!("{} fails in a bare shell: {bare}", idiom.name));
            } else if job != bare {
                faults.push(format!("{} differs\n  Bare: {bare}\n  {way:?}: {job}", idiom.name));
            }
        }
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }

    /// Each run has a work directory of its own, and one in each of the host's temporary directories.
    fn command(&self, idiom: &Idiom, way: Way, line: &str) -> Command {
        let (name, test) = (&idiom.name, self.fixture.beside(""));
        let own = format!("{}.{way:?}.{name}", test.file_name().unwrap().display());
        let mut command =
            (self.shell)(&format!("mkdir -p {way:?}/{name} && cd {way:?}/{name} || exit\n{line}"));
        for (variable, parent) in
            [("IN_TMP", "/tmp"), ("IN_VAR_TMP", "/var/tmp"), ("IN_DEV_SHM", "/dev/shm")]
        {
            command.env(variable, format!("{parent}/{own}"));
        }
        // An idiom may signal its whole process group.
        command.process_group(0);
        command
    }

    fn run_each(&self, idioms: &[Idiom], way: Way, line: impl Fn(&Idiom) -> String) -> Vec<Ran> {
        run_concurrently(
            idioms.iter().map(|idiom| self.command(idiom, way, &line(idiom))).collect(),
        )
    }

    fn start_line(&self, idiom: &Idiom, way: Way) -> String {
        let (name, script) = (&idiom.name, self.fixture.beside("idioms").join(&idiom.name));
        let (out, err) = (format!("../{name}.out"), format!("../{name}.err"));
        let launch = match way {
            // We read our pipe to its end, and so wait for all that inherit descriptor 9.
            Way::Bare => format!("{script:?} 9>&1 >> {out} 2>> {err}"),
            Way::Run => format!("jobfence run --quiet -- {script:?} >> {out} 2>> {err}"),
            Way::Sbatch => format!("sbatch --parsable --mem 250 -o {out} -e {err} {script:?}"),
        };
        format!(
            "for place in $IN_TMP $IN_VAR_TMP $IN_DEV_SHM; do mkdir $place; echo given > $place/given; done
            {CALLER}; exec {launch}"
        )
    }

    fn outcomes(&self, idioms: &[Idiom], way: Way, started: Vec<Ran>) -> Vec<Outcome> {
        let as_shell = |ran: Ran| {
            ran.status.code().or(ran.status.signal().map(|signal| 128 + signal)).unwrap()
        };
        let statuses = match way {
            Way::Bare | Way::Run => started.into_iter().map(as_shell).collect(),
            Way::Sbatch => self.await_statuses(started.into_iter().map(Ran::ok).collect()),
        };
        let listed = self.run_each(idioms, way, |_| {
            format!("{LIST_FILES}; rm -r $IN_TMP $IN_VAR_TMP $IN_DEV_SHM")
        });
        let outcome = |((idiom, status), files): ((&Idiom, i32), Ran)| {
            let [stdout, stderr] = ["out", "err"].map(|suffix| {
                fs::read(self.fixture.work.join(format!("{way:?}/{}.{suffix}", idiom.name)))
                    .unwrap()
            });
            Outcome { stdout, stderr, status, files: files.ok() }
        };
        idioms.iter().zip(statuses).zip(listed).map(outcome).collect()
    }

    fn await_statuses(&self, jobs: Vec<String>) -> Vec<i32> {
        until("every job has ended", || (self.shell)("squeue -h").run().ok().is_empty());
        let shown = (self.shell)("scontrol show job").run().ok();
        let values = |key| shown.split_whitespace().filter_map(move |pair| pair.strip_prefix(key));
        let exit_codes: BTreeMap<_, _> = values("JobId=").zip(values("ExitCode=")).collect();
        let status = |job: String| match exit_codes[&*job].split_once(':').unwrap() {
            (code, "0") => code.parse().unwrap(),
            (_, signal) => 128 + signal.parse::<i32>().unwrap(),
        };
        jobs.into_iter().map(status).collect()
    }
}

/// Returns the results in the commands' order.
fn run_concurrently(commands: Vec<Command>) -> Vec<Ran> {
    let commands = Mutex::new(commands.into_iter().enumerate());
    let next = || commands.lock().unwrap().next();
    let worker =
        || std::iter::from_fn(next).map(|(index, mut it)| (index, it.run())).collect::<Vec<_>>();
    let results: BTreeMap<_, _> = std::thread::scope(|scope| {
        let threads = [(); CONCURRENCY].map(|()| scope.spawn(worker));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    results.into_values().collect()
}
