"""Real work in shares: training beside a job that overruns, and an allocator that is filled to its limit."""

import contextlib
import math
import time

import fence
from fence import SHARE_MIB, Job
from findings import LACKED, asking

from bench import TORCH_PATIENCE, Ended, Refused

# For a CUDA context, and the libraries' kernels.
ROOM_OUTSIDE_ALLOCATOR_MIB = 1280


def load_models(bench, workers):
    """Side by side, each with its own seed. Gives the losses of each one's first round."""
    for seed, worker in enumerate(workers):
        worker.tell("load_model", torch_device=bench.torch_device, seed=seed)
    return [worker.hear(TORCH_PATIENCE) for worker in workers]


def model_name(bench):
    return f"PyTorch on {bench.torch_device}" if bench.torch_device else "the plain model"


def neighbours(bench):
    alone = []
    with asking(bench, "training alone, with no fence, repeats itself") as question:
        again = []
        for seed in range(2):
            with bench.bare(trains=True) as worker:
                alone.append(
                    worker.ask("load_model", TORCH_PATIENCE, torch_device=bench.torch_device, seed=seed)
                )
                worker.ask("train")
                again += worker.interrupt()["losses"]
        learns = all(math.isfinite(losses[-1]) and losses[-1] < losses[0] for losses in alone)
        question.judge(
            learns and again == alone and alone[0] != alone[1],
            f"{model_name(bench)}; first and last losses by seed {[(one[0], one[-1]) for one in alone]}",
            losses=alone,
        )
    with asking(bench, "the neighbours are two users") as question:
        question.measure(" and ".join(bench.need_two("trainers")))
    with asking(bench, "the neighbours complete") as question, contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(Job(bench, user, trains=True)) for user in bench.trainers]
        load_models(bench, jobs)
        offenders = []
        for count, how in ((1, "one process"), (3, "three processes")):
            for job in jobs:
                job.ask("train")
            with asking(bench, f"a third job overruns in {how}") as overrun_question:
                offenders.append(overrun(bench, overrun_question, count))
            trained = [job.interrupt() for job in jobs]
            with asking(
                bench, f"the neighbours' losses beside an overrun in {how} match a run alone"
            ) as match:
                compare(bench, match, trained, alone)
        reports = [job.finish() for job in jobs]
        cards = fence.cards_of(*reports, *offenders)
        question.judge(
            all(report["state"] == "COMPLETED" for report in reports) and len(cards) == 1,
            f"{bench.trainers}: {list(map(fence.ending, reports))}; all jobs were on {cards}",
        )


def compare(bench, question, trained, alone):
    gaps = [
        abs(loss - expected)
        for one, reference in zip(trained, alone, strict=True)
        for losses in one["losses"]
        for loss, expected in zip(losses, reference, strict=True)
    ]
    question.judge(
        all(gap == 0 for gap in gaps),
        f"{model_name(bench)}; {[one['rounds'] for one in trained]} rounds at "
        f"{[one['steps_per_second'] for one in trained]} steps a second; "
        f"the largest difference was {max(gaps)}",
    )


def overrun(bench, question, count):
    """The job asks for half as much again as its limit, and keeps the card busy."""
    with Job(bench) as job:
        limit, got = job.ask("hello")["limit_mib"], "killed first"
        began = time.monotonic()
        with contextlib.suppress(Ended, Refused):
            if count == 1:
                got = job.ask("take", mib=limit * 3 // 2)
                job.ask("keep_busy")
            else:
                got = sum(job.ask("take_in_children", count=count, mib=limit * 3 // 2 // count))
        was_refused = isinstance(got, int) and limit // 4 <= got <= limit
        seconds = job.seconds_to_end(began, 1 if was_refused else 10)
        report = job.finish()
    was_killed = seconds is not None and report["cause"] == "gpu_memory_limit"
    question.judge(
        was_killed or (was_refused and report["state"] == "COMPLETED"),
        f"MiB got under a limit of {limit}: {got}; {fence.ending(report)}",
        was_killed=was_killed,
        seconds=seconds,
    )
    return report


def allocator(bench):
    is_unrefused = False
    with asking(
        bench, "an allocator filled to the limit is refused, frees its cache and is not killed"
    ) as question:
        holds, evidence, report = fill(bench, [])
        can_refuse = report["allocation"]["mps"] or report["enforcement"]["gpu"] == "kernel"
        if is_unrefused := not (holds or can_refuse):
            question.answer(
                LACKED, f"MPS or the driver's limit, which alone can refuse an allocation; {evidence}"
            )
        else:
            question.judge(holds, evidence)
    if is_unrefused:
        with asking(bench, "the same, with PyTorch told its fraction of the card") as question:
            bench.need("torch_device")
            fraction = (SHARE_MIB - ROOM_OUTSIDE_ALLOCATOR_MIB) / bench.card["total_mib"]
            setting = f"per_process_memory_fraction:{fraction:.4f}"
            holds, evidence, _ = fill(bench, [f"PYTORCH_CUDA_ALLOC_CONF={setting}"])
            question.measure(f"{setting} {'is' if holds else 'is not'} enough; {evidence}")


def fill(bench, variables):
    filled = reused = trouble = None
    with Job(bench, bench.trainers[0], env_arguments=variables, trains=True) as job:
        limit = job.ask("hello")["limit_mib"]
        (losses,) = load_models(bench, [job])
        try:
            filled = job.ask("fill_allocator", most_mib=limit * 3 // 2)
            # Time for the watchdog to see it full.
            job.ends_within(1.5)
            reused = job.ask("reuse_allocator", mib=filled["got_mib"] // 2)
        except (Ended, Refused) as error:
            trouble = str(error)
        report = job.finish()
    trains_on = bool(reused) and reused.pop("losses") == losses
    holds = trains_on and filled["refusals"] > 0 and reused["found_room"] and report["state"] == "COMPLETED"
    if holds and bench.torch_device == "cuda":
        # Under a fraction too, PyTorch counts a retry when it frees its cache.
        holds = filled["out_of_memory_errors"] > 0 and reused["cache_flushes"] > filled["cache_flushes"]
    peak = report["usage"]["gpu"]["memory_peak_bytes"] >> 20
    steps = trouble or f"then {reused}; the same losses afterwards: {trains_on}"
    evidence = (
        f"{model_name(bench)}; filled {filled}; {steps}; peak {peak} of {limit} MiB; {fence.ending(report)}"
    )
    return holds, evidence, report
