"""Tells whether a trouble that has ended left the loss worse than it found it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import pairwise
from operator import itemgetter
from statistics import median

from pulsegrad._util.text import number
from pulsegrad.detectors.context import is_fixed
from pulsegrad.detectors.series import Blocks, LatestEvent
from pulsegrad.records import Finding, Severity
from pulsegrad.window import Window

_BLOCK = 10
"""Steps whose median is one level."""
_MOST_LEVELS = 4000
"""Beyond these, the older half is thinned."""
_LEVELS_BEFORE = 5
_NOISES = 4.0
_SHARE_OF_LEVEL = 0.25
_SHARE_OF_PROGRESS = 0.1
"""Harm exceeds all three: the usual change between levels, the level, and the progress so far."""

_step = itemgetter(0)


class LossLevels:
    """A coarse copy of the loss curve, from which ``harm`` compares before and after."""

    def __init__(self) -> None:
        self._blocks = Blocks(_BLOCK)
        self._objective = LatestEvent("objective")
        self._levels: list[tuple[int, float]] = []
        """The last step and the median of each block."""

    def see(self, window: Window) -> None:
        """Take the next window."""
        self._objective.feed(window)
        for steps, values in self._blocks.feed(window.series("loss")):
            self._objective.advance(steps[-1])
            self._levels.append((steps[-1], median(values)))
        if len(self._levels) > _MOST_LEVELS:
            self._levels[: _MOST_LEVELS // 2] = self._levels[: _MOST_LEVELS // 2 : 2]

    def harm(self, findings: Iterable[Finding]) -> str | None:
        """A sentence, if the loss has not been back at its level since one of these ended."""
        if not is_fixed(self._objective):  # Adversarial and reinforcement losses wander.
            return None
        levels = self._levels
        for finding in findings:
            if not finding.resolved or finding.severity is Severity.INFO:
                continue
            began = bisect_left(levels, finding.step, key=_step)
            ended = bisect_right(levels, finding.last_step + _BLOCK, key=_step)
            if not began or ended == len(levels):
                continue
            recent = [level for _, level in levels[max(0, began - _LEVELS_BEFORE) : began]]
            usual = median(recent)
            noise = median([abs(a - b) for a, b in pairwise(recent)] or [0.0])
            progress = levels[0][1] - usual
            room = max(_NOISES * noise, _SHARE_OF_LEVEL * abs(usual), _SHARE_OF_PROGRESS * progress)
            if all(level > usual + room for _, level in levels[ended:]):
                return (
                    f"the loss has not come back: it is {number(levels[-1][1])}, "
                    f"and was {number(usual)} before step {finding.step:,}"
                )
        return None
