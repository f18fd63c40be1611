"""Gives each step the number that the user's own charts would."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.optim import Optimizer

from pulsegrad.capture.attribution import frameworks
from pulsegrad.capture.attribution.frameworks import Trainer
from pulsegrad.capture.tensors.norms import local, on_host

primed: WeakSet[Optimizer] = WeakSet()
"""Optimizers that have taken an empty step, so that a checkpoint finds their state."""


def states(optimizer: Optimizer) -> Iterator[Mapping[Any, Any]]:
    """Each parameter's state. Some optimizers keep other things beside them."""
    return (state for state in list(optimizer.state.values()) if isinstance(state, Mapping))


def _is_count(step: object) -> bool:
    return step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, int | float)


def state_step(optimizer: Optimizer) -> Tensor | float | None:
    """The optimizer's own count of updates, if it keeps one. Idle parameters lag, so look at several."""
    steps = [s["step"] for s in islice(states(optimizer), 64) if _is_count(s.get("step"))]
    plain = [local(s) if isinstance(s, Tensor) and type(s) is not Tensor else s for s in steps]
    if plain and isinstance(plain[0], Tensor) and not on_host(plain[0]):
        return plain[0].clone()
    return max(map(float, plain), default=None)


def steps_taken(optimizer: Optimizer) -> Tensor | float | None:
    """The same before its first step here, without the empty step if nothing was loaded since."""
    steps = state_step(optimizer)
    return 0.0 if steps is not None and optimizer in primed and int(steps) == 1 else steps


class StepNumbers:
    """Numbers one run's steps. It trusts the user, then a trainer, then the optimizer's state."""

    def __init__(self, given: int | Callable[[], int] | None) -> None:
        self.last = given if isinstance(given, int) else 0
        self.previous: int | None = None
        """The number of the step before the last, if this process took it."""
        self.source = "count" if given is None else "user"
        self.driver: Trainer | None = None
        """The framework's trainer that drives the loop, if any."""
        self._ask = given if callable(given) else None
        self._counter: Trainer | None = None
        """The same, if the numbers come from it."""
        self._counted = 0
        """That trainer's own count at the latest step. Ours may be ahead, if it steps more than once."""
        self._begun = self._is_late = False

    @property
    def trainer(self) -> object | None:
        """The driver's own object, such as a Hugging Face ``Trainer``."""
        return self.driver.get() if self.driver else None

    @property
    def chart_offset(self) -> int:
        """What to add to our numbers to get those of the trainer's charts."""
        return self._counter.integration.chart_offset if self._counter else 0

    def restarts(self, same_parameters: bool) -> bool:
        """Whether a trainer has begun to count again, which makes this another training."""
        found = frameworks.find_trainer()
        if found is None or not self._begun:
            return False
        is_same = found.get() is self.trainer
        if (is_same and not same_parameters) or (done := found.steps_done()) is None:
            return False
        is_in_first_step = is_same and self.last == 1  # Another optimizer may be joining it.
        return done < self._counted or (done == 0 and not is_in_first_step)

    def has_gone_back(self) -> bool:
        """Whether the same trainer has been started again, afresh or from an earlier checkpoint."""
        done = self._counter.steps_done() if self._counter else None
        return done is not None and done < self._counted

    def meet(self, optimizer: Optimizer) -> None:
        """An optimizer is about to take its first step in this run."""
        if found := frameworks.find_trainer():
            self.driver = found
            self._counter = self._counter and found
        if self._begun or self.source == "user":
            return
        if found:
            self._counter, self.source = found, found.integration.name
        # Reading a resumed, fused optimizer's count waits for the device, once.
        elif (done := steps_taken(optimizer)) is not None and (count := int(done)) > 0:
            self.last, self.source = count, "optimizer"

    def same_step(self) -> bool:
        """Whether the trainer still counts the latest step as under way."""
        counter = self._counter
        if counter is None or not counter.integration.one_step_per_batch:
            return False
        return counter.steps_done() == self.last - 1

    def hear_late(self) -> None:
        """The next step to be numbered is over, and whoever counts steps has moved on from it."""
        self._is_late = True

    def next(self) -> int:
        """The number of the step that begins now. It always rises."""
        offered = None
        if self._ask is not None:
            ask, self._ask = self._ask, None  # It stays off if it raises.
            offered, self._ask = int(ask()), ask
        elif self._counter and (done := self._counter.steps_done()) is not None:
            offered, self._counted = done + 1, done
        if offered is not None and self._is_late:
            offered, self._is_late = max(1, offered - 1), False
        if offered is None or (self._begun and offered <= self.last):
            offered = self.last + 1
        self.previous = self.last if self._begun else None
        self.last, self._begun = offered, True
        return offered
