"""What every family of cases gives the runner: inputs built once, and ways to compute on them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

_HOST_COPIES = 3  # The inputs, the wider values that they are drawn from, and the reference.


@dataclass(frozen=True)
class Candidate:
    """One implementation, ready to run on a workload's inputs."""

    call: Callable[[int], object]
    """Enqueues the operation on that copy of the inputs."""

    check: Callable[[Callable[[], object]], float]
    """Poisons the output, runs its argument, and returns the error or raises WrongResultError."""


class Workload(Protocol):
    copies: int
    flops: int
    bytes_moved: int

    def candidate(self) -> Candidate:
        """Sets up the implementation under test afresh, under the present environment."""


def require_memory(device: str, size_bytes: int) -> None:
    """A GPU refuses an allocation that is too large, but the host would kill the process."""
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if device == "cpu" and _HOST_COPIES * size_bytes > memory_bytes:
        raise RuntimeError(
            f"the tensors take {size_bytes / 2**30:.1f} GiB; on the CPU they may take "
            f"1/{_HOST_COPIES} of the {memory_bytes / 2**30:.1f} GiB of memory"
        )


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Sets each variable whose value is not None, until the block ends."""
    changed = {name: value for name, value in variables.items() if value is not None}
    before = {name: os.environ[name] for name in changed if name in os.environ}
    os.environ.update(changed)
    try:
        yield
    finally:
        for name in changed:
            del os.environ[name]
        os.environ.update(before)
