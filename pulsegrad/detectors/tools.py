"""What the built-in detectors share. All of it works the same wherever windows are cut."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pulsegrad.parts import Detector
from pulsegrad.records import Finding, ModelInfo
from pulsegrad.text import count
from pulsegrad.window import Event, Series, Step, Window

SURE = 2
"""A verdict so plain that it needs no second sample."""
LAYERS = ("linear", "conv", "recurrent")


def pairs(series: Series) -> Iterator[tuple[int, float]]:
    """Steps and values."""
    return zip(series.steps.tolist(), series.values.tolist(), strict=True)


def events(window: Window, name: str) -> list[Event]:
    """Those of one name."""
    return [event for event in window.events if event.name == name]


def ended(kind: str, step: int, modules: Sequence[str] = ()) -> Finding:
    """The report that a trouble is over, for these modules or for all."""
    return Finding(kind, "info", step, "", modules=tuple(modules), resolved=True)


def others(names: Sequence[str], noun: str = "module") -> str:
    """Such as " and 3 other modules"; nothing for a single name."""
    return f" and {count(len(names) - 1, f'other {noun}')}" if len(names) > 1 else ""


def layers(model: ModelInfo) -> list[str]:
    """The trainable linear, convolutional and recurrent layers, adapters' factors aside."""
    return [m.name for m in model.modules if m.trainable and m.role in LAYERS and not m.adapter]


def in_order(names: Iterable[str], model: ModelInfo) -> list[str]:
    """As ``named_modules()`` has them, with containers after the layers that they hold."""
    wanted = set(names)
    known = [info for info in model.modules if info.name in wanted]
    known.sort(key=lambda info: not (info.parameters or info.role))
    return [info.name for info in known] + sorted(wanted - {info.name for info in known})


class Blocks:
    """Cuts the finite values of a series into consecutive blocks."""

    def __init__(self, size: int = 20) -> None:
        self._size = size
        self._steps: list[int] = []
        self._values: list[float] = []

    def feed(self, series: Series) -> Iterator[tuple[list[int], list[float]]]:
        """The steps and values of each block that these complete."""
        steps, values = series.steps.tolist(), series.values.tolist()
        if not math.isfinite(sum(values)):
            steps = [
                step for step, value in zip(steps, values, strict=True) if math.isfinite(value)
            ]
            values = list(filter(math.isfinite, values))
        self._steps += steps
        self._values += values
        whole = len(self._steps) - len(self._steps) % self._size
        steps, values = self._steps[:whole], self._values[:whole]
        del self._steps[:whole], self._values[:whole]
        for start in range(0, whole, self._size):
            yield steps[start : start + self._size], values[start : start + self._size]


class Changes:
    """The latest event of one name, as of any step from the latest asked onwards."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._waiting: list[Event] = []
        self.latest: Event | None = None

    def feed(self, window: Window) -> None:
        """Take a window's events."""
        self._waiting += events(window, self._name)

    def passed(self, step: int) -> bool:
        """Move on to a step. True if an event came on the way."""
        before = self.latest
        while self._waiting and self._waiting[0].step <= step:
            self.latest = self._waiting.pop(0)
        return self.latest is not before

    def get(self, key: str, default: Any = None) -> Any:
        """From the latest event's data."""
        return self.latest.data.get(key, default) if self.latest else default


def is_fixed(objective: Changes) -> bool:
    """Whether a lower loss is simply better. Without word of its kind, it is taken to be."""
    return bool(objective.get("supervised", True)) and not objective.get("rivals")


@dataclass(frozen=True)
class Progress:
    """How training stands at one step."""

    loss_left: float
    """The recent loss over the first. 1 if that is not known."""
    full_rate: bool
    """The learning rate has finished warming up, and is at least half of its peak."""


class Course:
    """Follows the loss and the learning rate, for detectors that otherwise read only samples."""

    def __init__(self) -> None:
        self._first, self._peak = math.nan, 0.0
        self._losses: list[float] = []
        self._rates: list[float] = []
        self._window = Window()

    def feed(self, window: Window) -> None:
        """Take a window, before asking about its steps."""
        before, self._window = self._window, window
        rates = before.series("lr").values.tolist()
        self._losses = self._losses[-20:] + before.series("loss").values[-20:].tolist()
        self._rates, self._peak = self._rates[-1:] + rates[-1:], max([self._peak, *rates])
        if math.isnan(self._first) and len(losses := window.series("loss").values):
            self._first = abs(float(losses[0])) or 1.0

    def _until(self, stat: str, step: int) -> list[float]:
        series = self._window.series(stat)
        values: list[float] = series.values[: series.steps.searchsorted(step, "right")].tolist()
        return values

    def at(self, step: int) -> Progress:
        """For a step of the latest window."""
        losses = (self._losses + self._until("loss", step))[-20:]
        rates = self._rates + self._until("lr", step)
        left = sum(map(abs, losses)) / len(losses) / self._first if losses else 1.0
        if len(rates) < 2:
            return Progress(left, not rates)
        return Progress(left, rates[-2] >= rates[-1] >= 0.5 * max(self._peak, *rates) > 0)


class Streaks:
    """Confirms what holds for a module in several samples running."""

    def __init__(self, samples: int, steps: int) -> None:
        self._samples, self._steps = samples, steps
        self._bad: dict[str, tuple[int, int]] = {}
        self._good: dict[str, int] = {}
        self._confirmed: set[str] = set()

    def update(self, step: int, verdicts: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
        """Returns the modules that are confirmed bad now, with since when, and those that are over it."""
        confirmed, cleared = {}, []
        for name, bad in verdicts.items():
            if bad:
                since, seen = self._bad.get(name, (step, 0))
                self._bad[name] = since, seen + 1
                self._good.pop(name, None)
                if bad == SURE or (seen + 1 >= self._samples and step - since >= self._steps):
                    confirmed[name] = since
                    self._confirmed.add(name)
            elif name in self._confirmed:
                self._good[name] = self._good.get(name, 0) + 1
                if self._good[name] >= 2:
                    self._confirmed.remove(name)
                    cleared.append(name)
                    del self._bad[name]
            else:
                self._bad.pop(name, None)
        return confirmed, cleared


class Sampled(Detector):
    """A detector that judges modules, or the run as "", at each sampled step."""

    samples = 3
    steps = 10
    """A trouble must show in this many samples running, over this many steps."""

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, int]:
        """Whether each module is in trouble. Leave out those about which the step says nothing."""
        raise NotImplementedError

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        """The message and other fields of the finding, given the modules in order."""
        raise NotImplementedError

    def observe(self, window: Window) -> Iterator[Finding]:
        if "_streaks" not in vars(self):
            self._streaks = Streaks(self.samples, self.steps)
            self._open: set[str] = set()
        for step in window.samples:
            confirmed, cleared = self._streaks.update(step.number, self.judge(step, window.model))
            if confirmed:
                self._open.update(confirmed)
                names = in_order(confirmed.keys() - {""}, window.model)
                fields: dict[str, Any] = {
                    "severity": "warning",
                    "module": names[0] if names else None,
                    "modules": names,
                }
                fields |= self.describe(step, window.model, names)
                yield Finding(
                    self.name, step=min(confirmed.values()), last_step=step.number, **fields
                )
            self._open.difference_update(cleared)
            if cleared and not self._open:
                yield ended(self.name, step.number)


class Paced(Sampled):
    """One that also asks how far training has come."""

    @cached_property
    def course(self) -> Course:
        """Fed with each window before it is judged."""
        return Course()

    def observe(self, window: Window) -> Iterator[Finding]:
        self.course.feed(window)
        return super().observe(window)
