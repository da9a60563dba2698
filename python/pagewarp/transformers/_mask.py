"""What a model carries from its mask function to its attention layers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from pagewarp.transformers._batch import Batch, Schedules
from pagewarp.transformers._steps import step_of
from pagewarp.transformers._tracing import is_capturing


class Mask:
    """The requests of one step, and the plans that its layers have scheduled for them.

    Some models compute with their mask. To them this behaves as the additive tensor that eager
    attention would get, which is built only then.
    """

    ndim = 4

    def __init__(self, batch: Batch, plain: bool, arguments: Mapping[str, Any]) -> None:
        self.batch = batch
        self.plain = plain
        """Whether only the causal test, the window and packing hide keys."""
        self.shape = torch.Size(
            (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        )
        self._arguments = arguments
        self._additive: torch.Tensor | None = None
        self._captured = not torch.compiler.is_compiling() and self._is_capturing()

    def _is_capturing(self) -> bool:
        return is_capturing(self.batch.query_indptr.device)

    def schedules(self, layer: object, *lengths: object) -> Schedules | None:
        """The plans of earlier layers that were given the same `cu_seq_lens_q` and `_k`.

        None if the mask was made outside the graph being captured, which must not lean on it.
        """
        if torch.compiler.is_compiling() or self._captured != self._is_capturing():
            return None
        return step_of(self, layer, self.batch.query_indptr.device, *lengths).schedules

    def additive(self) -> torch.Tensor:
        if self._additive is None:
            with torch.inference_mode(False):  # Or the tensor would not count its changes.
                self._additive = masking_utils.eager_mask(**self._arguments)
        return self._additive

    def may_be_edited(self) -> bool:
        """Whether the additive tensor may have been changed in place, away from `batch`."""
        if self._additive is None:
            return False
        return torch.compiler.is_compiling() or self._additive._version > 0

    def to(self, *args: Any, **kwargs: Any) -> Mask | torch.Tensor:
        """A move leaves it as it is, since each layer takes the requests to its own device."""
        if any(isinstance(x, torch.dtype | torch.Tensor) for x in (*args, *kwargs.values())):
            moved: torch.Tensor = self.additive().to(*args, **kwargs)
            return moved
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _forward_operator(name: str) -> None:
    setattr(Mask, name, lambda mask, *args: getattr(mask.additive(), name)(*args))


for _name in ("add", "sub", "mul", "truediv"):
    _forward_operator(f"__{_name}__")
    _forward_operator(f"__r{_name}__")
for _name in ("getitem", "setitem", "neg", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward_operator(f"__{_name}__")
