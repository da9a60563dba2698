"""Prefills a few prompts in two chunks and then decodes, with their keys spread over all ranks.

    torchrun --standalone --nproc-per-node=4 examples/context_parallel.py

It takes NCCL and one GPU for each rank, or gloo if there is no GPU. Without torchrun it is a world
of one. With NCCL, the decode step is a CUDA graph.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

import pagewarp
from pagewarp.distributed import DecodePlan, PrefillPlan, Share, share_len

QUERY_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 8, 2, 128, 16
CHUNKS = [[400, 3, 77], [25, 0, 120]]  # The new tokens of each request, in two steps.
REQUESTS, MAX_LEN, DECODE_STEPS = 3, 512, 4


class Layer:
    """Stands for a model: it knows every token's query, key and value, and keeps a rank's cache."""

    def __init__(self, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)  # The same on every rank.
        self.q, self.k, self.v = (
            torch.randn(REQUESTS, MAX_LEN, heads, HEAD_DIM, generator=generator)
            .bfloat16()
            .to(device)
            for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS)
        )
        width = -(-share_len(MAX_LEN, dist.get_rank(), dist.get_world_size()) // PAGE_SIZE)
        self.pages = torch.arange(REQUESTS * width, dtype=torch.int32).view(-1, width).to(device)
        self.k_cache, self.v_cache = self.k.new_empty(
            2, REQUESTS * width, PAGE_SIZE, KV_HEADS, HEAD_DIM
        )

    def __call__(
        self, plan: PrefillPlan | DecodePlan, requests: torch.Tensor, share: Share
    ) -> torch.Tensor:
        """`requests` has the request of each new token of the whole batch."""
        q, k, v = (x[requests[share.rows], share.positions] for x in (self.q, self.k, self.v))
        pagewarp.append_kv(k, v, self.k_cache, self.v_cache, share.slots)
        return plan.run(q, self.k_cache, self.v_cache, causal=True)

    def check(self, step: str, out: torch.Tensor, requests: torch.Tensor, share: Share) -> None:
        """Compares every rank's output with float64."""
        worst = torch.zeros(1, device=out.device)
        for b in range(REQUESTS):
            rows = requests[share.rows] == b
            positions = share.positions[rows]
            q = self.q[b, positions].double().view(-1, KV_HEADS, QUERY_HEADS // KV_HEADS, HEAD_DIM)
            scores = torch.einsum("thgd,nhd->thgn", q, self.k[b].double()) / HEAD_DIM**0.5
            hidden = torch.arange(MAX_LEN, device=out.device) > positions[:, None, None, None]
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            exact = torch.einsum("thgn,nhd->thgd", weights, self.v[b].double()).flatten(1, 2)
            errors = (out[rows] - exact).norm(dim=-1) / exact.norm(dim=-1)
            worst = torch.cat([worst, errors.flatten().float().nan_to_num(1.0)])
        worst = worst.max()
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            place = f"{dist.get_world_size()} ranks on {out.device.type}"
            print(f"{place}: {step}, worst relative error {worst.item():.4f}")
        if not worst < 0.005:
            raise SystemExit("the result is wrong")


def captured(
    step: Callable[[], tuple[torch.Tensor, Share]],
) -> Callable[[], tuple[torch.Tensor, Share]]:
    step()  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own.
        results = step()

    def replay() -> tuple[torch.Tensor, Share]:
        graph.replay()
        return results

    return replay


def prefill(layer: Layer, device: torch.device) -> list[int]:
    plan = PrefillPlan(
        query_heads=QUERY_HEADS,
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        dtype=torch.bfloat16,
        page_size=PAGE_SIZE,
        max_requests=REQUESTS,
        max_query_tokens=max(map(sum, CHUNKS)),
        device=device,
    )
    lengths = [0] * REQUESTS
    for new in CHUNKS:
        lengths = [old + count for old, count in zip(lengths, new, strict=True)]
        requests = torch.repeat_interleave(torch.tensor(new)).to(device)
        share = plan.schedule(layer.pages, lengths, new)
        layer.check(f"prefill to {lengths}", layer(plan, requests, share), requests, share)
    return lengths


def decode(layer: Layer, device: torch.device, lengths: list[int]) -> None:
    plan = DecodePlan(
        query_heads=QUERY_HEADS,
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        dtype=torch.bfloat16,
        page_size=PAGE_SIZE,
        max_requests=REQUESTS,
        device=device,
    )
    requests = torch.arange(REQUESTS, device=device)
    kv_lens = torch.tensor(lengths, dtype=torch.int32, device=device)

    def step() -> tuple[torch.Tensor, Share]:
        share = plan.schedule(layer.pages, kv_lens)
        return layer(plan, requests, share), share

    run_step = captured(step) if device.type == "cuda" else step
    for _ in range(DECODE_STEPS):
        kv_lens += 1  # A graph keeps addresses, so its inputs change in place.
        out, share = run_step()
        layer.check(f"decode to {kv_lens.tolist()}", out, requests, share)
    if plan.take_status() != pagewarp.Status.OK:
        raise SystemExit("a page table is wrong")


def main() -> None:
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")  # A world of one needs no network.
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    layer = Layer(device)
    decode(layer, device, prefill(layer, device))
    dist.destroy_process_group()  # Only now that the graph is gone: NCCL would wait for it.


if __name__ == "__main__":
    main()
