"""Compares the example engine with transformers: its logits on five prompts, and its perplexity.

python tools/engine_accuracy.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from engine.batch import make_batch
from engine.cache import Cache, pages_for
from engine.checkpoint import Checkpoint
from engine.model import Model
from engine.runner import Sampling, Step, generate
from engine.scheduler import Chunk, Request, Scheduler
from engine.text import Tokenizer

PROMPTS = (
    "Hello!",
    "Why does bread go stale faster in a refrigerator?",
    "Write a Python function that counts the vowels in a string.",
    "Translate into English: « Le train pour Genève partira à 7 h 40, voie 3. »",
    "A shop sells pencils at 30 cents and notebooks at 2 dollars. I buy four pencils and three "
    "notebooks, and pay with a ten-dollar bill. How much change do I get? Explain each step.",
)
NEW_TOKENS, STEP_TOKENS = 16, 24  # The chat template alone is longer than such a step.
TEXT = """\
The ferry to the island runs four times a day in summer and twice in winter, when the weather \
allows. Most of the passengers know each other. They bring back what the one shop does not sell: \
paint, spare parts for engines, school books, and now and then a piano or a cow. The crossing \
takes fifty minutes, and the captain, who has made it some twenty thousand times, still reads the \
tide table before she leaves the harbour.

A tide is a very long wave, raised by the pull of the moon and, to a smaller degree, of the sun. \
When the two are in line, at new moon and at full moon, the water rises higher and falls lower \
than usual. On those days the channel south of the island is less than two metres deep at low \
water, and the ferry has to go round by the north, which adds a quarter of an hour. Visitors are \
often annoyed by this. The people who live there simply plan their day around it.

Ten years ago the council asked an engineer whether a bridge could be built. Her report said that \
it could, that it would cost about as much as running the ferry for ninety years, and that the \
wind would close it on more days than it now stops the boat. There was a public meeting in the \
school, which lasted until midnight. The farmers were in favour, because milk does not wait. The \
owners of the two hotels were against, because they believed that nobody stays the night on an \
island that can be left at any time. In the end the money was spent on a longer pier and a new \
roof for the school.

The question comes up again after every storm. For a week or so it is discussed in the shop and \
on the deck, and somebody writes a letter to the newspaper. Then the sea calms down, the boat is \
on time, and there are other things to talk about.
"""


def load(name: str, device: str, weights: str = "16bit") -> Model:
    checkpoint = Checkpoint(name)
    return Model(checkpoint.config, checkpoint.open_weights(), device, weights)


def poisoned_cache(model: Model, pages: int, *, fp8: bool = False) -> Cache:
    cache = Cache(model.config, pages, model.device, fp8=fp8)
    for tensor in (tensor for layer in cache.layers for tensor in layer if tensor is not None):
        tensor.view(torch.uint8).fill_(0xFF)  # NaN in each type.
    return cache


def engine_logits(
    model: Model,
    requests: Sequence[Request],
    *,
    pages: int | None = None,
    max_batch: int = 8,
    step_tokens: int = STEP_TOKENS,
    fp8: bool = False,
    temperature: float = 0.0,
) -> list[Tensor]:
    """Runs the requests together, and returns the logits that each one's tokens were drawn from."""
    pages = pages or sum(request.pages_needed for request in requests)
    scheduler = Scheduler(
        pages=pages, context=model.config.context, max_batch=max_batch, step_tokens=step_tokens
    )
    logits: dict[Request, list[Tensor]] = {request: [] for request in requests}
    for request in requests:
        scheduler.add(request)
    cache = poisoned_cache(model, pages, fp8=fp8)
    for draw in generate(model, cache, scheduler, Sampling(temperature)):
        logits[draw.request].append(draw.logits.double().cpu())
    return [torch.stack(rows) for rows in logits.values()]


def peer(name: str, device: str, dtype: torch.dtype) -> Callable[[list[int], int], Tensor]:
    """transformers' logits after each of the last so many tokens."""
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.to(device).requires_grad_(False)

    def logits(tokens: list[int], count: int) -> Tensor:
        out: Tensor = model(torch.tensor([tokens], device=device), logits_to_keep=count).logits
        return out[0].double().cpu()

    return logits


def peer_logits(
    name: str, device: str, dtype: torch.dtype, requests: Sequence[Request]
) -> list[Tensor]:
    """At the places of the finished requests' draws."""
    logits = peer(name, device, dtype)
    return [logits(r.prompt + r.output[:-1], len(r.output)) for r in requests]


def errors(found: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    """The relative L2 error of each request's logits."""
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True)]


def compare(name: str, device: str, prompts: list[list[int]]) -> list[tuple[float, float]]:
    """For each prompt, the errors of the engine and of transformers in the engine's 16-bit type,
    both against transformers in float32."""
    model = load(name, device)
    requests = [Request(prompt, NEW_TOKENS) for prompt in prompts]
    ours = engine_logits(model, requests)
    exact = peer_logits(name, device, torch.float32, requests)
    theirs = peer_logits(name, device, model.config.dtype, requests)
    return list(zip(errors(ours, exact), errors(theirs, exact), strict=True))


def prefill_logits(model: Model, tokens: list[int], *, fp8: bool) -> Tensor:
    """After every token. Attention reads even a chunk's own keys and values from the cache."""
    cache = poisoned_cache(model, pages_for(len(tokens)), fp8=fp8)
    batch = make_batch([Chunk(Request(tokens, 1, pages=list(range(cache.pages))), tokens)])
    plan = Step(model, cache, Sampling(), 1, len(tokens)).plan
    return (model.forward(batch.to(model.device), cache, plan) @ model.head.T).double().cpu()


def perplexity(logits: Tensor, following: list[int]) -> float:
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(following)).exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", metavar="NAME_OR_FOLDER")
    name, device = parser.parse_args().model, "cuda" if torch.cuda.is_available() else "cpu"
    config = Checkpoint(name).config
    tokenizer = Tokenizer(name, config.vocabulary)

    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    print(f"Logit error on {device}, against transformers in float32")
    for prompt, (ours, theirs) in zip(prompts, compare(name, device, prompts), strict=True):
        figures = f"engine {ours:.4f}, transformers {theirs:.4f}, ratio {ours / theirs:.2f}"
        print(f"  {len(prompt)} tokens: {figures}")

    tokens = tokenizer.encode(TEXT, raw=True)
    given, following = tokens[:-1], tokens[1:]
    print(f"Perplexity of {len(following)} tokens")
    for dtype in (torch.float32, config.dtype):
        logits = peer(name, device, dtype)(given, len(given))
        print(f"  transformers, {dtype}: {perplexity(logits, following):.2f}")
    for weights, cache in (
        ("16bit", "16bit"),
        ("16bit", "fp8"),
        ("fp8", "16bit"),
        ("int4", "16bit"),
    ):
        logits = prefill_logits(load(name, device, weights), given, fp8=cache == "fp8")
        print(f"  --weights {weights} --cache {cache}: {perplexity(logits, following):.2f}")


if __name__ == "__main__":
    main()
