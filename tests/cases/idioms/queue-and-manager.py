#!/usr/bin/python3
# Prints: {0: 0, 1: 2, 2: 4}
import multiprocessing


def work(queue, results):
    for number in iter(queue.get, None):
        results[number] = 2 * number


context = multiprocessing.get_context("fork")
with context.Manager() as manager:
    queue, results = context.Queue(), manager.dict()
    worker = context.Process(target=work, args=(queue, results))
    worker.start()
    for item in [0, 1, 2, None]:
        queue.put(item)
    worker.join()
    print(dict(results))
