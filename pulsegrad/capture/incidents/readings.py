"""A step's loss and gradient norm on the training thread, read without leaving the device idle."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from pulsegrad._private import pytorch
from pulsegrad.capture.incidents.kept_passes import KeptPass
from pulsegrad.capture.moments.update import GradientNorms, Scale
from pulsegrad.capture.tensors.arrival import Arriving, can_arrive, is_free
from pulsegrad.capture.tensors.norms import Values, is_distributed

LARGEST_COPY = 32 << 20
"""Trainable weights of up to so many bytes are copied before an update that cannot be judged yet."""


def step_loss(passes: Sequence[KeptPass]) -> float | None:
    """Unscaled, and summed over accumulation. None unless every pass's is known."""
    total = 0.0
    for kept in passes:
        if (loss := kept.loss) is None:
            return None
        total += loss
    return total if passes else None


class NormReading:
    """One optimizer's gradient norms, on their way from the device."""

    def __init__(
        self, readings: Sequence[GradientNorms], scale: Scale | None, may_wait: bool
    ) -> None:
        self._scaled: list[bool] = []
        values: list[Values] = []
        usable = can_arrive if may_wait else is_free
        for reading in readings:
            for _, norms in reading.parts:
                if type(norms) is list or usable(norms):
                    self._scaled.append(reading.scaled)
                    values.append(norms)
        divisor = scale.value if scale and any(self._scaled) else 1.0
        self._arriving = Arriving([divisor, *values])

    @property
    def ready(self) -> bool:
        """Whether they can be read with no wait."""
        return self._arriving.ready

    def wait(self) -> bool:
        """Wait a limited time for them. True if they have come."""
        return self._arriving.wait()

    def total(self) -> float | None:
        """The unscaled norm of all gradients. It waits if need be."""
        (scale,), *parts = self._arriving.read()
        norms = [
            math.hypot(*values) / (scale if scaled and scale else 1.0)
            for scaled, values in zip(self._scaled, parts, strict=True)
        ]
        return math.hypot(*norms) if norms else None


class WeightCopy:
    """The weights from before the latest update, if they are small, as adapters are."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._copies: list[Tensor] = []

    def take(self, parameters: list[Tensor]) -> bool:
        """False if they are too large."""
        ids = list(map(id, parameters))
        if ids == self._ids and self._copies:
            pytorch.copy_all(self._copies, parameters)
        elif ids != self._ids:
            is_small = sum(parameter.nbytes for parameter in parameters) <= LARGEST_COPY
            fits = is_small and not any(map(is_distributed, parameters))
            self._ids, self._copies = ids, pytorch.clones(parameters) if fits else []
        return bool(self._copies)

    def is_of(self, parameters: list[Tensor]) -> bool:
        """Whether the copy is of these parameters."""
        return bool(self._copies) and self._ids == list(map(id, parameters))

    @contextmanager
    def put_back(self, parameters: list[Tensor]) -> Iterator[None]:
        """Inside, the model has the copied weights."""
        targets = [parameter.data for parameter in parameters]
        present = pytorch.clones(targets)
        try:
            pytorch.copy_all(targets, self._copies)
            yield
        finally:
            pytorch.copy_all(targets, present)
