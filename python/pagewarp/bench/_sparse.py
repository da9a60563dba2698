"""The workload of `packed_gemm` with 2:4 sparse weights."""

from collections.abc import Callable
from itertools import permutations

import torch

from pagewarp._packed import PackedWeights, packed_gemm
from pagewarp._sparse import pack_sparse_fp8, pack_sparse_int4
from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._sparse_cases import SparseCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_GROUP = 128
_PAIRS = sorted(set(permutations((True, True, False, False))))
_ROW_BOUND = 0.003  # Rounding to bfloat16 alone gives 0.0017.
_PART_CHANNELS = 2048  # Drawn, and widened to float64, at a time.

_Part = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # Stored weights, scales, exact weights.


class SparseWorkload:
    """Random weights and places. Each copy has weights of its own, so L2 holds none."""

    def __init__(self, case: SparseCase, device: str) -> None:
        tokens, channels, depth = case.tokens, case.channels, case.depth
        self.case, self.device = case, device
        self.flops = 2 * tokens * channels * depth  # Those of the dense product.
        require_memory(device, (2 * tokens + channels) * depth + 2 * tokens * channels)
        self._generator = torch.Generator(device).manual_seed(0)
        self.a = self._normal(tokens).to(getattr(torch, case.dtype))
        self.a_scales = self._scales(tokens, 1) if case.kind == "fp8" else None
        self._rows = torch.tensor(sample_rows(tokens), device=device)
        first, self._exact = self._weights_and_reference()
        self.copies = 1 if device == "cpu" else copies_for(len(first.data))
        self.weights = [first, *(PackedWeights(first.data.clone()) for _ in range(self.copies - 1))]
        self.out = torch.empty(tokens, channels, dtype=torch.bfloat16, device=device)
        self.bytes_moved = len(first.data) + self.a.nbytes + self.out.nbytes
        size = first.workspace_bytes(tokens)
        self._workspace = torch.empty(size, dtype=torch.uint8, device=device)

    def candidate(self) -> Candidate:
        def call(copy: int) -> object:
            return packed_gemm(
                self.a,
                self.weights[copy],
                a_scales=self.a_scales,
                out=self.out,
                workspace=self._workspace,
            )

        def check(compute: Callable[[], object]) -> float:
            self.out.fill_(torch.nan)
            compute()
            return check_rows(self.out, self._rows, self._exact, _ROW_BOUND)

        return Candidate(call, check)

    def _weights_and_reference(self) -> tuple[PackedWeights, torch.Tensor]:
        a = self.a.float()[self._rows].double()
        if self.a_scales is not None:
            a *= self.a_scales[self._rows]
        draw = self._fp8_part if self.case.kind == "fp8" else self._int4_part
        parts = []
        for first in range(0, self.case.channels, _PART_CHANNELS):
            stored, scales, exact = draw(min(_PART_CHANNELS, self.case.channels - first))
            parts.append((stored, scales, exact @ a.T))
        stored, scales, products = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        if self.case.kind == "fp8":
            packed = pack_sparse_fp8(stored.cpu(), scales.cpu())
        else:
            packed = pack_sparse_int4(
                stored.cpu(), scales.cpu(), format="compressed-tensors", group_size=_GROUP
            )
        return packed.to(self.device), products.T

    def _fp8_part(self, channels: int) -> _Part:
        values, scales = self._pruned(channels).to(torch.float8_e4m3fn), self._scales(channels, 1)
        return values, scales, values.double() * scales

    def _int4_part(self, channels: int) -> _Part:
        steps = self._pruned(channels).mul_(3).round_().clamp_(-8, 7)
        scales = self._scales(channels, self.case.depth // _GROUP).bfloat16()
        codes = (steps + 8).to(torch.uint8)
        words = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int32)
        return words, scales, (steps * scales.repeat_interleave(_GROUP, 1)).bfloat16().double()

    def _pruned(self, channels: int) -> torch.Tensor:
        shape = (channels, self.case.depth // 4)
        picks = torch.randint(len(_PAIRS), shape, generator=self._generator, device=self.device)
        return self._normal(channels) * torch.tensor(_PAIRS, device=self.device)[picks].flatten(1)

    def _normal(self, rows: int) -> torch.Tensor:
        return torch.randn(rows, self.case.depth, generator=self._generator, device=self.device)

    def _scales(self, *shape: int) -> torch.Tensor:
        return 0.5 + torch.rand(shape, generator=self._generator, device=self.device)
