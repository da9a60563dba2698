"""The workload of `expert_layer`."""

from collections.abc import Callable

import torch

from pagewarp._moe import expert_layer, expert_workspace_bytes
from pagewarp._packed import PackedWeights, pack_weights
from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._packed import widen
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_BLOCK = 128
_WEIGHT_BYTES = {"bf16": 2, "fp8block": 1, "w4a16": 0.5 + 2 / _BLOCK}
# Rounding the tokens and the gate's results to FP8 gives about 0.05.
_ROW_BOUNDS = {"bf16": 0.008, "fp8block": 0.08, "w4a16": 0.008}


class _Matrices:
    """One for each expert, which keeps the size of what it multiplies."""

    def __init__(self, kind: str, shape: tuple[int, int, int], generator: torch.Generator) -> None:
        experts, channels, depth = shape
        self._kind, device = kind, generator.device
        blocks = (experts, channels if kind == "w4a16" else channels // _BLOCK, depth // _BLOCK)
        self._scales = (0.5 + torch.rand(blocks, generator=generator, device=device)) * depth**-0.5
        if kind == "w4a16":
            self._scales = (self._scales / 4).bfloat16()
            self._values = torch.empty(*shape[:2], depth // 8, dtype=torch.int32, device=device)
            self._values.random_(-(2**31), 2**31, generator=generator)
        else:
            values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
            is_fp8 = kind == "fp8block"
            self._values = values.to(torch.float8_e4m3fn) if is_fp8 else values.mul_(depth**-0.5)
        self.block_scales = self._scales if kind == "fp8block" else None

    def copies(self, count: int) -> list[torch.Tensor] | list[PackedWeights]:
        if self._kind != "w4a16":
            return [self._values, *(self._values.clone() for _ in range(count - 1))]
        checkpoint = self._values.cpu(), self._scales.cpu()
        data = pack_weights(*checkpoint, format="compressed-tensors", group_size=_BLOCK).data
        return [PackedWeights(data.to(self._values.device, copy=True)) for _ in range(count)]

    def exact(self, expert: int) -> torch.Tensor:
        values, scales = self._values[expert], self._scales[expert]
        if self._kind == "w4a16":
            return widen(values, scales)
        if self._kind == "bf16":
            return values.double()
        spread: torch.Tensor = scales.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
        return values.double() * spread


class MoeWorkload:
    """Each copy has weights of its own, so L2 holds none."""

    def __init__(self, case: MoeCase, device: str) -> None:
        tokens, experts, width, inner = case.tokens, case.experts, case.width, case.inner_width
        self.case, self.device = case, device
        draws = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
        chosen, ids = draws.topk(case.picks)
        expert_bytes = int(3 * width * inner * _WEIGHT_BYTES[case.kind])
        self.flops = 6 * tokens * case.picks * width * inner
        self.bytes_moved = len(set(ids.flatten().tolist())) * expert_bytes + 4 * tokens * width
        require_memory(device, experts * expert_bytes)
        self.copies = 1 if device == "cpu" else copies_for(self.bytes_moved)

        generator = torch.Generator(device).manual_seed(0)
        self.ids, self.weights = ids.to(device, torch.int32), chosen.softmax(1).to(device)
        self.x = torch.randn(tokens, width, generator=generator, device=device).bfloat16()
        self._gate_up = _Matrices(case.kind, (experts, 2 * inner, width), generator)
        self._down = _Matrices(case.kind, (experts, width, inner), generator)
        self.stored = self._gate_up.copies(self.copies), self._down.copies(self.copies)
        self._out = torch.empty_like(self.x)
        size = expert_workspace_bytes(tokens, case.picks, width, inner)
        self._workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self.rows = torch.tensor(sample_rows(tokens), device=device)
        self.exact = self._reference()

    def candidate(self) -> Candidate:
        def call(copy: int) -> object:
            return expert_layer(
                self.x,
                self.ids,
                self.weights,
                self.stored[0][copy],
                self.stored[1][copy],
                gate_up_scales=self._gate_up.block_scales,
                down_scales=self._down.block_scales,
                out=self._out,
                workspace=self._workspace,
            )

        def check(compute: Callable[[], object]) -> float:
            self._out.fill_(torch.nan)
            compute()
            return check_rows(self._out, self.rows, self.exact, _ROW_BOUNDS[self.case.kind])

        return Candidate(call, check)

    def _reference(self) -> torch.Tensor:
        x, ids, weights = (t[self.rows] for t in (self.x.double(), self.ids, self.weights))
        out = torch.zeros_like(x)
        for expert in set(ids.flatten().tolist()):
            gate, up = (x @ self._gate_up.exact(expert).T).chunk(2, 1)
            shares = (weights * (ids == expert)).sum(1, keepdim=True)
            out += shares * ((torch.nn.functional.silu(gate) * up) @ self._down.exact(expert).T)
        return out
