//! One suite of `sbatch` and `srun` behaviour, run unchanged by slurmd, by jobfence under slurmctld, and by our own queue.

use crate::harness::User::Alice;
use crate::harness::{Cluster, Fixture, Layout, RunExt, Slurm};

tests![steps_behave_alike_under_slurmd_slurmctld_and_our_own_queue];

/// Lines of a batch script with two tasks, each with what it must print.
const CASES: &[(&str, &str)] = &[
    (
        "srun sh -c 'echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $SLURM_GTIDS' | sort",
        "0 0 2 0,1\n1 1 2 0,1",
    ),
    ("srun -n1 sh -c 'echo $SLURM_STEP_ID $((SLURM_TASK_PID - $$))'", "1 0"),
    (
        "(umask 027; for n in 1 2; do srun -n$n -o 0 printenv SLURM_DISTRIBUTION SLURM_UMASK; done) | xargs",
        "cyclic 0027 block 0027",
    ),
    // Whole lines.
    (
        "srun -o f sh -c 'seq -f $SLURM_PROCID-%g 20000'; grep -cE '^[01]-[0-9]+$' f; wc -l < f",
        "40000\n40000",
    ),
    ("srun sh -c 'seq -f $SLURM_PROCID-%g 20000' | grep -cE '^[01]-[0-9]+$'", "40000"),
    ("srun sh -c 'printf a$SLURM_PROCID; sleep 0.3; echo b' | sort", "a0b\na1b"),
    (
        "srun -l sh -c 'echo out; echo err >&2' 2> e | sort; sort e",
        "0: out\n1: out\n0: err\n1: err",
    ),
    ("srun head -c 300000 /dev/zero | wc -c", "600000"),
    ("srun seq 30000 | (sleep 1; wc -l)", "60000"),
    // `sed` holds its line until it ends, unless it writes to a terminal.
    (
        "mkfifo in; exec 7<> in; echo early >&7; srun -n1 -u sed /late/q < in | (read -r x; echo $x; echo late >&7; cat)",
        "early\nlate",
    ),
    // Files and stdin.
    ("srun -n1 -e none sh -c 'echo kept; echo lost >&2' 2>&1", "kept"),
    ("srun -o own.%t printenv SLURM_PROCID; cat own.0 own.1", "0\n1"),
    ("srun -o 1 printenv SLURM_PROCID", "1"),
    ("echo old > kept; srun --open-mode append -o kept echo new; cat kept", "old\nnew\nnew"),
    ("echo in | srun cat", "in\nin"),
    ("echo in | srun -l -i 1 cat", "1: in"),
    ("echo in | srun -i none cat", ""),
    (
        "printf '0 echo first %%t\\n1 echo second %%o\\n' > programs; srun --multi-prog programs x | sort",
        "first 0 x\nsecond 0 x",
    ),
    // Endings.
    ("srun sh -c 'exit $((SLURM_PROCID + 3))' 2> /dev/null; echo $?", "4"),
    (
        "srun sh -c '[ $SLURM_PROCID = 0 ] || exit 3' 2>&1 | grep -o 'task 1: .*'",
        "task 1: Exited with exit code 3",
    ),
    ("srun sh -c '[ $SLURM_PROCID = 0 ] && kill -9 $$; exit 0' 2> /dev/null; echo $?", "137"),
    ("srun missing 2> /dev/null; echo $?", "2"),
    (
        "srun -K sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600; exit 7' 2> /dev/null || echo failed",
        "failed",
    ),
    (
        "srun -n3 true 2>&1 | grep -o 'More processors requested than permitted'",
        "More processors requested than permitted",
    ),
    ("srun -n1 --mem 32 printenv SLURM_MEM_PER_NODE", "256"),
    // The task hooks run for each task.
    ("srun sh -c 'echo $FROM_PROLOG' | sort", "task-0\ntask-1"),
];

/// The names of a task's variables, but for those of CPU binding, which depend on the site's plugins.
const NAMES: &str = "srun -n1 env | grep -o '^SLURM[A-Z_]*' | grep -v CPU_BIND | sort > names";
/// What `docs/commands.md` lists as missing without Slurm.
const ONLY_UNDER_SLURM: &str =
    "SLURMD_DEBUG SLURM_CONF SLURM_SCRIPT_CONTEXT SLURM_SRUN_COMM_PORT SLURM_STEP_LAUNCHER_PORT";

const NEW_AFTER_24_11: &str =
    "SLURM_JOB_EXCLUSIVE SLURM_JOB_GROUP SLURM_JOB_OVERSUBSCRIBE SLURM_JOB_SLUID ";

const HOOKS: [&str; 1] = ["echo export FROM_PROLOG=task-$SLURM_PROCID"];

fn steps_behave_alike_under_slurmd_slurmctld_and_our_own_queue() {
    let lines = CASES.iter().map(|(line, _)| format!("{line}\necho ===\n"));
    let script =
        format!("mkdir $SLURM_JOB_ID; cd $SLURM_JOB_ID\n{}{NAMES}", String::from_iter(lines));
    let check = |who: &str, output: String| {
        // Slurm's srun says so if slurmctld has not yet heard that the step before has ended.
        let waited = |line: &&str| {
            line.starts_with("srun: Step created") || line.contains("temporarily disabled")
        };
        let output = Vec::from_iter(output.lines().filter(|line| !waited(line))).join("\n");
        let printed = Vec::from_iter(output.split("===").map(str::trim));
        let misses = CASES.iter().zip(&printed).filter(|((_, right), found)| right != *found);
        let misses =
            String::from_iter(misses.map(|((line, _), found)| format!("$ {line}\n{found}\n")));
        assert!(
            misses.is_empty() && printed.len() == CASES.len() + 1,
            "{who}:\n{misses}\n{output}"
        );
    };
    let options = "-n2 --mem 256";
    let hooks = HOOKS.map(|text| ("TaskProlog", text));
    let cluster = Cluster::beside_slurmd(Layout { hooks: &hooks, ..Layout::default() });
    // Slurm's own daemon first, so that a wrong expectation fails there.
    let [plain, fenced] =
        [("slurmd", "n2"), ("jobfence under slurmctld", "n1")].map(|(who, node)| {
            let id = cluster.sbatch("alice", &format!("{options} -w {node}"), &script);
            let ending = cluster.ending(id);
            check(who, cluster.output(id));
            assert_eq!(ending, "COMPLETED 0:0");
            cluster.fixture.file(&format!("{id}/names"))
        });
    let only_in = |these: &str, those: &str| {
        Vec::from_iter(these.lines().filter(|name| !those.lines().any(|it| it == *name))).join(" ")
    };
    // slurmd leaves that one set after a TaskProlog.
    assert_eq!([only_in(&plain, &fenced), only_in(&fenced, &plain)], ["SLURM_SCRIPT_CONTEXT", ""]);

    let fixture = Fixture::with_hooks(&HOOKS.map(|text| ("task_prolog", text)), "");
    fixture.link();
    let submit = format!("sbatch --wait -o out {options}");
    fixture.shell(Alice, &submit).feed(format!("#!/bin/bash\n{script}\n").as_bytes()).ok();
    check("our own queue", fixture.file("out"));
    let lacking = only_in(&plain, &fixture.file("1/names"));
    // Our own commands follow 24.11.
    let later = if Slurm::chosen() == Slurm::V24_11 { "" } else { NEW_AFTER_24_11 };
    assert_eq!(lacking.replace(later, ""), ONLY_UNDER_SLURM);
}
