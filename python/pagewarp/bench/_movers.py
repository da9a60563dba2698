"""Workloads for the traced calls that only move rows: `merge_states` and `append_kv`."""

from collections.abc import Callable
from typing import Any

import torch

import pagewarp
from pagewarp.bench._checks import check_rows, rounding_error, sample_rows
from pagewarp.bench._shaped_case import item_bytes
from pagewarp.bench._timing import copies_for
from pagewarp.bench._workload import Candidate, require_memory

_ARITHMETIC_BOUND = 1e-4


def _normal(generator: torch.Generator, dtype: str, *shape: int) -> torch.Tensor:
    values = torch.randn(shape, generator=generator, device=generator.device)
    return values.to(getattr(torch, dtype))


class MergeWorkload:
    def __init__(self, call: dict[str, Any], device: str) -> None:
        states, shape = call["states"], (call["tokens"], call["heads"], call["dim"])
        element = states * item_bytes(call["dtype"]) + item_bytes(call["out_dtype"])
        self.flops = 0
        self.bytes_moved: int = shape[0] * shape[1] * (shape[2] * element + 4 * (states + 1))
        require_memory(device, self.bytes_moved)
        self.copies = 1 if device == "cpu" else copies_for(self.bytes_moved)
        generator = torch.Generator(device).manual_seed(0)
        outs = [_normal(generator, call["dtype"], *shape) for _ in range(states)]
        lses = [_normal(generator, "float32", *shape[:2]) for _ in range(states)]
        self._inputs = [
            ([out.clone() for out in outs], [lse.clone() for lse in lses])
            for _ in range(self.copies)
        ]
        self._out = torch.empty(shape, dtype=getattr(torch, call["out_dtype"]), device=device)

    def candidate(self) -> Candidate:
        (outs, lses), out = self._inputs[0], self._out
        lse = torch.empty_like(lses[0])
        rows = torch.tensor(sample_rows(len(out)), device=out.device)
        weights = torch.stack([state[rows] for state in lses]).double().softmax(0)
        exact = (weights[..., None] * torch.stack([state[rows] for state in outs]).double()).sum(0)
        bound = _ARITHMETIC_BOUND + 2 * rounding_error(exact, out.dtype)

        def call(copy: int) -> object:
            return pagewarp.merge_states(*self._inputs[copy], out=out, lse=lse)

        def check(compute: Callable[[], object]) -> float:
            out.fill_(torch.nan)
            compute()
            return check_rows(out.float(), rows, exact, bound)

        return Candidate(call, check)


class AppendWorkload:
    """Writes to shuffled slots of a cache that just holds the tokens."""

    def __init__(self, call: dict[str, Any], device: str) -> None:
        tokens, heads, slots = call["tokens"], call["kv_heads"], call["page_size"] or 1
        dims, pages = (call["head_dim"], call["value_dim"]), -(-tokens // slots)
        element = item_bytes(call["dtype"]) + item_bytes(call["kv_dtype"])
        self.flops = 0
        self.bytes_moved: int = tokens * heads * sum(dims) * element
        require_memory(device, pages * slots * heads * sum(dims) * element)
        self.copies = 1 if device == "cpu" else copies_for(self.bytes_moved)
        generator = torch.Generator(device).manual_seed(0)
        k, v = (_normal(generator, call["dtype"], tokens, heads, dim) for dim in dims)
        self._inputs = [(k.clone(), v.clone()) for _ in range(self.copies)]
        self._slots = torch.randperm(pages * slots, generator=generator, device=device)[:tokens]

        def cache(dim: int, dtype: torch.dtype) -> torch.Tensor:
            if call["layout"] == "NHD":
                return torch.empty((pages, slots, heads, dim), dtype=dtype, device=device)
            return torch.empty((pages, heads, slots, dim), dtype=dtype, device=device).transpose(
                1, 2
            )

        self._caches = [cache(dim, getattr(torch, call["kv_dtype"])) for dim in dims]
        self._scales = [cache(1, torch.float32).fill_(1) for _ in dims]
        self._options: dict[str, Any] = {}
        if call["compute_scales"]:
            k_scale, v_scale = (scale[..., 0] for scale in self._scales)
            self._options = {"k_scale": k_scale, "v_scale": v_scale, "compute_scales": True}

    def candidate(self) -> Candidate:
        k_cache, v_cache = self._caches
        rows = torch.tensor(sample_rows(len(self._slots)), device=self._slots.device)

        def call(copy: int) -> None:
            k, v = self._inputs[copy]
            pagewarp.append_kv(k, v, k_cache, v_cache, self._slots, **self._options)

        def error_of(new: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor) -> float:
            stored = (cache.float() * scale).flatten(0, 1)[self._slots]
            bound = torch.finfo(cache.dtype).eps if new.dtype != cache.dtype else _ARITHMETIC_BOUND
            return check_rows(stored, rows, new.float()[rows].double(), bound)

        def check(compute: Callable[[], object]) -> float:
            for cache in self._caches:
                cache.fill_(torch.nan)
            compute()
            return max(map(error_of, self._inputs[0], self._caches, self._scales))

        return Candidate(call, check)
