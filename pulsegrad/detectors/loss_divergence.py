"""A loss that goes up and stays up. Adversarial and reinforcement losses get more room."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from pulsegrad._util.text import number
from pulsegrad.detectors.base import ConfiguredDetector, ended, setting
from pulsegrad.detectors.context import NOISE, SOLVED, Targets, is_fixed
from pulsegrad.detectors.series import Blocks, LatestEvent
from pulsegrad.records import Finding, Kind
from pulsegrad.window import Window

_BLOCK = 10
"""Steps whose median is judged together, so that a spike does not count."""
_FIRST_LOSSES = 3
"""The largest of these first losses gives the size of one that hovers around zero."""
_QUICK_BLOCKS = 3
"""A loss that is far above its start must stay there for this many blocks."""
_SLOW_BLOCKS = 6
"""One that is only back at its start, or a little above it, must stay for this many."""
_NOISE_MEMORY = 0.3
"""The weight of a new block in the estimate of the noise."""
_NOISE_NEAR_BEST = 1.5
"""Only blocks within this many deviations of the best count for it, so that a rise does not."""
_MOST_FIRST_NOISE = 2
"""The first block's noise is capped at this many first losses, in case it is diverging already."""
_OFF_COURSE = 0.1
"""A divergence is dated from when the loss was this share above its best."""
_SUNK = 3
"""Or from when it sank to this many times its first size, below zero."""
_REAL_FALL = 2
"""The loss has made progress once its best is this many deviations under its start."""
_MUCH_PROGRESS = 0.5
"""Progress to under this share of the first loss is worth a warning when it is lost."""
_BACK_AT_START = 0.95
"""It is lost when the loss is back above this share of the first."""
_ABOVE_START = 1.3
"""Without such progress, the loss must be this many times the first,"""
_ABOVE_START_NOISE = 5
"""and this many deviations more."""
_RECOVERED = 0.8
"""A loss under this share of the first ends the finding."""
_SMOOTH = 10
"""A loss that is this many times its noise falls smoothly, like a supervised one."""
_SMOOTH_RISE = 10
"""Such a loss has diverged at this many times its start."""
_WANDERING_RISE = 1000
"""Any other loss that is not supervised may wander up to this many times its first size."""
_LEAST_SIZE_UP, _LEAST_SIZE_DOWN = 0.1, 1.0
"""That size is taken to be at least this, since a centred loss begins near zero."""
_BEST_WORTH_TELLING = 0.9
"""The message gives the best loss if it was under this share of the first."""


def _jitter(values: list[float]) -> float:
    """The noise of a loss, from the differences between steps, so that a trend does not count."""
    return math.sqrt(fmean([(a - b) * (a - b) for a, b in pairwise(values)]) / 2)


@dataclass
class LossDivergence(ConfiguredDetector):
    """Reports a loss that goes up and stays up, compared with its start and its best."""

    factor: float = setting(2.0, above=1)
    fewest_steps = 30
    needs = ("loss",)
    kinds = (
        Kind(
            "loss_divergence",
            "The loss has gone up and stays up.",
            title="The loss is diverging",
            signal="A supervised loss is `factor` times its first value for 30 steps, or has given "
            "up all of its progress for 60. Any other loss must be 1,000 times its early size, of "
            "either sign, or 10 times if it had been falling smoothly.",
            look_alikes="GAN, policy-gradient and Q-learning losses rise in healthy runs, and a "
            "resumed loss under 2% of chance may wander.",
            remedy="Restart from a checkpoint before this step with a lower learning rate, and "
            "check the loss's sign.",
            symptoms=(
                "loss diverges increases goes up",
                "loss keeps rising",
                "training blew up collapsed",
            ),
            explains=(
                *("loss_spike", "loss_plateau", "overfitting"),
                *("grad_explosion", "activation_growth", "second_moment_swamped"),
            ),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objective = LatestEvent("objective")
        self._optimizer = LatestEvent("optimizer_started")
        self._blocks, self._targets = Blocks(_BLOCK), Targets()
        self._first: float | None = None
        self._first_size, self._best, self._noise = 0.0, math.inf, 0.0
        self._high_blocks = 0
        self._left: int | None = None
        """The step at which the loss left its course."""
        self._open = False

    def observe(self, window: Window) -> Iterator[Finding]:
        for follower in (self._objective, self._optimizer, self._targets):
            follower.feed(window)
        for steps, values in self._blocks.feed(window.series("loss")):
            self._objective.advance(steps[-1])
            renewed = self._optimizer.advance(steps[-1]) and not self._optimizer.get("replaces")
            if renewed or self._first is None:
                self._first = self._begin(values, self._targets.at(steps[-1]).chance)
            first, level = self._first, median(values)
            self._note_departure(steps, values, level)
            if patience := self._patience(steps[-1], level, first):
                self._high_blocks += 1
                if self._high_blocks >= patience:
                    self._open = True
                    yield self._finding(steps, level, first)
                continue
            self._high_blocks = 0
            self._best = min(self._best, fmean(values))
            if level <= self._best + _NOISE_NEAR_BEST * self._noise:
                self._noise += _NOISE_MEMORY * (_jitter(values) - self._noise)
            if self._open and level < _RECOVERED * first:
                self._open = False
                yield ended(self.name, steps[0])

    def _begin(self, values: list[float], chance: float | None) -> float:
        """Start afresh, and return the loss's level at the start.

        The first batch may be an easy one, and the later ones of the block may be spoilt already.
        So it is the larger of the first loss and the block's mean, with the mean capped at chance.
        """
        mean = fmean(values)
        first = max(values[0], mean if chance is None else min(mean, chance))
        self._best = min(mean, first)
        self._first_size = max(map(abs, values[:_FIRST_LOSSES]))
        self._noise = min(_jitter(values), _MOST_FIRST_NOISE * abs(first))
        self._left = None
        return first

    def _note_departure(self, steps: list[int], values: list[float], level: float) -> None:
        """Keep the step at which the loss left its course, in case that becomes a divergence."""
        bar = self._best + max(NOISE * self._noise, _OFF_COURSE * abs(self._best))
        if level < -_SUNK * self._first_size:
            self._left = self._left or steps[0]
        elif level <= bar:
            self._left = None
        if self._left is None and values[-1] > bar:
            self._left = next(s for s, value in zip(steps, values, strict=True) if value > bar)

    def _patience(self, step: int, level: float, first: float) -> int:
        """For how many blocks such a level must last to be a divergence. 0 if it is none."""
        has_fallen = first - self._best > _REAL_FALL * self._noise
        if not is_fixed(self._objective) or first <= 0:
            return _QUICK_BLOCKS if self._has_wandered_off(level, first, has_fallen) else 0
        is_solved = level < SOLVED * (self._targets.at(step).chance or 0.0)
        if is_solved or self._targets.may_have_moved(step, level):
            return 0
        if level > self.factor * first + NOISE * self._noise:
            return _QUICK_BLOCKS
        had_learnt = has_fallen and self._best < _MUCH_PROGRESS * first
        is_undone = had_learnt and level > _BACK_AT_START * first
        is_above = level > _ABOVE_START * first + _ABOVE_START_NOISE * self._noise
        return _SLOW_BLOCKS if is_undone or is_above else 0

    def _has_wandered_off(self, level: float, first: float, has_fallen: bool) -> bool:
        """Whether a loss that may rise or fall in a healthy run has gone too far even so."""
        has_rivals = self._objective.get("rivals")
        if not has_rivals and level < -_WANDERING_RISE * max(self._first_size, _LEAST_SIZE_DOWN):
            return True
        if not has_rivals and has_fallen and self._best > _SMOOTH * self._noise:
            return level > _SMOOTH_RISE * first
        return level > _WANDERING_RISE * max(self._first_size, _LEAST_SIZE_UP)

    def _finding(self, steps: list[int], level: float, first: float) -> Finding:
        is_sinking = level < min(first, 0)
        if is_sinking:
            story = f"The loss falls without bound, from {number(first)} to {number(level)}."
        else:
            had_fallen = self._best < _BEST_WORTH_TELLING * first
            best = f" and {number(self._best)} at best" if had_fallen else ""
            story = f"The loss has risen to {number(level)}; it was {number(first)} at first{best}."
        return Finding(
            self.name,
            "critical",
            self._left or steps[0] - len(steps) * (self._high_blocks - 1),
            story,
            last_step=steps[-1],
            advice="Check the loss's sign." if is_sinking else "",
            evidence={"loss": level, "first": first},
            stat="loss",
        )
