"""Turns the arguments of FlashInfer's MLA calls into those of the native API."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from pagewarp.flashinfer import _common
from pagewarp.flashinfer._common import Scale

LATENT, ROPE = 512, 64
HALF_OUTPUT = "the output of MLA is float16 or bfloat16"
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def check_widths(operation: str, **widths: int | None) -> None:
    """Takes the latent width and then the rotary one, under the caller's names."""
    for (name, width), allowed in zip(widths.items(), ((LATENT,), (ROPE, 0)), strict=True):
        if width not in allowed:
            rule = " or ".join(map(str, allowed))
            raise ValueError(f"{operation}: {name} is {width}; it must be {rule}")


def working_dtype(
    operation: str, q: torch.dtype, kv: torch.dtype, out: torch.dtype | None
) -> torch.dtype:
    """The type of the output, to which an FP8 query is widened."""
    if out is not None and out not in _HALF_DTYPES:
        _common.unsupported(operation, f"an output of {out}", HALF_OUTPUT)
    if q in (torch.float8_e4m3fn, torch.float8_e5m2):
        return out or (kv if kv in _HALF_DTYPES else torch.bfloat16)
    if out not in (None, q):
        _common.unsupported(operation, f"an output of {out}", f"it has the queries' type, {q}")
    return q


def options(
    scale: Scale, bmm2_scale: Scale, sinks: torch.Tensor | Sequence[torch.Tensor] | None
) -> dict[str, Any]:
    """The keywords of a native run. `scale` multiplies the scores, and `bmm2_scale` the output."""
    found: dict[str, Any] = {"scale": scale}
    if isinstance(scale, torch.Tensor):
        found.update(scale=1.0, q_scale=scale.float())
    if isinstance(bmm2_scale, torch.Tensor):
        found["out_scale"] = bmm2_scale.float().reciprocal()
    elif bmm2_scale is not None and bmm2_scale != 1:
        found["out_scale"] = 1 / bmm2_scale if bmm2_scale else math.inf
    if sinks is not None:
        joined = sinks if isinstance(sinks, torch.Tensor) else torch.cat([*sinks])
        found["sinks"] = joined.float().flatten()
    return found


def page_lists(
    qo_indptr: torch.Tensor, kv_indptr: torch.Tensor, kv_lens: torch.Tensor, page_size: int
) -> Sequence[torch.Tensor]:
    """The query ranges, page ranges and last pages' lengths of twice as many requests.

    A length may leave some listed pages unused, which native page lists cannot say. So each
    request is followed by one that has those pages and no query.
    """
    starts = kv_indptr[:-1]
    used = torch.minimum(((kv_lens - 1) // page_size + 1).clamp_(min=0), kv_indptr.diff())
    indptr = torch.cat([torch.stack([starts, starts + used], 1).flatten(), kv_indptr[-1:]])
    return _doubled(qo_indptr)[1:], indptr, _doubled(kv_lens - (used - 1) * page_size)


def _doubled(values: torch.Tensor) -> torch.Tensor:
    return torch.stack([values, values], 1).flatten()
