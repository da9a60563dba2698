"""Lets the layers of one pass through a model share their plans, and no other pass."""

from __future__ import annotations

import operator
import threading
from dataclasses import dataclass, field

import torch

from pagewarp._attention import AttentionPlan
from pagewarp.transformers._batch import Schedules
from pagewarp.transformers._tracing import is_capturing, uncompiled


@dataclass
class Step:
    thread: int
    captured: bool
    lengths: tuple[object, ...]
    layers: set[int] = field(default_factory=set)
    schedules: Schedules = field(default_factory=dict)
    decodes: dict[tuple[object, ...], tuple[AttentionPlan, torch.Tensor]] = field(
        default_factory=dict
    )


@uncompiled
def step_of(keeper: object, layer: object, device: torch.device, *lengths: object) -> Step:
    """The step that `layer` is in. It is kept on an input of the pass, and ends with that.

    An input may be passed again, with new values in place or to capture it. So a layer that comes
    twice starts a new step, as do another thread and other tensors of `lengths`.
    """
    thread, captured = threading.get_ident(), is_capturing(device)
    step: Step | None = vars(keeper).get("_pagewarp_step")
    if (
        step is None
        or id(layer) in step.layers
        or (step.thread, step.captured, len(step.lengths)) != (thread, captured, len(lengths))
        or any(map(operator.is_not, step.lengths, lengths))
    ):
        step = vars(keeper)["_pagewarp_step"] = Step(thread, captured, lengths)
    step.layers.add(id(layer))
    return step
