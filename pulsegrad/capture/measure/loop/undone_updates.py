"""Updates that are gone again by the next step."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pulsegrad._util.tensor_ref import TensorRef
from pulsegrad.capture.measure.loop.streak import LoopCheck
from pulsegrad.capture.moments.measurement import MeasuredRun, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.samples import sample
from pulsegrad.window import Floats

_WITNESSES = 4
_LOOKS = 5
"""Enough for three comparisons after a first step at a rate of zero."""


class UndoneUpdates(LoopCheck):
    """Reports ``updates_undone`` if the first steps all begin from the same weights."""

    name = "undone updates"
    kind = "updates_undone"

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._optimizer = 0
        self._witnesses: list[TensorRef[Tensor]] = []
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []

    def _samples(self) -> list[Tensor]:
        found = (sample(witness()) for witness in self._witnesses)
        return [values for values in found if values is not None]

    def gradients(self, step: Step, update: Update) -> None:
        if not self._optimizer:
            self._optimizer = id(update.optimizer)
            trained = [p for p in update.parameters if p.grad is not None]
            largest = sorted(trained, key=torch.numel)[-_WITNESSES:]
            self._witnesses = [TensorRef(parameter) for parameter in largest]
        if id(update.optimizer) == self._optimizer:
            now = self._samples()
            if self._after:
                step.deferred.defer(self._compare, self._before, self._after, now)
            self._before, self._after = now, []

    def after_update(self, step: Step, update: Update, applied: bool) -> None:
        if id(update.optimizer) == self._optimizer:
            self._after = self._samples()

    def finish(self, step: Step) -> None:
        if step.count >= _LOOKS:
            self.when = When.NEVER

    def _compare(self, numbers: StepValues, before: Floats, after: Floats, now: Floats) -> None:
        if np.array_equal(before, now) and not np.array_equal(before, after):
            self.streak.bad({}, (), numbers)
        else:
            self.streak.good(numbers)
