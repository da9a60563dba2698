"""The workload of `sample`."""

from collections.abc import Callable

import torch

from pagewarp._sampling import sample, sampling_workspace_bytes
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._shaped import require_memory
from pagewarp.bench._shaped_case import item_bytes
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate

_ROUNDING = 1e-5  # Of the mass above a token.


class SamplingWorkload:
    """Logits of 3 x standard normal to int32 tokens. The time depends on the draws, so each call
    and each replay makes new ones."""

    def __init__(self, case: SamplingCase, device: str) -> None:
        input_bytes = case.rows * case.vocabulary * item_bytes(case.dtype)
        self.flops = 0
        self.bytes_moved = input_bytes + 4 * case.rows
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        generator = torch.Generator(device).manual_seed(0)
        logits = 3 * torch.randn(case.rows, case.vocabulary, generator=generator, device=device)
        dtype = getattr(torch, case.dtype)
        self._inputs = [logits.to(dtype, copy=True) for _ in range(self.copies)]
        self._case = case

    def candidate(self) -> Candidate:
        case, logits = self._case, self._inputs[0]
        least = self._least_kept()
        out = logits.new_empty(case.rows, dtype=torch.int32)
        offset = logits.new_zeros(1, dtype=torch.int64)
        size = sampling_workspace_bytes(case.rows, case.vocabulary, device=logits.device)
        workspace = logits.new_empty(size, dtype=torch.uint8)

        def call(copy: int) -> object:
            return sample(
                self._inputs[copy],
                top_k=case.top_k,
                top_p=case.top_p,
                seed=0,
                offset=offset,
                advance=True,
                out=out,
                workspace=workspace,
            )

        def check(compute: Callable[[], object]) -> float:
            out.fill_(-1)
            compute()
            columns = out.long().clamp(0, case.vocabulary - 1)
            wrong = (columns != out) | (logits.gather(1, columns[:, None])[:, 0] < least)
            if wrong.any():
                raise WrongResultError(
                    f"{int(wrong.sum())} of {len(out)} rows drew a token that the filters drop"
                )
            return 0.0

        return Candidate(call, check)

    def _least_kept(self) -> torch.Tensor:
        ranked = self._inputs[0].sort(descending=True).values.double()
        if 0 < self._case.top_k < self._case.vocabulary:
            ranked[ranked < ranked[:, self._case.top_k - 1, None]] = -torch.inf
        probs = ranked.softmax(1)
        kept = (probs.cumsum(1) - probs < self._case.top_p + _ROUNDING) & ranked.isfinite()
        return ranked.masked_fill(~kept, torch.inf).amin(1)
