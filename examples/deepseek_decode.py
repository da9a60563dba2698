"""The attention of one DeepSeek V3.2 layer, for a few decode steps.

A step writes both caches, scores every cached token with the indexer, keeps the best 2048, and
attends to those alone. On a GPU it is one CUDA graph, which is replayed as the requests grow.
"""

from collections.abc import Callable

import torch

import pagewarp

HEADS, LATENT, ROPE, RECORD_BYTES = 128, 512, 64, 656
INDEX_HEADS, INDEX_DIM, INDEX_BYTES = 64, 128, 132
TOP_K, SCALE = 2048, 192**-0.5
PAGE_SIZE, TABLE_WIDTH = 64, 128
PROMPT_LENS = [62, 2046, 5000, 8000]
STEPS = 4
FP8 = torch.float8_e4m3fn


class Layer:
    """A graph keeps addresses, so every tensor here is made once and then changed in place."""

    def __init__(self, device: str) -> None:
        def empty(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=dtype, device=device)

        requests, pages = len(PROMPT_LENS), len(PROMPT_LENS) * TABLE_WIDTH
        self.table = torch.randperm(pages, dtype=torch.int32, device=device).view(requests, -1)
        self.lengths = torch.tensor(PROMPT_LENS, dtype=torch.int32, device=device)
        self.mla_cache = empty(torch.uint8, pages, PAGE_SIZE, RECORD_BYTES)
        self.index_cache = empty(torch.uint8, pages, PAGE_SIZE, INDEX_BYTES)

        # What a model's projections give for each request's new token.
        self.q = empty(torch.bfloat16, requests, HEADS, LATENT + ROPE)
        self.row = empty(torch.bfloat16, requests, LATENT + ROPE)
        self.index_q = empty(FP8, requests, INDEX_HEADS, INDEX_DIM)
        self.index_k = empty(torch.bfloat16, requests, INDEX_DIM)
        self.index_weights = empty(torch.float32, requests, INDEX_HEADS)

        self.chosen = empty(torch.int32, requests, TOP_K)
        self.out = empty(torch.bfloat16, requests, HEADS, LATENT)
        self.status = empty(torch.int32, 1).zero_()

    def write(self, rows: torch.Tensor, index_keys: torch.Tensor, slots: torch.Tensor) -> None:
        pagewarp.append_mla(rows, self.mla_cache, slots, status=self.status)
        pagewarp.append_indexer(index_keys, self.index_cache, slots, status=self.status)

    def step(self) -> None:
        pages = self.table.gather(1, self.lengths[:, None].long() // PAGE_SIZE)[:, 0]
        self.write(self.row, self.index_k, pages * PAGE_SIZE + self.lengths % PAGE_SIZE)
        self.lengths += 1
        schedule = pagewarp.indexer_schedule(self.lengths)  # A model's layers can share it.
        keys = pagewarp.PagedIndexerKeys(self.index_cache, self.table, self.lengths, schedule)
        pagewarp.indexer_select(
            self.index_q, self.index_weights, keys, TOP_K, out=self.chosen, status=self.status
        )
        pagewarp.sparse_mla(
            self.q, self.mla_cache, self.chosen, scale=SCALE, out=self.out, status=self.status
        )

    def draw_inputs(self) -> None:
        for tensor in (self.q, self.row, self.index_q, self.index_k, self.index_weights):
            tensor.copy_(torch.randn(tensor.shape))

    def slots_of(self, request: int) -> torch.Tensor:
        offsets = torch.arange(PAGE_SIZE, device=self.table.device)
        slots = self.table[request, :, None] * PAGE_SIZE + offsets
        return slots.flatten()[: int(self.lengths[request])]


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def stored_rows(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """A record is 512 FP8 channels, a scale for each 128 of them, and 64 bfloat16 channels."""
    latent, scales, rope = cache.flatten(0, 1)[slots].tensor_split([LATENT, LATENT + 16], 1)
    real = latent.view(FP8).double() * scales.view(torch.float32).repeat_interleave(128, 1)
    return torch.cat([real, rope.view(torch.bfloat16).double()], 1)


def stored_index_keys(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """A page is its tokens' FP8 channels, and then a scale for each token."""
    data, scales = cache.flatten(1).tensor_split([PAGE_SIZE * INDEX_DIM], 1)
    keys = data.reshape(-1, INDEX_DIM)[slots].view(FP8).double()
    return keys * scales.view(torch.float32).reshape(-1, 1)[slots]


def relative_error(found: torch.Tensor, exact: torch.Tensor) -> float:
    return float(((found - exact).norm(dim=-1) / exact.double().norm(dim=-1)).max())


def check(layer: Layer, request: int) -> float:
    """Repeats one request's step in float64, and returns the error of its output."""
    slots = layer.slots_of(request)
    rows, keys = stored_rows(layer.mla_cache, slots), stored_index_keys(layer.index_cache, slots)
    for stored, new in ((rows, layer.row), (keys, layer.index_k)):
        if not relative_error(stored[-1], new[request]) < 0.05:
            raise SystemExit("the new token is not in the caches")

    logits = (keys @ layer.index_q[request].double().T).relu() @ layer.index_weights[
        request
    ].double()
    chosen, count = torch.isin(slots, layer.chosen[request]), min(TOP_K, len(slots))
    # Rounding may swap keys whose logits are nearly equal.
    threshold = logits.topk(count).values[-1] - 0.002 * logits.std()
    if chosen.sum() != count or not logits[chosen].min() >= threshold:
        raise SystemExit("the chosen slots are wrong")

    weights = (layer.q[request].double() @ rows[chosen].T * SCALE).softmax(-1)
    return relative_error(layer.out[request], weights @ rows[chosen, :LATENT])


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer = Layer(device)
    for request, length in enumerate(PROMPT_LENS):
        prompt = torch.randn(length, LATENT + ROPE + INDEX_DIM, dtype=torch.bfloat16, device=device)
        layer.write(prompt[:, :-INDEX_DIM], prompt[:, -INDEX_DIM:], layer.slots_of(request))

    run_step = captured(layer.step) if device == "cuda" else layer.step
    for _ in range(STEPS):
        layer.draw_inputs()
        run_step()

        errors = [check(layer, request) for request in range(len(PROMPT_LENS))]
        print(f"{device}: lengths {layer.lengths.tolist()}, worst relative error {max(errors):.4f}")
        if not all(error < 0.005 for error in errors) or int(layer.status) != pagewarp.Status.OK:
            raise SystemExit("the result is wrong")


if __name__ == "__main__":
    main()
