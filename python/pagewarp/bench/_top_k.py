"""The workload of `top_k`."""

from collections.abc import Callable

import torch

from pagewarp._top_k import top_k
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._shaped_case import item_bytes
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory


class TopKWorkload:
    """Standard normal scores to int32 indices."""

    def __init__(self, rows: int, columns: int, k: int, dtype: str, device: str) -> None:
        input_bytes = rows * columns * item_bytes(dtype)
        self.flops = 0
        self.bytes_moved = input_bytes + 4 * rows * k
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        generator = torch.Generator(device).manual_seed(0)
        scores = torch.randn(rows, columns, generator=generator, device=device)
        self.inputs = [scores.to(getattr(torch, dtype), copy=True) for _ in range(self.copies)]
        self.k = k

    def candidate(self) -> Candidate:
        scores = self.inputs[0]
        best = scores.sort(descending=True, stable=True).indices[:, : self.k]
        exact = torch.full((len(scores), self.k), -1, dtype=torch.int32, device=scores.device)
        exact[:, : best.shape[1]] = best.sort().values
        out = torch.empty_like(exact)

        def call(copy: int) -> object:
            return top_k(self.inputs[copy], self.k, out=out)

        def check(compute: Callable[[], object]) -> float:
            out.fill_(-2)
            compute()
            wrong = (out != exact).any(1).nonzero().flatten()
            if len(wrong) > 0:
                raise WrongResultError(
                    f"{len(wrong)} of {len(out)} rows have wrong picks, from row {int(wrong[0])}"
                )
            return 0.0

        return Candidate(call, check)
