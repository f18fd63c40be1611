"""Adam's second moments, once a huge gradient has filled them. Their weights then hardly move."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.window import Bools, Floats

_KIND = "second_moment_swamped"
_FAR_ABOVE = 1e6
"""A moment this many times the largest ordinary square makes updates over 1,000 times smaller."""
_LEAST_ORDINARY = 1.0
"""A trained model's gradients may be tiny at every sample, and still be this large on a hard batch."""
_COMMON = 0.05
"""A module is named once this share of its elements is swamped."""


def _largest(values: Floats) -> float:
    return float(values.max(initial=0.0, where=np.isfinite(values)))


class SwampedMoments:
    """Judges one run's samples in order, on the worker."""

    def __init__(self) -> None:
        self._ordinary = _LEAST_ORDINARY
        """The largest squared gradient that two samples in a row have reached."""
        self._previous: float | None = None
        """The largest of the latest sample."""
        self._named: set[str] = set()

    @property
    def has_named(self) -> bool:
        """Whether some module is thought to be swamped."""
        return bool(self._named)

    def find(self, grads: Floats, moments: Floats, is_fresh: bool) -> Bools:
        """Which of a sample's elements are swamped. ``is_fresh`` at an optimizer's first update."""
        square = _largest(grads**2)
        if self._previous is not None:
            self._ordinary = max(self._ordinary, min(square, self._previous))
        elif not is_fresh:  # A checkpoint may be from a time when gradients were rightly larger.
            self._ordinary = max(self._ordinary, _largest(moments))
        self._previous = square
        return (moments > _FAR_ABOVE * max(self._ordinary, square)) | np.isposinf(moments)

    def report(self, numbers: StepValues, shares: Mapping[str, float], largest: float) -> None:
        """``shares`` of each module's elements are swamped, and ``largest`` is the worst moment."""
        swamped = [name for name, share in shares.items() if share >= _COMMON]
        if freed := sorted(self._named.intersection(shares).difference(swamped)):
            numbers.event(_KIND, freed, {"resolved": True})
        self._named = self._named.difference(freed).union(swamped)
        if swamped:
            swamped.sort(key=shares.__getitem__, reverse=True)
            numbers.event(_KIND, swamped, {"share": shares[swamped[0]], "moment": largest})
