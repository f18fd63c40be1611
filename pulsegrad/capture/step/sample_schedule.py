"""Decides which steps are sampled."""

from __future__ import annotations

import math
import random
import time

FIRST = (1, 2, 3, 5, 8, 13, 20, 32, 50, 80, 128, 200)
"""These steps of a run are sampled: most faults are there from the start."""
_TINY_TOO = (160, 250, 300, 400)
"""And these, while a sample takes under a third of ``_CHEAP``."""
_SPARE = (13, 50, 128)
_CHEAP = 0.01
"""Once a sample takes longer than this, those of ``_SPARE`` are left out."""
_SHORTEST, _LONGEST = 10, 2000
_FOLLOW_UP, _SHORT_FOLLOW_UP = (1, 2, 4, 10, 25), (1, 4, 12)
"""So many steps after an alarm are sampled too. The short one still spans a detector's 3 samples."""
_FREE_ALARMS = 3
"""Later alarms get the short follow-up, and their samples are paid for with routine ones."""
_ELSEWHERE, _FIXED = 2.0, 0.002
"""In all, with the hooks, the worker, the detectors and the store, a sample costs this many times
what its measurements take, and this many seconds more."""


class Schedule:
    """Counts a run's steps from 1, whatever their numbers are."""

    def __init__(self, every: int | None, budget: float) -> None:
        self.soonest = 0
        """No step before this one is due, unless it has been promised."""
        self._every, self._budget = every, budget
        self._next = self._claimed = FIRST[-1]
        self._extra: set[int] = set()
        self.promised = math.inf
        """The step that a measurement has asked for."""
        self._calm_until = self._pressing = self._alarms = 0
        self._pause = 16
        self._costs: list[float] = []
        self._last: tuple[int, float, float] | None = None
        # A fixed stride could fall in step with the data, or with a router's habits.
        self._jitter = random.Random(0)

    def due(self, count: int) -> bool:
        """Whether this step is to be sampled."""
        if self._every:
            return count == 1 or count % self._every == 0 or count in self._extra
        if count >= self.promised:
            self.promised = math.inf
            return True
        if count <= FIRST[-1] and count in FIRST:
            return (
                count not in _SPARE or min(self._costs, default=0) < _CHEAP or count in self._extra
            )
        if count in _TINY_TOO and min(self._costs, default=0) < _CHEAP / 3:
            return True
        if self._claimed < self._next <= count:
            self._claimed = count  # The next step is planned before this one's cost is known.
        elif count > self._claimed + 2 * _LONGEST:  # That sample was given up.
            self._claimed = count
        return count == self._claimed or count in self._extra

    def promise(self, count: int) -> None:
        """Sample this step, or the next one if it has passed. Any thread may call this."""
        self.promised = min(self.promised, count)

    def alarm(self, count: int, pressing: bool = False) -> bool:
        """Something looks wrong at this step. Unless that is getting common, take a closer look."""
        self._pressing += pressing
        if count < self._calm_until and not (pressing and self._pressing < 8 + count / 200):
            return False
        self._pause = (
            16 if count > self._calm_until + 4 * self._pause else min(2 * self._pause, _LONGEST)
        )
        self._calm_until = count + self._pause
        self._alarms += 1
        later = _FOLLOW_UP if pressing or self._alarms <= _FREE_ALARMS else _SHORT_FOLLOW_UP
        self._extra = {count + steps for steps in later}
        self.soonest = 0
        return True

    def sampled(self, count: int, cost: float) -> None:
        """Stretch the interval so that samples like this one stay within the budget."""
        self._costs = [*self._costs[-2:], cost]
        wall, cpu = time.perf_counter(), time.process_time()
        if self._last and count >= FIRST[-1] and (count >= self._next or count in self._extra):
            # Time in which the process only waits earns no samples.
            worked = min(wall - self._last[1], cpu - self._last[2])
            allowed = max(self._budget * worked / max(1, count - self._last[0]), 1e-9)
            whole = _ELSEWHERE * min(self._costs) + _FIXED
            interval = max(whole / allowed, _SHORTEST)
            if count in self._extra and self._alarms > _FREE_ALARMS:
                interval += max(0, self._next - count)
            interval = min(interval, _LONGEST)
            self._next = count + round(interval * self._jitter.uniform(0.8, 1.2))
        self._last = count, wall, cpu
        if not self._every:
            planned = (*FIRST, *_TINY_TOO, *self._extra)
            self.soonest = min([self._next, *(step for step in planned if step > count)])
