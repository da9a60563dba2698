"""Keeps Inductor's writes in place, and in the right place, when an op writes part of a buffer.

These faults need a tensor that starts past the start of its storage, so others pay nothing.

- Of two inputs of a graph that share a storage, as K and V of one cache do, Inductor lets an op
  write one in place, and copies the other in and out. After an op that claims to write that one
  alone, PyTorch 2.11 no longer sees them as sharing. 2.16 still does, so there the op refuses,
  rather than have a whole cache copied twice for each layer.
- PyTorch 2.11 rebuilds a written view from its base at a wrong offset, if that offset is symbolic
  or the base has one too. It rebuilds a view that is only read correctly. So the op gets each such
  view twice, and goes by the second.
- A back end may instead write a copy of the base, as Inductor must if the old values are still
  needed. The second view then cannot take the place of the first, so the op refuses a copy that
  does not match it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pagewarp.torch._library import register, register_query

DECLARATIONS = ("str? view_names=None", "Tensor[]? views=None")

_claim = register("_claim", ["Tensor(a!) tensor"], lambda tensor: None)


def _offsets_as_shape(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Dynamo cannot read a storage offset, but it can read a shape. The call is then dead code."""
    return tensors[0].new_empty(0, *(1 if each.storage_offset() != 0 else 0 for each in tensors))


_have_offsets = register_query("_have_offsets", _offsets_as_shape)


def protect(flat: dict[str, Any], written: Sequence[str]) -> None:
    """While tracing: completes the arguments of an op that writes those of these names."""
    have_offsets = _have_offsets([flat[name] for name in written]).shape[1:]
    names = [name for name, has in zip(written, have_offsets, strict=True) if has]
    if len(written) > 1:
        for name in names:
            _claim(tensor=flat[name])
    if names:
        flat.update(view_names=",".join(names), views=[flat[name] for name in names])


def restore(operation: str, flat: dict[str, Any], written: Sequence[str]) -> None:
    """In the op: takes out what `protect` added. A back end may also copy all that is written."""
    for name, view in zip(flat.pop("view_names").split(","), flat.pop("views"), strict=True):
        buffer = _buffer_of(view)
        if _buffer_of(flat[name]) == buffer:
            flat[name] = view
            continue
        for other in written:
            if other in flat and _buffer_of(flat[other]) == buffer:
                raise ValueError(
                    f"{operation}: {other} and {name} enter the graph as two views of one buffer, "
                    f"so this PyTorch copies all of {name} at each call; take the views inside the "
                    "compiled function, or allocate them apart"
                )
        if not _is_at_the_same_place(flat[name], view):
            raise ValueError(
                f"{operation}: {name} is part of a buffer that PyTorch copies for this call, and "
                "it may misplace that part; pass whole buffers into the compiled function, and do "
                "not keep their old values, or give this output a tensor of its own"
            )


def _is_at_the_same_place(copy: torch.Tensor, view: torch.Tensor) -> bool:
    """Inductor also copies the wrong elements of an input that starts inside a larger buffer.
    aot_eager does not, and is told from it by making real views."""
    whole = copy.untyped_storage().nbytes() == view.untyped_storage().nbytes()
    return copy.storage_offset() == view.storage_offset() and (whole or copy._base is not None)


def _buffer_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage().data_ptr())
