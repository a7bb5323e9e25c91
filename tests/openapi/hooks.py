"""Points schemathesis at a test's daemon, and at the jobs that it has."""

import os
import socket

import schemathesis
import urllib3.util.connection

JOBS = int(os.environ["JOBS"])


def connect(_address, timeout, **_options):
    """Whatever the host. A relay on a port would lend our identity to every user of the machine."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout if isinstance(timeout, int | float) else None)
    connection.connect(os.environ["JOBFENCE_SOCKET"])
    return connection


urllib3.util.connection.create_connection = connect


@schemathesis.hook
def before_call(_context, case, _arguments):
    """Most requests name no job or no program, and would be refused before the rest is looked at."""
    job = (case.path_parameters or {}).get("id")
    if JOBS and type(job) is int and job >= 0 and job % 4 != 3:
        case.path_parameters["id"] = 1 + job % JOBS
    if case.path == "/v1/jobs" and isinstance(case.body, dict) and "command" not in case.body:
        case.body["command"] = ["true"]
