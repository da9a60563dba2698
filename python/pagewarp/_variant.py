"""A user's own kind of attention."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any

from pagewarp import _native, _tensors

_OPERATION = "attention.variant"


class Variant:
    """A few C++ functions that are compiled into the attention kernels. It needs a GPU.

    Args:
        source: Defines any of these functions:

            - `float score(float score, Place at)` changes a scaled, capped and biased score.
            - `bool keep(Place at)` hides the key if it is false.
            - `void total(float& max, float& sum, Place at)` edits a row's sum of
              exp(score - max), once.
            - `float output(float value, int column, float lse, Place at)` changes an element of
              the result.

            `Place` has the ints `request`, `query`, `key`, `position`, `query_head`, `kv_head`,
            `query_len` and `kv_len`.
        tensors: The data type of each tensor that the source reads, by name. `name[i]` is element
            i of a contiguous tensor, or 0 outside it.
        scalars: Likewise for numbers: float32, int32 or int64.
        softmax: If False, the scores are the weights as they are, and there is no `lse`.
    """

    def __init__(
        self,
        source: str,
        *,
        tensors: Mapping[str, object] | None = None,
        scalars: Mapping[str, object] | None = None,
        softmax: bool = True,
    ) -> None:
        declared = [*_declare("tensors", tensors), *_declare("scalars", scalars)]
        names = tuple(name for name, _, _ in declared)
        self.__setstate__((names, (source, softmax, *(field for row in declared for field in row))))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._names, self._definition

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._names, self._definition = state
        self._handle = _native.function("attention_variant")(*self._definition)
        self._text = json.dumps(state)


@functools.cache
def from_text(text: str) -> Variant:
    """The variant of this `_text`, which is the form that a compiled graph can hold."""
    variant = object.__new__(Variant)
    variant.__setstate__(tuple(map(tuple, json.loads(text))))
    return variant


def handle(operation: str, variant: object) -> object:
    """The variant as native functions take it."""
    if isinstance(variant, Variant):
        return variant._handle
    if variant is not None:
        kind = type(variant).__name__
        raise TypeError(f"{operation}: variant is of type {kind}; it must be Variant, or None")
    return None


def flatten(operation: str, variant: Variant | None, arguments: object) -> dict[str, object]:
    """The variant, then its arguments in the order of its parameters."""
    flat = {"variant": handle(operation, variant)}
    given = _mapping(operation, "variant_args", arguments)
    names = () if variant is None else variant._names
    if given.keys() != set(names):
        rule = "there is no variant" if variant is None else f"the variant takes {list(names)}"
        raise ValueError(f"{operation}: variant_args has {list(given)}, but {rule}")
    return flat | {f"variant_args.{name}": given[name] for name in names}


def _declare(argument: str, dtypes: object) -> list[tuple[str, str, bool]]:
    return [
        (
            name,
            _tensors.dtype_name(_OPERATION, dtype, f"the dtype of {name}"),
            argument == "tensors",
        )
        for name, dtype in _mapping(_OPERATION, argument, dtypes).items()
    ]


def _mapping(operation: str, name: str, value: object) -> Mapping[str, object]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        kind = type(value).__name__
        raise TypeError(f"{operation}: {name} is of type {kind}; it must be a dict, or None")
    return value
