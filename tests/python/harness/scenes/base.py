"""What every scene has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.damage import damaged
from harness.stage import bytes_of, same_bits
from pagewarp import Status

BF16, E4M3, F32, I32, I64 = (
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float32,
    torch.int32,
    torch.int64,
)


def ints(values, dtype=I32):
    return torch.tensor(values, dtype=dtype)


def unwritten(*shape, dtype):
    """NaN, or an integer that no result holds."""
    data = torch.full((math.prod(shape) * dtype.itemsize,), 0xFF, dtype=torch.uint8)
    return (data if dtype.is_floating_point else data - 0x5A).view(dtype).view(shape)


def rows_alike(first, second):
    """For each entry of the first axis, whether its bits are the same."""
    return (bytes_of(first) == bytes_of(second)).view(len(first), -1).all(1)


def assert_rows_kept(rows, got, wanted, names):
    for name in names:
        changed = rows & ~rows_alike(got[name], wanted[name])
        assert not changed.any(), f"rows {changed.nonzero().flatten().tolist()} of {name} changed"


def assert_same(got, wanted, name):
    assert same_bits(got, wanted), f"{name} is\n{got}\nand must be\n{wanted}"


@dataclass
class Faults:
    """The bits that the status must have, and those that it may have as well."""

    needed: Status = Status.OK
    allowed: Status = Status.OK

    def add(self, bit, needed=True):
        if needed:
            self.needed |= bit
        self.allowed |= bit

    @classmethod
    def only(cls, **found):
        bits = Status(sum(Status[name] for name, holds in found.items() if holds))
        return cls(bits, bits)

    def assert_match(self, status):
        assert self.needed in status, f"the status is {status!r}, and lacks {self.needed!r}"
        assert status in self.allowed, f"the status is {status!r}, and may be {self.allowed!r}"


@dataclass
class Call:
    run: Callable
    plan: object = None
    schedule: Callable = lambda: None

    def enqueue(self):
        self.schedule()
        self.run()


class Scene:
    """One tiny call with fixed inputs, and what the docs promise of it whatever they hold."""

    scheduled = ()  # The inputs that only a plan's schedule reads.

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)
        self.inputs, self.outputs = {}, {}
        self.limits = {}  # The inputs to corrupt, each with one past its largest sound value.

    @property
    def tensors(self):
        return self.inputs | self.outputs

    def workspace_bytes(self, device):
        return 0

    def bind(self, on, device):
        """The `Call` on these placed tensors."""
        return Call(lambda: self.run(on))

    def run(self, on):
        raise NotImplementedError

    def check(self, data, got, clean):
        """`got` came of the inputs `data`, and `clean` of sound ones. Returns the `Faults`."""
        raise NotImplementedError

    def corrupt(self, rng):
        """The inputs, with one to three of them corrupt."""
        names = rng.sample(list(self.limits), min(len(self.limits), rng.choice([1, 1, 2, 3])))
        return self.inputs | {n: damaged(rng, self.inputs[n], self.limits[n]) for n in names}

    def add_index(self, name, tensor, limit):
        self.inputs[name], self.limits[name] = tensor, limit

    def add_status(self):
        self.outputs["status"] = ints([0])

    def normal(self, *shape, dtype=BF16):
        return torch.randn(shape, generator=self.generator).to(dtype)

    def integers(self, low, high, *shape, dtype=I32):
        return torch.randint(low, high, shape, generator=self.generator).to(dtype)

    def shuffled(self, count, dtype=I32):
        return torch.randperm(count, generator=self.generator).to(dtype)

    def sound_rows(self, data, *names):
        return torch.stack([rows_alike(data[name], self.inputs[name]) for name in names]).all(0)
