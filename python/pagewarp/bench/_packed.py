"""The workload of `packed_gemm` with 4-bit weights."""

from collections.abc import Callable

import torch

from pagewarp._packed import PackedWeights, pack_weights, packed_gemm
from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._packed_cases import PackedCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_GROUP = 128
_ROW_BOUND = 0.003  # Rounding to bfloat16 alone gives 0.0017.
_REFERENCE_CHANNELS = 2048  # Widened to float64 at a time.


def widen(words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The weights of a compressed-tensors checkpoint, rounded to the type of its scales."""
    codes = (words[..., None] >> torch.arange(0, 32, 4, device=words.device)) & 15
    return ((codes.view(*scales.shape, _GROUP) - 8) * scales[..., None]).flatten(1).double()


class PackedWorkload:
    """Normal activations and uniform codes. Each copy has weights of its own, so L2 holds none."""

    def __init__(self, case: PackedCase, device: str) -> None:
        tokens, channels, depth = case.tokens, case.channels, case.depth
        self.case, self.device = case, device
        self.flops = 2 * tokens * channels * depth
        weight_bytes = channels * (depth // 2 + 2 * depth // _GROUP)
        self.bytes_moved = weight_bytes + 2 * tokens * (depth + channels)
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(weight_bytes)

        generator = torch.Generator().manual_seed(0)
        shape = (channels, depth // 8)
        words = torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)
        scales = (
            (0.5 + torch.rand(channels, depth // _GROUP, generator=generator)) / 64
        ).bfloat16()
        self.checkpoint = words, scales
        data = pack_weights(words, scales, format="compressed-tensors", group_size=_GROUP).data
        self._weights = [PackedWeights(data.to(device, copy=True)) for _ in range(self.copies)]
        self.a = torch.randn(tokens, depth, generator=generator).to(device, torch.bfloat16)
        self._out = self.a.new_empty(tokens, channels)
        self._workspace = data.new_empty(self._weights[0].workspace_bytes(tokens), device=device)

        self.rows = torch.tensor(sample_rows(tokens), device=device)
        sampled = self.a[self.rows].double()
        parts = (torch.split(tensor.to(device), _REFERENCE_CHANNELS) for tensor in (words, scales))
        self.exact = torch.cat([sampled @ widen(*part).T for part in zip(*parts, strict=True)], 1)

    def candidate(self) -> Candidate:
        def call(copy: int) -> object:
            return packed_gemm(
                self.a, self._weights[copy], out=self._out, workspace=self._workspace
            )

        def check(compute: Callable[[], object]) -> float:
            self._out.fill_(torch.nan)
            compute()
            return check_rows(self._out, self.rows, self.exact, _ROW_BOUND)

        return Candidate(call, check)
