"""The program of every process that uses the GPU. It reads one request a line, and answers each in a line."""

import ctypes
import json
import os
import select
import subprocess
import sys
import time

import models
from cuda import MIB, OUT_OF_MEMORY, Context, CudaError, Driver

PAGE = 4096


def has_request():
    return bool(select.select([0], [], [], 0)[0])


class Deeds:
    def __init__(self, say):
        self.say, self.opened, self.model = say, None, None
        self.blocks, self.model_blocks, self.children = [], [], []

    def context(self):
        self.opened = self.opened or Context()
        return self.opened

    def hello(self):
        limit = os.environ.get("JOBFENCE_GPU_MEMORY_BYTES")
        return {"pid": os.getpid(), "uid": os.getuid(), "limit_mib": limit and int(limit) // MIB}

    def count_devices(self):
        driver, count = Driver(), ctypes.c_int()
        code = driver.raw("cuInit", 0) or driver.raw("cuDeviceGetCount", ctypes.byref(count))
        return {"code": code, "count": count.value}

    def open(self):
        """Makes a context, and runs a first kernel."""
        context = self.context()
        context.run_kernel()
        return self.hello() | {
            "is_mps_client": context.is_mps_client(),
            "compiler_error": context.compiler_error,
        }

    def memory(self):
        return dict(zip(("free_mib", "total_mib"), self.context().free_and_total_mib()))

    def take(self, mib, pieces=(256, 2)):
        """How much it got. After a refusal it goes on in smaller pieces."""
        context, got = self.context(), 0
        for piece in pieces:
            try:
                while got + piece <= mib:
                    address, byte = context.allocate(piece * MIB), len(self.blocks) % 255 + 1
                    context.fill(address, byte, piece * MIB)
                    self.blocks.append((address, piece * MIB, byte))
                    got += piece
            except CudaError as error:
                if error.code != OUT_OF_MEMORY:
                    raise
        context.synchronize()
        return got

    def check(self):
        """Whether a kernel runs, and both ends of each block read as they were written."""
        context = self.context()
        context.run_kernel()
        ends = [(address + at, byte) for address, size, byte in self.blocks for at in (0, size - PAGE)]
        return all(context.read(address, PAGE) == bytes([byte]) * PAGE for address, byte in ends)

    def long_kernel(self, seconds):
        """Answers at the launch, and again at the end."""
        self.context().launch(self.context().counter, seconds)
        self.say("launched")
        return self.context().raw("cuCtxSynchronize")

    def keep_busy(self):
        """Answers after the first kernel, and again at the next request."""
        self.context().run_kernel()
        self.say("busy")
        while not has_request():
            self.context().run_kernel(0.005)

    def fault(self):
        """A kernel follows a null pointer, as a faulty program's would. Answers with CUDA's error."""
        self.context().launch(0)
        return self.context().raw("cuCtxSynchronize")

    def take_in_children(self, count, mib):
        """Each child takes this much and keeps the card busy. Answers with what each got."""
        got = []
        for _ in range(count):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            child = subprocess.Popen([sys.executable, __file__], bufsize=0, **pipes)
            self.children.append(child)
            child.stdin.write(json.dumps(["take", {"mib": mib}]).encode() + b'\n["keep_busy", {}]\n')
            got.append(json.loads(child.stdout.readline())["value"])
        return got

    def checkpoint(self, step, pid):
        driver = Driver()
        driver.call("cuInit", 0)
        began = time.monotonic()
        return {"code": driver.checkpoint(step, pid), "seconds": round(time.monotonic() - began, 3)}

    def load_model(self, torch_device, seed):
        """Answers with the losses of a first round."""
        self.model = models.load(torch_device, self.context, seed)
        return self.model.train_round()

    def train(self):
        """Answers at the start. Then it trains, until a round ends with the next request waiting."""
        self.say("training")
        began, rounds, distinct = time.monotonic(), 0, {}
        while not (rounds and has_request()):
            losses = self.model.train_round()
            distinct[repr(losses)] = losses
            rounds += 1
        rate = round(rounds * models.STEPS / (time.monotonic() - began), 1)
        return {"rounds": rounds, "steps_per_second": rate, "losses": list(distinct.values())[:4]}

    def fill_allocator(self, most_mib):
        """PyTorch gives a request of 1 MiB half of a 2 MiB segment, the least that it asks of the driver."""
        got, refusals = 0, 0
        for piece in (256, 32, 1):
            while got + piece <= most_mib:
                block = self.model.take(piece)
                if block is None:
                    refusals += 1
                    break
                self.model_blocks.append(block)
                got += piece
        return {"got_mib": got, "refusals": refusals} | self.model.statistics()

    def reuse_allocator(self, mib):
        """No cached segment is this large, so the allocator must free its cache to find room."""
        self.model.drop(self.model_blocks)
        blocks = [block for block in [self.model.take(mib)] if block is not None]
        answer = {"found_room": bool(blocks)} | self.model.statistics()
        self.model.drop(blocks)
        self.model.empty_cache()
        return answer | {"losses": self.model.train_round()}


def serve():
    # Libraries print to stdout too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def say(value, key="value"):
        print(json.dumps({key: value}), file=answers, flush=True)

    deeds = Deeds(say)
    # Unbuffered, so that `has_request` sees every line that has not been carried out.
    for line in iter(os.fdopen(0, "rb", buffering=0).readline, b""):
        name, arguments = json.loads(line)
        try:
            say(getattr(deeds, name)(**arguments))
        except (CudaError, OSError, RuntimeError, ImportError) as error:
            say(f"{type(error).__name__}: {error}", "error")


if __name__ == "__main__":
    serve()
