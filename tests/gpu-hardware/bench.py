"""What every part works with: the staged files, what the host has, and ways to start a worker."""

import dataclasses
import json
import os
import pickle
import pwd
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import processes
from findings import Lacked

# For an answer that needs no more than a CUDA context, and for one that needs PyTorch loaded.
PATIENCE, TORCH_PATIENCE = 25, 60


class Ended(Exception):
    """The worker is gone."""


class Refused(Exception):
    """The worker met an error, and lives."""


@dataclasses.dataclass
class Bench:
    stage: Path
    results: Path
    torch_python: str
    torch_device: str
    is_brief: bool
    root_pid: int
    part: str = ""
    # The parts `host` and `pytorch` fill these in. `lacks` says why one is missing.
    card: dict = None
    has_mig: bool = False
    has_cuda: bool = False
    has_kernel: bool = False
    python: str = sys.executable
    mps_control: str = None
    users: tuple = ("root", "root")
    trainers: tuple = ("root", "root")
    lacks: dict = dataclasses.field(default_factory=dict)
    # How jobs are run; see fence.py.
    fence: object = None

    def need(self, thing):
        if not getattr(self, thing):
            raise Lacked(self.lacks.get(thing, f"{thing}, which no earlier part found"))
        return getattr(self, thing)

    def need_two(self, who):
        """`who` is `users` or `trainers`."""
        if len(set(getattr(self, who))) < 2:
            raise Lacked(self.lacks.get(who) or self.lacks.get("users", "a second user"))
        return getattr(self, who)

    def save(self):
        """For the process that runs the parts."""
        (self.stage / "bench.new").write_bytes(pickle.dumps(self))
        (self.stage / "bench.new").rename(self.stage / "bench")

    @property
    def recording(self):
        return self.results / "nvml-recording.txt"

    def new_log(self, name):
        """A file that ends up in log.txt."""
        prefix = f"{time.monotonic_ns():020}-{name}-"
        return tempfile.NamedTemporaryFile("a", prefix=prefix, dir=self.stage / "logs", delete=False)

    def worker_command(self, trains):
        return [
            self.torch_python if trains and self.torch_device else self.python,
            "-B",
            str(self.stage / "worker.py"),
        ]

    def bare(self, user="root", mps=None, trains=False):
        """A worker under no fence. Without `mps` it gets an empty directory, and so joins no daemon."""
        variables = {
            "CUDA_VISIBLE_DEVICES": "0" if mps else self.need("card")["uuid"],
            "CUDA_MPS_PIPE_DIRECTORY": str(mps.directory if mps else self.stage / "no-mps"),
        }
        return Worker(self, self.worker_command(trains), env=os.environ | variables, **as_user(user))


def as_user(name):
    """Arguments for `subprocess`."""
    account = pwd.getpwnam(name)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []} if account.pw_uid else {}


def last_words(path, noise=()):
    lines = [line for line in processes.read(path).splitlines() if not any(word in line for word in noise)]
    return " | ".join(filter(None, lines[-4:]))[-600:]


class Worker:
    """Our side of worker.py."""

    def __init__(self, bench, command, **options):
        self.began, self.unread = time.monotonic(), b""
        with bench.new_log("worker") as self.log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
            self.process = subprocess.Popen(command, bufsize=0, cwd="/", **pipes, **options)

    def tell(self, deed, **arguments):
        try:
            self.process.stdin.write(json.dumps([deed, arguments]).encode() + b"\n")
        except BrokenPipeError:
            raise self.ended() from None

    def hear(self, patience=PATIENCE):
        deadline = time.monotonic() + patience
        while b"\n" not in self.unread:
            if not select.select([self.process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError(f"a worker gave no answer in {patience} s: {last_words(self.log.name)}")
            if not (more := self.process.stdout.read(65536)):
                raise self.ended()
            self.unread += more
        line, self.unread = self.unread.split(b"\n", 1)
        answer = json.loads(line)
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["value"]

    def ask(self, deed, patience=PATIENCE, **arguments):
        self.tell(deed, **arguments)
        return self.hear(patience)

    def interrupt(self):
        """Ends a deed that lasts until the next request, and gives its last answer."""
        answer = self.ask("hello")
        self.hear()
        return answer

    def condition(self):
        """`intact`, or what is wrong with it."""
        try:
            return "intact" if self.ask("check", 10) else "its memory has changed"
        except (Ended, Refused, TimeoutError) as error:
            return str(error)

    def ended(self):
        self.ends_within(2)
        return Ended(f"a worker ended, status {self.process.poll()}: {last_words(self.log.name)}")

    def ends_within(self, seconds):
        return processes.wait_until(lambda: self.process.poll() is not None, seconds, 0.002)

    def close(self):
        self.process.stdin.close()
        if not self.ends_within(5):
            self.process.kill()
            self.ends_within(2)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
