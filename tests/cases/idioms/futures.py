#!/usr/bin/python3
# Prints: 45 45
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

with ProcessPoolExecutor(2, get_context("fork")) as processes:
    first = sum(processes.map(abs, range(10)))
with ThreadPoolExecutor(32) as threads:
    print(first, sum(threads.map(abs, range(10))))
