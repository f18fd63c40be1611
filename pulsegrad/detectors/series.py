"""Ways to read statistics and events that give the same result wherever windows are cut."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from pulsegrad.window import Event, Series, Window


def pairs(series: Series) -> Iterator[tuple[int, float]]:
    """Each step of a series with its value, as Python numbers."""
    return zip(series.steps.tolist(), series.values.tolist(), strict=True)


def events(window: Window, name: str) -> list[Event]:
    """The window's events of one name."""
    return [event for event in window.events if event.name == name]


class Blocks:
    """Cuts the finite values of a series into consecutive blocks of one size.

    Values that do not fill a block are kept for the next window.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._steps: list[int] = []
        self._values: list[float] = []

    def feed(self, series: Series) -> Iterator[tuple[list[int], list[float]]]:
        """Yield the steps and values of each block that this series completes."""
        steps, values = series.steps.tolist(), series.values.tolist()
        if not math.isfinite(sum(values)):
            steps = [step for step, value in pairs(series) if math.isfinite(value)]
            values = list(filter(math.isfinite, values))
        self._steps += steps
        self._values += values
        whole = len(self._steps) - len(self._steps) % self._size
        steps, values = self._steps[:whole], self._values[:whole]
        del self._steps[:whole], self._values[:whole]
        for start in range(0, whole, self._size):
            yield steps[start : start + self._size], values[start : start + self._size]


class LatestEvent:
    """Tracks the latest event of one name while a detector walks through the steps.

    A window may hold an event that is later than the step being judged. ``feed`` only queues
    events, and ``advance`` brings in those up to a step.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._waiting: list[Event] = []
        self.latest: Event | None = None

    def feed(self, window: Window) -> None:
        """Queue a window's events."""
        self._waiting += events(window, self._name)

    def advance(self, step: int) -> bool:
        """Move on to a step. True if an event came on the way."""
        if not self._waiting:
            return False
        before = self.latest
        while self._waiting and self._waiting[0].step <= step:
            self.latest = self._waiting.pop(0)
        return self.latest is not before

    def get(self, key: str, default: Any = None) -> Any:
        """A value from the latest event's data."""
        return self.latest.data.get(key, default) if self.latest else default


class EventsByModule:
    """Keeps the events of one name for each of their modules."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._events: dict[str, list[Event]] = {}

    def feed(self, window: Window) -> None:
        """Take a window's events."""
        for event in events(window, self._name):
            for module in event.modules:
                self._events[module] = [*self._events.get(module, ())[-7:], event]

    def get(self, module: str, step: int, key: str) -> str | None:
        """Some text from the data of a module's latest event up to a step."""
        known = [event for event in self._events.get(module, ()) if event.step <= step]
        return str(known[-1].data.get(key, "")) or None if known else None
