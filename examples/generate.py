"""Streams text from a Llama-family model, on a GPU if there is one and else on the CPU.

pip install . torch transformers
python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is rain?"

This file is the command. The engine is in `engine/`, and docs/example-engine.md describes both.
"""

import argparse
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from engine import EngineError, benchmark
from engine.cache import Cache, pages_for
from engine.checkpoint import Checkpoint
from engine.linear import LINEARS, check_widths
from engine.model import Model
from engine.runner import Sampling, generate
from engine.scheduler import Request, Scheduler
from engine.text import Printer, Tokenizer

USUAL_CACHE_TOKENS = 32768


def between(kind: type, low: float, high: float) -> Callable[[str], object]:
    def number(text: str) -> object:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"it is {text}, and must be from {low} to {high}")
        return value

    return number


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])

    def add(flag: str, text: str, default: object, kind: type, low: float, high: float) -> None:
        text += "" if default is None else f" (default: {default})"
        number, metavar = between(kind, low, high), "N" if kind is int else "X"
        parser.add_argument(flag, type=number, default=default, metavar=metavar, help=text)

    flag = parser.add_argument
    flag("--model", metavar="NAME_OR_FOLDER", help="on the Hugging Face hub, or on disk")
    flag("--prompt", action="append", metavar="TEXT", help="repeat it to run several at once")
    flag("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-tokens", "new tokens for each prompt, at most", 256, int, 1, 2**24)
    add("--temperature", "0 takes the likeliest token", 0.7, float, 0, 100)
    add("--top-k", "draw among so many tokens; 0 is no limit", 0, int, 0, 2**20)
    add("--top-p", "draw among the likeliest tokens that hold this share", 0.9, float, 0, 1)
    add("--min-p", "drop tokens under this share of the likeliest's chance", 0.0, float, 0, 1)
    add("--seed", "of the first prompt; each next one adds 1", 0, int, 0, 2**62)
    flag("--weights", choices=LINEARS, default="16bit", help="quantise the layers as they load")
    flag("--cache", choices=("16bit", "fp8"), default="16bit", help="the type of keys and values")
    add("--cache-tokens", "the size of the cache (default: from the prompts)", None, int, 1, 2**24)
    add("--max-batch", "requests that run at once", 64, int, 1, 1024)
    add("--step-tokens", "tokens in a step; longer prompts go in chunks", 512, int, 1, 2**16)
    flag("--device", choices=("cuda", "cpu"), help="default: cuda, if there is a GPU")
    flag("--benchmark", type=Path, metavar="FILE", help="time a decode step instead; write JSON")

    args = parser.parse_args(argv)
    for name in sorted(vars(args).keys() - {"benchmark", "model", "device"}):
        if args.benchmark and getattr(args, name) != parser.get_default(name):
            parser.error(f"--benchmark has fixed cases, and takes no --{name.replace('_', '-')}")
    if not args.benchmark and not (args.model and args.prompt):
        parser.error("--model and --prompt are required")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and PyTorch finds no GPU")
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return args


@contextmanager
def about_prompt(index: int) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise EngineError(f"prompt {index + 1} is refused: {error}") from error


def cache_pages(requests: list[Request], cache_tokens: int | None) -> int:
    """By default, what all the requests need up to the usual size, but enough for the longest."""
    if cache_tokens:
        return pages_for(cache_tokens)
    needs = [request.pages_needed for request in requests]
    return max(*needs, min(sum(needs), pages_for(USUAL_CACHE_TOKENS)))


def answer(args: argparse.Namespace) -> None:
    # All that can be refused without the weights comes before they are downloaded.
    checkpoint = Checkpoint(args.model)
    config = checkpoint.config
    check_widths(config, args.weights)
    tokenizer = Tokenizer(args.model, config.vocabulary)
    stop_tokens = checkpoint.stop_tokens | tokenizer.stop_tokens
    requests = []
    for index, prompt in enumerate(args.prompt):
        with about_prompt(index):
            tokens = tokenizer.encode(prompt, raw=args.raw)
        requests.append(Request(tokens, args.max_tokens, args.seed + index, stop_tokens))
    scheduler = Scheduler(
        pages=cache_pages(requests, args.cache_tokens),
        context=config.context,
        max_batch=args.max_batch,
        step_tokens=args.step_tokens,
    )
    for index, request in enumerate(requests):
        with about_prompt(index):
            scheduler.add(request)

    model = Model(config, checkpoint.open_weights(), args.device, args.weights)
    cache = Cache(config, scheduler.pages, args.device, fp8=args.cache == "fp8")
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.min_p)
    printer = Printer(tokenizer, args.prompt, requests)
    if args.device == "cuda":
        print("A first run pauses to compile kernels, which are then cached.", file=sys.stderr)
    start = time.perf_counter()
    for draw in generate(model, cache, scheduler, sampling):
        printer.add(draw.request, draw.token)

    seconds, count = time.perf_counter() - start, sum(len(r.output) for r in requests)
    cut = sum(not request.stopped for request in requests)
    note = f"; {cut} of {len(requests)} answers reached --max-tokens" if cut else ""
    print(f"\n{count} new tokens in {seconds:.1f} s on {args.device}{note}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    try:
        if args.benchmark:
            return 0 if benchmark.run(args.model, args.device, args.benchmark) else 1
        answer(args)
    except (EngineError, OSError) as error:
        reason = str(error)
    except torch.OutOfMemoryError:
        reason = "the GPU is out of memory; try --weights, --cache or a smaller --cache-tokens"
    else:
        return 0
    print(f"generate.py: {reason}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C needs no traceback.
    sys.exit(main())
