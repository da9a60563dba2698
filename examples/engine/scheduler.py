"""Decides what each step computes. It deals only in lists of numbers, and never in tensors."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from engine import EngineError
from engine.cache import PAGE_SIZE, pages_for


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    seed: int = 0
    stop_tokens: Collection[int] = ()
    output: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # So many of its tokens have their keys and values in `pages`.

    @property
    def pending(self) -> list[int]:
        """The tokens that are not cached: the rest of the prompt, or else the last one drawn."""
        return self.prompt[self.cached :] or self.output[-1:]

    @property
    def pages_needed(self) -> int:
        return pages_for(len(self.prompt) + self.max_tokens)

    @property
    def stopped(self) -> bool:
        return bool(self.output) and self.output[-1] in self.stop_tokens

    @property
    def done(self) -> bool:
        return self.stopped or len(self.output) >= self.max_tokens


class Chunk(NamedTuple):
    """A request's next tokens. A decode is a chunk of one."""

    request: Request
    tokens: list[int]


class Scheduler:
    """First come, first served. A request starts once all the pages that it may need are free, so
    one that has started always finishes, and a full cache only makes the others wait."""

    def __init__(self, *, pages: int, context: int, max_batch: int, step_tokens: int) -> None:
        self.pages, self.context = pages, context
        self.max_batch, self.step_tokens = max_batch, step_tokens
        self.free_pages = list(range(pages))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def add(self, request: Request) -> None:
        """Refuses a request that would wait for ever. One may be added between any two steps."""
        if not request.prompt:
            raise EngineError("it has no tokens")
        limits = {"the model's context": self.context, "the whole cache": self.pages * PAGE_SIZE}
        for name, limit in limits.items():
            if len(request.prompt) + request.max_tokens > limit:
                raise EngineError(
                    f"its {len(request.prompt)} tokens and up to {request.max_tokens} new ones "
                    f"can never fit {name}, which holds {limit}"
                )
        self.waiting.append(request)

    def next_chunks(self) -> list[Chunk]:
        """Empty once every request is done."""
        while self._can_start_next():
            request = self.waiting.popleft()
            request.pages = [self.free_pages.pop() for _ in range(request.pages_needed)]
            self.running.append(request)
        # Older requests go first, so a long prompt takes only what the decodes leave of a step.
        chunks, room = [], self.step_tokens
        for request in self.running:
            if tokens := request.pending[:room]:
                chunks.append(Chunk(request, tokens))
                room -= len(tokens)
        return chunks

    def advance(self, chunk: Chunk, drawn: int) -> bool:
        """Records a computed chunk. Returns whether `drawn` is a new token of its request."""
        request = chunk.request
        request.cached += len(chunk.tokens)
        if request.cached < len(request.prompt):
            return False
        request.output.append(drawn)
        if request.done:
            self.running.remove(request)
            self.free_pages += request.pages
            request.pages = []
        return True

    def _can_start_next(self) -> bool:
        if not self.waiting or len(self.running) == self.max_batch:
            return False
        return self.waiting[0].pages_needed <= len(self.free_pages)
