"""Multi-head latent attention, dense and sparse. The native library checks every argument."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from pagewarp import _allocate, _mla_cache, _native, _tensors
from pagewarp._attention import BlockTable, PageLists, Status, WorkspaceSize, _lse_to_return
from pagewarp._mla_cache import MlaCache
from pagewarp._tensors import Tensor, TensorT

if TYPE_CHECKING:
    import torch
    from typing_extensions import Unpack

_LATENT_DIM = 512
_MAX_HEADS = 256
_SHARED_ARGUMENTS = (
    *("q", "q_rope", *_mla_cache.ARGUMENTS, "out", "lse"),
    *("scale", "sinks", "lse_base2", "q_scale", "out_scale"),
)
_RUN_ARGUMENTS = (*_SHARED_ARGUMENTS, "causal")
_SPARSE_ARGUMENTS = (*_SHARED_ARGUMENTS, "slots", "counts", "status", "workspace")


class _RequiredOptions(TypedDict):
    scale: float


class _SharedOptions(_RequiredOptions, total=False):
    q_rope: Tensor | None
    lse_base2: bool
    sinks: Tensor | None
    q_scale: float | Tensor | None
    out_scale: float | Tensor | None


class _RunOptions(_SharedOptions, total=False):
    causal: bool


class _SparseOptions(_SharedOptions, total=False):
    counts: Tensor | None
    status: Tensor | None
    workspace: Tensor | None


def mla_workspace_size(
    *,
    heads: int,
    dtype: object,
    page_size: int,
    max_query_tokens: int,
    max_requests: int = 1,
    max_query_len: int | None = None,
    device: str | torch.device = "cuda",
) -> WorkspaceSize:
    """The workspace of an `MlaPlan` with these arguments. Both sizes are 0 on the CPU."""
    operation = "mla.workspace_size"
    place = _native.device(*_tensors.parse_device(operation, device))
    sizes = heads, page_size, max_requests, max_query_tokens, max_query_len
    measure = _native.function("mla_workspace_size")
    return WorkspaceSize(*measure(place, _tensors.dtype_name(operation, dtype), *sizes))


class MlaPlan:
    """MLA over a paged cache, for batches up to given maxima: decode, verification and prefill.

    Make a plan once, `schedule` it once a step, and `run` it once a layer. On a GPU those two only
    enqueue kernels on the current stream, so they can be captured in a CUDA graph. Use a plan
    from one thread and one stream at a time.

    Args:
        heads: Query heads, from 1 to 256.
        dtype: Of the queries and the output: float16 or bfloat16, as a PyTorch or NumPy type or
            by name.
        page_size: Tokens in a page of the cache.
        max_query_tokens: Query tokens in a whole batch.
        max_requests: Requests in a batch.
        max_query_len: Query tokens in one request; None means `max_query_tokens`. Give 1 for a
            plan that only decodes.
        device: "cpu", "cuda:N" or a `torch.device`. "cuda" is the GPU of `workspace`, or else
            PyTorch's current one.
        workspace: A contiguous tensor of any type and content that this plan alone uses; see
            `mla_workspace_size`. None allocates one through PyTorch. The CPU needs none.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
        RuntimeError: The driver or the compiler is missing or failed.
    """

    def __init__(
        self,
        *,
        heads: int,
        dtype: object,
        page_size: int,
        max_query_tokens: int,
        max_requests: int = 1,
        max_query_len: int | None = None,
        device: str | torch.device = "cuda",
        workspace: Tensor | None = None,
    ) -> None:
        operation = "mla.plan"
        place = _tensors.parse_device(operation, device, workspace)
        self._dtype = _tensors.dtype_name(operation, dtype)
        sizes = heads, page_size, max_requests, max_query_tokens, max_query_len
        spec = (_native.device(*place), self._dtype, *sizes)
        if workspace is None and place.kind == "cuda":
            _, preferred = _native.function("mla_plan_workspace_size")(*spec)
            workspace = _allocate.workspace(operation, preferred, place)
        page_lists, block_table, self._run, self._take_status = _tensors.call(
            operation, _native.function("mla_plan"), ("workspace",), (*spec, workspace)
        )
        self._schedulers = {PageLists: page_lists, BlockTable: block_table}
        # The native plan holds only addresses, so these two keep the memory alive.
        self._workspace = workspace
        self._kv: object = None

    def schedule(
        self, query_indptr: Tensor, kv: PageLists | BlockTable, *, causal: bool = True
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
                f"mla.schedule: kv is of type {type(kv).__name__}; "
                "it must be PageLists or BlockTable"
            )
        values = (query_indptr, *kv, causal)
        try:
            scheduler(*values)
        except Exception as error:
            names = ("query_indptr", *(f"kv.{field}" for field in kv._fields), "causal")
            _tensors.call_again("mla.schedule", scheduler, names, values, error)
        self._kv = kv

    @overload
    def run(
        self,
        q: TensorT,
        cache: MlaCache | Tensor,
        *,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: Literal[False] = ...,
        **options: Unpack[_RunOptions],
    ) -> TensorT: ...

    @overload
    def run(
        self,
        q: TensorT,
        cache: MlaCache | Tensor,
        *,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: Literal[True],
        **options: Unpack[_RunOptions],
    ) -> tuple[TensorT, TensorT]: ...

    @overload
    def run(
        self,
        q: TensorT,
        cache: MlaCache | Tensor,
        *,
        out: TensorT | None = ...,
        lse: TensorT | None = ...,
        return_lse: bool,
        **options: Unpack[_RunOptions],
    ) -> TensorT | tuple[TensorT, TensorT]: ...

    def run(
        self,
        q: Tensor,
        cache: MlaCache | Tensor,
        *,
        scale: float,
        q_rope: Tensor | None = None,
        causal: bool = True,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base2: bool = False,
        sinks: Tensor | None = None,
        q_scale: float | Tensor | None = None,
        out_scale: float | Tensor | None = None,
    ) -> Any:
        """Computes the scheduled batch. It records nothing for autograd.

        A row that sees no key gets zeros and a log-sum-exp of -inf. Rows that no request owns are
        not written.

        Args:
            q: [tokens, heads, 576], or 512 wide for the latent channels alone. The queries have
                rotary channels if and only if the cache has.
            cache: An `MlaCache`, or the tensor of its `rows`.
            scale: Of the dot products; positive. Models do not derive it from 576.
            q_rope: [tokens, heads, 64], if `q` is 512 wide.
            causal: Whether query i of Lq sees only the keys j <= i + Lk - Lq.
            out: [tokens, heads, 512], of the type of `q`. None allocates it.
            lse: float32 [tokens, heads], to receive the log-sum-exp.
            return_lse: Whether to return the log-sum-exp, allocating it if `lse` is None.
            lse_base2: Whether the log-sum-exp is in base 2: the natural one times log2(e).
            sinks: float32 [heads]. Adds exp(sink) to each row's sum.
            q_scale, out_scale: The real value is the stored one times this. A positive number, or
                a float32 tensor of one element.

        Returns:
            `out`, or `(out, lse)` if `return_lse`.
        """
        if out is None:
            out = _allocate.rows("mla.run", "q", q, _LATENT_DIM, self._dtype)
        if return_lse is not False:
            lse = _lse_to_return("mla.run", q, lse, return_lse)
        parts = _mla_cache.unpack(cache)
        values = (q, q_rope, *parts, out, lse, scale, sinks, lse_base2, q_scale, out_scale, causal)
        try:
            self._run(*values)
        except Exception as error:
            _tensors.call_again("mla.run", self._run, _RUN_ARGUMENTS, values, error)
        return (out, lse) if return_lse else out

    def take_status(self) -> Status:
        """Waits for the current stream, then returns and clears the faults seen so far."""
        return Status(
            _tensors.call("mla.take_status", self._take_status, ("workspace",), (self._workspace,))
        )


def sparse_mla_workspace_size(*, heads: int, device: str | torch.device = "cuda") -> WorkspaceSize:
    """The workspace of `sparse_mla`, for any number of tokens and slots. The minimum is 0."""
    place = _tensors.parse_device("sparse_mla.workspace_size", device)
    return WorkspaceSize(0, _sparse_workspace_bytes(place, heads))


@overload
def sparse_mla(
    q: TensorT,
    cache: MlaCache | Tensor,
    slots: Tensor,
    *,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: Literal[False] = ...,
    **options: Unpack[_SparseOptions],
) -> TensorT: ...


@overload
def sparse_mla(
    q: TensorT,
    cache: MlaCache | Tensor,
    slots: Tensor,
    *,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: Literal[True],
    **options: Unpack[_SparseOptions],
) -> tuple[TensorT, TensorT]: ...


@overload
def sparse_mla(
    q: TensorT,
    cache: MlaCache | Tensor,
    slots: Tensor,
    *,
    out: TensorT | None = ...,
    lse: TensorT | None = ...,
    return_lse: bool,
    **options: Unpack[_SparseOptions],
) -> TensorT | tuple[TensorT, TensorT]: ...


def sparse_mla(
    q: Tensor,
    cache: MlaCache | Tensor,
    slots: Tensor,
    *,
    scale: float,
    q_rope: Tensor | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    lse_base2: bool = False,
    sinks: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    out_scale: float | Tensor | None = None,
    status: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Any:
    """MLA in which each query token attends to its own chosen rows of the cache.

    It serves decode and prefill alike. On a GPU it only enqueues kernels on the current stream.
    The other arguments and the result are those of `MlaPlan.run`.

    Args:
        slots: int32 [tokens, count]: page * page_size + offset. An entry of -1 is empty, and so
            is any other outside the cache.
        counts: int32 [tokens]. Entries from a token's count on are not read.
        status: One int32, in which an entry outside the cache, other than -1, sets
            `Status.BAD_PAGE_ID`.
        workspace: A contiguous tensor of any type and content, free once the call has finished;
            see `sparse_mla_workspace_size`. None allocates it for PyTorch tensors on a GPU.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    operation = "sparse_mla"
    if out is None:
        dtype = "bfloat16" if _tensors.dtype_of(q) == "bfloat16" else "float16"
        out = _allocate.rows(operation, "q", q, _LATENT_DIM, dtype)
    if return_lse is not False:
        lse = _lse_to_return(operation, q, lse, return_lse)
    if workspace is None:
        workspace = _new_sparse_workspace(q)
    values = (
        *(q, q_rope, *_mla_cache.unpack(cache), out, lse),
        *(scale, sinks, lse_base2, q_scale, out_scale, slots, counts, status, workspace),
    )
    function = _native.function(operation)
    try:
        function(*values)
    except Exception as error:
        _tensors.call_again(operation, function, _SPARSE_ARGUMENTS, values, error)
    return (out, lse) if return_lse else out


def _sparse_workspace_bytes(device: _tensors.Device, heads: int) -> int:
    return int(_native.function("sparse_mla_workspace_bytes")(_native.device(*device), heads))


def _new_sparse_workspace(q: Any) -> Tensor | None:
    """Anything wrong with `q` is left for the native checks."""
    if not (_tensors.is_torch_gpu_tensor(q) and q.ndim > 1 and 1 <= q.shape[1] <= _MAX_HEADS):
        return None
    size_bytes = _sparse_workspace_bytes(_tensors.Device("cuda", q.get_device()), q.shape[1])
    workspace: Tensor = q.new_empty(size_bytes, dtype=sys.modules["torch"].uint8)
    return workspace
