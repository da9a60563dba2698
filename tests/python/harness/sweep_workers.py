"""A stand-in for the sweep's measuring process. It starts quickly, as it imports no PyTorch."""

import os
import time

from pagewarp.bench._sweep.records import Timing


def serve(pipe, device):
    """A shape's name says which implementation goes wrong, and how."""
    pipe.send(("ready", device))
    while True:
        shape, barred = pipe.recv()
        for impl in ("pagewarp", "peer"):
            pipe.send(("begin", Timing(impl)))
            if shape.name == f"{impl} hangs":
                time.sleep(60)
            if shape.name == f"{impl} ends":
                os._exit(3)
            if shape.name == f"{impl} faults":
                pipe.send(("timing", Timing(impl, failure="a fault")))
                return
            timing = Timing(impl, failure="barred") if impl in barred else Timing(impl, us=1)
            pipe.send(("timing", timing))
        pipe.send(("done", None))
