//! Real MPICH under `--mpi=pmi2`. Each program prints its world's size, since a rank that runs alone exits 0 too.

use crate::harness::User::{Alice, Root};
use crate::harness::{Cluster, Fixture, Layout, RunExt, assert_has, mpich};

tests![
    ranks_find_each_other_beside_slurmd,
    a_step_wider_than_the_tree_may_mix_nodes,
    a_rank_that_fails_ends_the_step_and_is_named,
    a_restart_of_the_daemon_disturbs_no_rank,
    our_own_srun_serves_pmi,
];

/// Nodes share no memory, and the network has loopback only.
pub const SETUP: &str = "export UCX_TLS=self,tcp MPIR_CVAR_NOLOCAL=1 PATH=$PATH:$PWD/../mpich/bin;";

const WITH_PMI2: &str = "../mpich/bin/python exchange.py ../mpich/lib/libpmi2.so.0";

pub fn install(fixture: &Fixture) {
    // The cache is in root's home, which the user cannot enter.
    let script = r#"{ cp -al "$0" ../mpich 2> /dev/null || cp -a "$0/." ../mpich; } && cp "$1"/exchange.py . &&
        cc -O1 "$1"/allreduce.c -I../mpich/include -L../mpich/lib -lmpi -Wl,-rpath,"$PWD/../mpich/lib" -o allreduce"#;
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mpi");
    fixture.shell(Root, script).arg(mpich()).arg(source).run().ok();
}

fn two_nodes() -> Cluster {
    let cluster = Cluster::with(&Layout { more_nodes: 1, ..Layout::default() });
    install(&cluster.fixture);
    cluster
}

fn ranks_find_each_other_beside_slurmd() {
    let cluster =
        Cluster::beside_slurmd(Layout { slurm_conf: "MpiDefault=pmi2\n", ..Layout::default() });
    install(&cluster.fixture);
    let python = "from mpi4py.MPI import COMM_WORLD as w; s = w.allreduce(w.rank); w.rank or print(f'size {w.size}, sum {s}')";
    let cases = [
        ("srun -Q -N2 -n4 ./allreduce", "size 4, sum 6"),
        (&format!("srun -Q -N2 -n3 -m cyclic {WITH_PMI2}"), "size 3, sum 3"),
        ("srun -Q -N2 ./allreduce names", "port-of-1\nsize 2, sum 1"),
        ("srun -Q -w n1 sh -c './allreduce; ./allreduce'", "size 1, sum 0\nsize 1, sum 0"),
        ("srun -Q -w n2 ./allreduce : -w n1 -n2 ./allreduce", "size 3, sum 3"),
        ("salloc -Q -N2 mpiexec -n 2 ./allreduce", "size 2, sum 1"),
        (&format!("srun -Q -N2 ../mpich/bin/python -c \"{python}\""), "size 2, sum 1"),
    ];
    for (line, expected) in cases {
        assert_eq!(cluster.alice(&format!("{SETUP} {line}")).ok(), expected, "{line}");
    }
    let [ours, slurmds] = ["n1", "n2"].map(|node| {
        cluster
            .alice(&format!(
                "srun -Q -w {node} env | grep -e PMI -e MPI_TYPE | sed 's/=[0-9.]*$//' | sort"
            ))
            .ok()
    });
    assert_eq!(ours, slurmds);
    // A program that dies without finalizing leaves the socket fit for the next.
    let dies = "import ctypes as c; c.CDLL('../mpich/lib/libpmi2.so.0').PMI2_Init(*[c.byref(c.c_int())] * 4)";
    cluster.alice(&format!("echo \"{dies}\" > dies.py")).ok();
    let both = format!("{SETUP} srun -Q -w n1 sh -c '../mpich/bin/python dies.py && ./allreduce'");
    assert_eq!(cluster.alice(&both).ok(), "size 1, sum 0");
}

fn a_step_wider_than_the_tree_may_mix_nodes() {
    // n1 has n2 and n5 below it, which have two each. n8 reports straight to srun.
    let layout = Layout {
        more_nodes: 7,
        absent: &["n2", "n6"],
        slurm_conf: "TreeWidth=2\n",
        ..Layout::default()
    };
    let mut cluster = Cluster::with(&layout);
    install(&cluster.fixture);
    for name in layout.absent {
        cluster.start(name, "root", &format!("slurmd -D -N {name}"));
        cluster.await_node(name, "idle");
    }
    assert_eq!(
        cluster.alice(&format!("{SETUP} srun -Q -N8 --mpi=pmi2 ./allreduce")).ok(),
        "size 8, sum 28"
    );
}

/// What rank 1 does, and how the step's end is explained.
pub const FAILURES: [(&str, &str); 3] = [
    ("overrun", "because of MPI rank 1: "),
    ("abort", "because of MPI rank 1: it has called MPI_Abort"),
    ("leave", "because of MPI rank 1: it has ended, and the other ranks wait for it"),
];

fn a_rank_that_fails_ends_the_step_and_is_named() {
    let cluster = two_nodes();
    for (mode, explanation) in FAILURES {
        let ran =
            cluster.alice(&format!("{SETUP} srun -N2 -n3 --mem 400 --mpi=pmi2 ./allreduce {mode}"));
        assert!(!ran.status.success(), "{ran:?}");
        assert_has(ran.err, explanation);
    }
    assert_eq!(cluster.ending(1), "OUT_OF_MEMORY 0:125");
    // Tasks that do not use PMI do not depend on each other.
    let independent =
        "[ $PMI_RANK = 1 ] && exec tail /dev/zero; until [ -e go ]; do sleep .1; done; echo spared";
    let id = cluster.sbatch("alice", "-N2", &format!("srun --mpi=pmi2 sh -c '{independent}'"));
    cluster.await_output(id, "Out Of Memory");
    cluster.alice("touch go").ok();
    cluster.await_output(id, "spared");
}

fn a_restart_of_the_daemon_disturbs_no_rank() {
    let mut cluster = two_nodes();
    let id =
        cluster.sbatch("alice", "-N2", &format!("{SETUP} srun --mpi=pmi2 ./allreduce gate go"));
    cluster.await_output(id, "ready\nready");
    // srun's release of the first fence finds the port closed.
    cluster.crash_between_requests("n2");
    cluster.alice("touch go; sleep 2").ok();
    cluster.start_node("n2");
    cluster.assert_completes(id, "ready\nready\nsize 2, sum 1");
}

fn our_own_srun_serves_pmi() {
    let fixture = Fixture::with_links("");
    install(&fixture);
    let run = |line: &str| fixture.sh(Alice, &format!("{SETUP} {line}"));
    let srun = "srun --overcommit -n3 --mem 600 --mpi=pmi2";
    assert_eq!(run(&format!("{srun} ./allreduce names")).ok(), "port-of-1\nsize 3, sum 3");
    run(&format!("sbatch --wait -o out --mem 600 --wrap '{srun} {WITH_PMI2}'")).ok();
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
