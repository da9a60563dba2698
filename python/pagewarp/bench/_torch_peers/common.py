"""Makes a candidate of PyTorch calls, which allocate their results."""

from collections.abc import Callable, Sequence

import torch

from pagewarp.bench._workload import Candidate

Peers = dict[str, Callable[[], Candidate]]

ROW_BOUND = 0.03
"""For a chain of calls, each of which rounds to bfloat16. It shows that the job was done."""


def allocating(
    compute: Callable[[int], Sequence[torch.Tensor]], error_of: Callable[..., float]
) -> Candidate:
    """`error_of` is given the results of the last call, which a graph's replay writes again."""
    results: Sequence[torch.Tensor] = ()

    def call(copy: int) -> None:
        nonlocal results
        results = compute(copy)

    def check(run: Callable[[], object]) -> float:
        for result in results:
            result.fill_(torch.nan if result.is_floating_point() else -1)
        run()
        return error_of(*results)

    return Candidate(call, check)


def cycling(candidate: Candidate, copies: int) -> Candidate:
    """For a peer with inputs of its own, of which it may have fewer copies than the workload."""
    return Candidate(lambda copy: candidate.call(copy % copies), candidate.check)


def copies_of(tensor: torch.Tensor, count: int) -> list[torch.Tensor]:
    return [tensor, *(tensor.clone() for _ in range(count - 1))]
