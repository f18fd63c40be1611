"""Gradients that leap, or climb without end.

A "level" here is the logarithm of the gradient norm, so a factor on the norm is a sum of levels.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pulsegrad._util.text import number
from pulsegrad.detectors.base import ConfiguredDetector, ended, setting
from pulsegrad.detectors.context import NEAR_FIRST_LOSS, Course, is_fixed
from pulsegrad.detectors.incidents import SpikeCauses
from pulsegrad.detectors.modules import label, last_to_run
from pulsegrad.detectors.series import LatestEvent, events, pairs
from pulsegrad.records import Finding, Kind, ModelInfo, Severity
from pulsegrad.window import Table, Window

# The history that a leap is measured against.
_MEMORY = 0.02
"""The weight of a new step in the running mean and variance, which so span about 50 steps."""
_PEAK_DECAY = 0.0005
"""The recent peak halves in about 1,400 steps, so that a rare hard batch is not new each epoch."""
_EARLY_STEPS = 50
"""The peak of these first steps is the size of gradients before much has been learnt."""
_SETTLED_STEPS = 20
"""With fewer steps than this, the deviation is too rough to rely on."""

# Before the history has settled, ``factor`` is multiplied by these.
_FIRST_STEPS = 5
"""Until then, the peak rests on a handful of batches."""
_YOUNG_ROOM = (7, 2)
"""In the first steps, and after them: a few batches show little of the norm's range."""
_TRAINED_ROOM = (7000, 20)
"""The same after a tiny first loss, which may be an easy batch of a model that is trained already."""
_TINY_FIRST_LOSS = 0.1
"""An untrained classifier, even of two classes, starts well above this."""

# How far above the recent peak a norm must be.
_ABOVE_PEAK = 3
"""Norms have a long tail, so many deviations above the mean are not enough."""
_HARD_BATCH_ABOVE_PEAK = 10
"""A batch with a high but ordinary loss rightly has a large gradient."""
_HARD_BATCH_LOSS = 2
"""A batch is hard when its loss is this many times the recent mean, or each of the last few."""
_FAR_ABOVE_PEAK = 2
"""At this many times ``factor`` above the peak, even the noisiest history is no excuse."""
_UNSUPERVISED_ROOM = 3
"""Adversarial and reinforcement losses have wilder gradients."""
_LOG_DENSITY_ROOM = 7
"""On top of that: under a log-density, one example near a narrow peak can pull without bound."""

# A leap in one module, which the total hides in part.
_ALONE_TOTAL = 2
"""The total need only be this far above its peak, and reach ``factor`` divided by this."""
_ALONE_MODULE = 3
"""The module itself must leap by this many times ``factor``, since single modules swing more."""
_ALONE_SHARE = 0.5
"""And it must have this share of the largest module's norm: faint modules swing widely."""

# A slow climb, which the running mean follows.
_CLIMB_FROM_LOWEST = 1000
"""Healthy norms drift too, but not by this factor."""
_LOG_CLIMB_FROM_EARLY = math.log(300)
"""This is needed too, since the lowest level is near zero once the data has been learnt by heart."""
_ORDINARY = 2
"""A climb is dated from the last step within this factor of the early peak."""
_CLIMB_STEPS = 5
"""A rise that took more steps than this is a climb, and not a leap."""

# Severity, and the life of a finding.
_CRITICAL = 1e6
"""A norm this many times the early peak is damage. The usual norm is no guide: it can fall to zero."""
_ABSORBED_ABOVE_PEAK = 20
"""Healthy runs have rare leaps of up to this size, and clipping is there to absorb them. A larger
one points to a bad batch or layer, clipped or not."""
_ABSORBED_LEAPS = 4
"""More leaps than this, with no calm between them, are no longer rare outliers."""
_WORSE = 2
"""A leap this many times the worst so far is reported again."""
_CALM_STEPS = 50
"""This many steps without a leap end the finding."""

_ALREADY_CLIPS = (
    "Look at this step's batch and at the module named. Clipping is already on, so if this recurs, "
    "lower the learning rate."
)
_ABSORBED = (
    "This is what clipping is for. If the loss rises after it, look at this step's batch and at the "
    "module named."
)
_DAMPED = "Small batches have such outliers. If they recur or the loss rises, clip the gradients."


def _row(table: Table, step: int) -> dict[str, float]:
    """The modules' norms in the latest row at or before a step."""
    row = int(table.steps.searchsorted(step, "right")) - 1
    if row < 0:
        return {}
    cells = zip(table.modules, table.values[row].tolist(), strict=True)
    return {name: value for name, value in cells if value > 0}


def _blame(
    now: dict[str, float], before: dict[str, float], ratio: float, model: ModelInfo
) -> list[str]:
    """The modules that leapt, the likeliest origin first."""
    names = [name for name in now if now[name] > math.sqrt(ratio) * before.get(name, 0.0)]
    if not names:
        return [max(now, key=now.__getitem__)] if now else []
    # Backward carries a leap to every earlier layer. If later ones were spared, it began between.
    upstream = 1 < len(names) < len(now) and names == list(now)[: len(names)]
    origin = last_to_run(names, model) if upstream else max(names, key=now.__getitem__)
    return [origin, *(name for name in names if name != origin)]


@dataclass
class _History:
    """The levels of the steps that did not leap."""

    steps: int = 0
    mean: float = 0.0
    variance: float = 0.0
    peak: float = -math.inf
    early_peak: float = -math.inf
    lowest_mean: float = math.inf

    def learn(self, level: float) -> None:
        self.steps += 1
        weight = _MEMORY if self.steps * _MEMORY > 1 else 1 / self.steps
        gap = level - self.mean
        self.mean += weight * gap
        self.variance = (1 - weight) * (self.variance + weight * gap * gap)
        self.peak -= _PEAK_DECAY
        if level > self.peak:
            self.peak = level
        if self.steps <= _EARLY_STEPS:
            self.early_peak = self.peak
        elif self.mean < self.lowest_mean:
            self.lowest_mean = self.mean

    def is_above_peak(self, level: float, factor: float) -> bool:
        return level > self.peak + math.log(factor)


@dataclass
class _Episode:
    """Leaps that follow each other with no calm between them."""

    last_step: int
    leaps: int = 0
    warned: bool = False


@dataclass
class GradExplosion(ConfiguredDetector):
    """Reports a gradient norm that is far above the run's own history.

    Leaps are kept out of that history, so one explosion does not hide the next.
    """

    factor: float = setting(15.0, above=1)
    sigma: float = setting(6.0)
    needs = ("grad_norm",)
    kinds = (
        Kind(
            "grad_explosion",
            "The gradient norm, taken before clipping, is far above its own history.",
            title="Gradients exploded",
            signal="One step at `factor` times the usual norm, `sigma` deviations above it in log "
            "terms and 3 times the recent peak; or twice that peak and half of `factor`, with one "
            "module at 3 times `factor` while the others are calm; or a climb to 1,000 times its "
            "lowest level. Losses that are not supervised get 3 times the room, and 20 if they are "
            "below zero.",
            look_alikes="Tiny batches widen the deviation. Short batches and newly thawed layers "
            "are allowed for, and a hard batch, whose loss is no worse than the first, must reach 10 "
            "times the peak. A rare leap to under 20 times the peak is `info` if clipping cut it to an "
            "ordinary size, or if its loss is no worse than the first and the optimizer is Adam.",
            remedy="Look at this step's batch and at the module named. If it recurs, lower the "
            "learning rate or clip the gradients.",
            symptoms=("gradients explode blow up", "huge grad norm spike", "unstable training"),
            explains=(
                *("loss_spike", "loss_divergence", "stale_second_moment", "clipping", "dead_units"),
                *("weight_drift", "activation_growth", "update_ratio", "saturation", "dead_module"),
                "second_moment_swamped",
            ),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._optimizer = LatestEvent("optimizer_started")
        self._objective = LatestEvent("objective")
        self._course = Course()
        self._history = _History()
        self._episode: _Episode | None = None
        self._causes = SpikeCauses()
        self._worst = 0.0
        self._calm_step = -1
        """The latest step that did not leap."""
        self._ordinary_step = -1
        """The latest step whose norm was of the early size."""
        self._earlier_calm = Table(), 0
        """The table and step of the latest calm in an earlier window."""

    def observe(self, window: Window) -> Iterator[Finding]:
        return self._causes.explain(window, self._leaps_in(window))

    def _leaps_in(self, window: Window) -> Iterator[Finding]:
        for follower in (self._optimizer, self._objective, self._course):
            follower.feed(window)
        table = window.table("grad_norm")
        short = {e.step: math.log(float(e.data["share"])) for e in events(window, "short_batch")}
        clips = dict(pairs(window.series("clip_coef")))
        for step, norm in pairs(window.series("grad_norm")):
            if self._optimizer.advance(step) and not self._optimizer.get("replaces"):
                self._history = _History()
            if not 0 < norm < math.inf:
                continue
            level = math.log(norm) + short.get(step, 0.0)
            if self._explodes(step, level, table):
                if not self._has_thawed(step, table):
                    yield from self._report(step, norm, clips.get(step), table, window.model)
                    continue
                self._history = _History()
            if step not in short:
                self._learn(step, level)
            if self._episode and step - self._episode.last_step >= _CALM_STEPS:
                yield ended(self.name, self._episode.last_step)
                self._episode = None
        if len(table) and table.steps[0] <= self._calm_step:
            self._earlier_calm = table, self._calm_step

    def _learn(self, step: int, level: float) -> None:
        self._history.learn(level)
        self._calm_step = step
        is_early = self._history.steps <= _EARLY_STEPS
        if is_early or level < self._history.early_peak + math.log(_ORDINARY):
            self._ordinary_step = step

    def _explodes(self, step: int, level: float, table: Table) -> bool:
        history = self._history
        is_at_a_high = level > history.peak or level > history.early_peak + _LOG_CLIMB_FROM_EARLY
        if not (history.steps and is_at_a_high):  # Each kind of leap passes one of those two.
            return False
        if not (self._leaps(step, level) or self._one_module_leaps(step, level, table)):
            return False
        if self._episode is None and self._course.at(step).negative:
            return self._leaps(step, level - math.log(_LOG_DENSITY_ROOM))
        return True

    def _leaps(self, step: int, level: float) -> bool:
        history = self._history
        self._objective.advance(step)
        if not is_fixed(self._objective):
            level -= math.log(_UNSUPERVISED_ROOM)
        margin = max(math.log(self.factor), self.sigma * math.sqrt(history.variance))
        is_outlier = level > history.mean + margin
        if history.steps < _SETTLED_STEPS:
            at_first, later = (
                _TRAINED_ROOM if self._course.first < _TINY_FIRST_LOSS else _YOUNG_ROOM
            )
            room = at_first if history.steps < _FIRST_STEPS else later
            return is_outlier and history.is_above_peak(level, self.factor * room)
        if is_outlier and history.is_above_peak(level, _ABOVE_PEAK):
            return history.is_above_peak(level, _HARD_BATCH_ABOVE_PEAK) or not self._is_hard(step)
        if history.is_above_peak(level, self.factor * _FAR_ABOVE_PEAK):
            return True
        above_lowest = level > history.lowest_mean + math.log(_CLIMB_FROM_LOWEST)
        return above_lowest and level > history.early_peak + _LOG_CLIMB_FROM_EARLY

    def _is_hard(self, step: int) -> bool:
        """Whether the batch's loss is up too, though to no more than it was before any learning."""
        progress = self._course.at(step)
        level = min(progress.loss_left, progress.just_before)
        return _HARD_BATCH_LOSS * level < progress.latest <= NEAR_FIRST_LOSS

    def _rows(self, step: int, table: Table) -> tuple[dict[str, float], dict[str, float]]:
        """The modules' norms now, and at the last calm step."""
        return _row(table, step), _row(table, self._calm_step) or _row(*self._earlier_calm)

    def _one_module_leaps(self, step: int, level: float, table: Table) -> bool:
        """A module with a small share of the norm can explode while the total only doubles."""
        history = self._history
        if history.steps < _SETTLED_STEPS or not history.is_above_peak(level, _ALONE_TOTAL):
            return False
        if level <= history.mean + math.log(self.factor / _ALONE_TOTAL) or self._is_hard(step):
            return False
        now, before = self._rows(step, table)
        large = _ALONE_SHARE * max(now.values(), default=0.0)
        leaps = {name: now[name] / before[name] for name in now.keys() & before.keys()}
        worst = max((leap for name, leap in leaps.items() if now[name] > large), default=0.0)
        shared_by_all = max(1.0, min(leaps.values(), default=1.0))
        return worst > _ALONE_MODULE * self.factor * shared_by_all

    def _has_thawed(self, step: int, table: Table) -> bool:
        """Whether the leap is all in layers that had no gradient until now."""
        now, before = self._rows(step, table)
        if not before or now.keys() <= before.keys():
            return False
        older = math.hypot(*(norm for name, norm in now.items() if name in before))
        return older < _ABOVE_PEAK * math.exp(self._history.peak)

    def _report(
        self, step: int, norm: float, clip: float | None, table: Table, model: ModelInfo
    ) -> Iterator[Finding]:
        """Report a leap, unless it adds nothing to those just before it."""
        episode = self._episode = self._episode or _Episode(step)
        episode.last_step = step
        episode.leaps += 1
        peak = math.exp(self._history.peak)
        clipped = norm if clip is None else norm * clip
        is_rare = episode.leaps <= _ABSORBED_LEAPS and norm < _ABSORBED_ABOVE_PEAK * peak
        if is_rare and clipped < min(norm, _ABOVE_PEAK * peak):
            # Any harm would show in the loss, which has its own detectors.
            found = self._finding(step, norm, table, model)
            message = f"{found.message} Clipping cut it to {number(clipped)}."
            title = "Clipping absorbed a large gradient"
            yield replace(
                found, severity=Severity.INFO, title=title, message=message, advice=_ABSORBED
            )
        elif is_rare and not episode.warned and self._is_damped(step, model):
            found = self._finding(step, norm, table, model)
            message = f"{found.message} Its loss was ordinary, and Adam limits the size of a step."
            title = "One batch had a large gradient"
            yield replace(
                found, severity=Severity.INFO, title=title, message=message, advice=_DAMPED
            )
        elif not episode.warned or norm > _WORSE * self._worst or step % _CALM_STEPS == 0:
            episode.warned = True
            self._worst = max(self._worst, norm)
            found = self._finding(step, norm, table, model)
            yield replace(found, advice=_ALREADY_CLIPS) if clipped < norm else found

    def _is_damped(self, step: int, model: ModelInfo) -> bool:
        """Whether a leap is from a batch with an ordinary loss, in a run whose steps are normalised."""
        is_adam = bool(model.optimizers) and all("Adam" in name for name in model.optimizers)
        return is_adam and self._course.at(step).latest <= NEAR_FIRST_LOSS

    def _finding(self, step: int, norm: float, table: Table, model: ModelInfo) -> Finding:
        history = self._history
        now, before = self._rows(step, table)
        usual = math.exp(min(history.mean, history.early_peak))
        names = _blame(now, before, norm / math.exp(history.mean), model)
        is_near_peak = norm < _ORDINARY * math.exp(history.peak)
        has_climbed = is_near_peak and self._calm_step > self._ordinary_step + _CLIMB_STEPS
        place = f", led by {label(names[0], model)}" if names else ""
        if len(names) == len(now) > 1:
            place = f", in all modules and most in {label(names[0], model)}"
        return Finding(
            self.name,
            "critical" if norm > _CRITICAL * math.exp(history.early_peak) else "warning",
            self._ordinary_step + 1 if has_climbed else step,
            f"The gradient norm was {number(norm)} at step {step:,}, {number(norm / usual)} times "
            f"its usual {number(usual)}{place}.",
            last_step=step,
            module=names[0] if names else None,
            modules=names,
            evidence={"grad_norm": norm, "usual": usual},
            stat="grad_norm",
        )
