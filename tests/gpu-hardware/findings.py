"""What the parts find. Each finding is written at once, so that a part that is cut short loses none."""

import contextlib
import json
import textwrap
import traceback

PASS, FAIL, MEASURED, LACKED, ERROR = RESULTS = ("pass", "FAIL", "measured", "lacked", "ERROR")


class Lacked(Exception):
    """The host does not have what a question needs. The text names it."""


class Question:
    def __init__(self, bench, title):
        self.bench, self.title = bench, title

    def answer(self, result, evidence, **figures):
        finding = {"part": self.bench.part, "question": self.title, "result": result, "evidence": evidence}
        with open(self.bench.stage / "findings", "a") as file:
            print(json.dumps(finding | {"figures": figures}), file=file)

    def judge(self, holds, evidence, **figures):
        self.answer(PASS if holds else FAIL, evidence, **figures)

    def measure(self, evidence, **figures):
        self.answer(MEASURED, evidence, **figures)


@contextlib.contextmanager
def asking(bench, title):
    """Whatever goes wrong inside becomes this question's answer, and the next question is still asked."""
    question = Question(bench, title)
    print(f"? {title}", flush=True)
    try:
        yield question
    except Lacked as lack:
        question.answer(LACKED, str(lack))
    except Exception as error:  # noqa: BLE001
        traceback.print_exc()
        question.answer(ERROR, f"{type(error).__name__}: {error}")


def read(bench):
    return [json.loads(line) for line in (bench.stage / "findings").read_text().splitlines()]


def tally(findings):
    return ", ".join(f"{sum(one['result'] == result for one in findings)} {result}" for result in RESULTS)


def summarize(findings, seconds_by_part):
    lines = []
    for part, seconds in seconds_by_part.items():
        lines.append(f"== {part} ({seconds:.0f} s)")
        for finding in (finding for finding in findings if finding["part"] == part):
            lines.append(f"{finding['result']:9}{finding['question']}")
            lines += textwrap.wrap(
                finding["evidence"], 120, initial_indent=" " * 11, subsequent_indent=" " * 11
            )
    return "\n".join([*lines, "", tally(findings), ""])
