"""DeepSeek's sparse indexer. The native library checks every tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pagewarp import _allocate, _native, _tensors
from pagewarp._attention import WorkspaceSize
from pagewarp._tensors import Tensor, TensorT

if TYPE_CHECKING:
    import torch

_MAX_KEYS = 1 << 27
_LOGIT_DTYPES = ("float32", "float16", "bfloat16")
_QUERY_NAMES = ("q", "q_scales", "weights", "ragged")


class PagedIndexerKeys(NamedTuple):
    """Keys in a paged cache. Each request has the same number n of query rows, from 1 to 8."""

    cache: Tensor
    """uint8 [pages, page_size, 132] for FP8, or 68 wide for MXFP4, with pages of 32, 64 or 128."""
    pages: Tensor
    """int32 [requests, any]."""
    lengths: Tensor
    """int32 [requests]: row t of request b has the first `lengths[b] - n + 1 + t` keys.
    int32 [requests, n]: it has the first `lengths[b, t]`."""
    schedule: Tensor | None = None
    """From `indexer_schedule`. It only balances the work; any content gives right results."""
    interleaved_scales: bool = False
    """Only MXFP4 with pages of 128: scale word s belongs to token 32 * (s % 4) + s // 4."""


class RaggedIndexerKeys(NamedTuple):
    """Keys in one tensor. Row i has keys `starts[i] : ends[i]`."""

    k: Tensor
    """[keys, 128] or [keys, 64], of the type of `q`."""
    k_scales: Tensor
    """Contiguous [keys]: float32 for FP8, int32 for MXFP4."""
    starts: Tensor
    """int32 [rows]."""
    ends: Tensor
    """int32 [rows]."""


def indexer_logits(
    q: Tensor,
    weights: TensorT,
    keys: PagedIndexerKeys | RaggedIndexerKeys,
    *,
    q_scales: Tensor | None = None,
    out: TensorT | None = None,
    max_keys: int | None = None,
    out_dtype: object = None,
    fill: bool = False,
    status: Tensor | None = None,
) -> TensorT:
    """Scores every key of every row: the sum over heads of `weights * relu(q . key)`.

    On a GPU it only enqueues a kernel on the current stream.

    Args:
        q: float8_e4m3fn [rows, heads, 128], or for MXFP4 uint8 [rows, heads, 64], with 32 or 64
            heads.
        weights: float32 [rows, heads].
        keys: In the format of `q`.
        q_scales: Only for MXFP4: int32 [rows, heads], a UE8M0 byte for each 32 channels.
        out: float32, float16 or bfloat16 [rows, columns]. Column j is key j.
        max_keys: The columns of `out`, if that is None. None is all that `keys` can hold.
        out_dtype: The type of `out`, if that is None. None is float32.
        fill: Whether columns that are not a row's keys get -inf, or are left alone.
        status: One int32. Keys past the table, `k` or the columns are left out, and set
            `Status.BAD_KV_LENGTH`. A page outside the cache reads as zeros, and sets
            `Status.BAD_PAGE_ID`.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    call = _Call("indexer_logits", q, q_scales, weights, keys)
    if out is None:
        out = _new_logits(call, max_keys, out_dtype)
    elif max_keys is not None or out_dtype is not None:
        raise ValueError("indexer_logits: out is given; max_keys and out_dtype must then be None")
    call.run(("out", "fill", "status"), (out, fill, status))
    return out


def indexer_schedule_rows(*, device: str | torch.device = "cuda") -> int:
    """The rows of a schedule for this device: one more than its SMs, or 2 on the CPU."""
    place = _tensors.parse_device("indexer_schedule_rows", device)
    return int(_native.function("indexer_schedule_rows")(_native.device(*place)))


def indexer_schedule(lengths: TensorT, *, out: TensorT | None = None) -> TensorT:
    """Divides the keys of up to 16384 requests evenly, for `PagedIndexerKeys.schedule`.

    On a GPU it only enqueues a kernel on the current stream.

    Args:
        lengths: As in `PagedIndexerKeys`.
        out: Contiguous int32 [2 or more, 2]. None allocates `indexer_schedule_rows` rows.

    Returns:
        `out`.
    """
    operation = "indexer_schedule"
    if out is None:
        rows = indexer_schedule_rows(device=_device_of(lengths))
        out = _allocate.empty(operation, "lengths", lengths, (rows, 2), "int32")
    _tensors.call(operation, _native.function(operation), ("lengths", "out"), (lengths, out))
    return out


def indexer_select_workspace_size(
    rows: int, max_keys: int, *, device: str | torch.device = "cuda"
) -> WorkspaceSize:
    """In bytes, for rows of up to `max_keys` keys; for ragged keys that is all of `k`.

    Below `preferred`, which is at most 256 MiB unless the minimum is more, rows go in more pieces.
    """
    operation = "indexer_select_workspace_size"
    place = _native.device(*_tensors.parse_device(operation, device))
    return WorkspaceSize(*_native.function(operation)(place, rows, max_keys))


def indexer_select(
    q: Tensor,
    weights: TensorT,
    keys: PagedIndexerKeys | RaggedIndexerKeys,
    k: int,
    *,
    q_scales: Tensor | None = None,
    max_keys: int | None = None,
    ties: Literal["lower", "higher"] = "lower",
    out: TensorT | None = None,
    workspace: Tensor | None = None,
    status: Tensor | None = None,
) -> TensorT:
    """Picks each row's `k` keys of highest logit: `indexer_logits` in float32, then `top_k`.

    On a GPU it only enqueues kernels on the current stream.

    Args:
        q, weights, keys, q_scales, status: As for `indexer_logits`.
        k: The picks of each row.
        max_keys: Later keys of a paged row are left out, and set `Status.BAD_KV_LENGTH`. None is
            all that the table can hold.
        ties: Whether earlier or later keys of equal logit are picked first.
        out: int32 [rows, k]. It receives the picks in the keys' order, then -1s. A paged key is
            given as its slot, page * page_size + offset, and a ragged one as its row of `keys.k`.
        workspace: Of any content; see `indexer_select_workspace_size`. None allocates it.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    call = _Call("indexer_select", q, q_scales, weights, keys)
    if out is None or workspace is None:
        rows, columns = call.extent()
        if out is None:
            out = call.empty((rows, call.size("k", k, 1)), "int32")
        if workspace is None:
            if max_keys is not None and isinstance(keys, PagedIndexerKeys):
                columns = min(columns, call.size("max_keys", max_keys, 1))
            size = indexer_select_workspace_size(rows, columns, device=_device_of(weights))
            workspace = call.empty((size.preferred,), "uint8", "workspace")
    names = ("k", "out", "max_keys", "ties", "status", "workspace")
    call.run(names, (k, out, max_keys, ties, status, workspace))
    return out


class _Call:
    """The arguments that the logits and the selection share."""

    def __init__(
        self, operation: str, q: Tensor, q_scales: Tensor | None, weights: Tensor, keys: object
    ) -> None:
        if not isinstance(keys, (PagedIndexerKeys, RaggedIndexerKeys)):
            raise TypeError(
                f"{operation}: keys is of type {type(keys).__name__}; "
                "it must be PagedIndexerKeys or RaggedIndexerKeys"
            )
        self.operation, self._weights = operation, weights
        self._names = (*_QUERY_NAMES, *keys._fields)
        self._values = (q, q_scales, weights, isinstance(keys, RaggedIndexerKeys), *keys)

    def extent(self) -> tuple[int, int]:
        """Checks the inputs. Returns the rows, and the most keys that one of them can have."""
        function, values = _native.function("indexer_extent"), (self.operation, *self._values)
        rows, columns = _tensors.call(self.operation, function, self._names, values)
        return rows, columns

    def size(self, name: str, value: object, least: int) -> int:
        return _allocate.checked_size(self.operation, name, value, least, _MAX_KEYS)

    def empty(self, shape: tuple[int, ...], dtype: str, output: str = "out") -> Any:
        return _allocate.empty(self.operation, "weights", self._weights, shape, dtype, output)

    def run(self, names: Sequence[str], values: Sequence[Any]) -> None:
        function, every_value = _native.function(self.operation), (*self._values, *values)
        try:
            function(*every_value)
        except Exception as error:
            every_name = (*self._names, *names)
            _tensors.call_again(self.operation, function, every_name, every_value, error)


def _new_logits(call: _Call, max_keys: object, out_dtype: object) -> Any:
    rows, columns = call.extent()
    if max_keys is not None:
        columns = call.size("max_keys", max_keys, 0)
    dtype = "float32" if out_dtype is None else out_dtype
    name = _tensors.dtype_name(call.operation, dtype, "out_dtype")
    if name not in _LOGIT_DTYPES:
        raise TypeError(
            f"{call.operation}: out_dtype is {name}; it must be float32, float16 or bfloat16"
        )
    return call.empty((rows, columns), name)


def _device_of(tensor: Any) -> str:
    return str(tensor.device) if _tensors.is_torch_gpu_tensor(tensor) else "cpu"
