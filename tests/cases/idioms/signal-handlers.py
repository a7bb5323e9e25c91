#!/usr/bin/python3
# Prints: interrupted, with nothing blocked
import os
import signal
import time

signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
try:
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    time.sleep(60)
except KeyboardInterrupt:
    print("interrupted, with", signal.pthread_sigmask(signal.SIG_BLOCK, []) or "nothing", "blocked")
print(sorted(it.name for it in signal.Signals if signal.getsignal(it) == signal.SIG_IGN))
