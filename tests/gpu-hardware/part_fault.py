"""A program's own fault beside a neighbour. These come last, in case a card does not get over one."""

import contextlib

import fence
import recorder
from fence import Job
from findings import asking
from mps import Mps
from part_mps import join

from bench import Ended, Refused


def fault_beside(neighbour, culprit):
    """CUDA's error in the culprit, and the neighbour's condition."""
    neighbour.ask("take", mib=256)
    culprit.ask("open")
    neighbour.ask("keep_busy")
    code = culprit.ask("fault")
    try:
        neighbour.interrupt()
    except (Ended, Refused) as error:
        return code, str(error)
    return code, neighbour.condition()


def in_shares(bench):
    with asking(bench, "a fault in one share spares another") as question:
        bench.need("has_kernel")
        with Job(bench, bench.users[0]) as neighbour, Job(bench, bench.users[1]) as culprit:
            code, condition = fault_beside(neighbour, culprit)
            # Time for both watchers to hear of it.
            neighbour.ends_within(0.5 if bench.is_brief else 2)
            reports = [culprit.finish(), neighbour.finish()]
        faults = [fault for report in reports for fault in report["gpu_faults"]]
        question.judge(
            code != 0 and condition == "intact" and reports[1]["state"] == "COMPLETED" and not faults,
            f"the culprit had CUDA error {code}, and was {fence.ending(reports[0])}; its neighbour was "
            f"{condition}, and {fence.ending(reports[1])}; faults laid on the card: {faults}",
        )


def without_fence(bench):
    with asking(bench, "a fault spares another process, and NVML tells of it") as question:
        bench.need("has_kernel")
        outcome = []
        with bench.bare() as neighbour, bench.bare() as culprit:
            xids = recorder.record(
                bench.recording, "fault", lambda: outcome.extend(fault_beside(neighbour, culprit))
            ).xids
        code, condition = outcome
        evidence = f"CUDA error {code}; XIDs {xids}; the neighbour was {condition}"
        question.judge(code != 0 and condition == "intact" and xids, evidence, xids=xids)
    with (
        asking(bench, "a fault under one MPS server spares another's client") as question,
        contextlib.ExitStack() as stack,
    ):
        bench.need("has_kernel")
        servers = [stack.enter_context(Mps(bench, user)) for user in bench.users]
        neighbour, culprit = (join(bench, stack, mps, user) for mps, user in zip(servers, bench.users))
        code, condition = fault_beside(neighbour, culprit)
        states = [mps.status() for mps in servers]
        evidence = (
            f"CUDA error {code}; the neighbour was {condition}; its server and the culprit's were {states}"
        )
        question.judge(code != 0 and condition == "intact", evidence)
