"""Runs the scheduler's steps. On a GPU, a step that only decodes is one CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import pagewarp
from engine import EngineError
from engine.batch import Batch, make_batch
from engine.cache import PAGE_SIZE, Cache, pages_for
from engine.model import Model
from engine.scheduler import Chunk, Request, Scheduler


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Draw(NamedTuple):
    request: Request
    token: int
    logits: Tensor  # On the device. The next step overwrites them.


class Step:
    """Computes any mix of prompts and decodes, and draws a token after each chunk."""

    def __init__(
        self, model: Model, cache: Cache, sampling: Sampling, requests: int, longest_chunk: int
    ) -> None:
        config, device = model.config, model.device
        self.model, self.cache, self.sampling = model, cache, sampling
        self.plan = pagewarp.AttentionPlan(
            query_heads=config.query_heads,
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            dtype=config.dtype,
            kv_dtype=cache.dtype,
            page_size=PAGE_SIZE,
            max_requests=requests,
            max_query_tokens=max(requests, longest_chunk),
            max_query_len=longest_chunk,  # With 1, attention is one kernel and not two.
            device=device,
        )
        self.logits = torch.empty(requests, config.vocabulary, dtype=config.dtype, device=device)
        self.drawn = torch.empty(requests, dtype=torch.int32, device=device)
        self.valid = torch.empty(requests, dtype=torch.bool, device=device)

    def enqueue(self, batch: Batch) -> None:
        hidden, requests = self.model.forward(batch, self.cache, self.plan), len(batch.kv_lens)
        if len(hidden) > requests:
            hidden = hidden.index_select(0, batch.query_indptr[1:] - 1)
        pagewarp.sample(
            torch.mm(hidden, self.model.head.T, out=self.logits[:requests]),
            **self.sampling._asdict(),
            seed=batch.seeds,
            offset=batch.offsets,
            out=self.drawn[:requests],
            valid=self.valid[:requests],
        )

    def run(self, chunks: Sequence[Chunk]) -> None:
        self.enqueue(make_batch(chunks).to(self.model.device))

    def read_tokens(self, count: int) -> list[int]:
        """Waits for the device."""
        if (status := self.plan.take_status()) != pagewarp.Status.OK:
            raise RuntimeError(f"attention was given a bad batch: {status!r}")
        if not all(self.valid[:count].tolist()):
            raise EngineError(f"the model's logits are not finite in {self.logits.dtype}")
        return self.drawn[:count].tolist()


class DecodeStep(Step):
    """A graph keeps shapes and addresses. So this has one batch, of a fixed number of rows, which
    is padded and rewritten in place. The CPU runs the same code, and only has no graph."""

    def __init__(self, model: Model, cache: Cache, sampling: Sampling, rows: int) -> None:
        super().__init__(model, cache, sampling, rows, longest_chunk=1)
        width = min(cache.pages, pages_for(model.config.context))
        table = torch.full((rows, width), -1, dtype=torch.int32)
        self.batch = make_batch([], padding=rows)._replace(pages=table).to(model.device)
        self.replay: Callable[[], None] | None = None

    def load(self, chunks: Sequence[Chunk]) -> None:
        batch = make_batch(chunks, padding=len(self.drawn) - len(chunks))
        for kept, new in zip(self.batch, batch, strict=True):
            kept[..., : new.shape[-1]].copy_(new)  # No length reaches the rest of the table.

    def run(self, chunks: Sequence[Chunk]) -> None:
        if self.replay is None and uses_graphs(self.model.device):
            # The batch is still all padding, so this touches no request's pages.
            self.replay = capture(lambda: self.enqueue(self.batch))
        self.load(chunks)
        if self.replay is None:
            self.enqueue(self.batch)
        else:
            self.replay()


def uses_graphs(device: str) -> bool:
    return device != "cpu"


def capture(enqueue: Callable[[], None]) -> Callable[[], None]:
    enqueue()  # First calls compile and load kernels, and start cuBLAS, which a capture forbids.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    return graph.replay


def generate(
    model: Model, cache: Cache, scheduler: Scheduler, sampling: Sampling
) -> Iterator[Draw]:
    """Yields each new token, until every request is done."""
    mixed = Step(model, cache, sampling, scheduler.max_batch, scheduler.step_tokens)
    decodes: dict[int, DecodeStep] = {}
    while chunks := scheduler.next_chunks():
        step = mixed
        if all(len(chunk.tokens) == 1 for chunk in chunks):
            rows = 1 << (len(chunks) - 1).bit_length()  # Powers of two keep the graphs few.
            if rows not in decodes:
                decodes[rows] = DecodeStep(model, cache, sampling, rows)
            step = decodes[rows]
        step.run(chunks)
        for row, token in enumerate(step.read_tokens(len(chunks))):
            if scheduler.advance(chunks[row], token):
                yield Draw(chunks[row].request, token, step.logits[row])
