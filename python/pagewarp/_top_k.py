"""Exact top-k of each row. The native library checks every tensor."""

from __future__ import annotations

from typing import Literal

from pagewarp import _allocate, _native, _tensors
from pagewarp._tensors import Tensor, TensorT

_OPERATION = "top_k"
_MAX_K = 1 << 28
_NAMES = (
    *("scores", "lengths", "starts", "out", "values", "raw_indices"),
    *("page_table", "page_size", "table_rows", "table_starts", "offsets", "status", "ties"),
)


def top_k(
    scores: TensorT,
    k: int,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    ties: Literal["lower", "higher"] = "lower",
    page_table: Tensor | None = None,
    page_size: int = 1,
    table_rows: Tensor | None = None,
    table_starts: Tensor | None = None,
    offsets: Tensor | None = None,
    out: TensorT | None = None,
    values: Tensor | None = None,
    raw_indices: Tensor | None = None,
    status: Tensor | None = None,
) -> TensorT:
    """Picks the `k` largest scores of each row, and lists them by rising column.

    NaN ranks below every number, and -0 equals +0. A row of fewer than `k` scores ends in -1s. On
    a GPU it only enqueues a kernel.

    Args:
        scores: float32, float16 or bfloat16 [rows, columns].
        k: From 1 to 2^28.
        lengths: int32 [rows]: the scores in each row; 0 or less for none. None is all the rest.
        starts: int32 [rows]: the column at which each row starts, and from which its picks count.
        ties: Whether equal scores of lower or of higher column are picked first.
        page_table: int32 [requests, pages]. Pick x of row i becomes the cache slot
            `page_table[table_rows[i], table_starts[i] + x // page_size] * page_size
            + x % page_size`, or -1 if that entry is missing or negative.
        page_size: The slots in a page.
        table_rows: int32 [rows]. None is i.
        table_starts: int32 [rows]. None is 0.
        offsets: int32 [rows], instead of `page_table`: added to each row's picks.
        out: int32 or int64 [rows, k]. None allocates it as int32.
        values: [rows, k], of the type of `scores`: receives the picked scores, then -inf.
        raw_indices: int32 [rows, k]: receives the picks before `page_table` or `offsets`.
        status: One int32, in which a row that reaches outside `scores` sets
            `Status.BAD_KV_LENGTH`, and a pick with no page sets `Status.BAD_PAGE_ID`.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if out is None:
        shape = (_tensors.row_count(scores), _allocate.checked_size(_OPERATION, "k", k, 1, _MAX_K))
        out = _allocate.empty(_OPERATION, "scores", scores, shape, "int32")
    function = _native.function("top_k")
    table = (page_table, page_size, table_rows, table_starts)
    arguments = (
        k,
        scores,
        lengths,
        starts,
        out,
        values,
        raw_indices,
        *table,
        offsets,
        status,
        ties,
    )
    try:
        function(*arguments)
    except Exception as error:
        _tensors.call_again(
            _OPERATION, function, _NAMES, arguments, error, ("values", "raw_indices")
        )
    return out
