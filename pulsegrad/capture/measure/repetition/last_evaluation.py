"""A run whose only evaluation comes after its last step, and lacks ``eval()``."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from pulsegrad._util.source import user_line
from pulsegrad.capture.measure.repetition import batches, dropout_sites
from pulsegrad.capture.measure.repetition.eval_dropout import FEWEST_SAMPLES, KIND
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.elements import pick_columns
from pulsegrad.window import Floats

_MOST_CALLS, _COLUMNS = 1024, 16


def _rows_of(call: ModelCall) -> Tensor | None:
    """A few values of each row of the call's inputs, side by side."""
    inputs = [t for t in batches.inputs_of([call]).values() if t.dim()]
    tables = [t.reshape(len(t), -1) for t in inputs if len(t) == len(inputs[0])]
    return torch.cat([pick_columns(t, _COLUMNS).float() for t in tables], 1) if tables else None


class _Rows:
    """The worker's count of the rows that were evaluated."""

    def __init__(self) -> None:
        self._distinct: set[int] = set()
        self._total = 0

    def add(self, numbers: StepValues, flat: Floats, rows: Floats) -> None:
        self._total += int(rows[0])
        self._distinct.update(hash(row.tobytes()) for row in np.split(flat, int(rows[0])))

    @property
    def are_repeated(self) -> bool:
        """As in Monte Carlo dropout."""
        return self._total >= FEWEST_SAMPLES * len(self._distinct)


class LastEvaluation(Measurement):
    """Reports ``dropout_in_eval`` when the run ends. ``EvalDropout`` judges all other evaluations."""

    name = "the last evaluation"

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._rows, self._calls = _Rows(), 0
        self._coming = 0
        """The count of the step that would have followed the first call."""
        self._layer = self._source = ""

    def evaluation_call(self, step: Step, call: ModelCall, output: object) -> None:
        if not self._calls:
            self._coming, self._source = step.count, user_line() or ""
            self._layer = self._active_dropout(call) or ""
        self._calls += 1
        is_last = step.count == self._coming and self._calls <= _MOST_CALLS
        rows = _rows_of(call) if is_last and self._layer and call.module.training else None
        if rows is None:
            self.when = When.NEVER
        else:
            self.run.aside.deferred.defer(self._rows.add, rows, len(rows))

    def _active_dropout(self, call: ModelCall) -> str | None:
        # torch's update_bn runs in training mode on purpose, with the norms' momentum set to None.
        updates_norms = any(vars(m).get("momentum", 0) is None for m in call.module.modules())
        if self.model.has_rival or updates_norms or not call.random_state.has_advanced():
            return None
        return self.model.index.names.get(id(dropout_sites.active_layer(call.module)))

    def closing(self, step: Step) -> None:
        if step.count != self._coming:
            return
        rows, layer = self._rows, self._layer
        data = {"how": "training_mode", "source": self._source}

        def conclude(numbers: StepValues) -> None:
            if not rows.are_repeated:
                numbers.event(KIND, [layer], data)

        self.run.aside.deferred.defer(conclude)
