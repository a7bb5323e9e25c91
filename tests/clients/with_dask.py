"""A worker as a batch job through dask-jobqueue, with a task that fails and one that kills the worker."""

import os
import threading

from dask_jobqueue import SLURMCluster
from distributed import Client

if __name__ == "__main__":
    loopback = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = SLURMCluster(
        cores=1,
        memory="1GB",
        queue="main",
        account="lab",
        walltime="00:10:00",
        log_directory="logs",
        nanny=False,
        scheduler_options=loopback,
        worker_extra_args=["--host", "127.0.0.1", "--no-dashboard"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=1)
        print(sum(client.gather(client.map(lambda n: n * n, range(10)))))
        print(client.submit(os.getenv, "SLURM_JOB_ACCOUNT").result())
        print(type(client.submit(divmod, 1, 0).exception()).__name__)
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        doomed = min(client.nthreads())
        client.run(lambda: threading.Timer(0.2, os._exit, [9]).start(), workers=[doomed])
        os.system("until sacct -nX -o state | grep -q FAILED; do sleep 0.2; done")
        print(client.submit(abs, -7).result())
