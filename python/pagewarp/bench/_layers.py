"""The workloads of norms, gates and quantisers, in bfloat16."""

from collections.abc import Callable, Iterator

import torch

from pagewarp._layers import gated_activation, norm, quantize
from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._layer_cases import LayerCase
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_CHECKED_ROWS = 64
GROUP = 128
EPS = 1e-6
_MOST_CALLS = 4  # On one copy, in one replay of a graph.
BOUND = 0.005  # On a row's relative L2 error. Rounding to bfloat16 gives about 0.002.
_FP8_BOUND = 0.04


class LayerWorkload:
    """Standard normal rows. A norm with a residual works in place."""

    def __init__(self, case: LayerCase, device: str) -> None:
        self.case = case
        tokens, width = case.tokens, case.width
        adds, gates = case.operation == "add_rmsnorm", case.operation == "silu"
        input_bytes = 2 * tokens * width * (2 if adds or gates else 1)
        self.flops = 0
        self.bytes_moved = input_bytes + tokens * width * ((1 if case.fp8 else 2) + 2 * adds)
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(input_bytes)
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)

        self.x = [normal(tokens, 2 * width if gates else width) for _ in range(self.copies)]
        self.residuals = [normal(tokens, width) if adds else None for _ in range(self.copies)]
        self.weight = normal(width)
        dtype = torch.float8_e4m3fn if case.fp8 else torch.bfloat16
        out = torch.empty(tokens, width, dtype=dtype, device=device)
        self._outs = self.x if adds and not case.fp8 else [out] * self.copies
        groups = width // GROUP if case.fp8 == "group" else 1
        self._scales = torch.empty(groups, tokens, device=device).T if case.fp8 else None
        self._rows = sampled_rows(out)
        self._first = self.x[0][self._rows]

    def candidate(self) -> Candidate:
        return Candidate(self._call, self._check)

    def _call(self, copy: int) -> object:
        x, out, scales = self.x[copy], self._outs[copy], self._scales
        if self.case.operation == "silu":
            return gated_activation(x, out=out, scales=scales)
        if self.case.operation == "quantize":
            return quantize(x, out, scales=scales)
        residual = self.residuals[copy]
        return norm(x, self.weight, eps=EPS, residual=residual, out=out, scales=scales)

    def _check(self, compute: Callable[[], object]) -> float:
        """`compute` may call any of the copies, more than once."""
        out, residual = self._outs[0], self.residuals[0]
        self.reset()
        if out is not self.x[0]:
            out.view(torch.uint8).fill_(0xFF)
        compute()
        return self.error_of(out, self._scales, residual)

    def reset(self) -> None:
        """Gives every copy the same sampled rows."""
        for x, other in zip(self.x, self.residuals, strict=True):
            x[self._rows] = self._first
            if other is not None:
                other[self._rows] = self._first.flip(1)

    def error_of(
        self, out: torch.Tensor, scales: torch.Tensor | None, residual: torch.Tensor | None
    ) -> float:
        """Of the results of calls since `reset`."""
        got = out.view(torch.uint8)[self._rows].view(out.dtype).double()
        if scales is not None:
            got *= scales[self._rows].repeat_interleave(got.shape[1] // scales.shape[1], 1)
        bound = _FP8_BOUND if self.case.fp8 else BOUND
        if residual is None:
            return checked_error(got, self._exact(), bound)
        total = residual[self._rows]
        exact = min(self._exact_sums(), key=lambda sums: _worst(total, sums))
        checked_error(total, exact, BOUND)
        return checked_error(got, self._normalised(exact), bound)

    def _exact(self) -> torch.Tensor:
        x = self._first.double()
        if self.case.operation == "silu":
            gate, up = x.chunk(2, 1)
            return gate * gate.sigmoid() * up
        return self._normalised(x) if self.case.operation == "rmsnorm" else x

    def _exact_sums(self) -> Iterator[torch.Tensor]:
        """The residual after each call on one copy."""
        x, total = self._first.double(), self._first.flip(1).double()
        for _ in range(_MOST_CALLS):
            total = total + x
            yield total
            x = x if self.case.fp8 else self._normalised(total).bfloat16().double()
            total = total.bfloat16().double()

    def _normalised(self, rows: torch.Tensor) -> torch.Tensor:
        return rows * (rows.square().mean(1, keepdim=True) + EPS).rsqrt() * self.weight


def sampled_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced, from the first to the last."""
    count = min(len(tensor), _CHECKED_ROWS)
    return torch.linspace(0, len(tensor) - 1, count, device=tensor.device).round().long()


def checked_error(got: torch.Tensor, exact: torch.Tensor, bound: float) -> float:
    error = _worst(got, exact)
    if error > bound:
        raise WrongResultError(f"a row has a relative error of {error:.3g}; the bound is {bound}")
    return error


def _worst(got: torch.Tensor, exact: torch.Tensor) -> float:
    errors = (got - exact).norm(dim=-1) / exact.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())
