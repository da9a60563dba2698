"""The peers of norms, gates, quantisers and RoPE."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.functional import rms_norm, silu

from pagewarp.bench._layers import EPS, GROUP, LayerWorkload
from pagewarp.bench._rope import RopeWorkload
from pagewarp.bench._torch_peers.common import Peers, allocating
from pagewarp.bench._workload import Candidate

_E4M3 = torch.float8_e4m3fn


def of_layer(work: LayerWorkload) -> Peers:
    return {"torch-eager": partial(_layer, work)}


def _layer(work: LayerWorkload) -> Candidate:
    """It leaves the inputs alone, and returns a residual's sum after the other results."""
    case = work.case

    def compute(copy: int) -> list[torch.Tensor]:
        x, residual = work.x[copy], work.residuals[copy]
        sums = [] if residual is None else [x := x + residual]
        if case.operation == "silu":
            gate, up = x.chunk(2, 1)
            x = silu(gate).mul_(up)
        elif case.operation != "quantize":
            x = rms_norm(x, [case.width], work.weight, EPS)
        if case.fp8:
            return [*_quantised(x, GROUP if case.fp8 == "group" else case.width), *sums]
        return [x, *sums]

    def error_of(out: torch.Tensor, *rest: torch.Tensor) -> float:
        residual = None if work.residuals[0] is None else rest[-1]
        return work.error_of(out, rest[0] if case.fp8 else None, residual)

    candidate = allocating(compute, error_of)

    def check(run: Callable[[], object]) -> float:
        work.reset()
        return candidate.check(run)

    return Candidate(candidate.call, check)


def _quantised(x: torch.Tensor, columns: int) -> tuple[torch.Tensor, torch.Tensor]:
    groups = x.view(len(x), -1, columns)
    scales = groups.abs().amax(2, keepdim=True).float() / torch.finfo(_E4M3).max
    return (groups / scales).to(_E4M3).flatten(1), scales.squeeze(2)


def of_rope(work: RopeWorkload) -> Peers:
    return {"torch-eager": partial(_rope, work)}


def _rope(work: RopeWorkload) -> Candidate:
    """It always reads a table."""
    table = work.cos_sin.float()
    k_cache, v_cache = (part.new_empty(part.shape) for part in work.inputs[0][1:])

    def compute(copy: int) -> list[torch.Tensor]:
        q, k, v = work.inputs[copy]
        cos, sin = table.index_select(0, work.positions).unsqueeze(1).chunk(2, 2)
        q, k = (_rotated(x, cos, sin) for x in (q, k))
        if not work.case.appends:
            return [q, k, v_cache]
        return [q, k_cache.index_copy_(0, work.slots, k), v_cache.index_copy_(0, work.slots, v)]

    return allocating(compute, work.error_of)


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, 2)
    halves = torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin)
    return torch.cat([half.to(x.dtype) for half in halves], 2)
