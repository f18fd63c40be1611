"""The steps that take the full path, however routine they are, for the checks of the data."""

from __future__ import annotations

import math

from pulsegrad.capture.measure.repetition import order

_ALL_UP_TO = 50
_SOME_UP_TO = order.EVERY * order.MOST_LOOKS
"""Up to this count, the steps at which the order of the data is looked at."""
_TINY = 0.01
"""In seconds."""


def is_tiny(step_seconds: float) -> bool:
    """Whether a step is so quick that the fast path must leave out all that it can."""
    return step_seconds < _TINY


def next_full_step(count: int, step_seconds: float) -> float:
    """The count of the next one, after so many steps."""
    if count < _ALL_UP_TO:
        return count + 1
    if count >= _SOME_UP_TO and is_tiny(step_seconds):
        return math.inf
    return (count // order.EVERY + 1) * order.EVERY
