"""Registers a function of pagewarp as a custom op, whose schema comes from its annotations."""

from __future__ import annotations

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from pagewarp._options import Options
from pagewarp.torch import _views
from pagewarp.torch._forms import RECORDS, Slot, slots_of
from pagewarp.torch._library import register

Arguments = dict[str, Any]
"""Those that a call gave, by name."""
Function = TypeVar("Function", bound=Callable[..., Any])


class Op:
    """`torch.ops.pagewarp.<name>`, which calls `function`.

    Args:
        writes: The paths (see `Slot.path`) of the tensors that a call may write.
        writes_if: Those of tensors that some calls only read, each with the test for writing. They
            get a second slot, so that a call which reads one does not count as changing it.
        run: Takes the place of `function`, which then gives only its parameters.
        extra: More parameters, with their annotations.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        writes: Collection[str],
        writes_if: Mapping[str, Callable[[Arguments], object]] | None = None,
        *,
        run: Callable[..., Any] | None = None,
        extra: Mapping[str, object] | None = None,
    ) -> None:
        self._name, self._function, self._writes_if = name, run or function, dict(writes_if or {})
        named = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
        self._positional = tuple(p.name for p in named if p.kind is p.POSITIONAL_OR_KEYWORD)
        self._required = tuple(
            p.name for p in named if p.default is p.empty and p.kind is not p.VAR_KEYWORD
        )
        self._slots: dict[str, Slot] = {}
        self._names: dict[str, str] = {}  # From a path and a kind of value to the name of its slot
        self._written: tuple[str, ...] = ()
        declarations = []
        for parameter, annotation in {**(extra or {}), **_annotations(function)}.items():
            for slot in slots_of(parameter, annotation):
                declarations.append(self._add(slot, slot.path in writes))
                if slot.type == "Tensor" and slot.path in self._writes_if:
                    second = slot._replace(name=slot.name.removesuffix("_tensor") + "_written")
                    declarations.append(self._add(second, written=True))
        self._op = register(name, [*declarations, *_views.DECLARATIONS], self._run)

    def _add(self, slot: Slot, written: bool) -> str:
        """Returns the slot's part of the schema."""
        kind = "Tensor" if slot.type == "Tensor" else "list" if "[" in slot.type else "value"
        declared = slot.type
        if written and kind == "Tensor":
            declared += f"(a{len(self._slots)}!)"
            self._written += (slot.name,)
            kind = "written" if slot.path in self._writes_if else kind
        self._slots[slot.name] = slot
        self._names[f"{slot.path} {kind}"] = slot.name
        self._names[f"{slot.parameter} known"] = slot.name
        if slot.record:
            self._names[f"{slot.parameter}.{slot.record}"] = slot.name
        return f"{declared}? {slot.name}=None"

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """Names the arguments of a call of the function."""
        if len(args) > len(self._positional):
            raise TypeError(f"{self._name}: it takes {len(self._positional)} arguments by position")
        given = dict(zip(self._positional[: len(args)], args, strict=True))
        for name in kwargs:
            if name in given:
                raise TypeError(f"{self._name}: {name} is given twice")
        given.update(kwargs)
        for name in self._required:
            if given.get(name) is None:
                raise TypeError(f"{self._name}: {name} is missing")
        return given

    def call(self, given: Arguments) -> None:
        """Puts the op in the graph."""
        flat: Arguments = {}
        for name, value in given.items():
            if f"{name} known" not in self._names:
                raise TypeError(f"{self._name}: {name} is not an argument that it takes")
            if value is not None:
                self._flatten(flat, given, name, value)
        _views.protect(flat, [name for name in self._written if name in flat])
        self._op(**flat)

    def _flatten(self, flat: Arguments, given: Arguments, path: str, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            kind = (
                "written" if path in self._writes_if and self._writes_if[path](given) else "Tensor"
            )
        elif isinstance(value, torch.dtype):
            kind, value = "value", str(value).removeprefix("torch.")
        elif isinstance(value, (bool, int, float, str)):
            kind = "value"
        elif f"{path}.{type(value).__name__}" in self._names:
            record = RECORDS[f"{type(value).__name__}"]
            for field, item in zip(record.fields, record.split(value), strict=True):
                if item is not None:
                    self._flatten(flat, given, f"{path}.{type(value).__name__}.{field}", item)
            return
        elif type(value) in (list, tuple) and path == "mask":
            for item in value:
                self._flatten(flat, given, path, item)
            return
        else:
            kind = "list" if type(value) in (list, tuple) else "other"
        name = self._names.get(f"{path} {kind}")
        if name is None:
            raise TypeError(
                f"{self._name}: {path} is of type {type(value).__name__}, "
                "which it cannot be under torch.compile"
            )
        if name in flat:
            raise ValueError(f"{self._name}: {path} is given twice; mask may have one of each kind")
        flat[name] = list(value) if kind == "list" else value

    def _run(self, **flat: Any) -> None:
        """The dispatcher leaves out what is None."""
        if "views" in flat:
            _views.restore(self._name, flat, self._written)
        given: Arguments = {}
        records: dict[tuple[str, str], Arguments] = {}
        for name, value in flat.items():
            _, _, parameter, record, field = self._slots[name]
            if record is None or field is None:
                given[parameter] = value
            else:
                records.setdefault((parameter, record), {})[field] = value
        for (parameter, record), fields in records.items():
            value = RECORDS[record].join(**fields)
            given[parameter] = [*given.get(parameter, ()), value] if parameter == "mask" else value
        for path, is_written in self._writes_if.items():
            if (name := self._names[f"{path} Tensor"]) in flat and is_written(given):
                raise ValueError(
                    f"{self._name}: this call writes {name}; "
                    f"it must be given as {self._names[f'{path} written']}"
                )
        self._function(**given)


def _annotations(function: Callable[..., Any]) -> dict[str, object]:
    hints = typing.get_type_hints(function, localns={"torch": torch})
    if hints.pop("options", None):
        hints = typing.get_type_hints(Options) | hints
    return {name: hint for name, hint in hints.items() if name not in ("return", "return_lse")}


def compilable(
    function: Function,
    prepare: Callable[[Arguments], object] | None,
    writes: Collection[str],
    writes_if: Mapping[str, Callable[[Arguments], object]] | None = None,
) -> Function:
    """`function` itself in eager code, and its op under torch.compile.

    `prepare` adds the outputs that a call left out, and returns what `function` would.
    """
    op = Op(function.__name__, function, writes, writes_if)
    outside_the_graph = torch.compiler.disable(  # type: ignore[no-untyped-call]
        function, reason="seed is a torch.Generator; in a graph it must be an int, a tensor or None"
    )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return function(*args, **kwargs)
        if type(kwargs.get("seed")) is torch.Generator:
            return outside_the_graph(*args, **kwargs)
        given = op.bind(args, kwargs)
        result = None if prepare is None else prepare(given)
        op.call(given)
        return result

    call.__module__ = "pagewarp.torch"
    return cast("Function", call)
