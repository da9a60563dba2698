"""Ends a process whose call hangs. A kernel cannot be interrupted, so nothing less would do."""

import faulthandler
import os
import sys
import threading
import time
from contextlib import contextmanager


@contextmanager
def watchdog(capfd, seconds):
    """Yields `report(what)`, of which each call allows `seconds` more."""
    latest, done = ["the start", time.monotonic()], threading.Event()

    def report(what):
        latest[:] = what, time.monotonic()

    def watch():
        while not done.wait(seconds / 10):
            what, since = latest
            if time.monotonic() - since > seconds:
                with capfd.disabled():
                    print(f"\nNo end after {seconds} s: {what}", file=sys.__stderr__, flush=True)
                    faulthandler.dump_traceback(sys.__stderr__)
                    os._exit(1)

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield report
    finally:
        done.set()
        thread.join()
