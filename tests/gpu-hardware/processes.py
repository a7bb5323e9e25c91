"""What /proc says of processes, and waiting for them."""

import contextlib
import os
import time
from pathlib import Path


def wait_until(condition, seconds, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True


def read(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def state_and_parent(pid):
    fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return (fields[0], int(fields[1])) if fields else ("X", 0)


def is_alive(pid):
    """A process whose first thread has ended shows as a zombie while the others still close its files."""
    try:
        return state_and_parent(pid)[0] not in "XZ" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except OSError:
        return False


def descendants(root):
    parents = {int(name): state_and_parent(name)[1] for name in os.listdir("/proc") if name.isdigit()}
    found = [root]
    for ancestor in found:
        found += [pid for pid, parent in parents.items() if parent == ancestor]
    return [pid for pid in found[1:] if is_alive(pid)]


def send(pid, number):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def cpu_seconds(pid):
    """From the process's CPU clock, numbered as by clock_getcpuclockid. /proc counts only whole ticks."""
    return time.clock_gettime(~pid << 3 | 2)


def sizes_mib(path):
    """The lines in kB of a file such as /proc/meminfo."""
    rows = (line.split() for line in read(path).splitlines())
    return {row[0].rstrip(":"): round(int(row[1]) / 1024, 1) for row in rows if row[2:] == ["kB"]}


def ram_mib(pid):
    sizes = sizes_mib(f"/proc/{pid}/status")
    return {name: sizes.get(name) for name in ("VmRSS", "VmHWM", "RssAnon", "RssShmem", "RssFile")}
