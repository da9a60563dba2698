"""Other libraries' ways to compute an attention workload."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._report import describe
from pagewarp.bench._workload import Candidate

_FLASHINFER_WORKSPACE_BYTES = 512 << 20


def flashinfer_module() -> Any:
    return importlib.import_module("flashinfer")


def flashinfer_absence() -> str | None:
    """Why there is no real FlashInfer to time, or None if there is one."""
    try:
        home = flashinfer_module().BatchDecodeWithPagedKVCacheWrapper.__module__
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "flashinfer":
            return "FlashInfer is not installed"
        return f"FlashInfer cannot be imported ({describe(error)})"
    return "flashinfer is pagewarp's adapter here" if home.startswith("pagewarp.") else None


def torch_peers(work: AttentionWorkload) -> dict[str, Callable[[], Candidate]]:
    """By name, the set-up of each of PyTorch's kernels that can do this job."""
    case = work.case
    if not case.is_plain or len(set(case.requests)) != 1:
        return {}
    if work.device == "cpu":
        return {
            "torch-float32": partial(dense_sdpa, work, SDPBackend.FLASH_ATTENTION, torch.float32)
        }
    peers: dict[str, Callable[[], Candidate]] = {}
    peers["torch-flash"] = partial(dense_sdpa, work, SDPBackend.FLASH_ATTENTION)
    queries, keys = case.requests[0]
    if not case.causal or queries in (1, keys):  # PyTorch gives cuDNN only a top-left mask.
        peers["torch-cudnn"] = partial(dense_sdpa, work, SDPBackend.CUDNN_ATTENTION)
    return peers


def attention_peers(work: AttentionWorkload) -> dict[str, Callable[[], Candidate]]:
    """Likewise of every installed peer."""
    case, peers = work.case, torch_peers(work)
    if case.is_plain and work.device != "cpu" and flashinfer_absence() is None:
        for backend in ("fa2", "fa3"):
            peers[f"flashinfer-{backend}"] = partial(_flashinfer_prefill, work, backend)
        if case.page_size and all(queries == 1 for queries, _ in case.requests):
            peers["flashinfer-decode"] = partial(_flashinfer_decode, work)
    return peers


def dense_sdpa(
    work: AttentionWorkload, backend: SDPBackend, dtype: torch.dtype | None = None
) -> Candidate:
    """PyTorch on contiguous KV, an easier job than paged. All requests have the same lengths."""
    count = len(work.case.requests)
    queries, keys = work.case.requests[0]
    q, k, v = work.inputs[0]
    dense = [torch.unflatten(q, 0, (count, queries))]
    dense += [torch.stack([work.tokens_of(cache, b) for b in range(count)]) for cache in (k, v)]
    inputs = [
        [tensor.to(dtype or q.dtype, copy=True).transpose(1, 2) for tensor in dense]
        for _ in range(work.copies)
    ]
    mask: dict[str, Any] = {}
    if work.case.causal and queries == keys:
        mask["is_causal"] = True
    elif work.case.causal and queries > 1:
        mask["attn_mask"] = causal_lower_right(queries, keys)
    out = torch.empty_like(inputs[0][0])

    def call(copy: int) -> None:
        nonlocal out
        q, k, v = inputs[copy]
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(q, k, v, enable_gqa=True, **mask)

    def check(compute: Callable[[], object]) -> float:
        out.fill_(torch.nan)
        compute()
        return work.error_of(out.transpose(1, 2).flatten(0, 1))

    return Candidate(call, check)


def _flashinfer_prefill(work: AttentionWorkload, backend: str) -> Candidate:
    flashinfer = flashinfer_module()
    case = work.case
    heads = (case.query_heads, case.kv_heads, case.head_dim)
    options = {"causal": case.causal, "q_data_type": work.out.dtype}
    if case.page_size is None:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace(), backend=backend)
        wrapper.plan(work.query_indptr, work.kv_indptr, *heads, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), backend=backend)
        index = (work.query_indptr, work.kv_indptr, work.pages, work.last_page_len)
        wrapper.plan(*index, *heads, case.page_size, **options)
    return _flashinfer_candidate(work, wrapper)


def _flashinfer_decode(work: AttentionWorkload) -> Candidate:
    flashinfer = flashinfer_module()
    case = work.case
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace())
    index = (work.kv_indptr, work.pages, work.last_page_len)
    heads = (case.query_heads, case.kv_heads, case.head_dim)
    wrapper.plan(*index, *heads, case.page_size, q_data_type=work.out.dtype)
    return _flashinfer_candidate(work, wrapper)


def _flashinfer_candidate(work: AttentionWorkload, wrapper: Any) -> Candidate:
    def call(copy: int) -> object:
        q, k, v = work.inputs[copy]
        if work.case.page_size is None:
            return wrapper.run(q, k, v, out=work.out)
        return wrapper.run(q, (k, v), out=work.out)

    def check(compute: Callable[[], object]) -> float:
        work.out.fill_(torch.nan)
        compute()
        return work.error_of(work.out)

    return Candidate(call, check)


def workspace() -> torch.Tensor:
    return torch.zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
