"""An array, a failure, a cancel and a checkpoint through submitit."""

import os
import pathlib
import time

import submitit


class Resumable(submitit.helpers.Checkpointable):
    def __call__(self):
        if "SLURM_RESTART_COUNT" in os.environ:
            return "resumed"
        pathlib.Path("working").touch()
        time.sleep(600)


executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(timeout_min=5, mem_gb=1, slurm_partition="main", slurm_array_parallelism=2)
print(executor.cluster)
print([job.result() for job in executor.map_array(pow, [2, 3, 4], [2, 2, 2])])

failing = executor.submit(divmod, 1, 0)
print("ZeroDivisionError" in str(failing.exception()))

resumable = executor.submit(Resumable())
while not os.path.exists("working"):
    time.sleep(0.1)
os.system(f"scancel {resumable.job_id} --signal USR2")
print(resumable.result())

cancelled = executor.submit(time.sleep, 600)
cancelled.cancel()
os.system(f"jobfence wait {failing.job_id} {cancelled.job_id} > /dev/null")
print(failing.get_info(mode="force")["State"], cancelled.get_info(mode="force")["State"].split()[0])
