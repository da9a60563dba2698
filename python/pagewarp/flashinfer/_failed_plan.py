"""Keeps a wrapper from running on what a failed `plan` left behind.

Such a call may have replaced the options, the buffers or the schedule, and not the rest.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

PlanT = TypeVar("PlanT", bound=Callable[..., None])


class Planner:
    """A wrapper whose `run` calls `refuse` if `_plan_failed` is set."""

    _plan_failed = False


def recorded(plan: PlanT) -> PlanT:
    """For a function that plans the `Planner` in its first argument."""

    @functools.wraps(plan)
    def recording(self: Planner, *args: Any, **kwargs: Any) -> None:
        self._plan_failed = True
        plan(self, *args, **kwargs)
        self._plan_failed = False

    return cast("PlanT", recording)


def refuse(operation: str) -> NoReturn:
    raise ValueError(f"{operation}: the last call of plan failed; call plan again before run")
