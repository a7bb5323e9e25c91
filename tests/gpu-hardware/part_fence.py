"""The first jobs: two users' shares of one card, a job with no GPU, and jobfence's own checks."""

import json
import os
import subprocess

import fence
import processes
from findings import FAIL, LACKED, PASS, Lacked, Question, asking

from bench import last_words

HOSTS_DAEMON = ("/etc/jobfence/config.toml", "/run/jobfence/api.sock")


def two_shares(bench):
    """Later parts use the first fence that passes this."""
    if bench.fence.has_daemon:
        with asking(bench, f"the inventory of {bench.fence.name}") as question:
            listing = fence.query(bench, "gpus")
            cards = [f"{card['name']}, shares at level {card['share_level']}" for card in listing["gpus"]]
            question.measure(f"{cards}; MPS {listing['mps']}", inventory=listing)
    with asking(bench, f"two shares of one card, with {bench.fence.name}") as question:
        with fence.Job(bench, bench.users[0]) as first, fence.Job(bench, bench.users[1]) as second:
            jobs = first, second
            opened = [job.ask("open") for job in jobs]
            got = [job.ask("take", mib=256) for job in jobs]
            conditions = [job.condition() for job in jobs]
            peaks = [mps_peak_mib(one["pid"]) for one in opened]
            reports = [job.finish() for job in jobs]
        clients = [one["is_mps_client"] for one in opened]
        question.judge(
            got == [256] * 2
            and conditions == ["intact"] * 2
            and len(fence.cards_of(*reports)) == 1
            and all(report["state"] == "COMPLETED" for report in reports)
            and all(
                client in (None, report["allocation"]["mps"]) for client, report in zip(clients, reports)
            ),
            f"uids {[one['uid'] for one in opened]} were {conditions}, "
            f"and {list(map(fence.ending, reports))}; "
            f"MPS clients {clients}; peak RAM of their MPS cgroups {peaks} MiB; {reports[0]['enforcement']}",
            mps_clients=clients,
            uids=[one["uid"] for one in opened],
        )


def mps_peak_mib(pid):
    """None without the memory controller."""
    path = processes.read(f"/proc/{pid}/cgroup").rpartition("0::")[2].strip()
    above, found, below = path.rpartition("/job_")
    peak = found and processes.read(f"/sys/fs/cgroup{above}/job_{below.split('/')[0]}/mps/memory.peak")
    return int(peak) >> 20 if peak else None


def verify(bench):
    with asking(bench, "what cuInit says in a job with no GPU") as question:
        variables = ["-u", "CUDA_VISIBLE_DEVICES", f"CUDA_MPS_PIPE_DIRECTORY={bench.stage}/no-mps"]
        with fence.Job(bench, gpu=None, env_arguments=variables) as job:
            seen, level = job.ask("count_devices"), job.finish()["enforcement"]["devices"]
        if level != "kernel":
            raise Lacked(f"a device filter; without one the job saw {seen}")
        question.judge(seen["count"] == 0, f"CUDA error {seen['code']}, and {seen['count']} cards", **seen)
    with asking(bench, "jobfence verify --gpu"):
        if not bench.fence.has_daemon and any(map(os.path.exists, HOSTS_DAEMON)):
            raise Lacked("a daemon of its own; the checks would go to the host's")
        with bench.new_log("verify") as log:
            command = fence.command(bench, "verify", "--gpu", "--json")
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, check=False)
        if not done.stdout:
            raise RuntimeError(f"exit {done.returncode}: {last_words(log.name)}")
        for drill in json.loads(done.stdout)["drills"]:
            result = {"pass": PASS, "fail": FAIL, "not_tried": LACKED}[drill["result"]]
            Question(bench, drill["drill"]).answer(result, drill["evidence"])
