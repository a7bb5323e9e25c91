#!/usr/bin/python3
# Prints: batch 1
import multiprocessing
from multiprocessing.shared_memory import SharedMemory


def load(name, count):
    block = SharedMemory(name)
    block.buf[:5] = b"batch"
    with count.get_lock():
        count.value += 1


context = multiprocessing.get_context("fork")
block, count = SharedMemory(create=True, size=1 << 20), context.Value("i")
loader = context.Process(target=load, args=(block.name, count))
loader.start()
loader.join()
print(bytes(block.buf[:5]).decode(), count.value)
block.close()
block.unlink()
