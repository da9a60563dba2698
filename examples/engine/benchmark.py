"""Times a decode step with random weights, by the method and in the format of `pagewarp bench`."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

import pagewarp
from engine import EngineError, reference
from engine.batch import make_batch
from engine.cache import Cache, pages_for
from engine.checkpoint import Checkpoint
from engine.config import Config
from engine.linear import Int4Linear, Linear, Rows
from engine.model import Model
from engine.runner import DecodeStep, Sampling
from engine.scheduler import Chunk, Request

# These are private to the package. They are used here so that both report comparable times.
from pagewarp.bench._checks import WrongResultError, check_rows
from pagewarp.bench._report import OURS, Result, describe, table, write_json
from pagewarp.bench._runner import calibrate, device_name, measure
from pagewarp.bench._workload import Candidate

LLAMA_8B = Config(
    layers=32,
    width=4096,
    inner_width=14336,
    query_heads=32,
    kv_heads=8,
    head_dim=128,
    vocabulary=128256,
    context=8192,
    rope=pagewarp.Rope(theta=5e5),
)
CASES = {"b1": ("16bit", 1), "b64": ("16bit", 64), "w4-b1": ("int4", 1)}  # Weights and batch.
CONTEXT = 1024
SAMPLING = Sampling(temperature=1.0, top_k=50, top_p=0.9)


def random_model(config: Config, device: str, weights: str) -> Model:
    """Packing 4-bit weights is slow, so one layer is made. Each copy has memory of its own."""
    one_layer = replace(config, layers=1)
    shapes = one_layer.shapes()

    def draw(name: str) -> Tensor:
        values = torch.randn(shapes[name], dtype=config.dtype, device=device)
        if values.ndim == 1:
            return 1 + values / 8
        # An average of many random values is small, and the check must notice if it is wrong.
        gain = 8 if "o_proj" in name else 1
        return values if "embed" in name else values.mul_(gain * values.shape[1] ** -0.5)

    model = Model(one_layer, {name: draw(name) for name in shapes}, device, weights)
    model.config = config
    model.layers += [copy.deepcopy(model.layers[0]) for _ in range(config.layers - 1)]
    return model


class Decode:
    """The engine's own step, over a cache of random values in shuffled pages."""

    copies, flops = 1, 0  # A model's weights alone are far more than L2 holds.

    def __init__(self, model: Model, requests: int) -> None:
        self.model = model
        self.cache = Cache(model.config, requests * pages_for(CONTEXT), model.device)
        stored = [data.normal_() for layer in self.cache.layers for data in (layer.k, layer.v)]
        self.bytes_moved = weight_bytes(model) + sum(data.nbytes for data in stored)
        pages = torch.randperm(self.cache.pages).view(requests, -1).tolist()
        tokens = torch.randint(model.config.vocabulary, (requests, 1)).tolist()
        self.chunks = [
            Chunk(Request([], 1, seed=row, pages=pages[row], cached=CONTEXT - 1), tokens[row])
            for row in range(requests)
        ]

    def candidate(self) -> Candidate:
        step = DecodeStep(self.model, self.cache, SAMPLING, len(self.chunks))
        step.load(self.chunks)
        batch = make_batch(self.chunks).to(self.model.device)
        exact, rounded = (
            reference.decode_logits(self.model, self.cache, batch, dtype).double()
            for dtype in (torch.float32, self.model.config.dtype)
        )
        rows = torch.arange(len(exact), device=exact.device)
        bound = 2 * check_rows(rounded, rows, exact, torch.inf)  # PyTorch's own error in 16 bits.

        def check(compute: Callable[[], object]) -> float:
            step.logits.fill_(torch.nan)
            step.drawn.fill_(-1)
            for layer in self.cache.layers:
                for data in (layer.k, layer.v):
                    data.flatten(0, 1)[batch.slots.long()] = torch.nan
            compute()
            error = check_rows(step.logits, rows, exact, bound)
            for logits, token in zip(step.logits, step.read_tokens(len(rows)), strict=True):
                if token < 0 or (logits > logits[token]).sum() >= SAMPLING.top_k:
                    raise WrongResultError(f"token {token} is not in the top {SAMPLING.top_k}")
            return error

        return Candidate(lambda _: step.enqueue(step.batch), check)


class ProductsAlone:
    """The step's products with nothing between them, which bounds its time from below."""

    copies, flops = 1, 0

    def __init__(self, model: Model, requests: int) -> None:
        self.model, self.requests, self.bytes_moved = model, requests, weight_bytes(model)

    def candidate(self) -> Candidate:
        head, linears = self.model.head, linears_of(self.model)
        depths = {linear.depth for linear in linears}
        inputs = {depth: head.new_empty(self.requests, depth).normal_() for depth in depths}
        hidden, logits = inputs[head.shape[1]], head.new_empty(self.requests, len(head))
        exact = (hidden.float() @ head.float().T).double()

        def call(_: int) -> None:
            for linear in linears:
                linear(Rows(inputs[linear.depth]))
            torch.mm(hidden, head.T, out=logits)

        def check(compute: Callable[[], object]) -> float:
            logits.fill_(torch.nan)
            compute()
            return check_rows(logits, torch.arange(len(exact), device=exact.device), exact, 0.01)

        return Candidate(call, check)


def linears_of(model: Model) -> list[Linear]:
    return [x for layer in model.layers for x in (layer.qkv, layer.out, layer.gate_up, layer.down)]


def weight_bytes(model: Model) -> int:
    layers = (x.packed.data if isinstance(x, Int4Linear) else x.weight for x in linears_of(model))
    return model.head.nbytes + sum(int(weight.nbytes) for weight in layers)


def time_cases(name: str, config: Config, device: str) -> Iterator[Result]:
    """A row that fails says why, and the rest still run."""
    for suffix, (weights, requests) in CASES.items():
        for impl, kind in ((OURS, Decode), ("products-alone", ProductsAlone)):
            row = Result(f"{name}-{suffix}", impl, device_name(device))
            work: Decode | ProductsAlone | None = None  # Frees the last row's memory.
            try:
                torch.manual_seed(0)
                work = kind(random_model(config, device, weights), requests)
                row = replace(row, measurement=measure(work, work.candidate, device))
            except Exception as error:
                row = replace(row, failure=describe(error))
            yield row


def run(model: str | None, device: str, path: Path) -> bool:
    """Takes only the sizes from `model`. Returns whether every row was right."""
    if not model and device == "cpu":
        raise EngineError("Llama 3 8B is timed only on a GPU; --model gives a smaller shape")
    name, config = (Path(model).name, Checkpoint(model).config) if model else ("llama8b", LLAMA_8B)
    config = replace(config, context=LLAMA_8B.context, rope=LLAMA_8B.rope, ramp=None)
    config = replace(config, window_left=None, tied_head=False, head_norms=False, biased=())
    results: list[Result] = []
    write_json(results, path)  # A bad path shows before the work.
    for result in chain(calibrate(device), time_cases(name, config, device)):
        results.append(result)
        write_json(results, path)
    print(table(results))
    return not any(result.failure for result in results)
