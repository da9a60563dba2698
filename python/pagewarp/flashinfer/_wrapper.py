"""What the prefill and decode wrappers share: FlashInfer's `plan` and `run` on a native plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pagewarp._attention import PageLists, RaggedKV
from pagewarp._options import Mask
from pagewarp.flashinfer import _batch, _common, _failed_plan, _planned, _plans, _upload
from pagewarp.flashinfer._batch import Batch
from pagewarp.flashinfer._common import Cache, DType, Scale
from pagewarp.flashinfer._plans import Shape, SizedPlan

VARIANTS = "FlashInfer's variant structs do not compile here; use pagewarp.Variant"


class IndexOwner(_failed_plan.Planner):
    """Brings the index tensors of `plan` to the device, and in graph mode into fixed buffers."""

    def __init__(self, float_workspace_buffer: torch.Tensor, use_cuda_graph: bool) -> None:
        self._name = type(self).__name__
        self._plan_name, self._run_name = f"{self._name}.plan", f"{self._name}.run"
        if not isinstance(float_workspace_buffer, torch.Tensor):
            raise TypeError(
                f"{self._name}: float_workspace_buffer is of type "
                f"{type(float_workspace_buffer).__name__}; it must be a tensor"
            )
        self.device = float_workspace_buffer.device
        self._float_workspace_buffer = float_workspace_buffer
        self._use_cuda_graph = bool(use_cuda_graph)
        self._uploader = None if self.device.type == "cpu" else _upload.Uploader(self.device)

    def _check_buffers(self, buffers: Mapping[str, torch.Tensor | None]) -> None:
        """Checks the constructor's index buffers, which graph mode needs."""
        for name, buffer in buffers.items():
            if not (
                isinstance(buffer, torch.Tensor)
                and (buffer.dtype, buffer.device, buffer.ndim) == (torch.int32, self.device, 1)
            ):
                found = buffer if buffer is None else _describe(buffer)
                raise ValueError(
                    f"{self._name}: {name} is {found}; with use_cuda_graph it must be an int32 "
                    f"vector on {self.device}"
                )

    def _place(
        self, tensors: Mapping[str, torch.Tensor], buffers: Sequence[torch.Tensor]
    ) -> Sequence[torch.Tensor]:
        """The index tensors on the device. In graph mode, those are `buffers`, now filled."""
        operation = self._plan_name
        placed: Sequence[torch.Tensor] = [
            _upload.as_int32(operation, name, tensor) for name, tensor in tensors.items()
        ]
        if self._uploader:
            placed = self._uploader.upload(placed)
        if not self._use_cuda_graph:
            return placed
        for name, tensor, buffer in zip(tensors, placed, buffers, strict=True):
            self._require_room(name, tensor, buffer)
        for tensor, buffer in zip(placed, buffers, strict=True):
            fill(buffer, tensor)
        return buffers

    def _require_room(self, name: str, tensor: torch.Tensor, buffer: torch.Tensor) -> None:
        given, room, may_be_short = tensor.numel(), buffer.numel(), name.endswith("indices")
        if given > room or (given < room and not may_be_short):
            raise ValueError(
                f"{self._plan_name}: {name} has {given} entries; with use_cuda_graph it must have "
                f"{'at most ' if may_be_short else ''}the {room} of the constructor's buffer"
            )


class Wrapper(IndexOwner):
    """Engines read the attributes that have FlashInfer's private names, and add their own."""

    _takes_sinks = False
    _backend: str

    def __init__(
        self,
        float_workspace_buffer: torch.Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        batch_invariant: bool,
    ) -> None:
        super().__init__(float_workspace_buffer, use_cuda_graph)
        self._kv_layout = _common.checked_layout(self._name, kv_layout)
        self._batch_invariant = batch_invariant
        self._plans = _plans.GrowingPlans(self.device)
        self._plan: SizedPlan | None = None
        self._max_total_num_rows: int | None = None
        self._tokens: int | None = None  # Known only if qo_indptr came from the host.
        self._masks: list[Mask] = []
        self._masked_causal = False
        self._use_token_head_sf = False
        self._sinks: torch.Tensor | None = None
        self._default_encoding = "NONE"
        self._set_scores(False, "NONE", -1, None, None, None, None)

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: torch.Tensor
    ) -> None:
        """Neither buffer is ever read or written: a wrapper allocates its own workspace."""
        self._float_workspace_buffer = float_workspace_buffer
        self._int_workspace_buffer = int_workspace_buffer

    def workspace_size(self, *args: object, **kwargs: object) -> tuple[int, int]:
        """The bytes needed in the float and int buffers, which is none for any plan."""
        return 0, 0

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Has nothing to compile: one kernel serves all strides."""
        _planned.check_stride_variant(variant)

    def end_forward(self) -> None:
        """Does nothing."""

    def _shape(
        self,
        sizes: tuple[int, int, int, int | None, int | None],
        dtypes: tuple[DType, DType | None, DType | None],
        fixed_split_size: int | None,
        disable_split_kv: bool,
    ) -> Shape:
        operation, (q, kv, out) = self._plan_name, dtypes
        q = _common.torch_dtype(operation, "q_data_type", q)
        return Shape(
            *sizes,
            q,
            q if kv is None else _common.torch_dtype(operation, "kv_data_type", kv),
            q if out is None else _common.torch_dtype(operation, "o_data_type", out),
            bool(self._batch_invariant or disable_split_kv or (fixed_split_size or 0) > 0),
        )

    def _set_scores(
        self,
        causal: bool,
        pos_encoding_mode: str,
        window_left: int,
        logits_soft_cap: float | None,
        sm_scale: float | None,
        rope_scale: float | None,
        rope_theta: float | None,
    ) -> None:
        mode = self._default_encoding if pos_encoding_mode == "NONE" else pos_encoding_mode
        self._encoding: dict[str, Any] = {}
        if mode != "NONE":
            self._encoding = _common.score_options(
                self._name, pos_encoding_mode=mode, rope_scale=rope_scale, rope_theta=rope_theta
            )
        self._causal = bool(causal)
        self._pos_encoding_mode = mode
        self._window_left = -1 if window_left is None else int(window_left)
        self._logits_soft_cap = float(logits_soft_cap or 0.0)
        self._sm_scale = None if sm_scale is None else float(sm_scale)
        self._rope_scale, self._rope_theta = rope_scale, rope_theta

    def _schedule(
        self, shape: Shape, batch: Batch, tokens: int | None, query_len: int | None, causal: bool
    ) -> None:
        """`tokens` and `query_len`, the longest query, are None where the host does not know."""
        qo_indptr, kv_indptr, indices, last_page_len = batch
        requests = qo_indptr.numel() - 1
        if not self._use_cuda_graph:
            plan = self._plans.get(shape, requests, tokens or 0, query_len)
        else:
            plan = self._plan or self._first_graph_plan(shape, batch, tokens, query_len)
            _plans.require_fit(self._plan_name, plan, shape, tokens or 0, query_len)
        kv: PageLists | RaggedKV
        if indices is None or last_page_len is None:
            kv = RaggedKV(kv_indptr)
        else:
            kv = PageLists(kv_indptr, indices, last_page_len)
        window = self._window_left
        plan.native.schedule(
            qo_indptr, kv, causal=causal, window_left=window if window >= 0 else None
        )
        self._plan, self._batch, self._tokens = plan, batch, tokens

    def _first_graph_plan(
        self, shape: Shape, batch: Batch, tokens: int | None, query_len: int | None
    ) -> SizedPlan:
        most = self._max_total_num_rows or tokens
        if most is None:
            most = int(batch.qo_indptr[-1])  # The only wait for the device, once for a wrapper.
        return _plans.make_plan(self.device, shape, len(batch.qo_indptr) - 1, most, query_len)

    def _plan_for(self, rows: int) -> SizedPlan:
        """Checks the rows of `q` against the plan, and grows it if it could not know them."""
        if self._plan_failed:
            _failed_plan.refuse(self._run_name)
        plan, tokens = self._plan, self._tokens
        if plan is None:
            raise ValueError(f"{self._run_name}: there is no plan yet; call plan first")
        if tokens is not None:
            if rows < tokens or (rows > tokens and not self._use_cuda_graph):
                raise ValueError(
                    f"{self._run_name}: q has {rows} rows; it must have the {tokens} of the plan"
                )
        elif rows > plan.max_tokens and not self._use_cuda_graph:
            self._schedule(plan.shape, self._batch, rows, None, self._causal)
            self._tokens = None
            return self._plan_for(rows)
        return plan

    def _run(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        q_scale: Scale,
        k_scale: Scale,
        v_scale: Scale,
        out: torch.Tensor | None,
        lse: torch.Tensor | None,
        return_lse: bool,
        window_left: int | None,
        sinks: torch.Tensor | None,
        options: dict[str, Any],
    ) -> Any:
        """`options` has the rarer native keywords, and is changed."""
        plan = self._plan
        rows = q.shape[0]
        if plan is None or rows != self._tokens or self._plan_failed:
            plan = self._plan_for(rows)
        scale = options.pop("scale", self._sm_scale) if options else self._sm_scale
        if type(q_scale) is float:  # Folding it in keeps the native call on its fast path.
            scale = q_scale * (plan.shape.head_dim**-0.5 if scale is None else scale)
        elif q_scale is not None:
            options["q_scale"] = _native_scale(q_scale)
        if sinks is not None or (sinks := self._sinks) is not None:
            options["sinks"] = sinks.float()
        if self._masks:
            options["mask"] = self._masks
        if self._encoding:
            options.update(self._encoding)
        if return_lse or lse is not None:
            options.setdefault("lse_base2", True)
        window = self._window_left if window_left is None else window_left
        result: Any = plan.native.run(
            q,
            k,
            v,
            causal=self._masked_causal if self._masks else self._causal,
            scale=scale,
            layout=self._kv_layout,
            out=out,
            lse=lse,
            return_lse=bool(return_lse),
            window_left=window if window >= 0 else None,
            soft_cap=self._logits_soft_cap or None,
            k_scale=k_scale if k_scale is None else _native_scale(k_scale),
            v_scale=v_scale if v_scale is None else _native_scale(v_scale),
            **options,
        )
        if "alibi" in options and (lse := result[1] if return_lse else lse) is not None:
            unit = _common.LOG2_E if options["lse_base2"] else 1.0
            _batch.shift_alibi_lse(lse, self._batch, plan.shape.page_size, unit)
        return result

    def _read_scales(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        args: Sequence[Any],
        scales: tuple[Scale, Scale, Scale],
        kv_cache_sf: Cache | None,
    ) -> tuple[tuple[Scale, Scale, Scale], dict[str, Any]]:
        """Joins the scales of q, k and v with `run`'s other sources of them.

        Also returns the native keywords that those sources need.
        """
        options: dict[str, Any] = {}
        if args and self._takes_sinks:
            options = self._read_sinks(args)
        elif args:
            if q.element_size() != 1 or len(args) > 3:
                _common.unsupported(self._run_name, "*args, but for FP8 scales,", VARIANTS)
            q_heads, k_heads, v_heads = (*args, None, None)[:3]
            scales = (
                _common.product(q_heads, scales[0]),
                _common.product(k_heads, scales[1]),
                _common.product(v_heads, scales[2]),
            )
        if kv_cache_sf is not None or self._use_token_head_sf:
            scales = self._read_cache_scales(k, kv_cache_sf, scales, options)
        return scales, options

    def _read_sinks(self, args: Sequence[Any]) -> dict[str, Any]:
        if len(args) != 2:
            raise TypeError(
                f"{self._run_name}: {len(args)} positional arguments follow the cache; "
                "they must be sinks and sm_scale"
            )
        return {"sinks": _common.as_float32(args[0]), "scale": float(args[1])}

    def _read_cache_scales(
        self,
        k: torch.Tensor,
        kv_cache_sf: Cache | None,
        scales: tuple[Scale, Scale, Scale],
        options: dict[str, Any],
    ) -> tuple[Scale, Scale, Scale]:
        """Reads an FP8 cache's scale for each token and head. Other scales move out of its way."""
        operation = self._run_name
        if not self._use_token_head_sf:
            _common.unsupported(operation, "kv_cache_sf without use_token_head_sf", _common.NVFP4)
        if kv_cache_sf is None:
            raise ValueError(f"{operation}: kv_cache_sf is None; use_token_head_sf needs it")
        q_scale, k_scale, v_scale = scales
        for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
            if isinstance(scale, torch.Tensor):
                _common.unsupported(operation, f"a tensor {name}", "kv_cache_sf takes its place")
        if v_scale is not None:
            options["out_scale"] = 1 / v_scale
        keys, values = kv_cache_sf.unbind(1) if torch.is_tensor(kv_cache_sf) else kv_cache_sf
        if keys.ndim == k.ndim - 2:  # `split_cache` added the token axis of one-token pages.
            keys, values = keys.unsqueeze(2), values.unsqueeze(2)
        return _common.product(q_scale, k_scale), keys, values

    def _run_with_lse_form(
        self, lse_base: str, lse_layout: str, q: torch.Tensor, *arguments: Any
    ) -> Any:
        """`_run`, for a log-sum-exp that is natural or has its heads first."""
        for name, value, allowed in (
            ("lse_base", lse_base, ("log2", "ln")),
            ("lse_layout", lse_layout, ("NH", "HN")),
        ):
            if value not in allowed:
                raise ValueError(
                    f"{self._run_name}: {name} is {value!r}; "
                    f"it must be {allowed[0]!r} or {allowed[1]!r}"
                )
        *first, lse, return_lse, window_left, sinks, options = arguments
        options["lse_base2"] = lse_base == "log2"
        if lse is None and return_lse:
            heads_first = lse_layout == "HN"
            size = (q.shape[1], q.shape[0]) if heads_first else q.shape[:2]
            lse = q.new_empty(size, dtype=torch.float32)
        by_rows = lse.T if lse is not None and lse_layout == "HN" else lse
        rest: Any = (*first, by_rows, False, window_left, sinks, options)
        out = self._run(q, *rest)
        return (out, lse) if return_lse else out


def fill(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copies to the start of a buffer, unless the engine has written there itself."""
    if tensor.data_ptr() != buffer.data_ptr():
        count = tensor.numel()
        (buffer if count == buffer.numel() else buffer[:count]).copy_(tensor)


def _native_scale(scale: Any) -> Any:
    if type(scale) is float:
        return scale
    if isinstance(scale, torch.Tensor) and not (scale.is_cpu and scale.ndim == 0):
        return scale.float()
    return float(scale)


def _describe(buffer: object) -> str:
    if not isinstance(buffer, torch.Tensor):
        return f"of type {type(buffer).__name__}"
    return f"{buffer.dtype} {list(buffer.shape)} on {buffer.device}"
