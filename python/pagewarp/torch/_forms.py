"""How an annotated Python argument becomes the flat arguments of an op, and comes back.

An op takes only tensors, numbers, strings and lists of those. So a union gets a slot for each of
its members, and a record gets slots for each of its fields. Unused slots are None.
"""

from __future__ import annotations

import collections.abc
import re
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from pagewarp import _packed, _variant
from pagewarp._packed import PackedWeights
from pagewarp._tensors import Tensor, TensorT
from pagewarp._variant import Variant


class Record(NamedTuple):
    """A Python value that crosses an op as several fields."""

    fields: Mapping[str, object]
    """Their annotations."""
    split: Callable[[Any], Sequence[object]]
    join: Callable[..., object]
    """Takes, by name, the fields that are not None."""


class Slot(NamedTuple):
    """One argument of an op."""

    name: str
    type: str
    """As a schema spells it."""
    parameter: str
    record: str | None = None
    field: str | None = None

    @property
    def path(self) -> str:
        """Such as "scale" or "cache.MlaCache.rows"."""
        return ".".join(filter(None, (self.parameter, self.record, self.field)))


# SymInt, so that a number which changes at each step needs no new compile. `object` is a dtype.
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    TensorT: "Tensor",
    Any: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    complex: "Scalar",
    str: "str",
    object: "str",
}


def _split_arguments(arguments: Mapping[str, object]) -> Sequence[object]:
    tensors = [name for name in arguments if isinstance(arguments[name], torch.Tensor)]
    numbers = [name for name in arguments if name not in tensors]
    values = [[arguments[name] for name in names] or None for names in (tensors, numbers)]
    return ",".join(tensors + numbers) or None, *values


def _join_arguments(
    names: str, tensors: Sequence[object] = (), numbers: Sequence[object] = ()
) -> dict[str, object]:
    return dict(zip(names.split(","), (*tensors, *numbers), strict=True))


# By the name of the class. A NamedTuple is added when an annotation first names it.
RECORDS = {
    "PackedWeights": Record(
        {"data": Tensor, "header": str},
        lambda weights: (weights._data, weights._header),
        _packed.with_header,
    ),
    "Variant": Record({"text": str}, lambda variant: (variant._text,), _variant.from_text),
    "dict": Record(
        {"names": str, "tensors": Sequence[Tensor], "numbers": Sequence[complex]},
        _split_arguments,
        _join_arguments,
    ),
}


def slots_of(parameter: str, annotation: object) -> Iterator[Slot]:
    """The slots that can hold any value of this annotation."""
    members = _members(annotation)
    records = list(dict.fromkeys(filter(None, map(_record_name, members))))
    plain = [member for member in members if _record_name(member) is None]
    for name, kind in _leaves(parameter, plain):
        yield Slot(name, kind, parameter)
    for record in records:
        prefix = parameter if len(records) == 1 else _snake_case(record)
        for field, inner in RECORDS[record].fields.items():
            for name, kind in _leaves(f"{prefix}_{field}", _members(inner)):
                yield Slot(name, kind, parameter, record, field)


def _members(annotation: object) -> list[Any]:
    """Those of a union that an op can take. A list of records counts as those records."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _members(argument)]
    if origin is collections.abc.Sequence and _record_name(_members(arguments[0])[0]):
        return _members(arguments[0])
    if origin is collections.abc.Mapping:
        return [dict]
    if origin is Literal:
        return [str]
    return [] if annotation in (type(None), torch.Generator) else [annotation]


def _record_name(member: Any) -> str | None:
    if member in (PackedWeights, Variant, dict):
        return str(member.__name__)
    if hasattr(member, "_fields"):
        RECORDS[member.__name__] = Record(typing.get_type_hints(member), tuple, member)
        return str(member.__name__)
    return None


def _leaves(name: str, members: Sequence[object]) -> Iterator[tuple[str, str]]:
    for member in members:
        if typing.get_origin(member) is collections.abc.Sequence:
            yield name, _SCHEMA_TYPES[typing.get_args(member)[0]] + "[]"
        else:
            kind = _SCHEMA_TYPES[member]
            yield name + ("_tensor" if kind == "Tensor" and len(members) > 1 else ""), kind


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
