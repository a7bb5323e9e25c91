#!/usr/bin/python3
# Prints: Ctrl-C ended it with -2
import os
import pty

pid, terminal = pty.fork()
if pid == 0:
    os.execvp("sh", ["sh", "-c", "echo ready; exec sleep 600"])
os.read(terminal, 100)
with open(f"/proc/{pid}/comm", "rb", buffering=0) as name:
    while os.pread(name.fileno(), 100, 0) != b"sleep\n":
        os.sched_yield()
os.write(terminal, b"\x03")
print("Ctrl-C ended it with", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
