"""Steps of the fast path whose numbers are known before their update. Each leaves a plain row."""

from __future__ import annotations

import time
from typing import Any

from pulsegrad.capture.step.recorder import StepRecorder

_STEPS_AT_ONCE = 16
"""The histories learn from so many steps at once. Python is much quicker in a loop than on a single
call between two of torch's, when its code has dropped out of the processor's caches."""


class KnownSteps:
    """Says which numbers are routine for one optimizer, and queues the steps that have them."""

    def __init__(self, recorder: StepRecorder, key: int, arrangement: tuple[Any, ...]) -> None:
        self.loss_bar = self.lowest_norm = self.highest_norm = 0.0
        """Within these, a loss and a gradient norm are neither sampled nor looked into."""
        self.present = 0
        """How many of a routine step's gradients are not zero."""
        self._recorder, self._key, self._arrangement = recorder, key, arrangement
        self._new_losses: list[float] = []
        self._new_norms: list[float] = []
        """Of the steps that the histories have yet to learn from."""
        self._values: tuple[Any, ...] = ()
        """The part of the present step's row that begins with its loss."""
        self.update_histories()

    def begin_update(self, values: tuple[Any, ...], norm: float) -> None:
        """``values`` is a row from its loss on, and ``norm`` is that of all gradients."""
        self._new_losses.append(values[0])
        self._new_norms.append(norm)
        self._values = values
        self._recorder.before_routine_update(self._queue_row)
        if len(self._new_norms) >= _STEPS_AT_ONCE:
            self.update_histories()

    def _queue_row(self, number: int, seconds: float, bindings: Any) -> None:
        recorder, row = self._recorder, (number, time.time(), seconds, *self._values)
        recorder.queue.add_row(row, recorder.model.index, bindings, self._arrangement)

    def update_histories(self) -> None:
        """Have those that judge steps learn from the latest ones, and take the bars from them."""
        judge, trigger, key = (
            self._recorder.bad_steps.judge,
            self._recorder.planner.trigger,
            self._key,
        )
        if norms := self._new_norms:
            losses, self._new_losses, self._new_norms = self._new_losses, [], []
            judge.losses.learn(*losses)
            judge.norms(key).learn(*norms)
            trigger.learn(key, norms)
        self.loss_bar = judge.losses.bar
        self.lowest_norm, highest, self.present = trigger.routine_norms(key)
        self.highest_norm = min(highest, judge.norms(key).bar)
