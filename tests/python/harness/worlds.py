"""Groups of processes that stay up between tests, and run whichever function they are sent."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
import warnings

import torch
import torch.distributed as dist

# The first case on a GPU or the simulator compiles kernels.
TIMEOUT_SECONDS = 300


class World:
    """The processes meet in a file, and talk over the loopback interface."""

    def __init__(self, size, backend="gloo"):
        self.size, self._backend = size, backend
        self._processes, self._pipes = [], []

    def run(self, function, *arguments):
        """What each rank's call returned. If any fails, the next run starts new processes."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((os.environ.get("PAGEWARP_KERNELS", "auto"), function, arguments))
        try:
            return self._collect()
        except BaseException:
            for process in self._processes:
                process.kill()
            self.stop()
            raise

    def stop(self):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(10)
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "pytest"])  # Imported once for all worlds.
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = (theirs, self._backend, f"{self._folder.name}/store", rank, self.size)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def _collect(self):
        results, deadline = {}, time.monotonic() + TIMEOUT_SECONDS
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                assert failure is None, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
        return [results[pipe] for pipe in self._pipes]


def _serve(pipe, backend, store, rank, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", PAGEWARP_CPU_THREADS="1")
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="pagewarp")
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        try:
            os.environ["PAGEWARP_KERNELS"], function, arguments = pipe.recv()
        except EOFError:
            dist.destroy_process_group()
            return
        try:
            pipe.send((None, function(*arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
