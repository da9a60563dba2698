"""Plans whose `schedule` and `run` compile.

A native plan holds addresses, of its workspace and of the page ids, that the compiler cannot see.

- The workspace is no argument of an op: the compiler may pass a copy of what an op writes, and copy
  that back over the real one. A byte of `state` stands for it. Every op of a plan declares that it
  writes that byte, so none is dropped, and they keep their order.
- Each run takes the scheduled batch as arguments, which keeps the page ids alive until then. If the
  compiler has moved them, the run first repeats the schedule on the ones that it was given.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch.compiler import is_compiling

import pagewarp
from pagewarp import _tensors
from pagewarp._attention import BlockTable, PageLists, RaggedKV
from pagewarp._cascade import Level, _checked_levels
from pagewarp._mla import _LATENT_DIM
from pagewarp._tensors import Tensor
from pagewarp.torch import _prepare
from pagewarp.torch._op import Arguments, Function, Op

_PLANS: weakref.WeakValueDictionary[int, _Plan] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count(2)  # Dynamo compiles anew for 0 and for 1.
# A batch is a list of levels, of which only a cascade has several. `indices` has all their tensors
# in a row, and `forms` the number of fields of each one's `kv`.
_PARAMETERS = {"plan": int, "state": Tensor, "indices": Sequence[Tensor], "forms": Sequence[int]}
_FORMS: dict[int, Callable[..., Any]] = {1: RaggedKV, 2: BlockTable, 3: PageLists}


class _Plan:
    _workspace: Any
    _kv: object
    _indices: object

    def _register(self, device: object) -> None:
        place = _tensors.parse_device("plan", device, self._workspace)
        with torch.inference_mode(False):
            state = torch.zeros(1, dtype=torch.uint8, device=torch.device(*place))
            # mode="reduce-overhead" captures writes to an input only if its address is fixed, as
            # that of a parameter is taken to be.
            self._state = torch.nn.Parameter(state, requires_grad=False)
        self._number = next(_NUMBERS)
        _PLANS[self._number] = self
        # What the caller scheduled last, and whether a graph has used the plan since. Dynamo sets
        # these after each call of a graph.
        self._levels: Sequence[Level] = []
        self._in_graph = False
        # What the native plan was last given.
        self._places: list[object] = []
        self._hints: Arguments = {}

    def _schedule_natively(self, levels: Any, hints: Arguments) -> None:
        raise NotImplementedError

    def _result(self, given: Arguments) -> Any:
        plan: Any = self
        return _prepare.attention_state(given, plan._value_dim, plan._out_dtype)

    def _schedule_levels(self, op: Op, levels: Sequence[Level], hints: Arguments) -> None:
        arguments = self._arguments(levels)
        for each in arguments.get("indices", ()):
            if not isinstance(each, torch.Tensor):
                kind = type(each).__name__
                raise TypeError(f"schedule: an index is of type {kind}; it must be a torch.Tensor")
        if is_compiling():
            op.call({**arguments, **hints})
        else:
            self._schedule_now(levels, hints)
        self._levels = [_with_own_lengths(*level) for level in levels]
        self._in_graph = is_compiling()

    def _schedule_now(self, levels: Sequence[Level], hints: Arguments) -> None:
        self._schedule_natively(levels, hints)
        self._places, self._hints = _places_of(levels), hints
        # These may be the compiler's own buffers, and the pool of a CUDA graph must get those back.
        self._kv = self._indices = None

    def _follow(self, levels: Sequence[Level]) -> None:
        if _places_of(levels) != self._places:
            self._schedule_now(levels, self._hints)

    def _arguments(self, levels: Sequence[Level]) -> Arguments:
        indices = [tensor for query_indptr, kv in levels for tensor in (query_indptr, *kv)]
        forms = [len(kv) for _, kv in levels]
        batch = {"indices": indices, "forms": forms} if levels else {}
        return {"plan": self._number, "state": self._state, **batch}


def _with_own_lengths(query_indptr: Any, kv: Any) -> Level:
    """The caller may change the lengths once they are scheduled, but a run may need them again."""
    named = zip(kv._fields, kv, strict=True)
    fields = [each if name == "pages" else each.clone() for name, each in named]
    return query_indptr.clone(), type(kv)(*fields)


def _places_of(levels: Sequence[Any]) -> list[object]:
    """What a native plan remembers of a batch on the host."""
    places: list[object] = []
    for query_indptr, kv in levels:
        places += (type(kv), query_indptr.shape)
        if type(kv) is not RaggedKV:
            places += (kv.pages.data_ptr(), kv.pages.shape, kv.pages.stride())
    return places


def _found(operation: str, given: Arguments) -> tuple[_Plan, list[Level]]:
    """Takes `_PARAMETERS` out of the arguments of an op."""
    plan = _PLANS.get(given.pop("plan", 0))
    if plan is None:
        raise ValueError(f"{operation}: the plan is gone; keep it for as long as its graph")
    del given["state"]
    rest = iter(given.pop("indices", ()))
    forms = given.pop("forms", ())
    return plan, [(next(rest), _FORMS[form](*itertools.islice(rest, form))) for form in forms]


def _registering(method: Function) -> Function:
    @functools.wraps(method)
    def init(self: _Plan, **arguments: Any) -> None:
        method(self, **arguments)
        self._register(arguments.get("device", "cuda"))

    return cast("Function", init)


def _hint_parameters(causal: bool, window_left: int | None) -> None:
    """What a schedule takes beside its batch."""


def _schedule_op(name: str) -> Op:
    def run(**given: Any) -> None:
        plan, levels = _found(name, given)
        plan._schedule_now(levels, given)

    return Op(name, _hint_parameters, ("state",), run=run, extra=_PARAMETERS)


def _scheduling(name: str, method: Function) -> Function:
    op = _schedule_op(name)

    @functools.wraps(method)
    def schedule(self: _Plan, query_indptr: Tensor, kv: Any, **hints: Any) -> None:
        if type(kv) not in (PageLists, BlockTable, RaggedKV):
            method(self, query_indptr, kv, **hints)  # It says what is wrong.
        self._schedule_levels(op, [(query_indptr, kv)], hints)

    return cast("Function", schedule)


def _running(name: str, method: Function) -> Function:
    def run_op(**given: Any) -> None:
        plan, levels = _found(name, given)
        plan._follow(levels)
        method(plan, **given)

    op = Op(name, method, ("state", "out", "lse"), run=run_op, extra=_PARAMETERS)

    @functools.wraps(method)
    def run(self: _Plan, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            if self._in_graph:
                self._follow(self._levels)
                self._in_graph = False
            return method(self, *args, **kwargs)
        given = op.bind(args, kwargs)
        result = self._result(given)
        op.call({**given, **self._arguments(self._levels)})
        self._in_graph = True
        return result

    return cast("Function", run)


class AttentionPlan(_Plan, pagewarp.AttentionPlan):
    """A `pagewarp.AttentionPlan` whose `schedule` and `run` compile."""

    __init__ = _registering(pagewarp.AttentionPlan.__init__)
    schedule = _scheduling("attention_schedule", pagewarp.AttentionPlan.schedule)
    run = _running("attention_run", pagewarp.AttentionPlan.run)

    def _schedule_natively(self, levels: Any, hints: Arguments) -> None:
        pagewarp.AttentionPlan.schedule(self, *levels[0], **hints)


class MlaPlan(_Plan, pagewarp.MlaPlan):
    """A `pagewarp.MlaPlan` whose `schedule` and `run` compile."""

    __init__ = _registering(pagewarp.MlaPlan.__init__)
    schedule = _scheduling("mla_schedule", pagewarp.MlaPlan.schedule)
    run = _running("mla_run", pagewarp.MlaPlan.run)

    def _schedule_natively(self, levels: Any, hints: Arguments) -> None:
        pagewarp.MlaPlan.schedule(self, *levels[0], **hints)

    def _result(self, given: Arguments) -> Any:
        return _prepare.attention_state(given, _LATENT_DIM, self._dtype)


_CASCADE_SCHEDULE = _schedule_op("cascade_schedule")


class CascadePlan(_Plan, pagewarp.CascadePlan):
    """A `pagewarp.CascadePlan` whose `schedule` and `run` compile."""

    __init__ = _registering(pagewarp.CascadePlan.__init__)
    run = _running("cascade_run", pagewarp.CascadePlan.run)

    def schedule(
        self, levels: Sequence[Level], *, causal: bool = True, window_left: int | None = None
    ) -> None:
        """As `pagewarp.CascadePlan.schedule`."""
        hints = {"causal": causal, "window_left": window_left}
        self._schedule_levels(_CASCADE_SCHEDULE, _checked_levels(levels), hints)

    def _schedule_natively(self, levels: Any, hints: Arguments) -> None:
        pagewarp.CascadePlan.schedule(self, levels, **hints)
