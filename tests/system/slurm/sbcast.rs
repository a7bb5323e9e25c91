//! `sbcast` and `srun --bcast`.

use crate::harness::{Cluster, Layout, RunExt, assert_has, read, until};

tests![
    files_arrive_as_under_slurmd,
    a_large_file_goes_into_the_jobs_own_tmp_with_little_memory,
    the_tmpdir_is_there_before_the_first_step,
];

/// Lines of a batch script, each with what it must print.
const CASES: &[(&str, &str)] = &[
    ("sbcast data /tmp/copy && cmp data /tmp/copy && stat -c '%U %a' /tmp/copy", "alice 640"),
    ("sbcast data /tmp/copy 2>&1 | grep -o 'File exists' | uniq", "File exists"),
    (
        "sbcast -f -p --compress=lz4 -s 64k data /tmp/copy && cmp data /tmp/copy && stat -c %Y /tmp/copy",
        "1000000000",
    ),
    ("sbcast data /etc/copy 2>&1 | grep -o 'Permission denied' | uniq", "Permission denied"),
    // Only the group `research` may write there.
    ("sbcast data /shared/copy && rm /shared/copy", ""),
    ("for n in 1 2 3; do sbcast data at-once.$n & done; wait; cat at-once.* | wc -c", "3600000"),
    ("srun --bcast=/tmp/ readlink /proc/self/exe | tr -d 0-9", "/tmp/slurm_bcast_._n"),
    (
        "srun --bcast=$PWD/cat --send-libs --bcast-exclude=none /bin/cat /proc/self/maps | grep -o 'cat_libs/libc.so' | uniq",
        "cat_libs/libc.so",
    ),
];

fn files_arrive_as_under_slurmd() {
    for has_key in [false, true] {
        let cluster = Cluster::beside_slurmd(Layout { has_key, ..Layout::default() });
        cluster.root("install -d -g research -m 770 /shared");
        let data = "{ head -c 600000 /dev/urandom; yes | head -c 600000; } > data; chmod 640 data; touch -d @1000000000 data";
        let script = String::from_iter(CASES.iter().map(|(line, _)| format!("{line}\n")));
        let expected =
            Vec::from_iter(CASES.iter().map(|(_, out)| *out).filter(|out| !out.is_empty()))
                .join("\n");
        for node in ["n2", "n1"] {
            let id = cluster.sbatch(
                "alice",
                &format!("-w {node} --mem 400"),
                &format!("mkdir {node}; cd {node}; {data}\n{script}rm /tmp/copy"),
            );
            cluster.assert_completes(id, &expected);
        }
        // Through another node, and before the job has reached either.
        let both = "salloc -Q -N2 sbcast -f n1/data /tmp/both && wc -c < /tmp/both";
        assert_eq!(cluster.alice(both).ok(), "1200000");
        // slurmd fails on this one.
        let empty = ": > empty; salloc -Q -w n1 sbcast empty copy; stat -c %s copy";
        assert_eq!(cluster.alice(empty).ok(), "0");
    }
}

fn a_large_file_goes_into_the_jobs_own_tmp_with_little_memory() {
    let cluster = Cluster::with(&Layout {
        slurm_conf: "PrologFlags=Alloc\n",
        config: "[isolation]\nscratch = true",
        ..Layout::default()
    });
    let pid = cluster.root("cat /run/slurmd-n1.pid");
    let peak_mib = || {
        let status = read(format!("/proc/{pid}/status"));
        status
            .lines()
            .find_map(|line| {
                line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
            })
            .unwrap()
            >> 10
    };
    let before = peak_mib();
    let send = "truncate -s 1G big; echo end >> big; sbcast --compress=lz4 big /tmp/big; head -c 40M big > part; sbcast part /tmp/part";
    let check = "srun tail -c 4 /tmp/big; srun stat -c %s /tmp/big /tmp/part; test ! -e /tmp/big";
    assert_eq!(
        cluster.alice(&format!("salloc -Q --mem 32 sh -ec '{send}; {check}'")).ok(),
        "end\n1073741828\n41943040"
    );
    assert!(peak_mib() < before + 48, "from {before} to {} MiB", peak_mib());
}

fn the_tmpdir_is_there_before_the_first_step() {
    let cluster = Cluster::new();
    let send = "sbcast /etc/hosts /var/tmp/jobfence.$SLURM_JOB_ID/hosts";
    let ran =
        cluster.alice(&format!(r#"salloc -Q sh -ec '{send}; srun sh -c "cat \$TMPDIR/hosts"'"#));
    assert_has(ran.ok(), "localhost");
    cluster.alice(&format!("salloc -Q sh -c '{send}'")).ok();
    // Another user has taken the name of the next job's.
    cluster.enter("bob", "mkdir -m 777 /var/tmp/jobfence.3").run().ok();
    assert_has(cluster.alice(&format!("salloc -Q sh -c '{send}'")).err, "Permission denied");
    cluster.root("rmdir /var/tmp/jobfence.3");
    until("both directories are gone", || {
        cluster.root("ls /var/tmp | grep -c ^jobfence\\\\. || true") == "0"
    });
}
