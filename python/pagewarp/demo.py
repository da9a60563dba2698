"""`python -m pagewarp.demo`: one serving step over a paged cache, checked and timed.

It needs PyTorch, and runs on the GPU if PyTorch finds one.
"""

import sys
import time
from collections.abc import Callable
from itertools import accumulate

import torch

import pagewarp

__all__: list[str] = []

_QUERY_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_ERROR_BOUND = 0.005
# (queries, keys): a prompt, a later chunk of another, a speculative check, and decodes.
_REQUESTS = [(512, 512), (128, 2048), (4, 3000), *((1, 200 * n + 7) for n in range(1, 14))]


def _worst_error(out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> float:
    """Of one request's rows, as relative L2 distance from causal attention in float64."""
    grouped = torch.unflatten(q.double(), 1, (_KV_HEADS, -1))
    scores = torch.einsum("ihgd,jhd->hgij", grouped, k.double()) * _HEAD_DIM**-0.5
    hidden = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(len(k) - len(q) + 1)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    exact = torch.einsum("hgij,jhd->ihgd", weights, v.double()).flatten(1, 2)
    errors = (out - exact).norm(dim=-1) / exact.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())


def _seconds_per_call(call: Callable[[], object], device: str) -> float:
    calls = 200 if device == "cuda" else 3
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _main() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    query_starts = [0, *accumulate(queries for queries, _ in _REQUESTS)]
    kv_lens = [keys for _, keys in _REQUESTS]
    width = -(-max(kv_lens) // _PAGE_SIZE)
    table = torch.randperm(len(kv_lens) * width, dtype=torch.int32, device=device).view(-1, width)
    q = torch.randn(query_starts[-1], _QUERY_HEADS, _HEAD_DIM, device=device).bfloat16()
    k, v = torch.randn(2, table.numel(), _PAGE_SIZE, _KV_HEADS, _HEAD_DIM, device=device).bfloat16()

    plan = pagewarp.AttentionPlan(  # Once.
        query_heads=_QUERY_HEADS,
        kv_heads=_KV_HEADS,
        head_dim=_HEAD_DIM,
        dtype=torch.bfloat16,
        page_size=_PAGE_SIZE,
        max_requests=64,
        max_query_tokens=2048,
        device=device,
    )
    plan.schedule(  # Once a step.
        torch.tensor(query_starts, dtype=torch.int32, device=device),
        pagewarp.BlockTable(table, torch.tensor(kv_lens, dtype=torch.int32, device=device)),
    )
    out = plan.run(q, k, v, causal=True)  # Once a layer.

    error = 0.0
    for pages, keys, start, end in zip(
        table, kv_lens, query_starts, query_starts[1:], strict=False
    ):
        own_k, own_v = (cache[pages].flatten(0, 1)[:keys] for cache in (k, v))
        error = max(error, _worst_error(out[start:end], q[start:end], own_k, own_v))
    seconds = _seconds_per_call(lambda: plan.run(q, k, v, causal=True, out=out), device)
    pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in _REQUESTS)
    gflops = 4 * pairs * _QUERY_HEADS * _HEAD_DIM / seconds / 1e9
    right = error < _ERROR_BOUND and plan.take_status() == pagewarp.Status.OK

    print(f"batch:  {len(kv_lens)} requests, {len(q)} queries, {sum(kv_lens)} keys, bfloat16")
    print(f"device: {torch.cuda.get_device_name() if device == 'cuda' else 'CPU (found no GPU)'}")
    print(f"error:  {error:.4f} in the worst row, against float64: {'right' if right else 'WRONG'}")
    print(f"speed:  {seconds * 1e6:,.0f} us a layer, {gflops:,.0f} GFLOP/s")
    return int(not right)


if __name__ == "__main__":
    sys.exit(_main())
