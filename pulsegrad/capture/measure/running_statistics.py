"""Whether batch normalisation's running statistics are still finite."""

from __future__ import annotations

import math
from functools import partial
from threading import get_ident

import numpy as np
from torch import Tensor

from pulsegrad.capture.moments.measurement import Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.window import Floats


def _report(owners: list[str], numbers: StepValues, *norms: Floats) -> None:
    spoiled = np.flatnonzero(~np.isfinite(np.concatenate(norms))).tolist()
    if spoiled:
        numbers.event("non_finite", [owners[place] for place in spoiled], {"where": "buffer"})


class RunningStatistics(Measurement):
    """Reads the running variances at all but routine steps, and at the end if such steps came last.

    A bad mean spoils the variance too.
    """

    name = "running statistics"
    _read_at = _thread = 0
    """The count of the latest step that was read, and the thread that took it."""

    def model_changed(self) -> None:
        self._layers = self.model.index.with_role("batch_norm")
        self.when = When.UNLESS_ROUTINE if self._layers else When.NEVER

    def finish(self, step: Step) -> None:
        self._read_at, self._thread = step.count, get_ident()
        self._read(step)

    def closing(self, step: Step) -> None:
        if self._read_at != step.count - 1 and self._thread == get_ident():
            self._read(self.run.aside)

    def _read(self, step: Step) -> None:
        index = self.model.index
        owners, buffers = {}, []
        for name in self._layers:
            if isinstance(buffer := getattr(index.module(name), "running_var", None), Tensor):
                owners[id(buffer)] = name
                buffers.append(buffer)
        parts = self.run.plans.get(buffers).read(buffers)
        if all(isinstance(norms, list) and sum(norms) < math.inf for _, norms in parts):
            return
        names = [owners[key] for part in parts for key in part.ids]
        step.deferred.defer(partial(_report, names), *(part.values for part in parts))
