//! Real Open MPI under `--mpi=pmix`. Debian's Slurm 26.05 has no PMIx plugin for its `srun`, so these use 24.11.

use super::mpi::FAILURES;
use crate::harness::User::{Alice, Root};
use crate::harness::{Cluster, Fixture, Layout, RunExt, Slurm, assert_has, open_mpi};

tests![
    ranks_find_each_other_on_eight_nodes,
    a_rank_that_fails_ends_the_step_and_is_named,
    beside_slurmd_only_a_step_that_calls_pmix_fails,
    without_libpmix_the_package_is_named,
    our_own_srun_serves_pmix,
];

/// The copy has another prefix, and the network has loopback only.
pub const SETUP: &str = "top=$(realpath ../ompi); export HOME=$PWD PATH=$PATH:$top/bin {OPAL,PRTE,PMIX}_PREFIX=$top OMPI_MCA_pml=ob1 \
    OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo;";
/// No data goes with the fence, so each rank fetches what it needs.
const ON_DEMAND: &str = "OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0";

pub fn install(fixture: &Fixture) {
    let script = r#"{ cp -al "$0" ../ompi 2> /dev/null || cp -a "$0/." ../ompi; } &&
        cc -O1 "$1" -I../ompi/include -L../ompi/lib -lmpi -Wl,-rpath,"$PWD/../ompi/lib",--allow-shlib-undefined -o allreduce"#;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi/allreduce.c");
    fixture.shell(Root, script).arg(open_mpi()).arg(source).run().ok();
}

fn layout(node_count: u32) -> Layout<'static> {
    Layout {
        more_nodes: node_count - 1,
        slurm_conf: "MpiDefault=pmix\n",
        release: Some(Slurm::V24_11),
        ..Layout::default()
    }
}

fn ranks_find_each_other_on_eight_nodes() {
    let mut cluster = Cluster::with(&layout(8));
    install(&cluster.fixture);
    super::spank::install(&cluster, Slurm::V24_11);
    // The daemons of `mpirun` do not use loopback. This interface leads nowhere.
    let interface =
        "ip link add own type veth; ip address add 192.0.2.1/24 dev own; ip link set own up";
    let mut command = cluster.fixture.shell(Root, interface);
    cluster.on_network(|| command.run().ok());
    let python = "from mpi4py.MPI import COMM_WORLD as w; s = w.allreduce(w.rank); w.rank or print(f'size {w.size}, sum {s}')";
    let cases = [
        ("srun -Q -N8 ./allreduce", "size 8, sum 28"),
        ("srun -Q -N2 -n5 -m cyclic ./allreduce", "size 5, sum 10"),
        (&format!("{ON_DEMAND} srun -Q -N3 -n4 ./allreduce"), "size 4, sum 6"),
        ("OMPI_MCA_btl=self,sm srun -Q -N1 -n3 ./allreduce", "size 3, sum 3"),
        ("srun -Q -w n2 ./allreduce : -w n1 -n2 ./allreduce", "size 3, sum 3"),
        (&format!("srun -Q -N2 ../ompi/bin/python -c \"{python}\""), "size 2, sum 1"),
        (
            "srun -Q -N2 --probe-box boxed ./allreduce | sort",
            "boxed as 0\nboxed as 0\nsize 2, sum 1",
        ),
        (
            "sbatch -Q -W -o out -N2 --wrap 'mpirun --bind-to none -n 2 ./allreduce'; cat out",
            "size 2, sum 1",
        ),
    ];
    for (line, expected) in cases {
        assert_eq!(cluster.alice(&format!("{SETUP} {line}")).ok(), expected, "{line}");
    }
    // A fence waits for a daemon that restarts.
    let id = cluster.sbatch(
        "alice",
        "-w n[1-2]",
        &format!("{SETUP} srun sh -c 'echo $PMIX_SERVER_URI4 > uri.$PMIX_RANK; exec ./allreduce gate go'; ls -A $TMPDIR"),
    );
    cluster.await_output(id, "ready\nready");
    // Another user's connections are closed at once.
    let knock = "for port in $(cut -d: -f3 uri.*); do exec 3<> /dev/tcp/127.0.0.1/$port; cat <&3; echo closed; done";
    assert_eq!(cluster.enter("bob", knock).run().ok(), "closed\nclosed");
    cluster.crash_between_requests("n1");
    cluster.alice("touch go; sleep 2").ok();
    cluster.start_node("n1");
    cluster.assert_completes(id, "ready\nready\nsize 2, sum 1");
}

fn a_rank_that_fails_ends_the_step_and_is_named() {
    let cluster = Cluster::with(&layout(2));
    install(&cluster.fixture);
    for ((mode, explanation), status) in FAILURES.into_iter().zip([None, Some(7), None]) {
        let ran = cluster.alice(&format!("{SETUP} srun -N2 -n3 --mem 400 ./allreduce {mode}"));
        assert!(
            !ran.status.success() && status.is_none_or(|_| ran.status.code() == status),
            "{ran:?}"
        );
        assert_has(ran.err, explanation);
    }
    assert_eq!(cluster.ending(1), "OUT_OF_MEMORY 0:125");
    let alone_on_its_node = cluster.alice(&format!("{SETUP} srun -N2 ./allreduce leave"));
    assert_has(alone_on_its_node.err, "those on n2 have ended");
}

fn beside_slurmd_only_a_step_that_calls_pmix_fails() {
    let cluster = Cluster::beside_slurmd(layout(2));
    install(&cluster.fixture);
    assert_eq!(cluster.alice("srun -Q -N2 printenv PMIX_RANK | sort").ok(), "0\n1");
    for node in ["n2", "n1"] {
        assert_eq!(
            cluster.alice(&format!("{SETUP} srun -Q -w {node} -n2 ./allreduce")).ok(),
            "size 2, sum 1"
        );
    }
    for nodes in ["-N2 ./allreduce", "-w n2 ./allreduce : -w n1 ./allreduce"] {
        let ran = cluster.alice(&format!("{SETUP} srun {nodes}"));
        assert!(!ran.status.success() && ran.out.is_empty(), "{ran:?}");
        assert_has(ran.err, "runs slurmd, and PMIx does not work between slurmd and jobfence");
    }
}

fn without_libpmix_the_package_is_named() {
    let cluster = Cluster::with(&layout(1));
    // srun still finds it, in its plugin's own directory.
    cluster.root("rm /usr/lib/*/libpmix.so*; ldconfig");
    assert_has(cluster.alice("srun touch ran").err, "install libpmix2t64");
    assert!(!cluster.fixture.work.join("ran").exists());
    assert_has(
        cluster.ask_node("n1", "doctor --slurmd=").out.split_once("This would break:").unwrap().1,
        "install libpmix2t64",
    );
}

fn our_own_srun_serves_pmix() {
    let fixture = Fixture::with_links("");
    install(&fixture);
    let run = |line: &str| {
        fixture.shell(Alice, "exec bash -c \"$0\"").arg(format!("{SETUP} {line}")).run()
    };
    let srun = "srun --overcommit -n3 --mem 600 --mpi=pmix";
    let ran = run(&format!("{srun} ./allreduce"));
    assert_eq!((&*ran.err.clone(), &*ran.ok()), ("", "size 3, sum 3"));
    run(&format!(
        "sbatch --wait -o out --mem 600 --wrap '{srun} ./allreduce; {srun} true; ls -A $TMPDIR'"
    ))
    .ok();
    assert_eq!(fixture.file("out"), "size 3, sum 3");
    for (mode, explanation) in FAILURES {
        let ran = run(&format!("{srun} ./allreduce {mode}"));
        assert!(!ran.status.success(), "{ran:?}");
        assert_has(ran.err, explanation);
    }
    assert_eq!(
        run("sacct -nXP -o state | xargs").ok(),
        "COMPLETED COMPLETED OUT_OF_MEMORY FAILED FAILED"
    );
}
