"""Decode: every rank has all the queries, finds their states over its keys, and merges everyone's.

Nothing here reads the device's memory or waits for it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from pagewarp._attention import BlockTable, Status
from pagewarp._options import Positions
from pagewarp.distributed._checks import check_most, check_tensor, checked_window
from pagewarp.distributed._plan import Layer, Plan, Spec
from pagewarp.distributed._shares import Share
from pagewarp.distributed._states import State

if TYPE_CHECKING:
    from typing_extensions import Unpack


class DecodePlan(Plan):
    """Context-parallel attention for one new token of each request.

    Every rank gives the same queries, and gets the same output, bit for bit. On a GPU `schedule`
    and `run` only enqueue work, so with NCCL they can be captured in a CUDA graph. For that reason
    ranks do not compare their arguments: one whose `run` is refused gives the others NaN.

    Args:
        group: The ranks, all of which make the plan together. None is the default group.
        device: This rank's: "cpu", "cuda:N" or a `torch.device`. "cuda" is PyTorch's current GPU.
        spec: As for `AttentionPlan`: `query_heads`, `kv_heads`, `head_dim`, `dtype` and
            `page_size`, and optionally `value_dim`, `kv_dtype`, `out_dtype` and `max_requests`.
    """

    _NAME = "distributed.decode"

    def __init__(
        self,
        *,
        group: dist.ProcessGroup | None = None,
        device: str | torch.device = "cuda",
        **spec: Unpack[Spec],
    ) -> None:
        super().__init__(group, device, spec)

    def _prepare(self) -> None:
        most, device = self._max_requests, self._device
        self._local = self._new_local_plan(max_query_tokens=most, max_query_len=1)
        self._requests: int | None = None
        self._was_refused = False
        # A graph keeps addresses, so whatever outlasts `schedule` is written in place.
        self._query_indptr = torch.arange(most + 1, dtype=torch.int32, device=device)
        self._reach, self._kv_lens = torch.zeros(2, most, dtype=torch.int32, device=device)
        self._share = Share(*torch.arange(most, device=device).repeat(3, 1))

    def schedule(self, pages: Tensor, kv_lens: Tensor, *, window_left: int | None = None) -> Share:
        """Reads the lengths of a batch, which must have as many requests on every rank.

        Args:
            pages: int32 [requests, width]: the pages of each request in this rank's cache.
            kv_lens: int32 [requests], on the device: the lengths of the whole requests, with their
                new tokens. A length of zero or less is padding.
            window_left: What the runs will probably ask for. It only balances the work.

        Returns:
            One token for each request, with a slot on the one rank that is to hold it. The next
            call overwrites these tensors.
        """
        operation = f"{self._NAME}.schedule"
        self._was_refused = True  # Until it has passed: the other ranks may go on without this one.
        check_tensor(operation, "kv_lens", kv_lens, torch.int32, self._device, requests=None)
        requests, size = len(kv_lens), self._ranks.size
        check_most(operation, "requests", requests, "max_requests", self._max_requests)
        self._check_pages(operation, pages, requests)
        window = checked_window(operation, window_left)

        last = kv_lens.clamp(min=0) - 1
        reach = last - self._ranks.rank  # From this rank's first key to the query.
        index = reach // size  # Of this rank's last key; -1 if it has none.
        self._local.schedule(
            self._query_indptr[: requests + 1],
            BlockTable(pages, torch.add(index, 1, out=self._kv_lens[:requests])),
            window_left=None if window is None else window // size,
        )
        self._requests, self._was_refused = requests, False
        self._reach[:requests].copy_(reach)
        share = Share(*(tensor[:requests] for tensor in self._share))
        share.positions.copy_(last.clamp(min=0))
        share.slots.copy_(self._slots(pages, index.long(), reach % size == 0))
        return share

    def _slots(self, pages: Tensor, index: Tensor, is_new: Tensor) -> Tensor:
        if pages.shape[1] == 0:
            return torch.full_like(index, -1)
        column = index // self._page_size
        bounded = column.clamp(0, pages.shape[1] - 1)
        page = pages.gather(1, bounded[:, None])[:, 0].long()
        slots = page * self._page_size + index % self._page_size
        return slots.masked_fill_(~is_new | (column != bounded), -1)

    def _run(
        self,
        operation: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None,
        options: Mapping[str, Any],
    ) -> tuple[Tensor, Tensor]:
        requests = self._requests
        if self._was_refused:  # The others have scheduled a request for each query.
            requests = len(q) if isinstance(q, Tensor) and q.ndim == 3 else requests
        if requests is None:
            raise ValueError(f"{operation}: nothing is scheduled; call schedule first")
        message = self._state_parcel.new(requests, self._device)
        try:
            if self._was_refused:
                raise ValueError(f"{operation}: the last schedule was refused; call it again")
            layer = self._read_layer(operation, requests, q, k, v, out, options)
            self._attend(layer, State(*self._state_parcel.open(message, requests)))
        except Exception:
            message.view(torch.float32).fill_(math.nan)
            self._ranks.gather(message)  # Or the other ranks would wait for this one.
            raise
        outs, lses = self._state_parcel.open(self._ranks.gather(message), requests)
        states = list(map(State, outs.unbind(), lses.unbind()))
        return layer.out, self._last_merge(states, layer.sinks, layer.out)

    def _attend(self, layer: Layer, state: State) -> None:
        """The window holds window // size + 1 of this rank's keys for some requests, and one less
        for the others. Their queries are placed one key further on, which no causal test minds."""
        size, reach = self._ranks.size, self._reach[: len(layer.q)]
        options: dict[str, Any] = layer.options | {"causal": False}
        lead = 0
        if layer.window is not None:
            options["window_left"] = layer.window // size
            lead = size - 1 - layer.window % size
        if lead > 0:
            options["positions"] = Positions(first_query=(reach + lead) // size)
        self._local.run(layer.q, layer.k, layer.v, out=state.out, lse=state.lse, **options)
        if layer.slopes is not None:
            misplacement = lead - (reach + lead) % size
            state.lse.addcmul_(misplacement.float()[:, None], layer.slopes)

    def _take_own_status(self) -> Status:
        return self._local.take_status()
