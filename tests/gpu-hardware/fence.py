"""Running jobs under jobfence: through a daemon of our own, or without one."""

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import processes
from findings import Lacked

from bench import Worker, last_words

SHARE_MIB = 4096


@dataclasses.dataclass
class Fence:
    name: str
    has_daemon: bool = True
    allows_mps: bool = True


def candidates(bench):
    """From the best to the least."""
    without_mps = [Fence("a daemon with gpu.mps = false", allows_mps=False)] if bench.mps_control else []
    return [Fence("a daemon"), *without_mps, Fence("no daemon", has_daemon=False)]


def command(bench, *arguments):
    socket = ["--socket", str(bench.stage / "api.sock")] if bench.need("fence").has_daemon else []
    return [str(bench.stage / "jobfence"), *socket, *arguments]


def query(bench, *arguments, patience=5):
    done = subprocess.run(
        command(bench, "--json", *arguments), capture_output=True, timeout=patience, check=False
    )
    return None if done.returncode else json.loads(done.stdout)


def write_config(bench, allows_mps=True):
    path = bench.stage / "config.toml"
    path.write_text(f"""
socket = "{bench.stage}/api.sock"
state_dir = "{bench.stage}/state"
minimum_level = "watched"
isolation.disk_directory = "{bench.stage}/scratch"
metrics.listen = "off"
gpu.mps = {json.dumps(allows_mps)}
""")
    return str(path)


@contextlib.contextmanager
def standing(bench, patience):
    """Each part gets a fresh daemon, so that a card withdrawn in one is not lost to the next."""
    if not bench.need("fence").has_daemon:
        yield
        return
    if bench.has_mig:
        raise Lacked("a node with no card in MIG mode: a daemon would make slices there")
    shutil.rmtree(bench.stage / "state", ignore_errors=True)
    arguments = [bench.stage / "jobfence", "daemon", "--config", write_config(bench, bench.fence.allows_mps)]
    with bench.new_log("daemon") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        daemon = subprocess.Popen(arguments, cwd="/", start_new_session=True, **streams)
    try:
        await_card(bench, daemon, log.name, patience)
        yield
    finally:
        stop(bench, daemon)


def await_card(bench, daemon, log, patience):
    listing = {}

    def has_settled():
        if daemon.poll() is not None:
            raise Lacked(f"a daemon that starts: {last_words(log)}")
        with contextlib.suppress(subprocess.TimeoutExpired):
            listing.update(query(bench, "gpus", patience=min(patience, 5)) or {})
            node = query(bench, "node", patience=min(patience, 5))
            # Without the device filter it will never offer one.
            if node and listing.get("problem") and node["enforcement"]["devices"] != "kernel":
                return True
        return is_offered()

    def is_offered():
        return any(card["state"] == "free" for card in listing.get("gpus", []))

    processes.wait_until(has_settled, patience, 0.1)
    if not is_offered():
        reasons = [listing.get("problem"), *(card["reason"] for card in listing.get("gpus", []))]
        reason = "; ".join(filter(None, reasons)) or "NVML gave it no answer in time"
        raise Lacked(f"a daemon that offers a card: {reason}")


def stop(bench, daemon):
    """A daemon removes its cgroup only if it stops with no job."""

    def has_no_job():
        return daemon.poll() is not None or not (query(bench, "node", patience=1) or {}).get("running_jobs")

    with contextlib.suppress(subprocess.TimeoutExpired):
        processes.wait_until(has_no_job, 3, 0.1)
    daemon.terminate()
    if not processes.wait_until(lambda: daemon.poll() is not None, 3):
        daemon.kill()


def resources(is_alone):
    """Three such jobs fit on the host. One that is alone gets cores, since a quota would slow it."""
    cpus = len(os.sched_getaffinity(0))
    mib = int(min(8192, processes.sizes_mib("/proc/meminfo")["MemTotal"] / 6))
    cpu = f"--cpus-per-task={min(2, cpus)}" if is_alone or cpus >= 8 else f"--cpus={cpus * 10 // 3 / 10}"
    return [f"--mem={mib}M", cpu]


class Job(Worker):
    """A worker in a job. `env_arguments` change its variables after jobfence has set its own."""

    def __init__(
        self,
        bench,
        user="root",
        gpu=f"--gpu-mem={SHARE_MIB}M",
        env_arguments=(),
        trains=False,
        is_alone=False,
    ):
        self.report_path = Path(tempfile.mkdtemp(dir=bench.stage)) / "report.json"
        options = [
            *resources(is_alone),
            f"--user={user}",
            "--time=8",
            "--kill-wait=1",
            f"--report={self.report_path}",
        ]
        options += filter(None, [gpu, None if bench.need("fence").has_daemon else "--standalone"])
        program = ["env", *env_arguments, *bench.worker_command(trains)]
        arguments = command(bench, "run", "--name=worker", *options, "--", *program)
        super().__init__(bench, arguments)
        self.bench = bench

    def finish(self):
        """Lets the worker exit, if it has not, and gives the job's report."""
        self.process.stdin.close()
        if not self.ends_within(15):
            raise TimeoutError("a job did not end")
        if not (text := processes.read(self.report_path)):
            raise self.ended()
        with self.bench.new_log("report") as log:
            print(json.dumps(json.loads(text)), file=log)
        return json.loads(text)

    def seconds_to_end(self, since, patience=10):
        return round(time.monotonic() - since, 3) if self.ends_within(patience) else None


def ending(report):
    return f"{report['state']} ({'; '.join([report['reason'], *report['notes']])})"


def cards_of(*reports):
    return {card["uuid"] for report in reports for card in report["allocation"]["gpus"]}
