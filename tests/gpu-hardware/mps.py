"""An MPS control daemon of our own, in a private directory, with no jobfence around it."""

import os
import re
import shutil
import signal
import subprocess
import tempfile

import processes
from findings import Lacked

from bench import as_user, last_words


class NoServer(Lacked):
    pass


class Mps:
    def __init__(self, bench, user="root", limit_mib=None):
        self.control, self.user, self.limit_mib = bench.need("mps_control"), as_user(user), limit_mib
        uuid, self.server, self.first_status = bench.need("card")["uuid"], None, None
        self.directory = tempfile.mkdtemp(prefix="mps.", dir=bench.stage)
        shutil.chown(self.directory, user)
        places = dict.fromkeys(("CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"), self.directory)
        self.options = {"env": os.environ | places | {"CUDA_VISIBLE_DEVICES": uuid}, "cwd": "/"} | self.user
        with bench.new_log("mps") as self.log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log}
            self.daemon = subprocess.Popen([self.control, "-f"], **streams, **self.options)

    def tell(self, command, patience=10):
        """The reply, or None if no daemon listens."""
        streams = {"input": command + "\n", "capture_output": True, "text": True}
        done = subprocess.run([self.control], timeout=patience, check=False, **streams, **self.options)
        return None if done.returncode else done.stdout.strip()

    def has_failed(self):
        log = processes.read(self.log.name)
        return self.daemon.poll() is not None or re.search(
            "Failed to start server|exited with status [^0]", log
        )

    def find_server(self):
        servers = (self.tell("get_server_list") or "").split()
        self.server = int(servers[0]) if servers and servers[0].isdigit() else None
        return self.server

    def is_active(self):
        return self.find_server() and self.status() == "ACTIVE"

    def status(self):
        return self.tell(f"get_server_status {self.server}")

    def start_server(self):
        processes.wait_until(lambda: self.has_failed() or self.tell("get_server_list") is not None, 5)
        if self.limit_mib:
            self.tell(f"set_default_device_pinned_mem_limit 0 {self.limit_mib}M")
        self.tell(f"start_server -uid {self.user.get('user', 0)}")
        processes.wait_until(lambda: self.has_failed() or self.is_active(), 6, 0.05)
        # One that lives is used whatever it says, since it may become active only with its first client.
        if not (self.find_server() and processes.is_alive(self.server)):
            said = last_words(self.log.name, noise=("NEW UI", "UI closed", "Cmd:"))
            raise NoServer(f"an MPS server that starts: {said or 'it logged nothing'}")
        self.first_status = self.status()

    def __enter__(self):
        try:
            self.start_server()
        except Exception:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.tell("quit", 3)
            self.daemon.wait(3)
        except subprocess.TimeoutExpired:
            for pid in [*processes.descendants(self.daemon.pid), self.daemon.pid]:
                processes.send(pid, signal.SIGKILL)
