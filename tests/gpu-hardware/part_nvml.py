"""NVML with no jobfence and no MPS: its raw answers, what it counts, and how long it takes."""

import json
import statistics
import subprocess
import sys
import time

import nvml
import recorder
from findings import Lacked, asking

WATCHERS = 8
LOOKUPS = {"uuid": "nvmlDeviceGetHandleByUUID", "bus_id": "nvmlDeviceGetHandleByPciBusId_v2"}


def record(bench):
    recorded = None
    with asking(bench, "NVML's answers on an idle node") as question:
        if not bench.has_mig:
            bench.need("card")
        recorded = recorder.record(bench.recording, "idle")
        working = {function for function, code in recorded.codes if code == nvml.SUCCESS}
        failing = {function: code for function, code in recorded.codes if function not in working}
        question.measure(f"{len(recorded.codes)} calls; these never succeeded: {failing}", failing=failing)
    with asking(bench, "whether used memory includes the driver's reserve") as question:
        memory = nvml.open_card(bench.need("card")["uuid"]).memory_mib()
        apart = abs(memory["total"] - memory["reserved"] - memory["free"] - memory["used"]) < 1
        question.measure(f"it {'does not' if apart else 'does'}; in MiB, {memory}", **memory)
    with asking(bench, "what NVML counts for a plain process") as question:
        plain_process(bench, question)
    with asking(bench, "the order of compute profiles that are equally large") as question:
        if not (recorded and recorded.compute_profiles):
            raise Lacked("a MIG instance; making one changes the card")
        question.measure(f"by instance: {recorded.compute_profiles}", profiles=recorded.compute_profiles)
    with asking(bench, "whether a watcher keeps another job's slice from being destroyed") as question:
        raise Lacked("leave to destroy a MIG instance: this run changes no card")
    with asking(bench, "whether NVML lists managed memory") as question:
        raise Lacked("leave to allocate managed memory, which can hang a card: this run allocates none")


def plain_process(bench, question):
    bench.need("has_cuda")
    card = nvml.open_card(bench.card["uuid"])
    with bench.bare() as worker:
        pid = worker.ask("open")["pid"]
        context = card.held_mib(pid)
        got = worker.ask("take", mib=1024)
        lists, held, used = card.lists(), card.held_mib(pid), card.memory_mib()["used"]
        worker.ask("keep_busy")
        time.sleep(0.1 if bench.is_brief else 1.2)
        recorder.record(bench.recording, "plain-process")
    # The watchdog is blind without a figure under the pid that we know.
    question.judge(
        held is not None and held >= got,
        f"pid {pid} had {context} MiB with a context, and {held} MiB with {got} MiB more; "
        f"the card had {used} MiB in use; the lists were {lists}",
        context_mib=context,
        held_mib=held,
        without_figure=[pid for entries in lists.values() for pid, mib in entries.items() if mib is None],
    )


def milliseconds(action):
    began = time.perf_counter()
    action()
    return round((time.perf_counter() - began) * 1000, 3)


def time_as_a_watcher(described, lookup, readings):
    """In a process of its own, since only the first start and the first lookup are slow."""
    library, found = nvml.Nvml(), []
    figures = {
        "init": milliseconds(lambda: library.call("nvmlInit_v2")),
        "lookup": milliseconds(
            lambda: found.append(library.card(LOOKUPS[lookup], described[lookup].encode()))
        ),
    }
    card = found[0]
    for name, action in (("lists", card.lists), ("memory", card.memory_mib), ("samples", card.busy_percent)):
        times = [milliseconds(action) for _ in range(readings)]
        figures |= {name: round(statistics.median(times), 3), f"slowest {name}": max(times)}
    return figures


def watchers(bench, lookup, count):
    """The worst of each figure over this many processes at once."""
    command = [
        sys.executable,
        "-B",
        __file__,
        json.dumps([bench.need("card"), lookup, 3 if bench.is_brief else 30]),
    ]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    answers = [json.loads(process.communicate(timeout=20)[0]) for process in started]
    return {name: max(answer[name] for answer in answers) for name in answers[0]}


def time_readings(bench):
    with asking(bench, "how long a reading takes on an idle card") as question:
        figures = {lookup: watchers(bench, lookup, 1) for lookup in LOOKUPS}
        question.measure(f"in ms, by how the card is looked up: {figures}", **figures)
    with asking(
        bench, f"how long a reading takes on a busy card, in {WATCHERS} processes at once"
    ) as question:
        bench.need("has_cuda")
        with bench.bare() as worker:
            worker.ask("keep_busy")
            figures = {lookup: watchers(bench, lookup, WATCHERS) for lookup in LOOKUPS}
        question.measure(f"the worst of them in ms, by how the card is looked up: {figures}", **figures)


if __name__ == "__main__":
    print(json.dumps(time_as_a_watcher(*json.loads(sys.argv[1]))))
