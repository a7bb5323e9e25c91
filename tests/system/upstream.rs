//! Slurm's own expect suite, on slurmd and then on jobfence. `tests/slurm/upstream` fetches it and runs this.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::harness::{Cluster, Layout, RunExt, Slurm, read};

tests![all_that_passes_on_slurmd_passes_here];

/// srun, scancel, sbcast, salloc, sattach, sbatch, sstat, prologs and heterogeneous jobs.
const GROUPS: [u32; 9] = [1, 6, 14, 15, 16, 17, 23, 31, 38];
/// The tests mostly wait, so several clusters work side by side.
const CLUSTERS: usize = 5;
const SECONDS: u32 = 200;
const SUITE: &str = "/usr/src/testsuite";

#[derive(PartialEq, PartialOrd)]
enum Outcome {
    Failed,
    /// In whole, or in part with the rest passed.
    Skipped,
    Passed,
}

fn all_that_passes_on_slurmd_passes_here() {
    let asked = std::env::var("JOBFENCE_TEST_UPSTREAM").unwrap();
    let all = numbers(&asked);
    let unknown = all.iter().filter(|number| !result_file("slurmd", number).exists());
    run_all("slurmd", unknown.cloned().collect());
    let wanted =
        Vec::from_iter(all.iter().filter(|it| outcome("slurmd", it) > Outcome::Failed).cloned());
    run_all("jobfence", wanted.clone());
    let failed =
        Vec::from_iter(wanted.iter().filter(|it| outcome("jobfence", it) < outcome("slurmd", it)));
    let passed = all.iter().filter(|it| outcome("slurmd", it) == Outcome::Passed).count();
    println!(
        "Of {} tests slurmd passes {passed}, and skips all or part of {}. jobfence does worse in {failed:?}.",
        all.len(),
        wanted.len() - passed
    );
    assert!(passed > 0, "slurmd passes none, so nothing is compared");
    assert!(failed.is_empty());
}

fn numbers(asked: &str) -> Vec<String> {
    let directory = Slurm::WithSuite.root().join(&SUITE[1..]).join("expect");
    let names = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name());
    let mut numbers = Vec::from_iter(names.filter_map(|name| {
        let (group, test) = name.to_str()?.strip_prefix("test")?.split_once('.')?;
        Some((group.parse::<u32>().ok()?, test.parse::<u32>().ok()?))
    }));
    numbers.sort_unstable();
    let chosen = numbers.into_iter().filter_map(|(group, test)| {
        let number = format!("{group}.{test}");
        let is_asked = asked.split(' ').any(|it| it == number);
        (is_asked || (asked.is_empty() && GROUPS.contains(&group))).then_some(number)
    });
    chosen.collect()
}

fn result_file(daemon: &str, number: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("upstream/{number}.{daemon}"))
}

fn outcome(daemon: &str, number: &str) -> Outcome {
    match read(result_file(daemon, number)).lines().last() {
        Some("status 0") => Outcome::Passed,
        Some("status 255") => Outcome::Skipped,
        _ => Outcome::Failed,
    }
}

fn run_all(daemon: &str, mut numbers: Vec<String>) {
    fs::create_dir_all(result_file(daemon, "").parent().unwrap()).unwrap();
    numbers.reverse();
    let queue = Mutex::new(numbers);
    let next = || queue.lock().unwrap().pop();
    let work = || {
        let mut kept = None;
        while let Some(number) = next() {
            let cluster = kept.take().unwrap_or_else(|| start_cluster(daemon));
            let line = format!(
                "cd {SUITE}/expect; HOME=/home/alice USER=alice SHELL=/bin/bash timeout -k 5 {SECONDS} expect ./test{number} > log 2>&1
                status=$?; cat log; echo; echo status $status"
            );
            let output = cluster.alice(&line).out;
            println!("{daemon} {number}: {}", output.lines().last().unwrap_or_default());
            fs::write(result_file(daemon, &number), output).unwrap();
            // What one test has left must not fail the next.
            let settle = "scancel -u alice; for _ in {1..50}; do
                [ \"$(sinfo -h -o '%D %t')$(squeue -h)\" = '2 idle' ] && exit; sleep .2; done; exit 1";
            kept = cluster.enter("root", settle).run().status.success().then_some(cluster);
        }
    };
    std::thread::scope(|scope| (0..CLUSTERS).for_each(|_| drop(scope.spawn(work))));
}

fn start_cluster(daemon: &str) -> Cluster {
    let mut cluster = Cluster::with(&Layout {
        more_nodes: 1,
        absent: &["n1", "n2"],
        release: Some(Slurm::WithSuite),
        slurm_conf: "SchedulerType=sched/backfill\nJobAcctGatherType=jobacct_gather/linux\n",
        ..Layout::default()
    });
    for node in ["n1", "n2"] {
        if daemon == "slurmd" {
            cluster.start_slurmd(node);
        } else {
            cluster.start_node(node);
        }
        cluster.await_node(node, "idle");
    }
    // Its `pkill` would reach the other clusters' jobs.
    cluster.root(&format!(
        "cd {SUITE}; printf 'SlurmInstallDir=/usr\\nSlurmConfigDir=/etc/slurm\\n' > testsuite.conf
        echo 'set bin_pkill /bin/true' > expect/globals.local; chown -R alice ."
    ));
    cluster
}
