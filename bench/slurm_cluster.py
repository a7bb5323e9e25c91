"""One real slurmctld with slurmd nodes `s1`, `s2`, … and jobfence nodes `j1`, `j2`, …, on a machine of their own."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measure import REPOSITORY

MACHINE = REPOSITORY / "tests/slurm/machine"
# Debian's Slurm 26.05 has no PMIx plugin, so this is 24.11.
ROOT = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "jobfence/slurm-4"
SLURM_CONF = """\
ClusterName=bench
SlurmctldHost=ctl(127.0.0.1)
SlurmUser=slurm
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmctldPidFile=/var/lib/slurm/slurmctld/pid
SlurmdSpoolDir={home}/spool/%n
SlurmdPidFile=/run/slurmd-%n.pid
TmpFS={home}/spool/%n
SlurmdParameters=config_overrides
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1
DefMemPerCPU=200
ProctrackType=proctrack/linuxproc
MpiDefault=none
MessageTimeout=60
# Ended jobs count for five minutes, in which the soak can pass the default of 10,000.
MaxJobCount=200000
ReturnToService=2
MailProg=/bin/true
"""


class Cluster:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}

    def command(self, user: str, line: str) -> list[str | Path]:
        path = f"PATH={self.home}:/usr/sbin:/usr/bin"
        return [MACHINE, "enter", self.home, user, "env", "-i", path, "HOME=/tmp", "bash", "-c", line]

    def run(self, line: str, user: str = "root") -> str:
        done = subprocess.run(
            self.command(user, line), check=False, cwd=self.home, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(f"{line}: {done.stdout}{done.stderr}")
        return done.stdout.strip()

    def await_success(self, line: str) -> None:
        self.run(f"for _ in {{1..300}}; do {line} && exit; sleep 0.2; done &> /dev/null; {line}")

    def start(self, name: str, user: str, line: str) -> None:
        with (self.home / f"{name}.log").open("a") as log:
            command = self.command(user, f"exec {line}")
            self.daemons[name] = subprocess.Popen(command, cwd=self.home, stdout=log, stderr=log)

    def start_node(self, name: str) -> None:
        if name.startswith("s"):
            return self.start(name, "root", f"slurmd -D -N {name}")
        (self.home / f"{name}.toml").write_text(
            f"socket = '{self.home}/{name}.sock'\nstate_dir = '{self.home}/{name}.state'\n"
            "minimum_level = 'watched'\nmetrics.listen = 'off'\n"
        )
        self.start(name, "root", f"jobfence slurmd -D --config {self.home}/{name}.toml -N {name}")

    def stop(self, name: str, how: signal.Signals = signal.SIGTERM) -> None:
        self.daemons[name].send_signal(how)
        self.daemons.pop(name).wait()

    def await_idle(self) -> None:
        self.await_success('[ "$(sinfo -h -o %t | sort -u)" = idle ]')

    def boot(self, counts: dict[str, int], has_key: bool) -> None:
        text = SLURM_CONF.format(home=self.home) + "AuthType=auth/slurm\nCredType=cred/slurm\n" * has_key
        names = [f"{kind}{number}" for kind, count in counts.items() for number in range(1, count + 1)]
        for port, name in enumerate(names, 7001):
            text += f"NodeName={name} NodeHostname=h{name} NodeAddr=127.0.0.1 Port={port} CPUs=4 RealMemory=1200\n"
            (self.home / "spool" / name).mkdir(parents=True)
        text += "".join(f"PartitionName={kind} Nodes={kind}[1-{count}]\n" for kind, count in counts.items())
        (self.home / "slurm.conf").write_text(text)
        self.run("cp slurm.conf /etc/slurm; echo CgroupPlugin=disabled > /etc/slurm/cgroup.conf")
        if has_key:
            self.run("head -c 1024 /dev/urandom | install -m 600 -o slurm /dev/stdin /etc/slurm/slurm.key")
            self.run("install -d -o slurm /run/slurmctld")
        else:
            self.run("install -d -o munge /run/munge")
            self.start("munged", "munge", "munged --foreground --force --num-threads 10")
            self.await_success("munge -n")
        self.start("slurmctld", "slurm", "slurmctld -D")
        self.await_success("scontrol ping")
        for name in names:
            self.start_node(name)
        self.await_idle()


@contextlib.contextmanager
def running_cluster(program: Path, counts: dict[str, int], has_key: bool = False) -> Iterator[Cluster]:
    """`counts` has the number of nodes of each kind, `s` or `j`. Each kind is a partition."""
    subprocess.run([REPOSITORY / "tests/install", "gcc", "libc6-dev", "mmdebstrap", "iproute2"], check=True)
    subprocess.run([REPOSITORY / "tests/slurm/fetch"], check=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        cluster = Cluster(home := Path(name))
        home.chmod(0o755)
        (home / "work").mkdir()
        (home / "work").chmod(0o1777)
        shutil.copy(program, home / "jobfence")
        subprocess.run(["cc", "-O2", REPOSITORY / "bench/wire-up.c", "-o", home / "wire-up"], check=True)
        hold: list[str | Path] = [MACHINE, "hold", ROOT, home]
        with subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as machine:
            if not (machine.stdout and machine.stdout.readline()):
                sys.exit("the machine could not be made")
            try:
                cluster.boot(counts, has_key)
                yield cluster
            finally:
                subprocess.run(
                    cluster.command("root", "scancel --user alice; sleep 2"), check=False, cwd=home
                )
                for daemon in reversed(list(cluster.daemons)):
                    cluster.stop(daemon)
