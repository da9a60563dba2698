"""Decodes a few steps over a paged cache. On a GPU, schedule and run are captured in one CUDA
graph, which is then replayed as the requests grow."""

from collections.abc import Callable

import torch

import pagewarp

QUERY_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
PAGE_SIZE, TABLE_WIDTH = 16, 64
KV_LENS = [5, 300, 1000, 47]
STEPS = 4


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def expected(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pages: torch.Tensor, kv_len: int
) -> torch.Tensor:
    """The output for one token of one request, in float64."""
    keys, values = (cache[pages].flatten(0, 1)[:kv_len].double() for cache in (k, v))
    queries = q.double().view(KV_HEADS, -1, HEAD_DIM)
    weights = (torch.einsum("hgd,nhd->hgn", queries, keys) / HEAD_DIM**0.5).softmax(-1)
    return torch.einsum("hgn,nhd->hgd", weights, values).flatten(0, 1)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    requests = len(KV_LENS)
    cache_shape = (requests * TABLE_WIDTH, PAGE_SIZE, KV_HEADS, HEAD_DIM)
    k = torch.randn(cache_shape, dtype=torch.bfloat16, device=device)
    v = torch.randn_like(k)
    q = torch.empty(requests, QUERY_HEADS, HEAD_DIM, dtype=torch.bfloat16, device=device)
    out = torch.empty_like(q)
    query_indptr = torch.arange(requests + 1, dtype=torch.int32, device=device)
    table = torch.randperm(len(k), dtype=torch.int32, device=device).view(requests, TABLE_WIDTH)
    kv_lens = torch.tensor(KV_LENS, dtype=torch.int32, device=device)

    plan = pagewarp.AttentionPlan(
        query_heads=QUERY_HEADS,
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        dtype=torch.bfloat16,
        page_size=PAGE_SIZE,
        max_requests=requests,
        max_query_tokens=requests,
        max_query_len=1,
        device=device,
    )

    def step() -> None:
        plan.schedule(query_indptr, pagewarp.BlockTable(table, kv_lens))
        plan.run(q, k, v, causal=True, out=out)  # A model does this once for each layer.

    run_step = captured(step) if device == "cuda" else step
    for _ in range(STEPS):
        # A graph keeps addresses, so its inputs change in place.
        q.normal_()
        kv_lens += 1
        run_step()

        lens = kv_lens.tolist()
        exact = torch.stack([expected(q[b], k, v, table[b], lens[b]) for b in range(requests)])
        error = ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()
        print(f"{device}: lengths {lens}, worst relative error {error:.4f}")
        if not error < 0.005 or plan.take_status() != pagewarp.Status.OK:
            raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
