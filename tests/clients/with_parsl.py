"""Tasks on a pilot job through Parsl, with a task that fails and a pilot that does."""

import parsl
from parsl.config import Config
from parsl.executors import HighThroughputExecutor
from parsl.launchers import SrunLauncher
from parsl.providers import SlurmProvider


def executor(label, worker_init):
    provider = SlurmProvider(
        "main",
        cores_per_node=1,
        mem_per_node=1,
        exclusive=False,
        walltime="00:10:00",
        worker_init=worker_init,
        launcher=SrunLauncher(),
    )
    return HighThroughputExecutor(label, provider, address="127.0.0.1", max_workers_per_node=1)


@parsl.python_app(executors=["good"])
def divide(a, b):
    return a // b


@parsl.python_app(executors=["broken"])
def unreachable():
    return 0


if __name__ == "__main__":
    config = Config([executor("good", ""), executor("broken", "exit 3")], strategy_period=1)
    with parsl.load(config):
        print([divide(12, n).result() for n in (2, 3)])
        print(type(divide(1, 0).exception()).__name__)
        print(type(unreachable().exception()).__name__)
