"""What the native benchmarks share: the program under test, clocks, and readings of /proc."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent


def chosen_parts(parts: list[str], usage: str | None) -> list[str]:
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(usage)
    return sys.argv[1:] or parts


def release_build() -> Path:
    if "PROGRAM" not in os.environ:
        subprocess.run(["cargo", "build", "--locked", "--release", "--quiet"], cwd=REPOSITORY, check=True)
    built = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release/jobfence"
    return Path(os.environ.get("PROGRAM", built)).resolve()


def until(holds: Callable[[], object], pause: float = 0.1) -> None:
    deadline = time.monotonic() + 1800
    while not holds():
        if time.monotonic() > deadline:
            sys.exit("gave up waiting")
        time.sleep(pause)


def seconds_for(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def kibibytes(pid: int, key: str) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def cgroups_below(tree: Path) -> int:
    """Dying ones included."""
    return sum(int(count) for count in (tree / "cgroup.stat").read_text().split()[1:4:2])


def kibibytes_in(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*")) // 1024
