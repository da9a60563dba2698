"""The kernels that each operation needs in order to serve beside an attention plan of a spec."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from pagewarp import _compile
from pagewarp._compile import Kernel
from pagewarp._spec import Spec

_STATE_COUNTS = range(2, 9)
_HALF_DTYPES = ("bfloat16", "float16")
_NOT_IN_CASCADES = frozenset({"custom_mask", "item_mask", "block_mask"})


def _attention(arch: int, features: Sequence[str], spec: Spec) -> list[Kernel]:
    return _compile.attention_kernels(arch, features=features, **spec)


def _cascade(arch: int, features: Sequence[str], spec: Spec) -> Iterator[Kernel]:
    usable = [name for name in features if name not in _NOT_IN_CASCADES]
    for levels in _STATE_COUNTS:
        yield from _compile.cascade_kernels(arch, usable, levels, **spec)


def _merge_states(arch: int, _: Sequence[str], spec: Spec) -> Iterator[Kernel]:
    """To the plan's output type, from float32 and from that type."""
    _require_valid(arch, spec)
    out_dtype = str(spec.get("out_dtype") or _half_dtypes(spec)[0])
    dim = spec.get("value_dim") or spec["head_dim"]
    for dtype in ("float32", *({out_dtype} & {*_HALF_DTYPES})):
        for states in _STATE_COUNTS:
            yield from _compile.merge_kernels(arch, dtype, out_dtype, states, dim)


def _append_kv(arch: int, _: Sequence[str], spec: Spec) -> Iterator[Kernel]:
    """A copy; for an FP8 cache also quantising, with given and with computed scales."""
    _require_valid(arch, spec)
    kv_dtype = str(spec.get("kv_dtype") or spec["dtype"])
    dims = spec["head_dim"], spec.get("value_dim") or spec["head_dim"]
    yield from _compile.append_kernels(arch, kv_dtype, kv_dtype, dims, False)
    if kv_dtype not in _HALF_DTYPES:
        for dtype in _half_dtypes(spec):
            for compute_scales in (False, True):
                yield from _compile.append_kernels(arch, dtype, kv_dtype, dims, compute_scales)


def _half_dtypes(spec: Spec) -> Sequence[str]:
    """The 16-bit types that a model with such queries may compute in."""
    return [str(spec["dtype"])] if spec["dtype"] in _HALF_DTYPES else _HALF_DTYPES


def _require_valid(arch: int, spec: Spec) -> None:
    """Listing attention's kernels refuses the sizes and types that no plan may have."""
    _compile.attention_kernels(arch, **spec)


OPERATIONS: dict[str, Callable[[int, Sequence[str], Spec], Iterable[Kernel]]] = {
    "attention": _attention,
    "cascade": _cascade,
    "merge_states": _merge_states,
    "append_kv": _append_kv,
}
