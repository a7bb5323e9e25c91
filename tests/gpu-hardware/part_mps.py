"""MPS with no jobfence around it, so that what is seen is NVIDIA's alone."""

import contextlib
import subprocess
import time

import nvml
import processes
import recorder
from findings import FAIL, asking
from mps import Mps, NoServer

LIMIT_MIB = 2048
CLIENTS = 4


def join(bench, stack, mps, user="root"):
    """A worker that has become a client. One that cannot reach the daemon would run on without a word."""
    worker = stack.enter_context(bench.bare(user, mps))
    opened, clients = worker.ask("open"), mps.tell(f"get_client_list {mps.server}") or ""
    worker.pid = opened["pid"]
    if not opened["is_mps_client"] and str(worker.pid) not in clients.split():
        raise RuntimeError(f"pid {worker.pid} is not among the server's clients, {clients!r}")
    return worker


def two_users(bench):
    with (
        asking(bench, "two users' MPS servers serve one card at once") as question,
        contextlib.ExitStack() as stack,
    ):
        bench.need("mps_control")
        users, servers, workers = bench.need_two("users"), [], []
        for user in users:
            try:
                servers.append(stack.enter_context(Mps(bench, user, LIMIT_MIB)))
            except NoServer as lack:
                if not servers:
                    raise
                return question.answer(FAIL, f"{users[0]} has a server and a client, and {user} lacks {lack}")
            workers.append(join(bench, stack, servers[-1], user))
            workers[-1].ask("take", mib=256)
            workers[-1].ask("keep_busy")
        card = nvml.open_card(bench.card["uuid"])
        lists, used = card.lists(), card.memory_mib()["used"]
        recorder.record(bench.recording, "two-mps-servers")
        for worker in workers:
            worker.interrupt()
        conditions, states = [worker.condition() for worker in workers], [mps.status() for mps in servers]
        question.judge(
            conditions == ["intact"] * 2 and states == ["ACTIVE"] * 2,
            f"{users} ran kernels at the same time; clients {conditions}, servers {states}; "
            f"NVML listed {lists}, and {used} MiB in use; "
            f"before they had clients, the servers were {[mps.first_status for mps in servers]}",
        )


def probe(bench):
    for title, ask in (
        ("which of NVML's lists show MPS clients", lists_of_clients),
        ("what NVML counts against what MPS counts", counts),
        ("the MPS server's own RAM", server_ram),
        ("how long terminate_client takes during a long kernel", terminate),
    ):
        with asking(bench, title) as question, contextlib.ExitStack() as stack:
            bench.need("has_cuda")
            available = processes.sizes_mib("/proc/meminfo")["MemAvailable"]
            mps = stack.enter_context(Mps(bench, limit_mib=LIMIT_MIB))
            mps.host_mib = round(available - processes.sizes_mib("/proc/meminfo")["MemAvailable"])
            ask(bench, question, stack, mps)


def lists_of_clients(bench, question, stack, mps):
    card, worker = nvml.open_card(bench.card["uuid"]), join(bench, stack, mps)
    got = worker.ask("take", mib=512)
    worker.ask("keep_busy")
    time.sleep(0.1 if bench.is_brief else 1.2)
    lists, held, busy = card.lists(), card.held_mib(worker.pid), card.busy_percent()
    recorder.record(bench.recording, "mps-client")
    client, server = ([name for name in lists if pid in lists[name]] for pid in (worker.pid, mps.server))
    question.judge(
        held is not None and held >= got,
        f"client {worker.pid}, with {got} MiB, is on {client}; server {mps.server} is on {server}; "
        f"MiB by pid {lists}; utilisation by pid {busy}",
        client_lists=client,
        server_lists=server,
        replies={
            line: mps.tell(line) for line in ("ps", "get_device_client_list", f"get_client_list {mps.server}")
        },
    )


def counts(bench, question, stack, mps):
    card = nvml.open_card(bench.card["uuid"])
    figures = {"limit_mib": LIMIT_MIB, "server_alone_mib": card.held_mib(mps.server)}
    worker = join(bench, stack, mps)
    figures |= {"context_mib": card.held_mib(worker.pid), "cuda_says": worker.ask("memory")}
    figures["allocated_mib"] = worker.ask("take", mib=2 * LIMIT_MIB)
    held = card.held_mib(worker.pid)
    figures |= {
        "client_mib": held,
        "server_mib": card.held_mib(mps.server),
        "card_mib": card.memory_mib()["used"],
    }
    figures["over_limit_mib"] = over = held and held - LIMIT_MIB
    was_refused = figures["allocated_mib"] < 2 * LIMIT_MIB
    question.judge(
        was_refused and held is not None,
        f"filled until refused ({was_refused}), NVML counts {over} MiB over the limit: {figures}",
        **figures,
    )


def server_ram(bench, question, stack, mps):
    by_clients = {0: processes.ram_mib(mps.server)}
    for count in range(1, CLIENTS + 1):
        join(bench, stack, mps)
        by_clients[count] = processes.ram_mib(mps.server)
    daemon = processes.ram_mib(mps.daemon.pid)
    question.measure(
        f"in MiB, alone {by_clients[0]}; with {CLIENTS} clients {by_clients[CLIENTS]}; "
        f"the control daemon has {daemon['VmRSS']}; "
        f"starting both took {mps.host_mib} from the host's available memory",
        by_clients=by_clients,
        daemon=daemon,
    )


def terminate(bench, question, stack, mps):
    bench.need("has_kernel")
    sibling, doomed = join(bench, stack, mps), join(bench, stack, mps)
    kernel_seconds, began = 1 if bench.is_brief else 5, time.monotonic()
    doomed.ask("long_kernel", seconds=kernel_seconds)
    try:
        reply = mps.tell(f"terminate_client {mps.server} {doomed.pid}", kernel_seconds + 3)
    except subprocess.TimeoutExpired:
        reply = "no reply"
    seconds = round(time.monotonic() - began, 3)
    doomed.process.kill()
    question.measure(
        f"{reply!r} after {seconds} s of a kernel of {kernel_seconds} s; after SIGKILL, "
        f"another client was {sibling.condition()}, and the server {mps.status()}",
        seconds=seconds,
    )
