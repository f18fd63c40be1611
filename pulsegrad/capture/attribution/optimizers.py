"""The optimizers of one run."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Set
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pulsegrad.capture.attribution.model_search import parameters_of
from pulsegrad.capture.attribution.optimizer_view import OptimizerView, related_ids
from pulsegrad.capture.attribution.step_numbers import states
from pulsegrad.capture.tensors.norms import scalar

_GROUP_STATS = [f"lr_group_{index}" for index in range(32)]


def _count_elements(optimizer: Optimizer) -> int:
    """None are counted behind a view, whose tensors are empty between updates."""
    held = () if isinstance(optimizer, OptimizerView) else parameters_of(optimizer)
    return sum(p.numel() for p in held if not is_lazy(p))


class TrackedOptimizer:
    """What is known about one optimizer, which is held weakly."""

    def __init__(self, optimizer: Optimizer, scheduler: Any = None) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.scheduler: Any = weakref.ref(scheduler) if scheduler else lambda: None
        self.type = type(optimizer).__name__
        self.ids: Set[int] = related_ids(optimizer)
        """Its parameters. For a view, the model's own and all that stands for them."""
        self._elements = _count_elements(optimizer)
        self.planned: Set[int] = frozenset()
        """The tensors that were read at its latest update."""
        self.counted: Set[int] | None = None
        """The parameters whose gradients this rank adds to the run's norms; None until it steps."""
        self.reach: Set[int] = frozenset()
        """The parameters that its latest loss is known to reach."""
        self.met = False
        """Whether its ``step`` has been called."""
        self.started = False
        """Whether it has applied an update since its state was last empty."""
        self.started_at = 0
        """The run's count of steps at the first of those updates."""
        self.stateful = False
        """Whether it keeps state, such as momentum."""
        self.replaces = False
        """Whether it took over from a like optimizer, or lost its own state."""

    def meet(self, replaces: bool) -> None:
        """Its ``step`` is called for the first time."""
        self.met, self.replaces = True, replaces

    def could_inherit_from(self, other: TrackedOptimizer) -> bool:
        """Whether another optimizer's state would fit it. It would not once a weight is resized."""
        is_alike = (self.type, self.ids, self._elements) == (other.type, other.ids, other._elements)
        return other.started and is_alike

    def count(self, ids: Set[int]) -> None:
        """Set the parameters whose gradients this rank reads."""
        self.counted = ids

    def begin_update(self, optimizer: Optimizer, ids: Set[int], reach: Set[int] | None) -> None:
        """It is about to update the parameters ``ids``, for a loss that reached ``reach``."""
        self.planned = ids
        self.ids = optimizer.related if isinstance(optimizer, OptimizerView) else ids
        if reach is not None:
            self.reach = reach
        if self.has_lost_state(optimizer):
            self.started, self.replaces = False, True

    def has_lost_state(self, optimizer: Optimizer) -> bool:
        """Whether it once had state, and has none now."""
        return self.stateful and not optimizer.state

    def start(self, optimizer: Optimizer, count: int) -> None:
        """It has applied its first update, in the run's step with this count."""
        self.started, self.started_at = True, count
        self.stateful = any(v is not None for s in states(optimizer) for v in s.values())


def rate_stats(values: Iterable[str]) -> tuple[str, ...]:
    """Those of a step's statistics that ``read_rates`` has added."""
    return tuple(stat for stat in values if stat == "lr" or stat in _GROUP_STATS)


def read_rates(optimizer: Optimizer, values: dict[str, float | Tensor], alone: bool) -> None:
    """Add learning rates to a step. Groups are numbered on through its optimizers."""
    groups = optimizer.param_groups
    if alone and len(groups) == 1 and type(rate := groups[0].get("lr")) is float:
        values.setdefault("lr", rate)
        return
    free = (stat for stat in _GROUP_STATS if stat not in values)
    for group, stat in zip(groups, free, strict=False):
        if (rate := group.get("lr")) is not None:
            values[stat] = scalar(rate) if isinstance(rate, Tensor) else float(rate)
            values.setdefault("lr", values[stat])
