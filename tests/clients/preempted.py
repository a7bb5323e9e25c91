"""A submitit function that counts on through two preemptions."""

import os
import pathlib
import subprocess
import time

import submitit


class Counter(submitit.helpers.Checkpointable):
    def __init__(self):
        self.runs = 0

    def __call__(self):
        self.runs += 1
        print("run", self.runs)
        pathlib.Path(f"run{self.runs}").touch()
        if self.runs < 3:
            time.sleep(600)
        return self.runs


executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(timeout_min=60, slurm_partition="spare", slurm_exclusive=True)
job = executor.submit(Counter())
for run in (1, 2):
    while not os.path.exists(f"run{run}"):
        time.sleep(0.1)
    subprocess.run(["srun", "--quiet", "--exclusive", "true"], check=True)
print(job.result())
print([line for line in job.stdout().splitlines() if line.startswith("run")])
