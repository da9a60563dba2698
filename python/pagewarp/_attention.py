"""Attention over paged or ragged keys and values. The native library checks every argument."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from pagewarp import _native, _tensors
from pagewarp._tensors import Tensor, TensorT

if TYPE_CHECKING:
    import torch

Layout = Literal["NHD", "HND"]

_RUN_ARGUMENTS = ("q", "k", "v", "out", "lse", "causal", "scale", "layout")


class PageLists(NamedTuple):
    """Request b owns `pages[indptr[b] : indptr[b + 1]]`, the last of them partly filled.

    All are int32: `indptr` is [requests + 1], and `last_page_len` is [requests].
    """

    indptr: Tensor
    pages: Tensor
    last_page_len: Tensor


class BlockTable(NamedTuple):
    """Request b owns the first `kv_lens[b]` tokens of the pages in `pages[b]`.

    Both are int32: `pages` is [requests, width], and `kv_lens` is [requests].
    """

    pages: Tensor
    kv_lens: Tensor


class RaggedKV(NamedTuple):
    """Request b owns rows `indptr[b] : indptr[b + 1]` of unpaged keys and values (int32)."""

    indptr: Tensor


class Status(enum.IntFlag):
    """Faults in index data. A fault in one request does not affect the others."""

    OK = 0
    BAD_PAGE_ID = 1
    """A page id was outside the cache. Its keys and values were read as zeros."""
    BAD_KV_LENGTH = 2
    """A request's keys reached outside its pages or outside `k`. It was read as empty."""
    BAD_QUERY_RANGE = 4
    """A request's queries were outside `q` or the plan's maxima, or overlapped an earlier
    request's. Its output rows were not written."""
    NOT_SCHEDULED = 8
    """A run found no schedule of its plan in the workspace, and wrote nothing."""


class WorkspaceSize(NamedTuple):
    """Bytes. Any size from `minimum` up works; below `preferred`, long requests are split less."""

    minimum: int
    preferred: int


def attention_workspace_size(
    *,
    query_heads: int,
    kv_heads: int,
    head_dim: int,
    dtype: object,
    page_size: int | None = None,
    max_requests: int = 1,
    max_query_tokens: int,
    max_query_len: int | None = None,
    device: str | torch.device = "cuda",
) -> WorkspaceSize:
    """The workspace of an `AttentionPlan` with these arguments. Both sizes are 0 on the CPU."""
    operation = "attention.workspace_size"
    sizes = _native.function("attention_workspace_size")(
        _native.device(*_tensors.parse_device(operation, device)),
        _tensors.dtype_name(operation, dtype),
        *(query_heads, kv_heads, head_dim, page_size),
        *(max_requests, max_query_tokens, max_query_len),
    )
    return WorkspaceSize(*sizes)


class AttentionPlan:
    """Attention for batches up to given maxima: prefill, decode, verification and any mix.

    Make a plan once, `schedule` it once a step, and `run` it once a layer. On a GPU those two only
    enqueue kernels on the current stream, so they can be captured in a CUDA graph. Use a plan
    from one thread and one stream at a time.

    Args:
        query_heads: A whole multiple of `kv_heads`.
        kv_heads: Heads of the keys and values.
        head_dim: A multiple of 8 from 32 to 256.
        dtype: float16 or bfloat16, as a PyTorch or NumPy type or by name.
        page_size: Tokens in a page of the cache, or None for ragged keys and values.
        max_requests: Requests in a batch.
        max_query_tokens: Query tokens in a whole batch.
        max_query_len: Query tokens in one request; None means `max_query_tokens`. Give 1 for a
            plan that only decodes.
        device: "cpu", "cuda:N" or a `torch.device`. "cuda" is the GPU of `workspace`, or else
            PyTorch's current one.
        workspace: A contiguous tensor of any type and content that this plan alone uses; see
            `attention_workspace_size`. None allocates one through PyTorch. The CPU needs none.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
        RuntimeError: The driver or the compiler is missing or failed.
    """

    def __init__(
        self,
        *,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        dtype: object,
        page_size: int | None = None,
        max_requests: int = 1,
        max_query_tokens: int,
        max_query_len: int | None = None,
        device: str | torch.device = "cuda",
        workspace: Tensor | None = None,
    ) -> None:
        operation = "attention.plan"
        place = _tensors.parse_device(operation, device, workspace)
        spec = (
            _native.device(*place),
            _tensors.dtype_name(operation, dtype),
            *(query_heads, kv_heads, head_dim, page_size),
            *(max_requests, max_query_tokens, max_query_len),
        )
        if workspace is None and place.kind == "cuda":
            _, preferred = _native.function("attention_plan_workspace_size")(*spec)
            workspace = _tensors.new_workspace(operation, preferred, place)
        make_plan = _native.function("attention_plan")
        page_lists, block_table, ragged, self._run, self._take_status = _tensors.call(
            operation, make_plan, ("workspace",), (*spec, workspace)
        )
        self._schedulers = {PageLists: page_lists, BlockTable: block_table, RaggedKV: ragged}
        # The native plan holds only addresses, so these two keep the memory alive.
        self._workspace = workspace
        self._kv: object = None

    def schedule(
        self, query_indptr: Tensor, kv: PageLists | BlockTable | RaggedKV, *, causal: bool = True
    ) -> None:
        """Reads the lengths of a batch, and divides its work.

        Args:
            query_indptr: int32 [requests + 1]. Request b owns rows
                `query_indptr[b] : query_indptr[b + 1]` of `q`.
            kv: Where each request's keys are. Page ids are read later, by each run.
            causal: What the runs will probably ask for. It only balances the work.
        """
        scheduler = self._schedulers.get(type(kv))
        if scheduler is None:
            raise TypeError(
                f"attention.schedule: kv is of type {type(kv).__name__}; "
                "it must be PageLists, BlockTable or RaggedKV"
            )
        try:
            scheduler(query_indptr, *kv, causal)
        except Exception as error:
            names = ("query_indptr", *(f"kv.{field}" for field in kv._fields), "causal")
            values = (query_indptr, *kv, causal)
            _tensors.call_again("attention.schedule", scheduler, names, values, error)
        self._kv = kv

    @overload
    def run(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = ...,
        scale: float | None = ...,
        layout: Layout = ...,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: Literal[False] = ...,
    ) -> TensorT: ...

    @overload
    def run(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = ...,
        scale: float | None = ...,
        layout: Layout = ...,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: Literal[True],
    ) -> tuple[TensorT, TensorT]: ...

    @overload
    def run(
        self,
        q: TensorT,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = ...,
        scale: float | None = ...,
        layout: Layout = ...,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: bool,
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
    ) -> Any:
        """Computes the scheduled batch. It records nothing for autograd.

        A row that sees no key gets zeros and a log-sum-exp of -inf. Rows that no request owns are
        not written.

        Args:
            q: [tokens, query_heads, head_dim].
            k: [pages, page_size, kv_heads, head_dim], or [kv_tokens, kv_heads, head_dim] if it is
                ragged or the page size is 1.
            v: The shape of `k`, with strides of its own.
            causal: Whether query i of Lq sees only the keys j <= i + Lk - Lq.
            scale: Positive; None means 1 / sqrt(head_dim).
            layout: "HND" if `k` and `v` have their head axis before their token axis.
            out: The shape and type of `q`. None allocates it.
            lse: float32 [tokens, query_heads], to receive the natural log-sum-exp.
            return_lse: Whether to return the log-sum-exp, allocating it if `lse` is None.

        Returns:
            `out`, or `(out, lse)` if `return_lse`.
        """
        if out is None:
            out = _tensors.new_out("attention.run", q)
        if return_lse is not False:
            lse = _lse_to_return("attention.run", q, lse, return_lse)
        try:
            self._run(q, k, v, out, lse, causal, scale, layout)
        except Exception as error:
            values = (q, k, v, out, lse, causal, scale, layout)
            _tensors.call_again("attention.run", self._run, _RUN_ARGUMENTS, values, error)
        return (out, lse) if return_lse else out

    def take_status(self) -> Status:
        """Waits for the current stream, then returns and clears the faults seen so far."""
        operation = "attention.take_status"
        return Status(
            _tensors.call(operation, self._take_status, ("workspace",), (self._workspace,))
        )


@overload
def attention(
    q: TensorT,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    layout: Layout = ...,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: Literal[False] = ...,
    workspace: Tensor | None = ...,
) -> TensorT: ...


@overload
def attention(
    q: TensorT,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    layout: Layout = ...,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: Literal[True],
    workspace: Tensor | None = ...,
) -> tuple[TensorT, TensorT]: ...


@overload
def attention(
    q: TensorT,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    layout: Layout = ...,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: bool,
    workspace: Tensor | None = ...,
) -> TensorT | tuple[TensorT, TensorT]: ...


def attention(
    q: Any,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    layout: Layout = "NHD",
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    workspace: Tensor | None = None,
) -> Any:
    """Attention for one request, with `k` and `v` of shape [kv_tokens, kv_heads, head_dim].

    The arguments and the result are those of `AttentionPlan.run`. `workspace` is that of a ragged
    plan for one request of these queries; None allocates it for PyTorch tensors on a GPU.
    """
    operation = "attention"
    if out is None:
        out = _tensors.new_out(operation, q)
    if return_lse is not False:
        lse = _lse_to_return(operation, q, lse, return_lse)
    values = (q, k, v, out, lse, causal, scale, layout)
    if workspace is None and _tensors.is_torch_gpu_tensor(q):
        measure = _native.function("attention_single_workspace_bytes")
        size_bytes = _tensors.call(operation, measure, _RUN_ARGUMENTS, values)
        workspace = _tensors.new_workspace(
            operation, size_bytes, _tensors.Device("cuda", q.device.index)
        )
    names = (*_RUN_ARGUMENTS, "workspace")
    _tensors.call(operation, _native.function("attention"), names, (*values, workspace))
    return (out, lse) if return_lse else out


def _lse_to_return(operation: str, q: Tensor, lse: Tensor | None, return_lse: object) -> Any:
    if not _tensors.is_bool(return_lse):
        raise TypeError(f"{operation}: return_lse is {return_lse!r}; it must be a bool")
    return _tensors.new_lse(operation, q) if return_lse and lse is None else lse
