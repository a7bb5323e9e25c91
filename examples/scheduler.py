#!/usr/bin/env python3
"""An outside scheduler for one jobfence node. It picks each task's cores and GPUs by itself.

It keeps nothing on disk: started again under the same --run, it finds its jobs by their keys.
See docs/executor.md.
"""

import argparse
import http.client
import json
import os
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ANSWER_SECONDS = 60.0
RETRY_SECONDS = 1.0
# Other users' jobs free resources too, and their events do not reach us.
LOOK_AGAIN_SECONDS = 3.0
UNFINISHED = {"PENDING", "RUNNING", "SUSPENDED", "COMPLETING"}


class ApiError(Exception):
    def __init__(self, response: http.client.HTTPResponse) -> None:
        error = json.load(response)["error"]
        super().__init__(error["message"])
        self.code: str = error["code"]


class UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str, timeout: float) -> None:
        super().__init__("jobfence", timeout=timeout)
        self.path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(self.timeout)
        self.sock.connect(self.path)


@dataclass
class Node:
    connect: Callable[[float], http.client.HTTPConnection]
    # Whose job it is if its spec names nobody. A TLS client that may do that sees one user's only.
    default_user: str | None = None

    def call(self, path: str, body: Json | None = None) -> Json:
        """Sends the very same request until it is answered. Its key makes that safe for a job."""
        method, text = ("GET", None) if body is None else ("POST", json.dumps(body))
        while True:
            try:
                with closing(self.connect(ANSWER_SECONDS)) as connection:
                    connection.request(method, path, text)
                    response = connection.getresponse()
                    if response.status >= 400:
                        raise ApiError(response)
                    answer: Json = json.load(response)
                    return answer
            except (ApiError, OSError, http.client.HTTPException) as error:
                pause_or_raise(error)

    def jobs(self) -> Iterator[Json]:
        page = self.call("/v1/jobs?all=true")
        yield from page["jobs"]
        while page["next"] is not None:
            page = self.call(f"/v1/jobs?all=true&after={page['next']}")
            yield from page["jobs"]

    def events(self, cursor: int, seconds: float) -> Iterator[Json]:
        """Ends after about that long, or with the connection. The cursor makes up for either."""
        deadline = time.monotonic() + seconds
        try:
            with closing(self.connect(seconds)) as connection:
                connection.request("GET", f"/v1/events?after={cursor}")
                response = connection.getresponse()
                if response.status >= 400:
                    raise ApiError(response)
                # A daemon that dies may leave half a line.
                while time.monotonic() < deadline and (line := response.readline()).endswith(b"\n"):
                    if line.startswith(b"data:"):
                        yield json.loads(line.removeprefix(b"data:"))
        except TimeoutError:
            return
        except (ApiError, OSError, http.client.HTTPException) as error:
            pause_or_raise(error)


def pause_or_raise(error: Exception) -> None:
    """Waits out a daemon that is down or busy. A refused request or certificate would stay refused."""
    if isinstance(error, ApiError) and error.code not in ("rate_limited", "unavailable"):
        raise error
    if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        raise error
    print(f"no answer from the node ({error}); trying again", file=sys.stderr)
    time.sleep(RETRY_SECONDS)


@dataclass
class Task:
    key: str
    spec: Json
    cores: int = 1
    gpus: int = 0
    job: int | None = None
    ending: str | None = None

    def learn(self, job: Json) -> None:
        """Takes a job's summary. A refused job never ran, so the task is still to be placed."""
        if job["cause"] == "refused":
            self.job = None
        else:
            self.job = job["id"]
            self.ending = None if job["state"] in UNFINISHED else job["state"]

    def give_up(self, why: object) -> None:
        self.ending = "REJECTED"
        say(f"{self.key} cannot run: {why}")


class Scheduler:
    def __init__(self, node: Node, tasks: list[Task]) -> None:
        self.node = node
        self.tasks = {task.key: task for task in tasks}
        self.cursor = self.catch_up()

    def run(self) -> None:
        while not all(task.ending for task in self.tasks.values()):
            for task in self.tasks.values():
                if task.job is None and task.ending is None:
                    self.place(task)
            try:
                self.follow()
            except ApiError as error:
                if error.code != "cursor_gone":
                    raise
                self.cursor = self.catch_up()

    def catch_up(self) -> int:
        """The cursor comes first, so that whatever the list misses is in the events after it."""
        cursor: int = self.node.call("/v1/node")["cursor"]
        listed = set()
        for job in self.node.jobs():
            listed.add(job["id"])
            if task := self.task_of(job):
                task.learn(job)
        for task in self.tasks.values():
            if task.job is not None and task.job not in listed:
                task.ending = task.ending or "FORGOTTEN"
        return cursor

    def task_of(self, job: Json) -> Task | None:
        """Keys are per user, so another's job may have one of ours."""
        if task := self.tasks.get(job["queue"]["key"]):
            user = task.spec.get("user", self.node.default_user)
            return task if user in (None, job["user"], str(job["uid"])) else None
        return None

    def place(self, task: Task) -> None:
        status = self.node.call("/v1/node")
        cores = [core for numa_node in status["numa_nodes"] for core in numa_node["cores"]]
        cards = [gpu for gpu in self.node.call("/v1/gpus")["gpus"] if gpu["mig_profiles"] is None]
        if task.cores > len(cores) or task.gpus > len(cards):
            task.give_up(f"the node has {len(cores)} cores and {len(cards)} whole GPUs")
            return
        free_cpus = cpu_set(status["free_cpus"])
        free_cores = [core for core in cores if cpu_set(core) <= free_cpus]
        free_cards = [gpu["uuid"] for gpu in cards if gpu["state"] == "free"]
        if task.cores <= len(free_cores) and task.gpus <= len(free_cards):
            self.start(task, ",".join(free_cores[: task.cores]), free_cards[: task.gpus])

    def start(self, task: Task, cpu_list: str, gpu_list: list[str]) -> None:
        spec = task.spec | {"key": task.key, "cpu_list": cpu_list, "gpu_list": gpu_list, "now": True}
        try:
            task.job = self.node.call("/v1/jobs", spec)["id"]
            say(f"{task.key} is job {task.job}, on CPUs {cpu_list} and GPUs [{','.join(gpu_list)}]")
        except ApiError as error:
            # The inventory is only a moment's view. The node has the last word, and frees the key.
            if error.code in ("conflict", "over_quota"):
                say(f"{task.key} is refused for now: {error}")
            else:
                task.give_up(error)

    def follow(self) -> None:
        """Returns when it is worth placing tasks again."""
        for event in self.node.events(self.cursor, LOOK_AGAIN_SECONDS):
            self.cursor = event["cursor"]
            if event["type"] != "job" or not (task := self.task_of(job := event["job"])) or task.ending:
                continue
            # A job that runs under our key is ours, even if we died before we heard its id.
            if job["id"] == task.job or job["state"] == "RUNNING":
                say(f"event {self.cursor}: {task.key} is {job['state']}")
                task.learn(job)
                if task.ending:
                    return


def cpu_set(text: str) -> set[int]:
    """Reads a list such as 0-3,8."""
    spans = (part.split("-") for part in text.split(",") if part)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def say(line: str) -> None:
    print(line, flush=True)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, help='JSON: {NAME: {"cores": 1, "gpus": 0, "spec": {...}}}')
    parser.add_argument("--run", required=True, help="a name for this run, which starts each key")
    parser.add_argument("--socket", default=os.environ.get("JOBFENCE_SOCKET", "/run/jobfence/api.sock"))
    parser.add_argument("--tls", metavar="HOST:PORT", help="in place of the socket; needs the next three")
    parser.add_argument("--node-certificate")
    parser.add_argument("--certificate")
    parser.add_argument("--key")
    options = parser.parse_args()
    if options.tls and not (options.node_certificate and options.certificate and options.key):
        parser.error("--tls needs --node-certificate, --certificate and --key")
    return options


def reach(options: argparse.Namespace) -> Node:
    if not options.tls:
        return Node(lambda timeout: UnixConnection(options.socket, timeout), str(os.getuid()))
    context = ssl.create_default_context(cafile=options.node_certificate)
    context.load_cert_chain(options.certificate, options.key)
    return Node(lambda timeout: http.client.HTTPSConnection(options.tls, timeout=timeout, context=context))


def read_tasks(path: Path, run: str) -> list[Task]:
    try:
        return [Task(f"{run}/{name}", **task) for name, task in json.loads(path.read_bytes()).items()]
    except (AttributeError, TypeError, ValueError) as error:
        sys.exit(f"scheduler: {path}: {error}; --help shows the format")


def main() -> int:
    options = read_options()
    try:
        tasks = read_tasks(options.tasks, options.run)
        Scheduler(reach(options), tasks).run()
    except (ApiError, OSError) as error:
        sys.exit(f"scheduler: {error}")
    say(", ".join(f"{task.key} {task.ending}" for task in tasks))
    return 0 if all(task.ending == "COMPLETED" for task in tasks) else 1


if __name__ == "__main__":
    sys.exit(main())
