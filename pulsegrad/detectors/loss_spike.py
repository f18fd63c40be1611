"""A loss that leaps. Adversarial and reinforcement losses wander, and get more room."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pulsegrad._util.spikes import SETTLED, FirstLosses
from pulsegrad._util.text import number
from pulsegrad.detectors.base import ConfiguredDetector, ended, setting
from pulsegrad.detectors.context import NOISE, SOLVED, Targets, is_fixed
from pulsegrad.detectors.incidents import SpikeCauses, incidents_in
from pulsegrad.detectors.series import LatestEvent, events, pairs
from pulsegrad.records import Finding, Kind
from pulsegrad.store.incidents import Incident
from pulsegrad.window import Window

_CALM_STEPS = 20
"""This many steps without a spike end the finding."""
_MEAN_MEMORY = 0.1
"""The weight of a new step in the mean, which must follow a falling loss closely."""
_VARIANCE_MEMORY = 0.02
"""Its weight in the variance, which needs more steps to be steady."""
_MOST_OF_CHANGE = 2
"""A loss under its mean counts as noise up to this many times its last change. The rest is progress."""
_LEAP_DECAY = 0.9998
"""The largest ordinary leap halves in about 3,500 steps, so that it is remembered over epochs."""
_MOST_RANKS = 8
"""A larger job is judged as one of this size, or its mean would hide any rank's batch."""
_ABOVE_LEAPS = 3
"""Losses have a long tail, so a spike must also be this many times that leap."""
_TAIL_STEPS = 200
"""A loss that swings by its own size needs about this many steps to show its tail."""
_WILDNESS_POWER = 3
"""Makes that allowance fade quickly for losses that swing less."""
_SHARE_THAT_MATTERS = 0.5
"""A spike adds at least this share of the loss, and undoes this share of the progress."""
_SURE_CLASSIFIER = 0.15
"""A classifier with under this share of its loss left is lifted far by a single mistake."""
_UNSUPERVISED_ROOM = 2
"""Adversarial and reinforcement losses wander."""
_LOG_DENSITY_ROOM = 20
"""A loss well below zero is a log-density, to which one odd example can add any amount."""
_ROUNDING = 1e-12
"""A smaller rise of a constant loss is rounding."""


@dataclass
class LossSpike(ConfiguredDetector):
    """Reports a loss that leaps far above its own recent level and noise."""

    sigma: float = setting(8.0)
    fewest_steps = 21
    needs = ("loss",)
    kinds = (
        Kind(
            "loss_spike",
            "The loss leapt far above its recent level.",
            title="The loss spiked",
            signal="`sigma` deviations above its moving mean, 3 times any recent leap (more while "
            "a very noisy loss is new), and by at least half of its level and of all its progress. "
            "Twice that for losses that are not supervised, and 20 times for those that are below "
            "zero. In the first 20 steps, only if some rows of the batch are to blame.",
            look_alikes="Tiny and short batches, a loss near zero, drops at epoch boundaries, and "
            "the update of a target network.",
            remedy="Look at this step's batch. If spikes recur, lower the learning rate, and clip "
            "the gradients if you do not already.",
            symptoms=("loss spikes jumps suddenly", "bad corrupt batch", "unstable loss"),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._objective = LatestEvent("objective")
        self._optimizer = LatestEvent("optimizer_started")
        self._targets = Targets()
        self._last_spike: int | None = None
        self._causes = SpikeCauses()
        self._restart()

    def _restart(self) -> None:
        self._first = FirstLosses()
        self._forget()

    def _forget(self) -> None:
        self._seen = 0
        self._mean = self._variance = self._largest_leap = self._previous = 0.0
        self._highest_mean = -math.inf

    def observe(self, window: Window) -> Iterator[Finding]:
        return self._causes.explain(window, [*self._own(window), *self._on_other_ranks(window)])

    def _incidents(self, window: Window) -> Iterator[Incident]:
        return (item for item in incidents_in(window) if item.kind == self.name)

    def _on_other_ranks(self, window: Window) -> Iterator[Finding]:
        """This rank's loss shows nothing of another's bad batch, but it shows what is usual."""
        for item in self._incidents(window):
            if not item.rank or item.loss is None or item.usual is None:
                continue
            if self._spikes_the_job(item, item.loss, item.loss - item.usual):
                if self._last_spike is None:
                    yield self._finding(item.step, item.loss, item.usual)
                self._last_spike = max(item.step, self._last_spike or 0)
            elif self._last_spike is None:
                self._largest_leap = max(self._largest_leap, item.loss - item.usual)

    def _spikes_the_job(self, item: Incident, loss: float, excess: float) -> bool:
        """Whether one rank's leap would show in the mean loss of all."""
        has_rows = item.severe and item.blame == "rows"
        if item.where == "elsewhere" or not is_fixed(self._objective):
            return False
        if item.skipped or not self._seen:  # The first stage of a pipeline has no loss.
            return item.skipped or has_rows
        can_tell = self._seen >= SETTLED or has_rows
        return can_tell and self._spikes(item.step, loss, excess, min(item.world_size, _MOST_RANKS))

    def _own(self, window: Window) -> Iterator[Finding]:
        for follower in (self._objective, self._optimizer, self._targets):
            follower.feed(window)
        short = {event.step: float(event.data["share"]) for event in events(window, "short_batch")}
        # Early losses leap for many harmless reasons, so an early spike needs a row to blame.
        blamed = {
            item.step
            for item in self._incidents(window)
            if item.severe and item.blame == "rows" and not item.rank
            if len(item.positions) < item.batch_size
        }
        for step, loss in pairs(window.series("loss")):
            if self._optimizer.advance(step) and not self._optimizer.get("replaces"):
                self._restart()
            if not math.isfinite(loss):
                continue
            excess = (loss - self._mean) * short.get(step, 1.0)
            is_new_high = excess > _ABOVE_LEAPS * self._largest_leap
            can_tell = self._seen >= SETTLED or (step in blamed and self._is_fixed_at(step))
            if is_new_high and can_tell and self._spikes(step, loss, excess):
                if self._last_spike is None:
                    yield self._finding(step, loss, self._mean)
                self._last_spike = step
                continue
            if self._last_spike is not None and self._is_over(step - self._last_spike, excess):
                yield ended(self.name, self._last_spike)
                self._last_spike = None
            self._learn(loss, excess)
            if self._seen <= SETTLED and (ordinary := self._first.add(loss)):
                self._forget()
                for value in ordinary:
                    self._learn(value, value - self._mean)

    def _is_fixed_at(self, step: int) -> bool:
        self._objective.advance(step)
        return is_fixed(self._objective)

    def _is_over(self, calm_steps: int, excess: float) -> bool:
        return calm_steps >= _CALM_STEPS and excess < NOISE * math.sqrt(self._variance)

    def _learn(self, loss: float, excess: float) -> None:
        least = -_MOST_OF_CHANGE * abs(loss - self._previous)
        noise = excess if excess > least else least
        self._previous = loss
        # This runs for every step, and calls of ``max`` would double its time.
        self._seen = seen = self._seen + 1
        self._mean += (_MEAN_MEMORY if seen * _MEAN_MEMORY > 1 else 1 / seen) * excess
        if seen > 1:
            weight = _VARIANCE_MEMORY if (seen - 1) * _VARIANCE_MEMORY > 1 else 1 / (seen - 1)
            self._variance += weight * (noise * noise - self._variance)
            faded = _LEAP_DECAY * self._largest_leap
            self._largest_leap = excess if excess > faded else faded
        if self._mean > self._highest_mean:
            self._highest_mean = self._mean

    def _spikes(self, step: int, loss: float, excess: float, ranks: int = 1) -> bool:
        """``ranks`` is how many share the step, if the others' losses are taken to be usual."""
        if not (self._variance or self._mean) or self._targets.explain(step, loss):
            return False
        deviation = math.sqrt(self._variance)
        if not self._is_fixed_at(step):
            excess /= _LOG_DENSITY_ROOM if self._mean < -deviation else _UNSUPERVISED_ROOM
        wildness = (deviation / max(abs(self._mean), deviation)) ** _WILDNESS_POWER
        unseen_tail = 1 + _TAIL_STEPS * wildness / self._seen
        return excess > max(
            self.sigma * deviation * math.sqrt(ranks),
            _ABOVE_LEAPS * self._largest_leap * unseen_tail,
            _SHARE_THAT_MATTERS * abs(self._mean) * ranks,
            self._progress_to_undo(step) * ranks,
            _ROUNDING,
        )

    def _progress_to_undo(self, step: int) -> float:
        """How much of the loss's fall so far a spike must take back."""
        outputs = self._targets.at(step)
        chance = outputs.chance or 0.0
        was_resumed_solved = 0 <= self._highest_mean < SOLVED * chance
        start = chance if was_resumed_solved else self._highest_mean
        is_sure = outputs.classifies and self._mean < _SURE_CLASSIFIER * start
        return (start - self._mean) * (1.0 if is_sure else _SHARE_THAT_MATTERS)

    def _finding(self, step: int, loss: float, usual: float) -> Finding:
        return Finding(
            self.name,
            "warning",
            step,
            f"The loss leapt from about {number(usual)} to {number(loss)} at step {step:,}.",
            evidence={"loss": loss, "usual": usual, "deviation": math.sqrt(self._variance)},
            stat="loss",
        )
