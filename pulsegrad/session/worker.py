"""The thread that takes batches of steps off the training thread."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

_PERIOD = 0.8
"""Seconds between batches. Each costs a few milliseconds, and a killed run is to lose under a second."""
_RANKS_PATIENCE = 3.0


class Worker:
    """Calls ``tick(everything, patience)``, which answers False while it awaits other ranks."""

    def __init__(self, tick: Callable[[bool, float | None], bool]) -> None:
        self.cpu_seconds = 0.0
        self._tick = tick
        self._wake = threading.Event()
        self._hurry = threading.Event()
        """Set when a thread begins to wait for this one."""
        self._waiters: deque[threading.Event] = deque()
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="pulsegrad-worker", daemon=True)

    def start(self) -> None:
        """Begin."""
        self._thread.start()

    def wake(self) -> None:
        """Have the next batch taken at once."""
        self._waiters.append(threading.Event())
        self._wake.set()

    def _work(self) -> None:
        waiters: list[threading.Event] = []
        while not self._closed:
            self._wake.wait(0.05 if waiters else _PERIOD)
            self._wake.clear()
            self._hurry.clear()
            while self._waiters:
                waiters.append(self._waiters.popleft())
            urgent = any(isinstance(waiter, _Urgent) for waiter in waiters)
            if waiters and not urgent:
                self._hurry.wait(0.03)  # Another optimizer may be about to join the step.
            if self._tick(urgent, _RANKS_PATIENCE if urgent else None) or not urgent:
                while waiters:
                    waiters.pop().set()
            self.cpu_seconds = time.thread_time()

    def drain(self, deadline: float) -> bool:
        """Wait until every step so far has been passed on."""
        if not self._thread.is_alive() or self._thread is threading.current_thread():
            return True
        self._waiters.append(done := _Urgent())
        self._hurry.set()
        self._wake.set()
        return done.wait(max(0.0, deadline - time.monotonic()))

    def close(self, deadline: float) -> None:
        """Let the thread end."""
        self._closed = True
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(max(0.0, deadline - time.monotonic()))


class _Urgent(threading.Event):
    """Someone waits for this one."""
