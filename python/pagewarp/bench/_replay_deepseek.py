"""Workloads for the traced calls of MLA, the indexer and top-k."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

import pagewarp
from pagewarp.bench import _indexer, _mla
from pagewarp.bench._checks import check_rows, sample_rows
from pagewarp.bench._deepseek_cases import SCHEDULE_SHAPE, IndexerShape, MlaCase
from pagewarp.bench._requests import Requests
from pagewarp.bench._timing import copies_for
from pagewarp.bench._top_k import TopKWorkload
from pagewarp.bench._workload import Candidate, Workload, require_memory

_Fields = dict[str, Any]
_INDEX_CHANNELS = 128
_RAGGED_PAGE_SIZE = 64  # The workload keeps its keys in whole pages.
# Of a row. The last two are those of rounding to three bits and to one.
_COPY_BOUND, _FP8_BOUND, _FP4_BOUND = 1e-9, 0.0625, 0.25


def is_empty(fields: _Fields) -> bool:
    sizes = ("tokens", "requests", "slots", "columns", "max_keys", "kv_rows")
    return (
        any(fields.get(name) == 0 for name in sizes) or fields.get("batch", {}).get("requests") == 0
    )


def left_out(fields: _Fields) -> list[str]:
    """What the call had, and its workload has not."""
    names = [name for name in ("sinks", "lse") if fields.get(name)]
    return names + ["its 16-bit output"] * (fields.get("out_dtype", "float32") != "float32")


def mla_case(fields: _Fields) -> MlaCase:
    cache = fields["cache"]
    case = MlaCase(
        fields["op"],
        1,
        fields["tokens"],
        fields.get("kv_rows", 0),
        heads=fields.get("heads", 1),
        page_size=fields["page_size"],
        records=cache == "records",
        fp8=cache in ("fp8", "fp8_groups"),
        group_scales=cache == "fp8_groups",
        dtype=fields["dtype"],
        rope=fields["rope"] or cache == "records",
    )
    if fields["op"] != "mla":
        return replace(case, slots=min(fields.get("slots", 0), case.keys))
    maxima = fields["max_requests"], fields["max_query_tokens"], fields["max_query_len"]
    return replace(case, lengths=_mla_lengths(fields), causal=fields["causal"], maxima=maxima)


def _mla_lengths(fields: _Fields) -> Requests:
    batch = fields["batch"]
    requests = min(batch["requests"], fields["max_requests"])
    tokens = min(fields["tokens"], fields["max_query_tokens"], requests * fields["max_query_len"])
    count = min(requests, tokens)
    entries = batch["page_entries"] * (requests if batch["form"] == "block_table" else 1)
    keys = max(min(entries * fields["page_size"], fields["kv_rows"]) // count, 1)
    query_lens = (tokens // count + (index < tokens % count) for index in range(count))
    return tuple((n, max(keys, n) if fields["causal"] else keys) for n in query_lens)


def indexer_shape(fields: _Fields) -> IndexerShape:
    ragged, page_size = fields["request_tokens"] is None, fields["page_size"] or _RAGGED_PAGE_SIZE
    tokens = fields["request_tokens"] or fields["tokens"]
    requests = -(-fields["tokens"] // tokens)
    keys = max(min(fields["max_keys"], fields["kv_rows"] // requests), tokens + 1)
    sizes = requests, -(-keys // page_size) * page_size, tokens
    return IndexerShape(
        *sizes, fields["fp4"], fields["heads"], page_size, ragged, fields.get("k", 0)
    )


class _Schedule:
    copies, flops, bytes_moved = 1, 0, 0

    def __init__(self, fields: _Fields, device: str) -> None:
        shape = replace(SCHEDULE_SHAPE, requests=fields["requests"], keys=SCHEDULE_SHAPE.page_size)
        self._work = _indexer_workload(shape, device)

    def candidate(self) -> Candidate:
        return self._work.scheduler()


class _Append:
    """Writes to shuffled slots of a cache that just holds the tokens."""

    flops = 0

    def __init__(self, fields: _Fields, device: str, channels: int, row_bytes: int) -> None:
        tokens, dtype = fields["tokens"], getattr(torch, fields["dtype"])
        self.pages, self.page_size = -(-tokens // fields["page_size"]), fields["page_size"]
        self.bytes_moved: int = tokens * (channels * dtype.itemsize + row_bytes)
        require_memory(device, self.pages * self.page_size * channels * 8)
        self.copies = 1 if device == "cpu" else copies_for(self.bytes_moved)
        generator = torch.Generator(device).manual_seed(0)
        new = torch.randn(tokens, channels, generator=generator, dtype=dtype, device=device)
        self.inputs = [new.clone() for _ in range(self.copies)]
        self.slots = torch.randperm(
            self.pages * self.page_size, generator=generator, device=device
        )[:tokens]

    def checked(
        self,
        call: Callable[[int], object],
        cache: torch.Tensor,
        stored: Callable[[], torch.Tensor],
        bound: float,
    ) -> Candidate:
        rows = torch.tensor(sample_rows(len(self.slots)), device=self.slots.device)

        def check(compute: Callable[[], object]) -> float:
            cache.view(torch.uint8).zero_()
            compute()
            return check_rows(stored(), rows, self.inputs[0][rows].double(), bound)

        return Candidate(call, check)


class _AppendMla(_Append):
    def __init__(self, fields: _Fields, device: str) -> None:
        self._case = mla_case(fields)
        super().__init__(fields, device, self._case.channels, self._case.row_bytes)

    def candidate(self) -> Candidate:
        case = self._case
        cache = _mla.cache_of(
            case, self.inputs[0].new_ones(self.pages, self.page_size, case.channels)
        )
        return self.checked(
            lambda copy: pagewarp.append_mla(self.inputs[copy], cache, self.slots),
            torch.as_tensor(cache.rows),
            lambda: _mla.real_values(cache, self.slots),
            _FP8_BOUND if case.fp8 or case.records else _COPY_BOUND,
        )


class _AppendIndexer(_Append):
    def __init__(self, fields: _Fields, device: str) -> None:
        self._fp4: bool = fields["fp4"]
        self._data_bytes = _INDEX_CHANNELS // 2 if self._fp4 else _INDEX_CHANNELS
        super().__init__(fields, device, _INDEX_CHANNELS, self._data_bytes + 4)

    def candidate(self) -> Candidate:
        cache = self.slots.new_empty(
            self.pages, self.page_size, self._data_bytes + 4, dtype=torch.uint8
        )

        def stored() -> torch.Tensor:
            parts = cache.flatten(1).tensor_split([self.page_size * self._data_bytes], 1)
            data, scales = (
                part.reshape(self.pages * self.page_size, -1)[self.slots] for part in parts
            )
            return _indexer.real_values(data, scales, self._fp4)

        return self.checked(
            lambda copy: pagewarp.append_indexer(self.inputs[copy], cache, self.slots),
            cache,
            stored,
            _FP4_BOUND if self._fp4 else _FP8_BOUND,
        )


def _attend(fields: _Fields, device: str) -> Workload:
    return _mla.MlaWorkload(mla_case(fields), device)


def _index(fields: _Fields, device: str) -> Workload:
    return _indexer_workload(indexer_shape(fields), device)


def _indexer_workload(shape: IndexerShape, device: str) -> _indexer.IndexerWorkload:
    rows = shape.requests * shape.tokens
    require_memory(device, 4 * shape.requests * shape.keys * (_INDEX_CHANNELS + shape.tokens))
    require_memory(device, 4 * rows * (shape.heads * _INDEX_CHANNELS + shape.picks))
    return _indexer.IndexerWorkload(shape, device)


def _top_k(fields: _Fields, device: str) -> Workload:
    return TopKWorkload(fields["tokens"], fields["columns"], fields["k"], fields["dtype"], device)


WORKLOADS: dict[str, Callable[[_Fields, str], Workload]] = {
    "mla": _attend,
    "sparse_mla": _attend,
    "append_mla": _AppendMla,
    "append_indexer": _AppendIndexer,
    "indexer_logits": _index,
    "indexer_select": _index,
    "indexer_schedule": _Schedule,
    "top_k": _top_k,
}
