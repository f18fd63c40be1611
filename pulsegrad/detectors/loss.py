"""The course of the loss. Adversarial and reinforcement losses wander, and get more room."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from pulsegrad.detectors.tools import Blocks, Changes, ended, events, is_fixed, pairs
from pulsegrad.parts import Detector
from pulsegrad.records import Finding, Kind
from pulsegrad.text import count, number
from pulsegrad.window import Window

_VALIDATION = ("val_loss", "eval_loss", "valid_loss", "validation_loss", "val/loss", "eval/loss")


def _deviation(values: list[float]) -> float:
    mean = fmean(values)
    return math.sqrt(fmean([(value - mean) * (value - mean) for value in values]))


@dataclass
class LossSpike(Detector):
    """A leap above the loss's own recent level and noise."""

    sigma: float = 8.0
    needs = ("loss",)
    kinds = (
        Kind(
            "loss_spike",
            "The loss leapt far above its recent level.",
            signal="`sigma` deviations above its moving mean, 3 times any recent leap, and by at "
            "least "
            "half of its level and of all its progress. Twice that for losses that are not "
            "supervised.",
            look_alikes="Tiny and short batches, a loss near zero, and drops at epoch boundaries.",
            remedy="Look at this step's batch. If spikes recur, lower the learning rate or clip "
            "the gradients.",
            symptoms=("loss spikes jumps suddenly", "bad corrupt batch", "unstable loss"),
        ),
    )

    def __post_init__(self) -> None:
        self._objective, self._optimizer = Changes("objective"), Changes("optimizer_started")
        self._last: int | None = None
        self._restart()

    def _restart(self) -> None:
        self._seen = 0
        self._mean = self._variance = self._leap = 0.0
        self._top = -math.inf

    def observe(self, window: Window) -> Iterator[Finding]:
        self._objective.feed(window)
        self._optimizer.feed(window)
        short = {event.step: float(event.data["share"]) for event in events(window, "short_batch")}
        for step, loss in pairs(window.series("loss")):
            if self._optimizer.passed(step) and not self._optimizer.get("replaces"):
                self._restart()
            if not math.isfinite(loss):
                continue
            excess = (loss - self._mean) * short.get(step, 1.0)
            if self._seen >= 20 and excess > 3 * self._leap and self._spikes(step, excess):
                if self._last is None:
                    yield Finding(
                        self.name,
                        "warning",
                        step,
                        f"The loss leapt from about {number(self._mean)} to {number(loss)}.",
                        evidence={
                            "loss": loss,
                            "usual": self._mean,
                            "deviation": math.sqrt(self._variance),
                        },
                        stat="loss",
                    )
                self._last = step
                continue
            if (
                self._last is not None
                and step - self._last >= 20
                and excess < 3 * math.sqrt(self._variance)
            ):
                yield ended(self.name, self._last)
                self._last = None
            self._seen += 1
            self._mean += max(1 / self._seen, 0.1) * excess
            if self._seen > 1:
                self._variance += max(1 / (self._seen - 1), 0.02) * (
                    excess * excess - self._variance
                )
                self._leap = max(excess, 0.9998 * self._leap)
            self._top = max(self._top, self._mean)

    def _spikes(self, step: int, excess: float) -> bool:
        self._objective.passed(step)
        excess /= 1 if is_fixed(self._objective) else 2
        floor = max(self.sigma * math.sqrt(self._variance), 3 * self._leap)
        return excess > floor and excess > 0.5 * max(abs(self._mean), self._top - self._mean, 1e-12)


@dataclass
class LossDivergence(Detector):
    """Medians of blocks of 10 steps, against the start and the best so far."""

    factor: float = 2.0
    needs = ("loss",)
    kinds = (
        Kind(
            "loss_divergence",
            "The loss has gone up and stays up.",
            signal="A supervised loss is `factor` times its first value for 30 steps, or has given "
            "up "
            "all of its progress for 60. Any other loss must be 1,000 times its early size.",
            look_alikes="GAN and policy-gradient losses rise in healthy runs.",
            remedy="Restart from a checkpoint before this step with a lower learning rate, and "
            "check the loss's sign.",
            symptoms=(
                "loss diverges increases goes up",
                "loss keeps rising",
                "training blew up collapsed",
            ),
            explains=("loss_spike", "loss_plateau", "overfitting"),
        ),
    )

    def __post_init__(self) -> None:
        self._objective, self._optimizer = Changes("objective"), Changes("optimizer_started")
        self._blocks = Blocks(10)
        self._first: float | None = None
        self._size, self._best, self._noise = 0.0, math.inf, 0.0
        self._since = self._high = 0
        self._open = False

    def observe(self, window: Window) -> Iterator[Finding]:
        self._objective.feed(window)
        self._optimizer.feed(window)
        for steps, values in self._blocks.feed(window.series("loss")):
            self._objective.passed(steps[-1])
            level = median(values)
            if (
                self._optimizer.passed(steps[-1]) and not self._optimizer.get("replaces")
            ) or self._first is None:
                self._first, self._best, self._size = values[0], math.inf, max(map(abs, values[:3]))
            start = max(
                self._first, min(self._best, level) if self._best < math.inf else self._first
            )
            if is_fixed(self._objective) and start > 0:
                far = level > self.factor * start + 3 * self._noise
                undone = self._best < 0.5 * self._first and level > 0.95 * self._first
                undone |= level > 1.3 * start + 5 * self._noise and self._best < self._first
            else:
                far, undone = level > 1000 * max(self._size, 0.1), False
            if not (far or undone):
                if (mean := fmean(values)) < self._best:
                    self._best, self._noise = mean, _deviation(values)
                self._high = 0
                if self._open and level < 0.8 * start:
                    self._open = False
                    yield ended(self.name, steps[0])
                continue
            self._since, self._high = self._since if self._high else steps[0], self._high + 1
            if self._high >= (3 if far else 6) and (not self._open or self._high % 10 == 0):
                self._open = True
                best = f" and {number(self._best)} at best" if self._best < self._first else ""
                yield Finding(
                    self.name,
                    "critical",
                    self._since,
                    f"The loss is at {number(level)}; it was {number(self._first)} at first{best}.",
                    last_step=steps[-1],
                    evidence={"loss": level, "first": self._first},
                    stat="loss",
                )


@dataclass
class LossPlateau(Detector):
    """Only for a run that starts at step 1: a resumed one may have done its learning."""

    steps: int = 180
    needs = ("loss", "loss_at_chance")
    kinds = (
        Kind(
            "loss_plateau",
            "The model never began to learn.",
            signal="After `steps` steps at a steady or falling learning rate, a supervised loss "
            "has "
            "no downward trend and is no better than chance, or than at first where chance is "
            "unknown.",
            look_alikes="Warm-up, convergence, fine-tuning that starts well above chance, GANs and "
            "policy gradients.",
            remedy="Overfit a single batch first. Check that inputs and labels still belong "
            "together, "
            "and vary the learning rate tenfold.",
            symptoms=(
                "loss does not decrease",
                "flat stuck plateau",
                "model is not learning",
                "chance accuracy",
            ),
        ),
    )

    def __post_init__(self) -> None:
        self._objective = Changes("objective")
        self._blocks = Blocks(30)
        self._means: deque[float] = deque(maxlen=400)
        self._known: dict[str, list[tuple[int, float]]] = {"lr": [], "loss_at_chance": []}
        self._start, self._first = 0, math.nan
        self._done = self._open = False

    def _latest(self, stat: str, step: int, most: int) -> list[float]:
        return [value for when, value in self._known[stat] if when <= step][-most:]

    def observe(self, window: Window) -> Iterator[Finding]:
        if self._done:
            return
        self._objective.feed(window)
        for stat, known in self._known.items():
            known[:] = [*known[-60:], *pairs(window.series(stat))]
        for steps, values in self._blocks.feed(window.series("loss")):
            self._objective.passed(steps[-1])
            if not self._start:
                self._start, self._first = steps[0], fmean(values)
            self._done = self._start > 1 or not is_fixed(self._objective) or len(self._means) == 399
            rates = self._latest("lr", steps[-1], 2)
            self._means.append(fmean(values))
            chances = self._latest("loss_at_chance", steps[-1], 10)
            level = fmean(list(self._means)[-3:])
            error = _deviation(values) / math.sqrt(30 * min(3, len(self._means)))
            bar = fmean(chances) if chances else self._first
            if level < 0.9 * bar - 3 * error or bar <= 0:
                self._done = True
                if self._open:
                    yield ended(self.name, steps[0])
            if self._done:
                return
            if len(rates) == 2 and rates[1] > rates[0]:
                self._means.clear()
            elif 30 * len(self._means) >= self.steps and not self._open:
                earlier = fmean(list(self._means)[1:-3] or [self._first])
                falling = earlier - level > max((0.001 if level < bar else 0.01) * level, 3 * error)
                # A little under chance may be a slow start, or no more than the commonest class.
                slack = 0.03 if 30 * len(self._means) >= 3 * self.steps else 0.004
                if not falling and level > (1 - slack) * bar - error:
                    self._open = True
                    yield Finding(
                        self.name,
                        "warning",
                        self._start,
                        f"After {count(steps[-1], 'step')} the loss is still {number(level)}; "
                        f"{'chance is' if chances else 'it began at'} {number(bar)}.",
                        last_step=steps[-1],
                        evidence={"loss": level, "chance" if chances else "first": bar},
                        stat="loss",
                    )


@dataclass
class Overfitting(Detector):
    """From a validation loss given to ``pug.log``."""

    rise: float = 0.1
    needs = ("val_loss", "loss")
    kinds = (
        Kind(
            "overfitting",
            "The validation loss rises while the training loss falls.",
            signal="Three validations running are `rise` above the best, and by 3% of the first "
            'training loss. It needs `pug.log({"val_loss": ...})`.',
            look_alikes="Noise in a validation loss that is near zero.",
            remedy="Go back to the best checkpoint. Stop earlier, regularise, or add data.",
            symptoms=(
                "overfit memorising",
                "validation loss goes up",
                "train test gap generalisation",
            ),
        ),
    )

    def __post_init__(self) -> None:
        self._blocks = Blocks(5)
        self._training: deque[tuple[int, float]] = deque(maxlen=2000)
        self._first: float | None = None
        self._best: tuple[float, int, float] | None = None
        self._worse = 0

    def observe(self, window: Window) -> Iterator[Finding]:
        for steps, values in self._blocks.feed(window.series("loss")):
            self._training.append((steps[-1], sum(values) / 5))
            self._first = abs(self._training[0][1]) if self._first is None else self._first
        stat = next((name for name in _VALIDATION if name in window.run_stats), "")
        for step, loss in pairs(window.series(stat)):
            recent = [value for when, value in self._training if when <= step][-6:]
            if not recent or not math.isfinite(loss):
                continue
            if self._best is None or loss < self._best[0]:
                if self._worse >= 3:
                    yield ended(self.name, step)
                self._best, self._worse = (loss, step, fmean(recent)), 0
            best, when, then = self._best
            if (
                loss - best > max(self.rise * abs(best), 0.03 * (self._first or 0))
                and fmean(recent) < then
            ):
                self._worse += 1
                if self._worse >= 3:
                    yield Finding(
                        self.name,
                        "warning",
                        when,
                        f"{stat} rose from {number(best)} at step {when:,} to {number(loss)}, "
                        "while the "
                        f"training loss fell from {number(then)} to {number(fmean(recent))}.",
                        last_step=step,
                        evidence={"val_loss": loss, "best": best, "best_step": when},
                        stat=stat,
                    )
            elif self._worse < 3:
                self._worse = 0
