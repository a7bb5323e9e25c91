"""Whether the driver can move another process's VRAM to host memory and back. This is only recorded."""

import contextlib

import nvml
import processes
from cuda import NOT_FOUND
from findings import Lacked, asking
from mps import Mps
from part_mps import join

SIZES_MIB, BRIEF_SIZES_MIB = (1024, 8192), (256, 512)


def probe(bench):
    for place in ("outside", "inside"):
        with asking(bench, f"a checkpoint {place} MPS") as question, contextlib.ExitStack() as stack:
            bench.need("has_cuda")
            # A separate process makes the calls, as jobfence would.
            caller = stack.enter_context(bench.bare())
            worker = join(bench, stack, stack.enter_context(Mps(bench))) if place == "inside" else None
            worker = worker or stack.enter_context(bench.bare())
            pid, held = worker.ask("open")["pid"], 0
            most = processes.sizes_mib("/proc/meminfo")["MemAvailable"] / 3
            for mib in BRIEF_SIZES_MIB if bench.is_brief else SIZES_MIB:
                if mib > min(most, bench.card["total_mib"] / 2):
                    raise Lacked(f"room for {mib} MiB, in a third of the free RAM and half of the card")
                held += worker.ask("take", mib=mib - held)
                if not round_trip(bench, question, caller, worker, pid, held):
                    break


def round_trip(bench, question, caller, worker, pid, mib):
    card, steps = nvml.open_card(bench.card["uuid"]), {}

    def sizes():
        return {"vram_mib": card.held_mib(pid), "ram_mib": processes.ram_mib(pid)["VmRSS"]}

    def step(name):
        steps[name] = caller.ask("checkpoint", 15, step=name, pid=pid) | sizes()
        return steps[name]["code"] == 0

    before = sizes()
    try:
        is_locked = step("Lock")
        has_moved = is_locked and step("Checkpoint") and step("Restore")
        if is_locked:
            step("Unlock")
    except TimeoutError:
        # Neither would heed the end of its input.
        caller.process.kill()
        worker.process.kill()
        question.measure(f"{mib} MiB: a call gave no answer, after {steps}", has_moved=False, steps=steps)
        return False
    if steps["Lock"]["code"] == NOT_FOUND:
        raise Lacked("the checkpoint calls, which came with driver 570")
    rates = [round(mib / 1024 / max(steps[name]["seconds"], 1e-3), 1) for name in steps if has_moved]
    outcome = f"went out at {rates[1]} and came back at {rates[2]} GiB/s" if has_moved else "was not moved"
    question.measure(
        f"{mib} MiB {outcome}; afterwards the process was {worker.condition()}; "
        f"before {before}; after each {steps}",
        has_moved=has_moved,
        steps=steps,
    )
    return has_moved
