"""Who started a run and how it stopped, when one process trains several times.

A ``Scope`` is one call of ``init()``. A ``Trial`` is one turn of a runner such as Optuna. A run's
``Lifetime`` ties it to both, and works out its ending when the process goes on without it.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pulsegrad._private.runners import Runner, innermost_runner
from pulsegrad.config.settings import Settings
from pulsegrad.endings import Ending
from pulsegrad.records import Status
from pulsegrad.session.call_stack import CallStack


@dataclass(eq=False)
class Trial:
    """One trial of a sweep, task of a pool or test."""

    runner: Runner
    early_logs: list[tuple[Mapping[str, Any], int | None]] = field(default_factory=list)
    """Calls of ``pug.log`` that came before the trial had a run."""


class Trials:
    """Finds the trial that a thread is in, and calls ``ended`` on that thread when it is over."""

    def __init__(
        self, undo: ExitStack, ended: Callable[[Trial, BaseException | None], None]
    ) -> None:
        self._undo, self._ended = undo, ended
        self._open: dict[tuple[int, str], Trial] = {}
        self._heard: set[str] = set()
        self._lock = threading.Lock()

    def current(self) -> Trial | None:
        """The same object for as long as the trial lasts."""
        if (runner := innermost_runner()) is None:
            return None
        with self._lock:
            if runner.name not in self._heard:
                self._heard.add(runner.name)
                runner.listen(self._undo, partial(self._end, runner.name))
            return self._open.setdefault((threading.get_ident(), runner.name), Trial(runner))

    def _end(self, runner: str, error: BaseException | None) -> None:
        if trial := self._open.pop((threading.get_ident(), runner), None):
            self._ended(trial, error)


@dataclass(eq=False)
class Scope:
    """One call of ``init()``. Threads that each make their own keep their runs apart."""

    settings: Settings
    name: str
    thread: threading.Thread = field(default_factory=threading.current_thread)
    trial: Trial | None = None
    """The trial that made the call."""
    is_over: bool = False
    """Its trial has ended."""
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(2))
    """For the names of its later runs."""

    @property
    def is_busy_elsewhere(self) -> bool:
        """Whether another thread may still be training under it."""
        is_elsewhere = self.thread is not threading.current_thread() and self.thread.is_alive()
        return is_elsewhere and not self.is_over


@dataclass(eq=False)
class Lifetime:
    """What is known of how one run began and stopped. Times are of the monotonic clock."""

    scope: Scope
    is_first: bool
    """Whether this is the run that ``init()`` returned."""
    thread: int | None = None
    trial: Trial | None = None
    began_at: CallStack | None = None
    followed_by: CallStack | None = None
    """Where the same thread began another training, or called ``init()`` again."""
    pause: tuple[float, Ending] | None = None
    """When and how the cell or trial that trained it ended. A later step takes that back."""

    def is_paused(self, last_step: float) -> bool:
        """Whether no step has come since its cell or trial ended."""
        return self.pause is not None and self.pause[0] >= last_step

    def is_followed(self, last_step: float) -> bool:
        """Whether another training has taken its place, as the next fold does."""
        return self.followed_by is not None and self.followed_by.time >= last_step > 0

    def ending(self, last_step: float, otherwise: Ending) -> tuple[Ending, float]:
        """How it ended, and at what Unix time. ``otherwise`` holds if it lasted until now."""
        if self.pause and self.is_paused(last_step):
            return self.pause[1], unix_time(self.pause[0])
        if self.is_followed(last_step):
            return self._unless_caught(last_step, self.followed_by), unix_time(last_step)
        return otherwise, time.time()

    def _unless_caught(self, last_step: float, following: CallStack | None) -> Ending:
        if self.began_at and (place := self.began_at.possible_catch(last_step, following)):
            return Status.ENDED, f"an error may have been caught at {place}"
        return Status.COMPLETED, None

    def ending_at_clean_exit(self, last_step: float) -> Ending:
        """The last trial of a hand-written sweep may have failed like any other."""
        return self._unless_caught(last_step, None)


def unix_time(moment: float) -> float:
    """The Unix time of a moment of the monotonic clock."""
    return time.time() - (time.monotonic() - moment)
