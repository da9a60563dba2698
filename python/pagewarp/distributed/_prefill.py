"""Prefill: each rank has the queries of its own tokens, and they meet each rank's keys in turn.

In round t, the queries of rank s meet the keys of rank (s - t) % W. Each query then stands t
positions after the last of those keys that it may see, and the keys are W apart. So a round is
ordinary causal attention in the indices of the two shares, and as large on every rank, with

    a window of (window - t) // W, and
    ALiBi slopes W times as steep, less slope * t for the whole row.

Either the keys go to the queries, or the queries go to the keys and their states come back.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from pagewarp._attention import BlockTable, RaggedKV, Status
from pagewarp._options import Positions
from pagewarp.distributed._batch import Batch
from pagewarp.distributed._checks import check_most, checked_lengths
from pagewarp.distributed._parcel import Parcel
from pagewarp.distributed._plan import Layer, Plan, Spec
from pagewarp.distributed._shares import Share, share_len
from pagewarp.distributed._states import State, merge_into_first

if TYPE_CHECKING:
    from typing_extensions import Unpack

# PyTorch indexes and fills these on every device, which is not true of FP8.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class PrefillPlan(Plan):
    """Context-parallel attention for whole prompts, later chunks of them, and any mix.

    Each rank gives the queries of its own tokens, and gets their output. Every call is made by all
    ranks, which first compare their arguments: all of them go on, or all raise the same error.
    They wait for each other to do so, and no call can be captured in a CUDA graph.

    Args:
        max_query_tokens: New tokens in a whole batch, over all ranks.
        group: The ranks. None is the default group.
        device: This rank's: "cpu", "cuda:N" or a `torch.device`. "cuda" is PyTorch's current GPU.
        spec: As for `AttentionPlan`: `query_heads`, `kv_heads`, `head_dim`, `dtype` and
            `page_size`, and optionally `value_dim`, `kv_dtype`, `out_dtype` and `max_requests`.
    """

    _NAME = "distributed.prefill"

    def __init__(
        self,
        *,
        max_query_tokens: int,
        group: dist.ProcessGroup | None = None,
        device: str | torch.device = "cuda",
        **spec: Unpack[Spec],
    ) -> None:
        super().__init__(group, device, spec, max_query_tokens=max_query_tokens)

    def _prepare(self) -> None:
        whole = self._spec["max_query_tokens"]
        most = min(whole, whole // self._ranks.size + self._max_requests)
        self._paged = self._new_local_plan(max_query_tokens=most)
        self._ragged = self._new_local_plan(max_query_tokens=most, page_size=None)
        self._query_parcel = Parcel(((self._heads, self._spec["head_dim"]), self._dtype))
        self._sent_bad_page = torch.zeros((), dtype=torch.bool, device=self._device)
        self._no_queries = torch.zeros(
            self._max_requests + 1, dtype=torch.int32, device=self._device
        )
        self._batch: Batch | None = None
        self._send: str | None = None

    def schedule(
        self,
        pages: Tensor,
        kv_lens: Sequence[int],
        query_lens: Sequence[int],
        *,
        send: Literal["keys", "queries"] | None = None,
    ) -> Share:
        """Divides a batch among the ranks. Only `pages` differs between them.

        Args:
            pages: int32 [requests, width]: the pages of each request in this rank's cache. They
                must stay as they are until the last run.
            kv_lens: The lengths of the whole requests, with their new tokens.
            query_lens: How many tokens at the end of each are new.
            send: What travels between ranks. None takes whichever is fewer bytes, in each run.

        Returns:
            This rank's new tokens, in the order of the batch.
        """
        operation = f"{self._NAME}.schedule"
        rank, size = self._ranks.rank, self._ranks.size
        with self._ranks.agreement(operation) as terms:
            ends = checked_lengths(operation, "kv_lens", kv_lens)
            new = checked_lengths(operation, "query_lens", query_lens)
            self._check_batch(operation, pages, ends, new)
            if send not in ("keys", "queries", None):
                raise ValueError(
                    f"{operation}: send is {send!r}; it must be 'keys', 'queries' or None"
                )
            terms.update(kv_lens=ends, query_lens=new, send=send)
            batch = Batch(pages, self._page_size, ends, new, rank, size)
            share = batch.share()
        self._batch, self._send = batch, send
        return share

    def _check_batch(self, operation: str, pages: Tensor, ends: list[int], new: list[int]) -> None:
        if len(ends) != len(new):
            raise ValueError(
                f"{operation}: kv_lens has length {len(ends)} and query_lens {len(new)}; "
                "they must have one length"
            )
        check_most(operation, "requests", len(ends), "max_requests", self._max_requests)
        most = self._spec["max_query_tokens"]
        check_most(operation, "new tokens", sum(new), "max_query_tokens", most)
        self._check_pages(operation, pages, len(ends))
        for b, (end, count) in enumerate(zip(ends, new, strict=True)):
            if count > end:
                raise ValueError(
                    f"{operation}: query_lens[{b}] is {count}; "
                    f"it must be at most kv_lens[{b}]={end}"
                )
            held = share_len(end, self._ranks.rank, self._ranks.size)
            if count > 0 and held > pages.shape[1] * self._page_size:
                raise ValueError(
                    f"{operation}: pages has width {pages.shape[1]}; it must have room for the "
                    f"{held} tokens that this rank holds of request {b}"
                )

    def _run(
        self,
        operation: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None,
        options: Mapping[str, Any],
    ) -> tuple[Tensor, Tensor]:
        with self._ranks.agreement(operation) as terms:
            if (batch := self._batch) is None:
                raise ValueError(f"{operation}: nothing is scheduled; call schedule first")
            tokens = batch.query_counts[self._ranks.rank]
            layer = self._read_layer(operation, tokens, q, k, v, out, options)
            self._rehearse(batch, layer)
            terms.update(_terms(layer))

        rounds = self._ranks.size
        if layer.window is not None and layer.options.get("causal"):
            rounds = min(rounds, layer.window + 1)  # Later rounds would see nothing.
        meet = self._send_keys if self._sends_keys(batch, layer) else self._send_queries
        states: list[State] = []
        for state in meet(batch, layer, rounds):
            states = [merge_into_first(states), state] if len(states) == 2 else [*states, state]
        return layer.out, self._last_merge(states, layer.sinks, layer.out)

    def _rehearse(self, batch: Batch, layer: Layer) -> None:
        """Runs no queries, so that the native checks refuse before anything is sent."""
        no_queries = self._no_queries[: len(batch.pages) + 1]
        self._paged.schedule(no_queries, BlockTable(batch.pages, batch.own_kv_lens))
        out = torch.empty_like(layer.out, dtype=torch.float32)
        self._paged.run(layer.q, layer.k, layer.v, out=out, **layer.options)

    def _sends_keys(self, batch: Batch, layer: Layer) -> bool:
        if self._send is not None:
            return self._send == "keys"
        key_bytes = _key_parcel(_cache_parts(layer)).row_bytes
        query_bytes = self._query_parcel.row_bytes + self._state_parcel.row_bytes
        keys = sum(batch.visible_keys(layer.window).counts)
        return keys * key_bytes <= sum(batch.query_counts) * query_bytes

    def _send_keys(self, batch: Batch, layer: Layer, rounds: int) -> Iterator[State]:
        """This rank's state of each round. A round's keys travel while the one before runs."""
        ranks, keys = self._ranks, batch.visible_keys(layer.window)
        parts = _cache_parts(layer)
        parcel = _key_parcel(parts)
        message = self._pack_keys(parts, parcel, *batch.own_places(layer.window))

        def start(turn: int) -> Callable[[], Tensor]:
            if turn in (0, rounds):
                return lambda: message
            arrival = parcel.new(keys.counts[ranks.above(-turn)], self._device)
            return ranks.shift(message, turn, arrival)

        wait = start(0)
        for turn in range(rounds):
            source = ranks.above(-turn)
            arrived = dict(zip(parts, parcel.open(wait(), keys.counts[source]), strict=True))
            wait = start(turn + 1)
            k, v = arrived.pop("k"), arrived.pop("v")
            visitor = layer._replace(k=k, v=v, options=layer.options | arrived | {"layout": "NHD"})
            state = State(*self._state_parcel.open(self._new_states(len(layer.q)), len(layer.q)))
            kv = RaggedKV(keys.indptr[source])
            self._attend(batch, visitor, turn, ranks.rank, kv, keys.first[source], state)
            yield state

    def _pack_keys(
        self, parts: Mapping[str, Tensor], parcel: Parcel, page: Tensor, offset: Tensor
    ) -> Tensor:
        """As in the kernels, a page outside the cache is read as zeros, and reported."""
        message = parcel.new(len(page), self._device)
        cache_pages = len(parts["k"])
        bounded = page.clamp(0, max(cache_pages - 1, 0))
        is_bad = (page < 0) | (page >= cache_pages)
        self._sent_bad_page = self._sent_bad_page | is_bad.any()
        if cache_pages == 0:
            return message.zero_()
        for part, rows in zip(parts.values(), parcel.open(message, len(page)), strict=True):
            integer = _INTEGERS[part.itemsize]
            bad_rows = is_bad.view(len(page), *[1] * (rows.ndim - 1))
            found = part.view(integer)[bounded, offset]
            torch.mul(found, ~bad_rows, out=rows.view(integer))
        return message

    def _send_queries(self, batch: Batch, layer: Layer, rounds: int) -> Iterator[State]:
        """Likewise. The next round's queries and the last one's states travel meanwhile."""
        ranks, tokens = self._ranks, len(layer.q)
        message = self._query_parcel.new(tokens, self._device)
        self._query_parcel.open(message, tokens)[0].copy_(layer.q)
        kv = BlockTable(batch.pages, batch.own_kv_lens)

        def start(turn: int) -> Callable[[], Tensor]:
            if turn in (0, rounds):
                return lambda: message
            arrival = self._query_parcel.new(batch.query_counts[ranks.above(turn)], self._device)
            return ranks.shift(message, -turn, arrival)

        def start_return(turn: int, states: Tensor) -> Callable[[], Tensor]:
            if turn == 0:
                return lambda: states
            return ranks.shift(states, turn, self._new_states(tokens))

        wait, returns = start(0), []
        for turn in range(rounds):
            source = ranks.above(turn)
            count = batch.query_counts[source]
            (q,) = self._query_parcel.open(wait(), count)
            wait = start(turn + 1)
            states = self._new_states(count)
            state = State(*self._state_parcel.open(states, count))
            self._attend(batch, layer._replace(q=q), turn, source, kv, None, state)
            returns.append(start_return(turn, states))
            if turn > 0:
                yield State(*self._state_parcel.open(returns.pop(0)(), tokens))
        yield State(*self._state_parcel.open(returns.pop()(), tokens))

    def _attend(
        self,
        batch: Batch,
        layer: Layer,
        turn: int,
        query_rank: int,
        kv: BlockTable | RaggedKV,
        first_key: Tensor | None,
        state: State,
    ) -> None:
        size = self._ranks.size
        plan = self._ragged if isinstance(kv, RaggedKV) else self._paged
        first_query, lag = batch.first_query(query_rank, (query_rank - turn) % size), turn
        if layer.window is not None and layer.window < lag:
            # The window begins after the key before the query, so count from the next key.
            first_query, lag = first_query + 1, lag - size
        window = None if layer.window is None else (layer.window - lag) // size
        causal = layer.options.get("causal", False)
        plan.schedule(batch.query_indptr[query_rank], kv, causal=causal, window_left=window)
        positions = Positions(first_query, first_key)
        options: dict[str, Any] = layer.options | {"window_left": window, "positions": positions}
        plan.run(layer.q, layer.k, layer.v, out=state.out, lse=state.lse, **options)
        if layer.slopes is not None:
            state.lse.sub_(layer.slopes, alpha=lag)

    def _new_states(self, tokens: int) -> Tensor:
        return self._state_parcel.new(tokens, self._device)

    def _take_own_status(self) -> Status:
        status = self._paged.take_status() | self._ragged.take_status()
        if self._sent_bad_page:
            status |= Status.BAD_PAGE_ID
        self._sent_bad_page = torch.zeros_like(self._sent_bad_page)
        return status


def _cache_parts(layer: Layer) -> dict[str, Tensor]:
    """All that the cache has for each token, as [pages, page_size, ...], by its name in a run."""
    parts = {"k": layer.k, "v": layer.v}
    for name in ("k_scale", "v_scale"):
        scale = layer.options.get(name)
        if isinstance(scale, Tensor) and scale.ndim == 3 and scale.numel() != 1:
            parts[name] = scale
    if layer.options.get("layout") == "HND":
        return {name: part.transpose(1, 2) for name, part in parts.items()}
    return parts


def _key_parcel(parts: Mapping[str, Tensor]) -> Parcel:
    return Parcel(*((part.shape[2:], part.dtype) for part in parts.values()))


def _terms(layer: Layer) -> dict[str, object]:
    """What the host knows of the options that every rank must give alike."""
    given = layer.options | {"sinks": layer.sinks}
    terms: dict[str, object] = {
        "causal": bool(given.get("causal", False)),
        "window_left": layer.window,
    }
    for name in ("scale", "soft_cap", "alibi", "sinks", "k_scale", "v_scale"):
        value = given.get(name)
        if isinstance(value, numbers.Real):
            terms[name] = float(value)
        else:
            terms[name] = None if value is None else "a tensor"
    for name, part in _cache_parts(layer).items():
        terms[name] = f"{list(part.shape[2:])} for each token"
    return terms
