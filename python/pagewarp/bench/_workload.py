"""What every family of cases gives the runner: inputs built once, and ways to compute on them."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol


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
