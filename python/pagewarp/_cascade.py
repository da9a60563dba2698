"""Attention for requests that share prefixes. The native library checks every tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from pagewarp import _allocate, _native, _options, _spec, _tensors
from pagewarp._attention import (
    _RUN_ARGUMENTS,
    BlockTable,
    PageLists,
    RaggedKV,
    Status,
    WorkspaceSize,
    _lse_to_return,
)
from pagewarp._options import Layout, Options
from pagewarp._spec import Spec
from pagewarp._tensors import Tensor, TensorT

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

Level = tuple[Tensor, PageLists | BlockTable | RaggedKV]


def cascade_workspace_size(
    *, levels: int = 2, device: str | torch.device = "cuda", **spec: Unpack[Spec]
) -> WorkspaceSize:
    """The workspace of a `CascadePlan` with these arguments. It holds a state for each level."""
    operation = "cascade.workspace_size"
    packed = _spec.pack(operation, _tensors.parse_device(operation, device), spec)
    return WorkspaceSize(*_native.function("cascade_workspace_size")(*packed, levels))


class CascadePlan:
    """Attention for requests that share prefixes. A shared key is read once for all of them.

    A request's keys are those of its levels, laid end to end: from the most widely shared level
    to the last, which is its own and must hold the keys of its queries. The plan is made,
    scheduled and run like an `AttentionPlan`, and takes the same keywords.

    Args:
        levels: From 2 to 8.
        max_query_len: It bounds only the last level.
        batch_invariant: It must be False.
        workspace: See `cascade_workspace_size`. None allocates one, on a GPU through PyTorch.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
        RuntimeError: The driver or the compiler is missing or failed.
    """

    def __init__(
        self,
        *,
        levels: int = 2,
        device: str | torch.device = "cuda",
        workspace: Tensor | None = None,
        **spec: Unpack[Spec],
    ) -> None:
        operation = "cascade.plan"
        place = _tensors.parse_device(operation, device, workspace)
        packed = (*_spec.pack(operation, place, spec), levels)
        if workspace is None and place.kind == "cuda":
            _, preferred = _native.function("cascade_plan_workspace_size")(*packed)
            workspace = _allocate.workspace(operation, preferred, place)
        self._schedule, self._run, self._take_status, self._value_dim, out_dtype = _tensors.call(
            operation, _native.function("cascade_plan"), ("workspace",), (*packed, workspace)
        )
        self._out_dtype = str(out_dtype)
        # The native plan holds only addresses, so these two keep the memory alive.
        self._workspace = workspace
        self._indices: object = None

    def schedule(
        self, levels: Sequence[Level], *, causal: bool = True, window_left: int | None = None
    ) -> None:
        """Reads the lengths of a batch, and divides its work.

        Args:
            levels: `(query_indptr, kv)` for each level, the most widely shared first. Group b of
                a level is rows `query_indptr[b] : query_indptr[b + 1]` of `q`, and has the keys
                of entry b of `kv`. In the last level each group is one request. A row that is in
                no group of an earlier level has no keys there.
            causal: What the runs will probably ask for. It only balances the work.
            window_left: Likewise.
        """
        values: list[object] = [causal, window_left]
        for query_indptr, kv in _checked_levels(levels):
            values += (len(kv), query_indptr, *kv)
        try:
            self._schedule(*values)
        except Exception as error:
            names = ["causal", "window_left"]
            for _, kv in levels:
                names += ("kv", "query_indptr", *(f"kv.{field}" for field in kv._fields))
            _tensors.call_again("cascade.schedule", self._schedule, names, values, error)
        self._indices = values

    @overload
    def run(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: Literal[False] = ...,
        **options: Unpack[Options],
    ) -> TensorT: ...

    @overload
    def run(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: Literal[True],
        **options: Unpack[Options],
    ) -> tuple[TensorT, TensorT]: ...

    @overload
    def run(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: bool,
        **options: Unpack[Options],
    ) -> TensorT | tuple[TensorT, TensorT]: ...

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = False,
        scale: float | None = None,
        layout: Layout = "NHD",
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        **options: Any,
    ) -> Any:
        """Gives what `AttentionPlan.run` would over each request's keys, laid end to end.

        Rows that no request of the last level owns are not written. A `TreeMask` applies to the
        last level; other masks, `positions` and `variant` are refused.
        """
        operation = "cascade.run"
        if out is None:
            out = _allocate.rows(operation, "q", q, self._value_dim, self._out_dtype)
        if return_lse is not False:
            lse = _lse_to_return(operation, q, lse, return_lse)
        values = (q, k, v, out, lse, causal, scale, layout)
        _options.call(operation, self._run, _RUN_ARGUMENTS, values, options)
        return (out, lse) if return_lse else out

    def take_status(self) -> Status:
        """Waits for the current stream, then returns and clears the faults of every level."""
        operation = "cascade.take_status"
        return Status(
            _tensors.call(operation, self._take_status, ("workspace",), (self._workspace,))
        )


def _checked_levels(levels: Any) -> Sequence[Level]:
    if not isinstance(levels, (list, tuple)):
        raise TypeError(
            f"cascade.schedule: levels is of type {type(levels).__name__}; "
            "it must be a list or tuple of (query_indptr, kv)"
        )
    for index, level in enumerate(levels):
        match level:
            case (_, PageLists() | BlockTable() | RaggedKV()):
                pass
            case _:
                raise TypeError(
                    f"cascade.schedule: levels[{index}] is not (query_indptr, kv), "
                    "with kv a PageLists, BlockTable or RaggedKV"
                )
    return levels
