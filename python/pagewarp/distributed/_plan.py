"""What the plans for prefill and for decode have in common."""

from __future__ import annotations

import abc
import functools
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, overload

import torch
import torch.distributed as dist
from torch import Tensor

from pagewarp import _options, _tensors
from pagewarp._attention import AttentionPlan, Status, attention_workspace_size
from pagewarp.distributed._checks import check_names, check_tensor, checked_window
from pagewarp.distributed._parcel import Parcel
from pagewarp.distributed._ranks import Ranks
from pagewarp.distributed._states import LastMerge

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _RequiredSpec(TypedDict):
    query_heads: int
    kv_heads: int
    head_dim: int
    dtype: object
    page_size: int


class Spec(_RequiredSpec, total=False):
    """The keywords that describe either plan. `AttentionPlan` explains them."""

    value_dim: int | None
    kv_dtype: object
    out_dtype: object
    max_requests: int


class Options(TypedDict, total=False):
    """The options of `AttentionPlan.run` that work across ranks."""

    causal: bool
    scale: float | None
    layout: _options.Layout
    window_left: int | None
    soft_cap: float | None
    alibi: bool | Tensor
    sinks: Tensor | None
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None


class Layer(NamedTuple):
    """The arguments of a run, checked."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    window: int | None
    slopes: Tensor | None
    sinks: Tensor | None
    options: dict[str, Any]
    """For a run over one rank's keys, but for the window and the positions."""


class Plan(abc.ABC):
    _NAME: str

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        device: str | torch.device,
        spec: Mapping[str, Any],
        **maxima: int,
    ) -> None:
        operation = f"{self._NAME}.plan"
        self._ranks = Ranks(operation, group)
        with self._ranks.agreement(operation) as terms:
            place = _tensors.parse_device(operation, device)
            self._device = torch.device("cpu") if place.kind == "cpu" else torch.device(*place)
            self._ranks.use(operation, self._device)
            terms.update(self._read_spec(operation, spec, maxima), device=place.kind)
            self._standard_slopes = _standard_slopes(self._heads).to(self._device)
            self._last_merge = LastMerge(self._value_dim, self._device)
            self._state_parcel = Parcel(
                ((self._heads, self._value_dim), torch.float32), ((self._heads,), torch.float32)
            )
            self._prepare()

    @overload
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = ...,
        return_lse: Literal[False] = ...,
        **options: Unpack[Options],
    ) -> Tensor: ...

    @overload
    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = ...,
        return_lse: Literal[True],
        **options: Unpack[Options],
    ) -> tuple[Tensor, Tensor]: ...

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out: Tensor | None = None,
        return_lse: bool = False,
        **options: Any,
    ) -> Any:
        """Computes the scheduled batch over the keys of all ranks. Every rank must call it.

        Args:
            q: [tokens, query_heads, head_dim], for the tokens of the `Share` from `schedule`.
            k: This rank's paged cache, which holds its new tokens already.
            v: Likewise.
            out: A contiguous [tokens, query_heads, value_dim] of `out_dtype`. None allocates it.
            return_lse: Whether to return the natural log-sum-exp too.
            options: As for `AttentionPlan.run`, and in the positions of whole requests: `causal`,
                `scale`, `layout`, `window_left`, `soft_cap`, `alibi`, `sinks`, `k_scale` and
                `v_scale`. All ranks give the same, except for scales of their cache's tokens.

        Returns:
            `out`, or `(out, lse)` if `return_lse`.
        """
        with torch.no_grad():
            result = self._run(f"{self._NAME}.run", q, k, v, out, options)
        return result if return_lse else result[0]

    def take_status(self) -> Status:
        """Waits for the device, then returns and clears the faults that any rank has seen.

        Every rank must call it.
        """
        with self._ranks.agreement(f"{self._NAME}.take_status"):
            own = self._take_own_status()
        return Status(functools.reduce(operator.or_, self._ranks.tell(int(own))))

    @abc.abstractmethod
    def _prepare(self) -> None:
        """The rest of making the plan, which may fail on some ranks only."""

    @abc.abstractmethod
    def _run(
        self,
        operation: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None,
        options: Mapping[str, Any],
    ) -> tuple[Tensor, Tensor]: ...

    @abc.abstractmethod
    def _take_own_status(self) -> Status: ...

    def _read_spec(
        self, operation: str, spec: Mapping[str, Any], maxima: Mapping[str, int]
    ) -> dict[str, Any]:
        """Returns it with every default filled in."""
        check_names(operation, spec, Spec.__annotations__)
        for name in _RequiredSpec.__annotations__:
            if spec.get(name) is None:
                raise TypeError(f"{operation}: {name} is missing")
        full: dict[str, Any] = {"max_requests": 1, "max_query_tokens": 1, **spec, **maxima}
        attention_workspace_size(device="cpu", **full)  # For its checks.

        def dtype(name: str, default: torch.dtype) -> torch.dtype:
            if spec.get(name) is None:
                return default
            found: torch.dtype = getattr(torch, _tensors.dtype_name(operation, spec[name], name))
            return found

        self._heads, self._max_requests = int(full["query_heads"]), int(full["max_requests"])
        self._value_dim = int(spec.get("value_dim") or spec["head_dim"])
        self._page_size = int(spec["page_size"])
        self._dtype = dtype("dtype", torch.bfloat16)
        self._kv_dtype = dtype("kv_dtype", self._dtype)
        is_fp8 = self._dtype.itemsize == 1
        self._out_dtype = dtype("out_dtype", torch.bfloat16 if is_fp8 else self._dtype)
        self._spec: dict[str, Any] = full | {
            "value_dim": self._value_dim,
            "dtype": self._dtype,
            "kv_dtype": self._kv_dtype,
            "out_dtype": self._out_dtype,
        }
        return self._spec

    def _new_local_plan(self, **changes: Any) -> AttentionPlan:
        """A plan for states over one rank's keys."""
        spec: dict[str, Any] = self._spec | {"out_dtype": torch.float32} | changes
        return AttentionPlan(device=self._device, **spec)

    def _check_pages(self, operation: str, pages: Tensor, requests: int) -> None:
        axes = {"requests": requests, "width": None}
        check_tensor(operation, "pages", pages, torch.int32, self._device, **axes)

    def _read_layer(
        self,
        operation: str,
        tokens: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor | None,
        options: Mapping[str, Any],
    ) -> Layer:
        device = self._device
        rows = {"tokens": tokens, "query_heads": self._heads}
        check_tensor(
            operation, "q", q, self._dtype, device, **rows, head_dim=self._spec["head_dim"]
        )
        inner = ("page_size", "kv_heads")[:: -1 if options.get("layout") == "HND" else 1]
        for name, cache, dim in (("k", k, "head_dim"), ("v", v, "value_dim")):
            axes = {axis: self._spec[axis] for axis in (*inner, dim)}
            check_tensor(operation, name, cache, self._kv_dtype, device, pages=None, **axes)
        if out is None:
            out = torch.empty(*q.shape[:2], self._value_dim, dtype=self._out_dtype, device=device)
        check_tensor(operation, "out", out, self._out_dtype, device, **rows, dim=self._value_dim)
        if not out.is_contiguous() or out.data_ptr() % 16 != 0:
            raise ValueError(f"{operation}: out must be contiguous, and aligned to 16 bytes")

        local = _supported(operation, options)
        window = checked_window(operation, local.pop("window_left", None))
        sinks, alibi = local.pop("sinks", None), local.pop("alibi", False)
        slopes = (self._standard_slopes if alibi else None) if _tensors.is_bool(alibi) else alibi
        for name, tensor in (("sinks", sinks), ("alibi", slopes)):
            if tensor is not None:
                check_tensor(operation, name, tensor, torch.float32, device, heads=self._heads)
        if slopes is not None:
            local["alibi"] = slopes * self._ranks.size  # A rank's keys are that far apart.
        return Layer(q, k, v, out, window, slopes, sinks, local)


def _supported(operation: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are on."""
    check_names(operation, options, _options.Options.__annotations__)
    on = {name: value for name, value in options.items() if value is not None}
    for name, value in on.items():
        if name not in Options.__annotations__ and value is not False:
            raise ValueError(f"{operation}: {name} is not supported across ranks; it must be off")
    return {name: value for name, value in on.items() if name in Options.__annotations__}


def _standard_slopes(heads: int) -> Tensor:
    whole = 1 << (heads.bit_length() - 1)
    halves = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return torch.tensor([2 ** (-4 * half / whole) for half in halves], dtype=torch.float32)
