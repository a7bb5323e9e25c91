#!/usr/bin/python3
# Prints: timed out, then -15
import os
import signal
import subprocess

try:
    subprocess.run(["sleep", "600"], timeout=0.1, check=True)
except subprocess.TimeoutExpired:
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.killpg(child.pid, signal.SIGTERM)
    print("timed out, then", child.wait())
