"""The steps that the training thread has left for the worker, in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence, Set
from struct import Struct
from time import time
from typing import Any, NamedTuple

import numpy as np

from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.tensors.norms import Ids
from pulsegrad.window import Floats

_MOST_STEPS = 20_000
_UNSAID = object()

NUMBER, TIME, SECONDS, LOSS, RATE, CLIP_LIMIT, CLIP_TOTAL, FIRST_NORM = range(8)
"""Places in a row, which is a step of the fast path. A step with no clipping has NaN for that.

A row is packed into bytes, as doubles, so that Python's garbage collector ignores it. With an object
for each step, a quick loop sets off full collections, which walk all that the process has imported.
"""
RowValues = tuple[float, ...]
"""A row from its loss on."""


class RoutineSteps(NamedTuple):
    """Consecutive steps of the fast path."""

    model_index: ModelIndex
    arrangement: tuple[Any, ...]
    """Whose the gradient norms are."""
    rate_stats: tuple[str, ...]
    """The statistics that a row's learning rate stands for."""
    bindings: Any
    """The tracker runs that were live."""
    rows: list[bytes]

    def table(self) -> Floats:
        """The rows as numbers."""
        return np.frombuffer(b"".join(self.rows)).reshape(len(self.rows), -1)


Queued = StepRecord | RoutineSteps


class StepQueue:
    """The training thread adds to it, and the worker collects."""

    def __init__(self) -> None:
        self.dropped = 0
        """Steps that found it full."""
        self._items: deque[Queued | bytes] = deque()
        """An empty ``RoutineSteps`` is the heading of the rows after it."""
        self._layout: tuple[ModelIndex, tuple[Any, ...], tuple[str, ...]]
        self._pack: Callable[..., bytes]
        self._bindings: Any = _UNSAID
        """Those of the last heading that was added."""
        self._heading: RoutineSteps | None = None
        """The last one that was collected."""
        self._added = self._collected = 0
        self._lock = threading.Lock()

    def add(self, record: StepRecord) -> None:
        """Queue a step, whose update may still be under way."""
        if self._added - self._collected < _MOST_STEPS:
            self._added += 1
            self._items.append(record)
        else:
            self.dropped += 1

    def expect_rows(
        self,
        model_index: ModelIndex,
        counted: tuple[Set[int], ...],
        parts: Sequence[Ids],
        rate_stats: tuple[str, ...],
    ) -> None:
        """The next rows hold the gradient norms of these parts, of which these ids count."""
        self._layout, self._bindings = (model_index, (*counted, None, *parts), rate_stats), _UNSAID
        self._pack = Struct(f"{FIRST_NORM + sum(map(len, parts))}d").pack

    def add_row(self, number: int, seconds: float, values: RowValues, bindings: Any) -> None:
        """Queue a step of the fast path that has just ended."""
        if self._added - self._collected >= _MOST_STEPS:
            self.dropped += 1
            return
        if bindings is not self._bindings and bindings != self._bindings:
            self._items.append(RoutineSteps(*self._layout, bindings, []))
            self._bindings = bindings
        self._added += 1
        self._items.append(self._pack(number, time(), seconds, *values))

    def reopen(self, record: StepRecord) -> bool:
        """Let another optimizer join a step. False if it is too late."""
        with self._lock:
            if not record.done:
                record.reopen()
            return not record.done

    def collect(self, everything: bool) -> list[Queued]:
        """The finished steps. One that hangs holds back no earlier one."""
        found: list[Queued] = []
        rows: list[bytes] | None = None
        with self._lock:
            for _ in range(len(self._items)):
                item = self._items[0]
                if isinstance(item, bytes):
                    if rows is None:
                        assert self._heading is not None
                        found.append(self._heading._replace(rows=(rows := [])))
                    rows.append(item)
                elif isinstance(item, RoutineSteps):
                    self._heading, rows = item, None
                elif item.is_ripe(everything):
                    item.close()
                    found.append(item)
                    rows = None
                else:
                    break
                self._items.popleft()
            self._collected += count_steps(found)
        return found


def count_steps(items: list[Queued]) -> int:
    """How many steps these hold."""
    return sum(len(item.rows) if isinstance(item, RoutineSteps) else 1 for item in items)
