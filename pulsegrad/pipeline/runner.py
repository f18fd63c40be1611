"""The thread on which detectors run. One that hangs is left behind, and the others go on."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from pulsegrad.pipeline.detect import Slot
from pulsegrad.pipeline.pressure import cells, thinned
from pulsegrad.records import Finding
from pulsegrad.window import Window

PATIENCE = 5.0
"""Seconds that one call of ``observe`` may take."""
_MOST_CELLS = 4_000_000
_MOST_JOBS = 2000


@dataclass
class Job:
    """A window, the detectors that have yet to see it, and where their answers go."""

    window: Window
    waiting: deque[Slot]
    deliver: Callable[[list[Finding]], None]
    fail: Callable[[str, BaseException], None]
    found: list[Finding] = field(default_factory=list)


class Runner:
    """Works through jobs in order."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self._jobs: deque[Job] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._inside: Slot | None = None
        self._stuck_for = 0.0
        self._checked = time.monotonic()
        self._closed = False

    def put(self, job: Job) -> bool:
        """Queue a job. False if some of it was dropped because detectors are far behind."""
        with self._changed:
            if len(self._jobs) >= _MOST_JOBS:
                return False
            whole = sum(cells(other.window) for other in self._jobs) < _MOST_CELLS
            job.window = job.window if whole else thinned(job.window)
            self._jobs.append(job)
            if self._thread is None:
                self._start()
            self._changed.notify_all()
            return whole

    def _start(self) -> None:
        self._thread = threading.Thread(target=self._work, name="pulsegrad-detectors", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        me = threading.current_thread()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if not self._jobs:
                    return
                job = self._jobs[0]
            began = time.thread_time()
            while job.waiting:
                slot = job.waiting.popleft()
                if not slot.on:
                    continue
                self._inside, self._stuck_for = slot, 0.0
                outcome: list[Finding] | BaseException
                try:
                    outcome = slot.observe(job.window)
                except BaseException as error:
                    outcome = error
                with self._changed:
                    if self._thread is not me:
                        return
                    self._inside = None
                if isinstance(outcome, list):
                    job.found += outcome
                else:
                    slot.on = False
                    job.fail(f"detector {slot.name}", outcome)
            try:
                job.deliver(job.found)
            except Exception as error:
                job.fail("findings", error)
            self.cpu_seconds += time.thread_time() - began
            with self._changed:
                self._jobs.popleft()
                self._changed.notify_all()

    def check(self) -> None:
        """Call now and then: it replaces the thread if a detector has hung on it."""
        with self._changed:
            now = time.monotonic()
            # A suspended process, or one whose GIL is held, gives the detector no time to finish.
            self._stuck_for += min(now - self._checked, 0.6)
            self._checked = now
            if self._inside is None or self._stuck_for < PATIENCE or self._thread is None:
                return
            slot, job, stuck = self._inside, self._jobs[0], self._thread
            slot.on, self._inside = False, None
            # A loop that spins would go on taking the GIL from training, so end it if we can.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(stuck.ident or 0), ctypes.py_object(SystemExit)
            )
            error = TimeoutError(f"observe() did not return within {PATIENCE:g} s")
            job.fail(f"detector {slot.name}", error)
            self._start()

    def drain(self, deadline: float) -> bool:
        """Wait for the jobs that are queued now."""
        with self._changed:
            last = self._jobs[-1] if self._jobs else None
            while any(job is last for job in self._jobs):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(left, 0.25))
                self.check()
        return True

    def close(self, deadline: float) -> None:
        """Let the thread end."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread and not self._jobs:
            self._thread.join(max(0.0, deadline - time.monotonic()))
