"""The names of `flashinfer.utils` that engines import."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import torch

__all__ = ["FP4Tensor", "get_device_sm_count", "get_trtllm_gen_multi_ctas_kv_counter_bytes"]

# Entries are never dropped, because a captured graph may read them.
_cache_buf: dict[tuple[str, torch.device | str], torch.Tensor] = {}


@dataclass(eq=False)
class FP4Tensor:
    """Holds NVFP4 data and its scales. It checks nothing, and every call refuses it as `out`."""

    data: torch.Tensor
    scale: torch.Tensor
    scale_start_index: int = 0
    original_shape: tuple[int, ...] | None = None
    dtype: str = field(default="nvfp4", init=False)


@functools.cache
def get_device_sm_count(device: torch.device) -> int:
    """The multiprocessors of a GPU. The CPU counts as one."""
    if torch.device(device).type == "cpu":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def get_trtllm_gen_multi_ctas_kv_counter_bytes(
    batch_size: int, num_qo_heads: int, sm_count: int
) -> int:
    """The size of FlashInfer's `multi_ctas_kv_counter_buffer`. pagewarp never touches it."""
    counters = max(batch_size * num_qo_heads, sm_count)
    return 4 * (counters + -counters % 8)


def _ceil_pow2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _get_range_buf(seq_len: int, device: torch.device | str) -> torch.Tensor:
    """0, 1, ..., seq_len - 1 as int32. Callers share it, and must not write to it."""
    return _multiples(1, seq_len, device)


def _multiples(step: int, count: int, device: torch.device | str) -> torch.Tensor:
    """The first `count` multiples of `step`, from 0."""
    size = _ceil_pow2(count)
    key = (f"range_{size}" if step == 1 else f"range_{size}_by_{step}", device)
    values = _cache_buf.get(key)
    if values is None:
        values = torch.arange(0, size * step, step, dtype=torch.int32, device=device)
        # What is made during a capture is filled only when that graph is replayed.
        if not (values.is_cuda and torch.cuda.is_current_stream_capturing()):
            _cache_buf[key] = values
    return values[:count]
