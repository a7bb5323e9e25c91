"""What a worker trains. Each round starts from the same weights, so every round must give the same losses."""

import copy
import random
import struct

from cuda import MIB, OUT_OF_MEMORY, CudaError

STEPS = 30


class PlainModel:
    """For a host without PyTorch: a linear fit on the CPU, whose weights live in GPU memory between steps."""

    WEIGHTS = struct.Struct("8d")

    def __init__(self, context, seed):
        self.context, self.address = context, context.allocate(self.WEIGHTS.size)
        numbers = random.Random(seed)
        self.rows = [[numbers.gauss(0, 1) for _ in range(8)] for _ in range(32)]

    def train_round(self):
        losses = []
        self.context.write(self.address, bytes(self.WEIGHTS.size))
        for _ in range(STEPS):
            weights = self.WEIGHTS.unpack(self.context.read(self.address, self.WEIGHTS.size))
            errors = [sum(x * (weight - 1) for x, weight in zip(row, weights)) for row in self.rows]
            slopes = [sum(x * error for x, error in zip(column, errors)) for column in zip(*self.rows)]
            weights = [weight - 0.005 * slope for weight, slope in zip(weights, slopes)]
            self.context.write(self.address, self.WEIGHTS.pack(*weights))
            self.context.run_kernel()
            losses.append(sum(error * error for error in errors) / len(errors))
        return losses

    def take(self, mib):
        """A block, or None if it is refused."""
        try:
            return self.context.allocate(mib * MIB)
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return None

    def drop(self, blocks):
        while blocks:
            self.context.free(blocks.pop())

    def empty_cache(self):
        """There is no cache."""

    def statistics(self):
        return {}


class TorchModel:
    """A perceptron of four layers, in operations that are deterministic on one stream."""

    def __init__(self, device, seed, width):
        import torch

        self.torch, self.device = torch, device
        torch.manual_seed(seed)
        layers = [layer for _ in range(3) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
        self.net = torch.nn.Sequential(*layers, torch.nn.Linear(width, width)).to(device)
        self.start = copy.deepcopy(self.net.state_dict())
        self.inputs = torch.randn(width // 2, width).to(device)
        self.targets = self.inputs.roll(1, 1).abs()

    def train_round(self):
        torch, losses = self.torch, []
        self.net.load_state_dict(self.start)
        for _ in range(STEPS):
            self.net.zero_grad()
            loss = torch.nn.functional.mse_loss(self.net(self.inputs), self.targets)
            loss.backward()
            # Not torch.optim, whose first use imports the compiler and takes seconds.
            with torch.no_grad():
                for parameter in self.net.parameters():
                    parameter.sub_(parameter.grad, alpha=0.5)
            losses.append(loss.detach())
        return torch.stack(losses).tolist()

    def take(self, mib):
        """It runs no kernel: loading one on a full card fails with another error than the allocator's."""
        try:
            return self.torch.empty(mib * MIB, dtype=self.torch.uint8, device=self.device)
        except self.torch.cuda.OutOfMemoryError:
            return None

    def drop(self, blocks):
        blocks.clear()

    def empty_cache(self):
        self.torch.cuda.empty_cache()

    def statistics(self):
        figures = self.torch.cuda.memory_stats()
        return {
            "reserved_mib": figures.get("reserved_bytes.all.current", 0) // MIB,
            "cache_flushes": figures.get("num_alloc_retries", 0),
            "out_of_memory_errors": figures.get("num_ooms", 0),
        }


class RehearsedTorchModel(TorchModel):
    """PyTorch on the CPU. Each block has a twin on the simulated card, for the fence to count."""

    def __init__(self, context, seed):
        super().__init__("cpu", seed, 64)
        self.twins = PlainModel(context, seed)

    def take(self, mib):
        twin = self.twins.take(mib)
        return twin and (twin, super().take(mib))

    def drop(self, blocks):
        self.twins.drop([twin for twin, _ in blocks])
        super().drop(blocks)


def load(torch_device, context, seed):
    """`context` makes the driver's context. PyTorch on a card is left to make its own."""
    if torch_device == "cuda":
        return TorchModel("cuda", seed, 2048)
    return RehearsedTorchModel(context(), seed) if torch_device else PlainModel(context(), seed)
