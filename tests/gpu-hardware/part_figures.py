"""What the fence costs, beside the same work under no fence. Nothing here is judged."""

import contextlib
import functools
import statistics
import time

import nvml
import processes
from fence import SHARE_MIB, Job, ending
from findings import Lacked, asking
from part_work import load_models, model_name

from bench import Bench, Ended

WAYS = {
    "no fence": Bench.bare,
    "a whole card": functools.partial(Job, gpu="--gpus=1", is_alone=True),
    "a share": functools.partial(Job, is_alone=True),
}


def repeated(bench, action):
    return [action() for _ in range(1 if bench.is_brief else 3)]


def spread(seconds):
    return f"median {statistics.median(seconds):.3f} s of {seconds}"


def measure(bench):
    for way, start in WAYS.items():
        with asking(bench, f"time to the first kernel, with {way}") as question:
            seconds = repeated(bench, lambda start=start: first_kernel(start(bench)))
            stand_in = "" if bench.has_kernel else "; a fill of memory stood in for the kernel"
            question.measure(spread(seconds) + stand_in, seconds=seconds)
    with asking(bench, "overrun to kill, with no fence") as question:
        kills(
            question, repeated(bench, lambda: kill_by_hand(bench)), "nothing stops it; from SIGKILL by hand"
        )
    with asking(bench, "overrun to kill, with a share") as question:
        kills(question, repeated(bench, lambda: overrun(bench)), "from the request that passes the limit")
    for way, start in WAYS.items():
        with (
            asking(bench, f"training steps a second, with {way}") as question,
            start(bench, trains=True) as worker,
        ):
            training(bench, question, worker, way)


def first_kernel(worker):
    with worker:
        worker.ask("open")
        return round(time.monotonic() - worker.began, 3)


def kills(question, runs, since):
    dead, freed = (list(seconds) for seconds in zip(*runs))
    evidence = f"{since}, the process is gone in {spread(dead)}, and off NVML's lists in {spread(freed)}"
    question.measure(evidence, seconds=dead, seconds_to_free=freed)


def time_death(card, pid, began):
    times = []
    for has_happened in (lambda: not processes.is_alive(pid), lambda: card.held_mib(pid) is None):
        if not processes.wait_until(has_happened, 10, 0.002):
            raise TimeoutError(f"pid {pid} or its memory was still there after 10 s")
        times.append(round(time.monotonic() - began, 3))
    return times


def kill_by_hand(bench):
    card = nvml.open_card(bench.card["uuid"])
    with bench.bare() as worker:
        pid = worker.ask("open")["pid"]
        worker.ask("take", mib=SHARE_MIB, pieces=[SHARE_MIB])
        began = time.monotonic()
        worker.process.kill()
        return time_death(card, pid, began)


def overrun(bench):
    """Outside MPS, which would refuse the allocation and leave the watchdog nothing to do."""
    card = nvml.open_card(bench.card["uuid"])
    with Job(bench, env_arguments=[f"CUDA_MPS_PIPE_DIRECTORY={bench.stage}/no-mps"]) as job:
        pid = job.ask("open")["pid"]
        began = time.monotonic()
        with contextlib.suppress(Ended):
            if job.ask("take", mib=SHARE_MIB, pieces=[SHARE_MIB]) == 0:
                raise Lacked("an allocation that gets past the limit: the driver refuses it")
        times = time_death(card, pid, began)
        if (report := job.finish())["cause"] != "gpu_memory_limit":
            raise RuntimeError(f"it was {ending(report)}")
        return times


def own_processes(bench):
    """jobfence's processes by role, which is their first argument, and MPS's by name."""
    roles = {}
    for pid in processes.descendants(bench.root_pid):
        arguments = processes.read(f"/proc/{pid}/cmdline").split("\0")
        for role in ("watch-gpus", "supervise", "daemon", "nvidia-cuda-mps"):
            if any(argument.rpartition("/")[2].startswith(role) for argument in arguments[:2]):
                roles.setdefault(role, []).append(pid)
    return roles


def cpu_by_pid(roles):
    seconds = {}
    for pid in (pid for pids in roles.values() for pid in pids):
        with contextlib.suppress(OSError):
            seconds[pid] = processes.cpu_seconds(pid)
    return seconds


def training(bench, question, worker, way):
    load_models(bench, [worker])
    first_round = round(time.monotonic() - worker.began, 2)
    worker.ask("train")
    roles = own_processes(bench)
    began, before = time.monotonic(), cpu_by_pid(roles)
    time.sleep(0.5 if bench.is_brief else 4)
    after, window = cpu_by_pid(roles), time.monotonic() - began
    ram = {
        role: round(sum(processes.ram_mib(pid)["VmRSS"] or 0 for pid in pids)) for role, pids in roles.items()
    }
    rate = worker.interrupt()["steps_per_second"]
    question.measure(
        f"{rate} with {model_name(bench)}; the first round ended after {first_round} s", rate=rate
    )
    with asking(bench, f"a watcher's CPU, with {way}") as cpu_question:
        used = {pid: after[pid] - before[pid] for pid in after.keys() & before.keys()}
        percent = {
            role: round(sum(used.get(pid, 0) for pid in pids) / window * 100, 2)
            for role, pids in roles.items()
        }
        cpu_question.measure(
            f"per cent of one CPU {percent}; resident MiB {ram}", percent=percent, ram_mib=ram
        )
