"""Attention over paged or ragged keys and values. The native library checks every argument."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from pagewarp import _allocate, _native, _options, _spec, _tensors
from pagewarp._options import Layout, Options
from pagewarp._spec import Spec
from pagewarp._tensors import Tensor, TensorT

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

_TENSORS = ("q", "k", "v", "out", "lse")
_RUN_ARGUMENTS = (*_TENSORS, *_options.BASIC)
# Models give these to every layer. Keeping them out of a dictionary saves a microsecond or two.
_COMMON_OPTIONS = ("window_left", "soft_cap", "k_scale", "v_scale", "lse_base2")
_COMMON_NAMES = ",".join(_COMMON_OPTIONS)
_SINGLE_ARGUMENTS = (*_TENSORS, "workspace", *_options.BASIC)
_OUT_DTYPES = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float32")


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
    BAD_MASK = 16
    """A mask, or a tensor of positions, was too small for a request. It was read as empty."""
    BAD_POSITION = 32
    """A position was outside a table of cosines and sines. The nearest row was used."""
    BAD_EXPERT_ID = 64
    """A token picked an id that names no expert. That pick was skipped."""


class WorkspaceSize(NamedTuple):
    """Bytes. Any size from `minimum` up works; below `preferred`, long requests are split less."""

    minimum: int
    preferred: int


def attention_workspace_size(
    *, device: str | torch.device = "cuda", **spec: Unpack[Spec]
) -> WorkspaceSize:
    """The workspace of an `AttentionPlan` with these arguments. Both sizes are 0 on the CPU."""
    operation = "attention.workspace_size"
    packed = _spec.pack(operation, _tensors.parse_device(operation, device), spec)
    return WorkspaceSize(*_native.function("attention_workspace_size")(*packed))


class AttentionPlan:
    """Attention for batches up to given maxima: prefill, decode, verification and any mix.

    Make a plan once, `schedule` it once a step, and `run` it once a layer. On a GPU those two only
    enqueue kernels on the current stream, so they can be captured in a CUDA graph. Use a plan
    from one thread and one stream at a time.

    Args:
        query_heads: A whole multiple of `kv_heads`.
        kv_heads: Heads of the keys and values.
        head_dim: The size of a query or key head: a multiple of 8 from 8 to 256.
        value_dim: The size of a value head, likewise; None means `head_dim`.
        dtype: Of the queries: float16, bfloat16, float8_e4m3fn or float8_e5m2, as a PyTorch or
            NumPy type or by name.
        kv_dtype: Any of those; None means `dtype`. float16 and bfloat16 do not mix.
        out_dtype: Any of those, or float32. None means `dtype`, or bfloat16 if that is FP8.
        page_size: Tokens in a page of the cache, or None for ragged keys and values.
        max_requests: Requests in a batch; 1 if not given.
        max_query_tokens: Query tokens in a whole batch.
        max_query_len: Query tokens in one request; None means `max_query_tokens`. Give 1 for a
            plan that only decodes.
        batch_invariant: Whether a row's bits must depend neither on the rest of the batch nor on
            how its prompt was chunked. It is slower, and False if not given.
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
        device: str | torch.device = "cuda",
        workspace: Tensor | None = None,
        **spec: Unpack[Spec],
    ) -> None:
        operation = "attention.plan"
        place = _tensors.parse_device(operation, device, workspace)
        packed = _spec.pack(operation, place, spec)
        if workspace is None and place.kind == "cuda":
            _, preferred = _native.function("attention_plan_workspace_size")(*packed)
            workspace = _allocate.workspace(operation, preferred, place)
        make_plan = _native.function("attention_plan")
        *methods, self._value_dim, out_dtype = _tensors.call(
            operation, make_plan, ("workspace",), (*packed, workspace)
        )
        self._out_dtype = str(out_dtype)
        page_lists, block_table, ragged, self._run, self._take_status = methods
        self._schedulers = {PageLists: page_lists, BlockTable: block_table, RaggedKV: ragged}
        # The native plan holds only addresses, so these two keep the memory alive.
        self._workspace = workspace
        self._kv: object = None

    def schedule(
        self,
        query_indptr: Tensor,
        kv: PageLists | BlockTable | RaggedKV,
        *,
        causal: bool = True,
        window_left: int | None = None,
    ) -> None:
        """Reads the lengths of a batch, and divides its work.

        Args:
            query_indptr: int32 [requests + 1]. Request b owns rows
                `query_indptr[b] : query_indptr[b + 1]` of `q`.
            kv: Where each request's keys are. Page ids are read later, by each run.
            causal: What the runs will probably ask for. It only balances the work.
            window_left: Likewise.
        """
        scheduler = self._schedulers.get(type(kv))
        if scheduler is None:
            raise TypeError(
                f"attention.schedule: kv is of type {type(kv).__name__}; "
                "it must be PageLists, BlockTable or RaggedKV"
            )
        try:
            scheduler(query_indptr, *kv, causal, window_left)
        except Exception as error:
            names = (
                "query_indptr",
                *(f"kv.{field}" for field in kv._fields),
                "causal",
                "window_left",
            )
            values = (query_indptr, *kv, causal, window_left)
            _tensors.call_again("attention.schedule", scheduler, names, values, error)
        self._kv = kv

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
        lse_base2: bool = False,
        window_left: int | None = None,
        soft_cap: float | None = None,
        k_scale: float | Tensor | None = None,
        v_scale: float | Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Computes the scheduled batch. It records nothing for autograd.

        A row that sees no key gets zeros and a log-sum-exp of -inf. Rows that no request owns are
        not written.

        Args:
            q: [tokens, query_heads, head_dim].
            k: [pages, page_size, kv_heads, head_dim], or [kv_tokens, kv_heads, head_dim] if it is
                ragged or the page size is 1.
            v: The shape of `k` but for `value_dim`, with strides of its own.
            causal: Whether query i of Lq sees only the keys j <= i + Lk - Lq.
            scale: Positive; None means 1 / sqrt(head_dim).
            layout: "HND" if `k` and `v` have their head axis before their token axis.
            out: [tokens, query_heads, value_dim], of `out_dtype`. None allocates it.
            lse: float32 [tokens, query_heads], to receive the log-sum-exp.
            return_lse: Whether to return the log-sum-exp, allocating it if `lse` is None.
            lse_base2: Whether the log-sum-exp is in base 2: the natural one times log2(e).
            window_left: A query at position p sees only the keys from p - window_left on.
            soft_cap: A score s becomes soft_cap * tanh(s / soft_cap).
            alibi: Adds slope * (key position - p) to each score. True takes the standard slopes;
                or give them, as float32 [query_heads].
            sinks: float32 [query_heads]. Adds exp(sink) to each row's sum.
            rope: A `Rope`, to rotate the queries and the unrotated keys.
            positions: A `Positions`. Without it, query i is at p = i + Lk - Lq.
            mask: A `CustomMask`, `TreeMask`, `ItemMask` or `BlockMask`, or a list with at most
                one of each. A key is visible if all of them, `causal` and the window allow it.
            q_scale, k_scale, v_scale, out_scale: The real value is the stored one times this. A
                positive number, or a float32 tensor: of one element, or [heads], or the shape of
                the data without its last axis, where the heads may be 1.
            variant: A `Variant`.
            variant_args: A tensor or a number for each of the variant's parameters, by name.

        Returns:
            `out`, or `(out, lse)` if `return_lse`.
        """
        if out is None:
            out = _allocate.rows("attention.run", "q", q, self._value_dim, self._out_dtype)
        if return_lse is not False:
            lse = _lse_to_return("attention.run", q, lse, return_lse)
        values: tuple[object, ...] = (q, k, v, out, lse, causal, scale, layout)
        if options:
            options.update(
                window_left=window_left,
                soft_cap=soft_cap,
                k_scale=k_scale,
                v_scale=v_scale,
                lse_base2=lse_base2,
            )
            _options.call("attention.run", self._run, _RUN_ARGUMENTS, values, options)
            return (out, lse) if return_lse else out
        if not (window_left is soft_cap is k_scale is v_scale is None and lse_base2 is False):
            values += (_COMMON_NAMES, window_left, soft_cap, k_scale, v_scale, lse_base2)
        try:
            self._run(*values)
        except Exception as error:
            names = (*_RUN_ARGUMENTS, "options", *_COMMON_OPTIONS)[: len(values)]
            _tensors.call_again("attention.run", self._run, names, values, error)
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
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: Literal[False] = ...,
    out_dtype: object = ...,
    workspace: Tensor | None = ...,
    **options: Unpack[Options],
) -> TensorT: ...


@overload
def attention(
    q: TensorT,
    k: Tensor,
    v: Tensor,
    *,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: Literal[True],
    out_dtype: object = ...,
    workspace: Tensor | None = ...,
    **options: Unpack[Options],
) -> tuple[TensorT, TensorT]: ...


@overload
def attention(
    q: TensorT,
    k: Tensor,
    v: Tensor,
    *,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: bool,
    out_dtype: object = ...,
    workspace: Tensor | None = ...,
    **options: Unpack[Options],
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
    out_dtype: object = None,
    workspace: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention for one request, with `k` and `v` of shape [kv_tokens, kv_heads, head_dim].

    The arguments and the result are those of `AttentionPlan.run`. Types and sizes come from the
    tensors. `out_dtype` is that of the `out` to allocate; None means that of `q`, or bfloat16 if
    that is FP8. `workspace` is that of a ragged plan for one request of these queries; None
    allocates it for PyTorch tensors on a GPU.
    """
    operation = "attention"
    out = _single_out(operation, q, v, out, out_dtype)
    if return_lse is not False:
        lse = _lse_to_return(operation, q, lse, return_lse)
    tensors, basic = (q, k, v, out, lse), (causal, scale, layout)
    if workspace is None and _tensors.is_torch_gpu_tensor(q):
        measure = _native.function("attention_single_workspace_bytes")
        size_bytes = _options.call(operation, measure, _RUN_ARGUMENTS, (*tensors, *basic), options)
        workspace = _allocate.workspace(
            operation, size_bytes, _tensors.Device("cuda", q.device.index)
        )
    values = (*tensors, workspace, *basic)
    _options.call(operation, _native.function("attention"), _SINGLE_ARGUMENTS, values, options)
    return (out, lse) if return_lse else out


def _single_out(operation: str, q: Any, v: Any, out: Any, out_dtype: object) -> Any:
    """The output of `attention`. Anything wrong with `q` or `v` is left for the native checks."""
    if out_dtype is not None:
        dtype = _tensors.dtype_name(operation, out_dtype, "out_dtype")
        if dtype not in _OUT_DTYPES:
            names = f"{', '.join(_OUT_DTYPES[:-1])} or {_OUT_DTYPES[-1]}"
            raise TypeError(f"{operation}: out_dtype is {dtype}; it must be {names}")
        if (actual := _tensors.dtype_of(out)) not in (None, dtype):
            raise TypeError(f"{operation}: out has dtype {actual}; it must be out_dtype={dtype}")
    elif out is None:
        query_dtype = _tensors.dtype_of(q) or ""
        dtype = "bfloat16" if query_dtype.startswith(("bfloat16", "float8")) else "float16"
    if out is not None:
        return out
    return _allocate.rows(operation, "q", q, _tensors.row_size(v), dtype)


def _lse_to_return(operation: str, q: Tensor, lse: Tensor | None, return_lse: object) -> Any:
    if not _tensors.is_bool(return_lse):
        raise TypeError(f"{operation}: return_lse is {return_lse!r}; it must be a bool")
    return _allocate.lse(operation, "q", q) if return_lse and lse is None else lse
