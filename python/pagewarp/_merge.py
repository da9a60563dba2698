"""Merging of attention states. The native library checks every tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pagewarp import _allocate, _native, _tensors
from pagewarp._tensors import Tensor, TensorT

_OPERATION = "merge_states"


def merge_states(
    outs: Sequence[TensorT],
    lses: Sequence[Tensor],
    *,
    out: TensorT | None = None,
    lse: TensorT | None = None,
    lse_base2: bool = False,
) -> tuple[TensorT, TensorT]:
    """Merges the results of the same queries over disjoint sets of keys, in the order given.

    A row whose log-sum-exp is -inf is empty and adds nothing, whatever its output holds. If all
    are empty, the result is zeros and -inf. On a GPU it only enqueues a kernel.

    Args:
        outs: 2 to 8 tensors [tokens, heads, dim], all float16, all bfloat16 or all float32.
        lses: For each of them, its log-sum-exp: float32 [tokens, heads].
        out: Of that shape, and any of those types or FP8. It may be one of `outs`. None allocates
            one like them.
        lse: It may be one of `lses`. None allocates it.
        lse_base2: Whether `lses` and `lse` are in base 2, and not natural.

    Returns:
        `(out, lse)`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    count = _count_states(outs, lses)
    if out is None:
        out = _allocate.rows(_OPERATION, "outs[0]", outs[0])
    if lse is None:
        lse = _allocate.lse(_OPERATION, "outs[0]", outs[0])
    function = _native.function("merge_states")
    values = (count, *outs, *lses, out, lse, lse_base2)
    try:
        function(*values)
    except Exception as error:
        states = (f"{name}[{i}]" for name in ("outs", "lses") for i in range(count))
        names = (*states, "out", "lse", "lse_base2")
        _tensors.call_again(_OPERATION, function, names, values, error)
    return out, lse


def _count_states(outs: Any, lses: Any) -> int:
    for name, value in (("outs", outs), ("lses", lses)):
        if not isinstance(value, (list, tuple)):
            raise TypeError(
                f"{_OPERATION}: {name} is of type {type(value).__name__}; "
                "it must be a list or tuple of tensors"
            )
    if len(outs) != len(lses) or not outs:
        raise ValueError(
            f"{_OPERATION}: outs has length {len(outs)} and lses {len(lses)}; "
            "they must have one length, from 2 to 8"
        )
    return len(outs)
