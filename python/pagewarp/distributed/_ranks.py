"""All that is said between ranks.

It takes two collectives, all-gather and all-to-all. NCCL has both, and so has gloo for CPU and CUDA
tensors alike, which is not true of its send and receive.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_RECORD_BYTES = 1024
_VALUE_CHARACTERS = 48
_MESSAGE_CHARACTERS = 400
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind for kind in (TypeError, ValueError, RuntimeError)
}
# Newer versions of PyTorch deprecate the older name.
_ALL_GATHER = (
    "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
)


class Ranks:
    """A process group, as one of its members sees it."""

    def __init__(self, operation: str, group: dist.ProcessGroup | None) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{operation}: there is no process group; "
                "call torch.distributed.init_process_group first"
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"{operation}: group is {group!r}; "
                "it must be a process group that this process is in, or None"
            )
        self._group = group
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self._backends = str(dist.get_backend_config(group))
        # Records go by the host if they can, as that does not wait for the GPU.
        self._record_device = torch.device("cpu" if "cpu:" in self._backends else "cuda")

    def use(self, operation: str, device: torch.device) -> None:
        if f"{device.type}:" not in self._backends:
            raise ValueError(
                f"{operation}: device is {device}; "
                f"it must be of a kind that the group serves ({self._backends})"
            )
        if self._record_device.type == device.type:
            self._record_device = device

    def gather(self, message: Tensor) -> Tensor:
        """Every rank's message, as [ranks, bytes]."""
        messages = message.new_empty(self.size * len(message))
        getattr(dist, _ALL_GATHER)(messages, message, group=self._group)
        return messages.view(self.size, -1)

    def shift(self, message: Tensor, distance: int, arrival: Tensor) -> Callable[[], Tensor]:
        """Starts to send `message` that many ranks up, and to fill `arrival` from as many down.

        What it returns makes the current stream wait for both, and gives `arrival`.
        """
        sent, received = [0] * self.size, [0] * self.size
        sent[self.above(distance)] = len(message)
        received[self.above(-distance)] = len(arrival)
        work = dist.all_to_all_single(arrival, message, received, sent, self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return arrival

        return wait

    def above(self, distance: int) -> int:
        return (self.rank + distance) % self.size

    def tell(self, record: object) -> list[Any]:
        """Every rank's record, which is a little JSON."""
        text = bytearray(json.dumps(record).encode().ljust(_RECORD_BYTES))
        records = self.gather(torch.frombuffer(text, dtype=torch.uint8).to(self._record_device))
        return [json.loads(bytes(row)) for row in records.tolist()]

    @contextlib.contextmanager
    def agreement(self, operation: str) -> Iterator[dict[str, object]]:
        """Runs a block on every rank, then has all of them go on, or all raise the same error.

        They go on if the block raised nothing anywhere, and put the same in the dictionary.
        """
        terms: dict[str, object] = {"the call": operation}
        try:
            yield terms
        except Exception as error:
            raise _first_refusal(self.tell(_refusal(error))) from error
        records = self.tell({name: _brief(value) for name, value in terms.items()})
        if any(isinstance(record, list) for record in records):
            raise _first_refusal(records)
        for name, first in records[0].items():
            for rank, record in enumerate(records):
                if record[name] != first:
                    raise ValueError(
                        f"{records[0]['the call']}: {name} is {first} on rank 0 and "
                        f"{record[name]} on rank {rank}; it must be the same on every rank"
                    )


def _printable(text: str) -> str:
    """JSON takes at most two bytes for each character of it."""
    return "".join(c if " " <= c <= "~" else " " for c in text)


def _brief(value: object) -> str:
    text = _printable(str(value))
    if len(text) <= _VALUE_CHARACTERS:
        return text
    digest = hashlib.sha256(text.encode()).hexdigest()[:12]
    return f"{text[: _VALUE_CHARACTERS - 24]}... (hash {digest})"


def _refusal(error: Exception) -> list[str]:
    kind = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "RuntimeError")
    return [kind, _printable(str(error)[:_MESSAGE_CHARACTERS])]


def _first_refusal(records: list[Any]) -> Exception:
    rank = next(rank for rank, record in enumerate(records) if isinstance(record, list))
    kind, message = records[rank]
    everywhere = all(record == records[rank] for record in records)
    return _ERRORS[kind](message if everywhere else f"{message} (on rank {rank})")
