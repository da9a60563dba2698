"""Runs a reader in a child process, under a cap on its memory and on its time for each input."""

import collections
import multiprocessing
import os
import random
import resource
import signal
import traceback
import warnings
from pathlib import Path

import pytest
import torch

from pagewarp import _native

CAP_MIB = 1024
_BLOCKED_SECONDS = 120  # By the clock, for a reader that waits and so uses no CPU time.
_SIGNALS = {signal.SIGPROF: "used too much CPU time", signal.SIGALRM: "hung"}


def capped(attempt, inputs=(None,), *, seconds=5, mib=CAP_MIB):
    """Counts what `attempt` returns for each input. Any exception, crash or hang fails the test."""
    _native.function("describe_cache")  # Loads the library once, and not in each child.
    context = multiprocessing.get_context("fork")
    place = context.Value("q", 0, lock=False)
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(attempt, inputs, seconds, mib, place, sender))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of threads, which are idle here.
        child.start()
    sender.close()
    try:
        outcome = receiver.recv()
    except EOFError:
        child.join()
        outcome = _SIGNALS.get(-child.exitcode, f"ended with status {child.exitcode}")
    child.join()
    if isinstance(outcome, str):
        pytest.fail(f"input {inputs[place.value]!r:.200}: {outcome}", pytrace=False)
    return outcome


def fuzz(request, attempt, count):
    """`attempt` takes a seeded generator, and returns "read" or "refused". Both must be common."""
    seeds = range(count * (20 if request.config.getoption("full") else 1))
    outcomes = capped(lambda seed: attempt(random.Random(seed)), seeds)
    assert min(outcomes["read"], outcomes["refused"]) > len(seeds) // 20, outcomes


def assert_clear(message, *parts):
    """One line that a terminal can show, in our own words."""
    assert len(message) < 1000 and message.isprintable(), repr(message[:2000])
    assert all(part in message for part in parts), (message, parts)
    assert not message.endswith(": "), message
    for leak in ("sys.set_int", "codec can't", "recursion", "too large to convert", "int too big"):
        assert leak not in message, message


def _serve(attempt, inputs, seconds, mib, place, sender):
    os.environ["PAGEWARP_CPU_THREADS"] = "2"  # Each thread takes address space.
    torch.set_num_threads(1)  # OpenMP would wait for threads that the fork left behind.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mib << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)  # A handler would wait for native code to return.
    outcomes = collections.Counter()
    try:
        for place.value, item in enumerate(inputs):
            signal.setitimer(signal.ITIMER_PROF, seconds)
            signal.alarm(_BLOCKED_SECONDS)
            outcomes[attempt(item)] += 1
    except BaseException:
        sender.send(traceback.format_exc()[-4000:])
    else:
        sender.send(outcomes)
