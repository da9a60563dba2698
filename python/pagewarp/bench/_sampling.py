"""The workload of `sample` and `filter_scores`."""

from collections.abc import Callable
from functools import cached_property

import torch

from pagewarp._sampling import filter_scores, sample, sampling_workspace_bytes
from pagewarp.bench._checks import WrongResultError, check_rows, sample_rows
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._shaped_case import item_bytes
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_ROUNDING = 1e-5  # Of the mass above a token.
_FILTER_ROUNDING = 2e-4  # Likewise, where every token near the cut is looked at.
_FILTER_BOUND = 1e-4


class SamplingWorkload:
    """Logits of 3 x standard normal to int32 tokens. The time depends on the draws, so each call
    and each replay makes new ones."""

    def __init__(self, case: SamplingCase, device: str) -> None:
        input_bytes = case.rows * case.vocabulary * item_bytes(case.dtype)
        self.flops = 0
        self.bytes_moved = input_bytes + 4 * case.rows * (case.vocabulary if case.filters else 1)
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        generator = torch.Generator(device).manual_seed(0)
        logits = 3 * torch.randn(case.rows, case.vocabulary, generator=generator, device=device)
        dtype = getattr(torch, case.dtype)
        self.inputs = [logits.to(dtype, copy=True) for _ in range(self.copies)]
        self.case = case

    def candidate(self) -> Candidate:
        case, logits = self.case, self.inputs[0]
        size = sampling_workspace_bytes(case.rows, case.vocabulary, device=logits.device)
        workspace = logits.new_empty(size, dtype=torch.uint8)
        return self._filtering(workspace) if case.filters else self._drawing(workspace)

    def _drawing(self, workspace: torch.Tensor) -> Candidate:
        case = self.case
        out = workspace.new_empty(case.rows, dtype=torch.int32)
        offset = workspace.new_zeros(1, dtype=torch.int64)

        def call(copy: int) -> object:
            return sample(
                self.inputs[copy],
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
            return self.error_of(out)

        return Candidate(call, check)

    def _filtering(self, workspace: torch.Tensor) -> Candidate:
        case, out = self.case, torch.empty_like(self.inputs[0], dtype=torch.float32)

        def call(copy: int) -> object:
            return filter_scores(
                self.inputs[copy], top_k=case.top_k, top_p=case.top_p, out=out, workspace=workspace
            )

        def check(compute: Callable[[], object]) -> float:
            out.fill_(torch.nan)
            compute()
            return self.error_of(out)

        return Candidate(call, check)

    def error_of(self, out: torch.Tensor) -> float:
        """Of the tokens, or of the probabilities if the case `filters`."""
        if self.case.filters:
            return self._filter_error(out)
        columns = out.long().clamp(0, self.case.vocabulary - 1)
        drawn = self.inputs[0].gather(1, columns[:, None])
        wrong = (columns != out) | (drawn < self._least_drawn)[:, 0]
        if wrong.any():
            raise WrongResultError(
                f"{int(wrong.sum())} of {len(out)} rows drew a token that the filters drop"
            )
        return 0.0

    def _filter_error(self, out: torch.Tensor) -> float:
        """A token within rounding of the cut may stay or go."""
        rows = torch.tensor(sample_rows(len(out)), device=out.device)
        logits = self.inputs[0][rows].double()
        must, may = (logits >= self._least_kept(logits, s * _FILTER_ROUNDING) for s in (-1, 1))
        kept = must | (may & (out[rows] > 0))
        if (out[rows] > 0).logical_xor(kept).any():
            raise WrongResultError("a row keeps other tokens than the filters do")
        exact = logits.masked_fill(~kept, -torch.inf).softmax(1)
        return check_rows(out, rows, exact, _FILTER_BOUND)

    @cached_property
    def _least_drawn(self) -> torch.Tensor:
        return self._least_kept(self.inputs[0], _ROUNDING)

    def _least_kept(self, logits: torch.Tensor, slack: float) -> torch.Tensor:
        ranked = logits.sort(descending=True).values.double()
        if 0 < self.case.top_k < self.case.vocabulary:
            ranked.masked_fill_(ranked < ranked[:, self.case.top_k - 1, None], -torch.inf)
        probs = ranked.softmax(1)
        kept = (probs.cumsum(1) - probs < self.case.top_p + slack) & ranked.isfinite()
        return ranked.masked_fill(~kept, torch.inf).amin(1, keepdim=True)
