"""The workload of `scaled_gemm`."""

from collections.abc import Callable

import torch

from pagewarp._gemm import gemm_workspace_bytes, scaled_gemm
from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_BLOCK = 128
_ROW_BOUND, _FAST_ROW_BOUND = 0.003, 0.01  # Rounding to bfloat16 alone gives 0.0017.
_REFERENCE_CHANNELS = 4096  # Widened to float64 at a time.


class GemmWorkload:
    """Normal operands and random scales. Each copy has weights of its own, so L2 holds none."""

    def __init__(self, case: GemmCase, device: str) -> None:
        tokens, channels, depth = case.tokens, case.channels, case.depth
        self.case, self.device = case, device
        self.flops = 2 * tokens * channels * depth
        self.bytes_moved = (tokens + channels) * depth + 2 * tokens * channels
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(channels * depth)
        self._generator = torch.Generator(device).manual_seed(0)
        self.a = self._operand(tokens)
        first = self._operand(channels)
        self.weights = [first, *(first.clone() for _ in range(self.copies - 1))]
        if case.kind == "fp8block":
            blocks = -(-depth // _BLOCK)
            self.a_scales = self._scales(blocks, tokens).T
            self.weight_scales = self._scales(-(-channels // _BLOCK), blocks)
        else:
            self.a_scales, self.weight_scales = self._scales(tokens, 1), self._scales(channels, 1)
        self.out = torch.empty(tokens, channels, dtype=torch.bfloat16, device=device)
        self._workspace = torch.empty(gemm_workspace_bytes(), dtype=torch.uint8, device=device)
        self.rows = torch.tensor(sample_rows(tokens), device=device)
        self.exact = self._reference()

    def candidate(self) -> Candidate:
        def call(copy: int) -> object:
            return scaled_gemm(
                self.a,
                self.weights[copy],
                self.a_scales,
                self.weight_scales,
                fast_sums=self.case.fast_sums,
                out=self.out,
                workspace=self._workspace,
            )

        def check(compute: Callable[[], object]) -> float:
            self.out.fill_(torch.nan)
            compute()
            bound = _FAST_ROW_BOUND if self.case.fast_sums else _ROW_BOUND
            return check_rows(self.out, self.rows, self.exact, bound)

        return Candidate(call, check)

    def _operand(self, rows: int) -> torch.Tensor:
        values = torch.randn(rows, self.case.depth, generator=self._generator, device=self.device)
        if self.case.dtype == "int8":
            values.mul_(32).round_().clamp_(-128, 127)
        return values.to(getattr(torch, self.case.dtype))

    def _scales(self, *shape: int) -> torch.Tensor:
        return 0.5 + torch.rand(shape, generator=self._generator, device=self.device)

    def _reference(self) -> torch.Tensor:
        a = self._scaled(self.a.float()[self.rows], self.a_scales[self.rows])
        scales = self.weight_scales
        if self.case.kind == "fp8block":
            scales = scales.repeat_interleave(_BLOCK, 0)[: self.case.channels]
        parts = (torch.split(rows, _REFERENCE_CHANNELS) for rows in (self.weights[0], scales))
        return torch.cat([a @ self._scaled(*part).T for part in zip(*parts, strict=True)], 1)

    def _scaled(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        if self.case.kind == "fp8block":
            scales = scales.repeat_interleave(_BLOCK, 1)[:, : self.case.depth]
        return values.double() * scales
