#!/usr/bin/env python3
"""Compares jobfence with slurmd under one slurmctld, on this machine's own kernel. Needs root on Debian.

    bench/cluster.py [step] [wide] [streams] [soak]    all four, unless some are named

PROGRAM=FILE takes that jobfence in place of a new build, and JOBS=N shortens the soak.
"""

import json
import os
import signal
import statistics
import sys
import time
from pathlib import Path

from measure import cgroups_below, chosen_parts, descriptors, kibibytes, kibibytes_in, release_build
from slurm_cluster import Cluster, running_cluster

KINDS = "sj"
GIB = 1 << 30


def allocate(cluster: Cluster, nodes: int) -> list[str]:
    """One job on each kind of node."""
    line = f"sbatch --parsable -o /dev/null -N {nodes} --exclusive --wrap 'sleep 3600' -p"
    jobs = [cluster.run(f"{line} {kind}", "alice") for kind in KINDS]
    cluster.await_success('[ "$(squeue -h -o %t | xargs)" = "R R" ]')
    return jobs


def compare(cluster: Cluster, jobs: list[str], title: str, line: str, rounds: int) -> list[float]:
    """Runs `line` with each `$job` in turns, and prints the medians. The first round only warms up."""
    timed = f'sleep 0.1; began=$EPOCHREALTIME; {line}; echo "$began $EPOCHREALTIME"'
    script = (
        f"set -eo pipefail; for _ in {{0..{rounds}}}; do for job in {' '.join(jobs)}; do {timed}; done; done"
    )
    pairs = (map(float, row.split()) for row in cluster.run(script, "alice").splitlines())
    times = [(ended - began) * 1e3 for began, ended in pairs]
    theirs, ours = (statistics.median(times[2 + kind :: 2]) for kind in range(2))
    print(f"{title:44} {theirs:9.1f} {ours:9.1f} {theirs / ours:13.2f}", flush=True)
    return [theirs, ours]


def heading(title: str) -> None:
    print(f"{title + ', in ms':44} {'slurmd':>9} {'jobfence':>9} {'times faster':>13}")


def step(program: Path) -> None:
    with running_cluster(program, dict.fromkeys(KINDS, 1)) as cluster:
        heading("One node")
        compare(cluster, allocate(cluster, 1), "  srun true", "srun --jobid $job -n 1 true", 101)


def wide(program: Path) -> None:
    ways = {"true": "true", "PMI2": "--mpi=pmi2 wire-up pmi2", "PMIx": "--mpi=pmix wire-up pmix"}
    with running_cluster(program, dict.fromkeys(KINDS, 64)) as cluster:
        jobs = allocate(cluster, 64)
        heading("A step with one task on each node")
        for name, words in ways.items():
            few, many = (
                compare(
                    cluster,
                    jobs,
                    f"  {name}, {count} nodes",
                    f"srun --jobid $job -N {count} -n {count} {words}",
                    9,
                )
                for count in (8, 64)
            )
            theirs, ours = ((late - early) / 56 for early, late in zip(few, many, strict=True))
            print(f"{'    each further node':44} {theirs:9.1f} {ours:9.1f} {theirs / ours:13.2f}")


def streams(program: Path) -> None:
    with running_cluster(program, dict.fromkeys(KINDS, 1)) as cluster:
        jobs, srun = allocate(cluster, 1), "srun --jobid $job -n 1"
        # srun writes each line by itself, so with short lines only srun would be measured.
        cluster.run(f"head -c {GIB} /dev/urandom | base64 -w 1000 | head -c {GIB} > work/text")
        heading("1 GiB")
        line = f"[ $({srun} cat work/text | wc -c) = {GIB} ]"
        compare(cluster, jobs, "  a task's output through srun", line, 1)
        compare(cluster, jobs, "  sbcast", "sbcast -f -j $job work/text $PWD/work/copy", 1)
        cluster.run("cmp work/text work/copy")


def soak_batch(cluster: Cluster, first: int, count: int) -> None:
    """One job in a hundred has two nodes and an MPI step. Each writes its number to `work/runs`."""
    submit = "sbatch -Q -p j --no-requeue -o /dev/null --mem 64"
    note = f"echo $(({first} + SLURM_ARRAY_TASK_ID)) >> work/runs"
    lines = [f"{submit} -a {count // 100}-{count - 1} --wrap '{note}'"]
    for start, kind in enumerate(("pmi2", "pmix")):
        tasks = f"{start}-{count // 100 - 1}:2"
        lines.append(f"{submit} -N 2 -a {tasks} --wrap 'srun --mpi={kind} wire-up {kind} && {note}'")
    cluster.run(" && ".join(lines), "alice")


def crash_a_node(cluster: Cluster, name: str) -> None:
    # slurmctld puts off a job for two minutes if a crash leaves its launch unanswered, so few are under way.
    cluster.run("scontrol update partition=j state=down; sleep 0.3")
    cluster.stop(name, signal.SIGKILL)
    cluster.start_node(name)
    cluster.await_success(f"jobfence --socket {name}.sock node")
    cluster.run("scontrol update partition=j state=up")


def soak(program: Path) -> None:
    total, batch = int(os.environ.get("JOBS", "100000")), 1000
    with running_cluster(program, {"j": 4}, has_key=True) as cluster:
        cluster.run("srun -p j -w j1 true", "alice")
        job = json.loads(cluster.run("jobfence --socket j1.sock show --json 1"))
        tree, began = Path(job["allocation"]["cgroup"]).parent.parent, time.monotonic()
        every = max(total // 10, batch)
        print("Under slurmctld with auth/slurm. j2 is killed in each 1,000 jobs; the figures are j1's")
        print("   jobs  a second  daemon KiB  descriptors  cgroups  state KiB  scratch")
        for first in range(0, total, batch):
            soak_batch(cluster, first, batch)
            time.sleep(1)
            crash_a_node(cluster, "j2")
            while cluster.run("sleep 0.5; squeue -h"):
                pass
            if (first + batch) % every != 0:
                continue
            rate, pid = every / (time.monotonic() - began), cluster.daemons["j1"].pid
            time.sleep(6)
            scratch = cluster.run("find /var/tmp -maxdepth 1 -name 'jobfence.*' | wc -l")
            print(
                f"{first + batch:7} {rate:9.0f} {kibibytes(pid, 'Anonymous'):11} {descriptors(pid):12}"
                f" {cgroups_below(tree):8} {kibibytes_in(cluster.home / 'j1.state'):10} {scratch:>8}",
                flush=True,
            )
            began = time.monotonic()
        runs = sorted(map(int, (cluster.home / "work/runs").read_text().split()))
        if runs != list(range(total)):
            lost = set(range(total)) - set(runs)
            sys.exit(
                f"{len(lost)} jobs were lost, such as {sorted(lost)[:9]}, and {len(runs) - len(set(runs))} ran twice"
            )
        print("Each job ran once")


def main() -> None:
    parts = {"step": step, "wide": wide, "streams": streams, "soak": soak}
    names, program = chosen_parts(list(parts), __doc__), release_build()
    for name in names:
        parts[name](program)


if __name__ == "__main__":
    main()
