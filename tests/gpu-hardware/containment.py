"""Runs a part in a process of its own, which is killed at its deadline.

The caller never loads NVML or CUDA, and waits for nothing without a limit, so no hung driver can hold it.
"""

import contextlib
import ctypes
import os
import pickle
import signal
import traceback
from pathlib import Path

import processes

SET_CHILD_SUBREAPER = 36


def adopt_orphans():
    """So that whatever a part starts stays among our descendants."""
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def carry_out(bench, function, seconds):
    """Says what went wrong, if anything did. What the part has put on the bench is kept either way."""
    saved = bench.stage / "bench"
    saved.unlink(missing_ok=True)
    with bench.new_log("part") as log:
        if (pid := os.fork()) == 0:
            be_part(bench, function, log)
    try:
        has_ended = processes.wait_until(lambda: not processes.is_alive(pid), seconds)
    finally:
        doomed = processes.descendants(pid)
        for number in (signal.SIGTERM, signal.SIGKILL):
            processes.send(-pid, number)
            processes.wait_until(lambda: not processes.is_alive(pid), 0.5)
        remove_bare_cgroups(doomed)
    with contextlib.suppress(FileNotFoundError):
        vars(bench).update(vars(pickle.loads(saved.read_bytes())))
    asked = [line[2:] for line in processes.read(log.name).splitlines() if line.startswith("? ")]
    during = f", at: {asked[-1]}" if asked else ""
    if not has_ended:
        return f"it was cut short after {seconds:.0f} s{during}"
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return f"it ended with status {status}{during}" if status else None


def remove_bare_cgroups(pids):
    """A `jobfence run` that is killed while it waits for NVML leaves the empty cgroup that it has made."""
    for top in map(Path, ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")):
        for cgroup in (cgroup for pid in pids for cgroup in top.glob(f"jobfence-run-{pid}-*")):
            with contextlib.suppress(OSError):
                cgroup.rmdir()


def be_part(bench, function, log):
    status = 1
    try:
        os.setsid()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        # A process that cannot be killed must not keep the caller's pipes open.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        function(bench)
        status = 0
    except Exception:  # noqa: BLE001
        traceback.print_exc()
    finally:
        os._exit(status)


def sweep():
    """Kills what is left once supervisors have had time to clear up. Gives the pids that outlive SIGKILL."""

    def survivors():
        return processes.descendants(os.getpid())

    if not processes.wait_until(lambda: not survivors(), 3, 0.05):
        for pid in survivors():
            processes.send(pid, signal.SIGKILL)
        processes.wait_until(lambda: not survivors(), 1, 0.05)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    return survivors()
