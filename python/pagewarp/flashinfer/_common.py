"""Turns FlashInfer's argument values into those of the native API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn, cast

import torch

from pagewarp._options import Layout, Rope

DType = torch.dtype | str
Cache = torch.Tensor | Sequence[torch.Tensor]
Scale = float | torch.Tensor | None

LOG2_E = 1.4426950408889634
APPROXIMATE = "attention is always exact and dense"
NO_PROFILER = "the kernels have no built-in profiler"
NVFP4 = "NVFP4 caches are not supported"


def unsupported(operation: str, name: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"{operation}: {name} is not supported: {reason}")


def refuse(operation: str, reason: str, **arguments: object) -> None:
    """Raises for the first of these arguments that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            unsupported(operation, name, reason)


def checked_layout(operation: str, kv_layout: str) -> Layout:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"{operation}: kv_layout is {kv_layout!r}; it must be 'NHD' or 'HND'")
    return cast(Layout, kv_layout)


def torch_dtype(operation: str, name: str, dtype: DType) -> torch.dtype:
    """Reads a data type or its name. FlashInfer stores NVFP4 as uint8."""
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{operation}: {name} is {dtype!r}; it must be a torch.dtype or its name")
    if found is torch.uint8:
        unsupported(operation, f"{name}=uint8", NVFP4)
    return found


def split_cache(
    operation: str, cache: Cache, layout: Layout, name: str = "paged_kv_cache"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Views any form of paged cache as keys and values that a native call takes in `layout`."""
    if isinstance(cache, torch.Tensor):
        if cache.ndim not in (4, 5) or cache.shape[1] != 2:
            raise ValueError(
                f"{operation}: {name} has shape {list(cache.shape)}; "
                "it must have 4 or 5 axes, of which the second has size 2"
            )
        k, v = cache.unbind(1)
    elif isinstance(cache, (tuple, list)) and len(cache) == 2:
        k, v = cache
    else:
        raise TypeError(
            f"{operation}: {name} is of type {type(cache).__name__}; "
            "it must be a tensor, or a pair of tensors"
        )
    if k.dtype is torch.uint8:
        unsupported(operation, f"{name} of dtype uint8", NVFP4)
    if layout == "HND" and k.ndim == 3:  # Pages of one token: [pages, heads, dim] in both layouts.
        return k.unsqueeze(2), v.unsqueeze(2)
    return k, v


def score_options(
    operation: str,
    *,
    sm_scale: float | None = None,
    window_left: int | None = -1,
    logits_soft_cap: float | None = None,
    pos_encoding_mode: str = "NONE",
    rope_scale: float | None = None,
    rope_theta: float | None = None,
) -> dict[str, Any]:
    """The keywords of a native run. Options that are off are left out."""
    options: dict[str, Any] = {}
    if sm_scale is not None:
        options["scale"] = float(sm_scale)
    if window_left is not None and window_left >= 0:
        options["window_left"] = int(window_left)
    if logits_soft_cap:
        options["soft_cap"] = float(logits_soft_cap)
    if pos_encoding_mode == "ROPE_LLAMA":
        options["rope"] = Rope(
            theta=1e4 if rope_theta is None else float(rope_theta),
            scale=1.0 if rope_scale is None else float(rope_scale),
        )
    elif pos_encoding_mode == "ALIBI":
        options["alibi"] = True
    elif pos_encoding_mode != "NONE":
        raise ValueError(
            f"{operation}: pos_encoding_mode is {pos_encoding_mode!r}; "
            "it must be 'NONE', 'ROPE_LLAMA' or 'ALIBI'"
        )
    return options


def as_float32(value: Any) -> Any:
    """A scale or sinks as the native API takes them. Numbers and None pass through."""
    return value.float() if isinstance(value, torch.Tensor) else value


def product(first: Scale, second: Scale) -> Any:
    """Two scales as one, where None stands for no scale."""
    if first is None or second is None:
        return as_float32(second if first is None else first)
    return as_float32(first) * as_float32(second)


def alibi_slopes(heads: int, device: torch.device) -> torch.Tensor:
    """The standard slopes, as float32 [heads]. They are made on the device, with no copy."""
    whole = 1 << (heads.bit_length() - 1)
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))
