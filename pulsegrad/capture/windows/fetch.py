"""Brings the tensors of finished steps to the host."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulsegrad._util.devices import is_device_error, unless_device_fails
from pulsegrad._util.text import count, describe
from pulsegrad.capture.step.queue import Queued, count_steps
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors import devices
from pulsegrad.capture.tensors.deferred import HostCopies, Job, StepValues, gathered, tensors_in
from pulsegrad.records import Note
from pulsegrad.window import Event

_HOST_TYPES = {float, int, list, type(None)}
_PERIOD = 0.6
"""Seconds between fetches on the training thread, where the worker may not touch the device."""


class Fetched(NamedTuple):
    """Some steps, with the values of their tensors."""

    steps: Sequence[Queued]
    copies: HostCopies
    jobs: dict[int, list[Job]]
    """By ``id(record)``."""


def _on_stream(stream: Any) -> AbstractContextManager[Any]:
    """Work on the training thread's stream waits for the kernels that made the values."""
    if not stream:
        return nullcontext()
    # A new thread is on GPU 0. Going back there afterwards would open a context on it.
    torch.cuda.set_device(stream.device)
    return torch.cuda.stream(stream)


def _gathered(jobs: Sequence[Job]) -> list[Job]:
    return [(finish, tuple(map(gathered, values))) for finish, values in jobs]


def _tensors_of(jobs: Sequence[Job]) -> list[Tensor]:
    return [tensor for _, values in jobs for value in values for tensor in tensors_in(value)]


def _fetch(records: Sequence[StepRecord]) -> tuple[HostCopies, dict[int, list[Job]]]:
    tensors: list[Tensor] = []
    jobs: dict[int, list[Job]] = {}
    with _on_stream(records[-1].stream):
        for record in records:
            if record.jobs:
                own = jobs[id(record)] = _gathered(record.jobs)
                tensors += _tensors_of(own)
            held: list[Any] = [*record.values.values(), *record.losses]
            for parts, _, clip in record.readings:
                held += [part.values for part in parts]
                held.append(clip and clip.total)
            if not _HOST_TYPES.issuperset(map(type, held)):
                tensors += [item for item in held if isinstance(item, Tensor)]
        return HostCopies(tensors), jobs


class Fetcher:
    """Takes one run's finished steps from its recorder. Only here do we wait for a device."""

    def __init__(self, note: Callable[[Note], None]) -> None:
        self.waiting_for = 0
        """The number of steps whose values are on their way."""
        self._note = note
        self._fetched: deque[Fetched] = deque()
        self._aside: deque[tuple[list[Job], HostCopies]] = deque()
        """Work that belongs to no step, such as an evaluation's."""
        self._stream: Any = None
        self._lock = threading.Lock()
        self._due = 0.0

    def after_step(self, recorder: StepRecorder) -> None:
        """On the training thread: serve a device that only one thread may use."""
        if recorder.device_type in devices.SINGLE_THREADED and time.monotonic() > self._due:
            self._take(recorder, everything=False)
            self._due = time.monotonic() + _PERIOD

    def take(self, recorder: StepRecorder, everything: bool) -> list[Fetched]:
        """On the worker. With ``everything``, the training thread is waiting for the result."""
        if everything or recorder.device_type not in devices.SINGLE_THREADED:
            self._take(recorder, everything)
        return [self._fetched.popleft() for _ in range(len(self._fetched))]

    def events_aside(self, step: int) -> list[Event]:
        """On the worker: those of the work that belongs to no step, dated at this one."""
        numbers = StepValues(step, {})
        while self._aside:
            jobs, copies = self._aside.popleft()
            for finish, values in jobs:
                finish(numbers, *map(copies.array, values))
        return numbers.events

    def _take(self, recorder: StepRecorder, everything: bool) -> None:
        with self._lock:
            if steps := recorder.queue.collect(everything):
                self.waiting_for = count_steps(steps)
                try:
                    self._fetched.append(self._fetch_or_salvage(steps))
                finally:
                    self.waiting_for = 0
            if jobs := recorder.measurements.take_aside():
                self._fetch_aside(_gathered(jobs))

    def _fetch_aside(self, jobs: list[Job]) -> None:
        with unless_device_fails(), _on_stream(self._stream):
            self._aside.append((jobs, HostCopies(_tensors_of(jobs))))
            return
        self._aside.append(([job for job in jobs if not _tensors_of([job])], HostCopies(())))

    def _fetch_or_salvage(self, steps: Sequence[Queued]) -> Fetched:
        records = [step for step in steps if isinstance(step, StepRecord)]
        try:
            if records:
                self._stream = records[-1].stream
                return Fetched(steps, *_fetch(records))
        except RuntimeError as error:
            if not is_device_error(error):
                raise
            text = f"steps from {records[0].number:,} on have no loss or gradients"
            self._note(Note("coverage", "device", f"{text}: the device failed ({describe(error)})"))
        for record in records:
            record.forget_tensors()
        return Fetched(steps, HostCopies(()), {})

    def give_up(self) -> None:
        """The run ends. Say so if the device still holds steps back."""
        if steps := self.waiting_for:
            text = f"the last {count(steps, 'step')} could not be read: the device does not answer"
            self._note(Note("coverage", "device", text))
