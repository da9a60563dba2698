"""What each call does before its op, in code that Dynamo traces: mostly allocating outputs.

Each function completes the arguments and returns the call's result. Arguments that are wrong are
left for the op, which refuses them as the eager call does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import pagewarp
from pagewarp._mla import _LATENT_DIM
from pagewarp.torch._op import Arguments

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def _output(
    given: Arguments, name: str, like: Any, shape: Sequence[int], dtype: object = None
) -> Any:
    if given.get(name) is None:
        kind = getattr(torch, dtype) if isinstance(dtype, str) else dtype or like.dtype
        given[name] = torch.empty(shape, dtype=kind, device=like.device)  # type: ignore[arg-type]
    return given[name]


def like_x(given: Arguments) -> Any:
    return _output(given, "out", given["x"], given["x"].shape)


def attention_state(given: Arguments, value_dim: int, dtype: object) -> Any:
    q = given["q"]
    out = _output(given, "out", q, (*q.shape[:-1], value_dim), dtype)
    if given.pop("return_lse", False):
        return out, _output(given, "lse", q, q.shape[:2], torch.float32)
    return out


def attention(given: Arguments) -> Any:
    usual = torch.float16 if given["q"].dtype == torch.float16 else torch.bfloat16
    return attention_state(given, given["v"].shape[-1], given.get("out_dtype") or usual)


def merge_states(given: Arguments) -> Any:
    first = given["outs"][0]
    out = _output(given, "out", first, first.shape)
    return out, _output(given, "lse", first, first.shape[:2], torch.float32)


def sparse_mla(given: Arguments) -> Any:
    return attention_state(given, _LATENT_DIM, None)


def indexer_logits(given: Arguments) -> Any:
    if given.get("out") is not None:
        return given["out"]
    keys, columns = given["keys"], given.pop("max_keys", None)
    if columns is None and isinstance(keys, pagewarp.PagedIndexerKeys):
        paged: Any = keys
        columns = paged.pages.shape[1] * paged.cache.shape[1]
    elif columns is None:
        columns = keys.k.shape[0]
    shape, dtype = (given["q"].shape[0], columns), given.pop("out_dtype", None) or torch.float32
    return _output(given, "out", given["weights"], shape, dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _schedule_rows(device: torch.device) -> int:
    return pagewarp.indexer_schedule_rows(device=device)


def indexer_schedule(given: Arguments) -> Any:
    lengths = given["lengths"]
    return _output(given, "out", lengths, (_schedule_rows(lengths.device), 2), torch.int32)


def indexer_select(given: Arguments) -> Any:
    return _output(given, "out", given["weights"], (given["q"].shape[0], given["k"]), torch.int32)


def top_k(given: Arguments) -> Any:
    scores = given["scores"]
    return _output(given, "out", scores, (*scores.shape[:1], given["k"]), torch.int32)


def _seed(operation: str, given: Arguments, like: torch.Tensor) -> None:
    """A fresh seed is drawn in the graph, where the compiler knows it for random. The op is then
    a pure function, and two calls that look alike are never taken for one."""
    if given.get("seed") is None:
        offset = given.get("offset", 0)
        if not (isinstance(offset, int) and offset == 0) or given.get("advance"):
            raise ValueError(
                f"{operation}: offset or advance is set; they need an int or tensor seed"
            )
        given["seed"] = torch.randint(1 << 62, (1,), dtype=torch.int64, device=like.device)
    for name in ("seed", "offset"):
        if isinstance(given.get(name), int) and given[name] >= 1 << 63:
            given[name] -= 1 << 64


def sample(given: Arguments) -> Any:
    scores, rows = given["scores"], given.get("rows")
    _seed("sample", given, scores)
    return _output(given, "out", scores, (scores if rows is None else rows).shape[:1], torch.int32)


def filter_scores(given: Arguments) -> Any:
    return _output(given, "out", given["scores"], given["scores"].shape)


def verify_drafts(given: Arguments) -> Any:
    probs = given["target_probs"]
    _seed("verify_drafts", given, probs)
    return _output(given, "out", probs, probs.shape[:2], torch.int32)


def gated_activation(given: Arguments) -> Any:
    x = given["x"]
    return _output(given, "out", x, (*x.shape[:-1], x.shape[-1] // 2))


def apply_rope(given: Arguments) -> Any:
    q, k = given["q"], given.get("k")
    if k is not None and given.get("cache") is None:
        _output(given, "k_out", k, k.shape)
    return _output(given, "q_out", q, q.shape), given.get("k_out")


def _product_dtype(given: Arguments) -> torch.dtype:
    bias = given.get("bias")
    return torch.float16 if bias is not None and bias.dtype == torch.float16 else torch.bfloat16


def scaled_gemm(given: Arguments) -> Any:
    a, dtype = given["a"], given.get("out_dtype") or _product_dtype(given)
    return _output(given, "out", a, (*a.shape[:1], *given["weights"].shape[:1]), dtype)


def packed_gemm(given: Arguments) -> Any:
    rows = given["a"]
    dtype = rows.dtype if rows.dtype in _HALF_DTYPES else _product_dtype(given)
    return _output(given, "out", rows, (*rows.shape[:1], given["weights"].shape[-2]), dtype)


def route_tokens(given: Arguments) -> Any:
    logits = given["logits"]
    shape = (*logits.shape[:1], given["picks"])
    ids = _output(given, "ids", logits, shape, torch.int32)
    return ids, _output(given, "weights", logits, shape, torch.float32)
