//! Batch scripts give what they gave under slurmd.

use crate::harness::{Cluster, Layout, RunExt, Slurm, assert_has, read, recorded_cases};

tests![every_recorded_script_gives_slurms_result, a_script_gets_its_files_arguments_and_directory];

fn every_recorded_script_gives_slurms_result() {
    // They were recorded under this release.
    let cluster = Cluster::with(&Layout { release: Some(Slurm::V24_11), ..Layout::default() });
    let mut jobs = Vec::new();
    for (name, script, expected) in
        recorded_cases().into_iter().filter(|case| case.2["rejected"].is_null())
    {
        let submit = format!(
            "mkdir {name}; cd {name}; cat > {name}.sbatch; ORACLE_VAR=from-caller sbatch --parsable -o out.txt -e err.txt {name}.sbatch"
        );
        jobs.push((
            name,
            expected,
            cluster.enter("alice", &submit).feed(&script).ok().parse::<u64>().unwrap(),
        ));
    }
    assert_eq!(jobs.len(), 20);
    let mut misses = Vec::new();
    for (name, expected, id) in jobs {
        let (ending, directory) = (cluster.ending(id), cluster.fixture.work.join(&name));
        let (state, exit_code) = ending.split_once(' ').unwrap();
        let stdout = std::fs::read_to_string(directory.join("out.txt")).unwrap_or_default();
        let found = serde_json::json!({"state": state, "exit_code": exit_code, "stdout": stdout});
        misses.extend((found != expected).then(|| {
            format!("{name}: {found}\nand not {expected}\n{}", read(directory.join("err.txt")))
        }));
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
    let stderr = |name: &str| cluster.fixture.file(&format!("{name}/err.txt"));
    assert_has(stderr("oom-then-exit-zero"), "64 MiB memory limit");
    assert_has(stderr("oom-in-step"), "task 0: Out Of Memory");
    assert_has(stderr("interpreter-missing"), "its interpreter does not exist");
    assert_has(stderr("signal-cancel"), " ON n1 CANCELLED AT 20");
}

fn a_script_gets_its_files_arguments_and_directory() {
    let cluster = Cluster::new();
    // Neither the script nor its arguments are UTF-8.
    let submit = r#"printf '#!/bin/sh\n# caf\351\nread line; echo "$line $# $1 $2 $PWD $(id -G)" | cat -v; echo oops >&2\n' > job.sh
        echo fed > in.txt; echo old > kept.txt
        sbatch --parsable -J 'a b' -i $PWD/in.txt -o "$PWD/new/%x-%3j.out" -e $PWD/kept.txt --open-mode append -D /no/such job.sh '$x' $'\xe9'"#;
    let id = cluster.alice(submit).ok().parse().unwrap();
    assert_eq!(cluster.ending(id), "COMPLETED 0:0");
    assert_eq!(cluster.fixture.file("new/a b-001.out"), "fed 2 $x M-i /tmp 1001 2000");
    let errors = cluster.fixture.file("kept.txt");
    assert!(
        errors.starts_with("old\njobfence: cannot enter /no/such") && errors.ends_with("\noops"),
        "{errors}"
    );

    // Root's rights open nothing.
    let id = cluster
        .alice("ln -s /etc/slurm/slurm.conf trap; sbatch --parsable -o trap --wrap true")
        .ok()
        .parse()
        .unwrap();
    assert_eq!(cluster.ending(id), "FAILED 0:53");
    assert_has(cluster.report("n1", id)["reason"].to_string(), "trap: Permission denied");
}
