#!/usr/bin/env python3
"""Measures a daemon on this machine's own kernel, under load. Needs root.

    bench/scale.py [latency] [running] [arrays] [reconnects] [soak] [vram]    all, unless some are named

PROGRAM=FILE takes that jobfence in place of a new build, and JOBS=N shortens the soak.
"""

import contextlib
import json
import os
import re
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from measure import (
    REPOSITORY,
    cgroups_below,
    chosen_parts,
    cpu_seconds,
    descriptors,
    kibibytes,
    kibibytes_in,
    release_build,
    seconds_for,
    until,
)

PARTS = ["latency", "running", "arrays", "reconnects", "soak", "vram"]
NOBODY = 65534
TINY = {"cpus": 0.001, "mem": "8M", "output": "/dev/null"}


class Node:
    def __init__(self, program: Path, home: Path, wrapper: list[Path]) -> None:
        self.home, self.socket = home, home / "api.sock"
        self.command: list[str | Path] = [*wrapper, program, "daemon", "--config", home / "config.toml"]
        (home / "config.toml").write_text(
            f"socket = '{self.socket}'\nstate_dir = '{home}/state'\nminimum_level = 'watched'\n"
            "metrics.listen = '127.0.0.1:0'\njobs.max_unfinished_per_user = 20000\n"
        )
        self.start()

    def start(self) -> None:
        with (self.home / "log").open("w") as log:
            self.daemon = subprocess.Popen(self.command, stderr=log)
        until(self.answers, pause=0.005)

    def stop(self, how: signal.Signals) -> None:
        self.daemon.send_signal(how)
        self.daemon.wait()

    def answers(self) -> bool:
        if self.daemon.poll() is not None:
            sys.exit((self.home / "log").read_text())
        with contextlib.suppress(OSError):
            return bool(self.ask("node"))
        return False

    def ask(self, route: str, body: object = None) -> Any:
        method, text = ("GET", "") if body is None else ("POST", json.dumps(body))
        with socket.socket(socket.AF_UNIX) as stream:
            stream.connect(str(self.socket))
            stream.sendall(
                f"{method} /v1/{route} HTTP/1.0\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
            )
            head, _, answer = stream.makefile("rb").read().partition(b"\r\n\r\n")
        if head[9:10] != b"2":
            sys.exit(f"{route}: {answer.decode()}")
        return json.loads(answer or "null")

    def as_user(self, uid: int, *words: str) -> list[str | Path]:
        ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        return ["setpriv", *ids, "env", "-C", "/", self.home / "jobfence", "--socket", self.socket, *words]

    def scrape(self) -> str:
        with (self.home / "log").open() as log:
            url = next(found[0] for line in log if (found := re.search(r"http://\S+/metrics", line)))
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
            return str(answer.read().decode())

    def unfinished(self) -> int:
        status = self.ask("node")
        return int(status["running_jobs"] + status["pending_jobs"])

    def cancel_all(self) -> None:
        while ids := [job["id"] for job in self.ask("jobs")["jobs"]]:
            self.ask("cancel", {"ids": ids})
            time.sleep(0.1)

    def await_end(self, job: int, pause: float = 0.1) -> Any:
        until(lambda: self.ask(f"jobs/{job}")["ended_at"], pause)
        return self.ask(f"jobs/{job}")

    def cgroups(self) -> Path:
        job = self.await_end(self.ask("jobs", {"command": ["true"], "output": "/dev/null"})["id"])
        return Path(job["allocation"]["cgroup"]).parent.parent


@contextlib.contextmanager
def running_node(program: Path, with_gpus: bool = False) -> Iterator[Node]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        home = Path(name)
        # Other users may not reach the build.
        home.chmod(0o755)
        shutil.copy(program, home / "jobfence")
        if with_gpus:
            subprocess.run([REPOSITORY / "tests/gpu-simulator/build", home], check=True)
            (home / "node").write_text((REPOSITORY / "tests/gpu-simulator/node").read_text())
        node = Node(program, home, [home / "enter"] if with_gpus else [])
        try:
            yield node
        finally:
            node.cancel_all()
            node.stop(signal.SIGTERM)


def latency(program: Path) -> None:
    with running_node(program) as node:
        ways: dict[str, list[str | Path]] = {
            "/bin/true alone": ["/bin/true"],
            "jobfence run": [program, "run", "--socket", node.socket, "--mem", "64M", "--", "/bin/true"],
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(101):
            for name, command in ways.items():
                time.sleep(0.05)
                times[name].append(seconds_for(partial(subprocess.check_call, command)))
    print(", ".join(f"{name} {statistics.median(each) * 1e3:.1f} ms" for name, each in times.items()))


def running(program: Path, count: int) -> None:
    with running_node(program) as node:
        tree, spent = node.cgroups(), cpu_seconds(node.daemon.pid)
        node.ask("jobs", {"command": ["sleep", "3600"], "array": f"1-{count}", **TINY})
        until(lambda: node.ask("node")["running_jobs"] == count)
        spent = cpu_seconds(node.daemon.pid) - spent

        def has_all_readings() -> bool:
            return node.scrape().count("\njobfence_job_processes{") == count

        until(has_all_readings, pause=1)
        time.sleep(30)
        supervisors = [int(pid) for pid in (tree / "supervisors/cgroup.procs").read_text().split()]
        weight = sum(kibibytes(pid, "Pss") for pid in supervisors) / count
        scrapes = []
        for _ in range(9):
            # Or the last page would be served again.
            time.sleep(2)
            scrapes.append(seconds_for(node.scrape))
        restarts = []
        for _ in range(3):
            node.stop(signal.SIGKILL)
            restarts.append(seconds_for(node.start))
            until(has_all_readings, pause=1)
        print(
            f"{count:5} running: the daemon's CPU for a start {spent / count * 1e3:.2f} ms,"
            f" a supervisor {weight:.0f} KiB, a scrape {statistics.median(scrapes) * 1e3:.0f} ms,"
            f" serving after a kill {statistics.median(restarts) * 1e3:.0f} ms"
        )


def arrays(program: Path) -> None:
    def measure(count: int) -> dict[str, float]:
        with running_node(program) as node:
            submit = f"submit --hold --begin now+1day --mem 8M --output /dev/null --array 1-{count} true"
            lines = [
                submit,
                "update 1 --mem 16M",
                "release 1",
                "hold 1",
                "cancel 1",
                "wait 1",
                "requeue 1 --mem 32M",
            ]
            times = {}
            for line in lines:
                # Until the user's share of the daemon's time has come back.
                time.sleep(count / 2500)
                began = time.monotonic()
                done = subprocess.run(
                    node.as_user(NOBODY, *line.split()), check=False, capture_output=True, text=True
                )
                times[line.split()[0]] = time.monotonic() - began
                # The tasks that it waits for were cancelled.
                if done.returncode != (143 if line == "wait 1" else 0):
                    sys.exit(f"{line}: {done.stderr}")
            return times

    small, large = measure(1000), measure(10000)
    print("an array, seconds    1,000 tasks   10,000")
    for name in small:
        print(f"  {name:18} {small[name]:11.2f} {large[name]:8.2f}")


def reconnects(program: Path) -> None:
    with running_node(program) as node:
        probe = node.home / "probe"
        subprocess.run(["cc", "-O1", "-pthread", REPOSITORY / "tests/probe.c", "-o", probe], check=True)
        ask = partial(subprocess.check_output, node.as_user(NOBODY - 1, "node"))

        def row(title: str) -> None:
            times = []
            for _ in range(200):
                time.sleep(0.01)
                times.append(seconds_for(ask) * 1e3)
            print(
                f"`jobfence node` {title}: median {statistics.median(times):.1f} ms, worst {max(times):.1f} ms"
            )

        row("alone")
        with subprocess.Popen([probe, "redial", node.socket], user=NOBODY, stdout=subprocess.DEVNULL) as loop:
            row("beside another user's reconnect loop")
            if loop.poll() is not None:
                sys.exit("the loop ended early")
            loop.kill()


def soak(program: Path) -> None:
    total, batch = int(os.environ.get("JOBS", "100000")), 1000
    with running_node(program) as node:
        tree, pid = node.cgroups(), node.daemon.pid
        print("   jobs  a second  daemon KiB  descriptors  cgroups  state KiB")
        began = time.monotonic()
        for done in range(batch, total + 1, batch):
            node.ask(
                "jobs", {"command": ["/bin/true"], "array": f"1-{batch}", **TINY, "cpus": 1, "mem": "4G"}
            )
            until(lambda: node.unfinished() == 0)
            if done % max(total // 10, batch) != 0:
                continue
            rate = max(total // 10, batch) / (time.monotonic() - began)
            # Until the daemon has pruned its journal, and the kernel has freed what was removed.
            time.sleep(6)
            print(
                f"{done:7} {rate:9.0f} {kibibytes(pid, 'Anonymous'):11} {descriptors(pid):12}"
                f" {cgroups_below(tree):8} {kibibytes_in(node.home / 'state'):10}"
            )
            began = time.monotonic()
        if f'jobfence_jobs_ended_total{{state="COMPLETED"}} {total + 1}\n' not in node.scrape():
            sys.exit("not every job completed")


def overrun(node: Node, pause: float) -> float:
    spec = {"command": ["sleep", "60"], "gpus": "t4:1", "gpu_mem": "1G", **TINY, "cpus": 1}
    job = node.ask("jobs", spec)["id"]
    until(lambda: any(step["pid"] for step in node.ask(f"jobs/{job}")["steps"]))
    pid = node.ask(f"jobs/{job}")["steps"][0]["pid"]
    time.sleep(pause)
    handle = os.pidfd_open(pid)
    (node.home / "live/.new").write_text(f"process GPU-c {pid} 2048 compute\n")
    (node.home / "live/.new").rename(node.home / "live/overrun")
    delay = seconds_for(lambda: select.select([handle], [], []))
    os.close(handle)
    if node.await_end(job)["cause"] != "gpu_memory_limit":
        sys.exit(f"job {job} ended for another cause")
    return delay * 1e3


def vram(program: Path) -> None:
    with running_node(program, with_gpus=True) as node:
        # At different points between two readings.
        delays = [overrun(node, 1 + attempt / 150) for attempt in range(15)]
    print(f"VRAM overrun to death: median {statistics.median(delays):.0f} ms, worst {max(delays):.0f} ms")


def main() -> None:
    parts, program = chosen_parts(PARTS, __doc__), release_build()
    if "latency" in parts:
        latency(program)
    for count in [100, 1000] if "running" in parts else []:
        running(program, count)
    if "arrays" in parts:
        arrays(program)
    if "reconnects" in parts:
        reconnects(program)
    if "soak" in parts:
        soak(program)
    if "vram" in parts:
        vram(program)


if __name__ == "__main__":
    main()
