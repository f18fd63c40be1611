"""One sink's thread and bounded queue. Whatever the sink does, it does to this lane alone."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pulsegrad.pipeline.pressure import cells, thinned
from pulsegrad.plugins import bound_hooks, check_hooks
from pulsegrad.records import Change, Finding, Run
from pulsegrad.window import Window

MOST_CELLS = 1_000_000
_IDLE_SECONDS = 1.0
_SLOW_SECONDS = 4.0
_HUNG_SECONDS = 9.0
"""Nobody waits for a sink that has spent this long in one call."""


@dataclass(eq=False)
class _Call:
    hook: str
    run: Run
    binding: object
    payload: tuple[Any, ...] = ()
    cells: int = 0


class Lane:
    """Delivers calls to a sink in order. A ``keeps_all`` lane never drops run-level values."""

    def __init__(
        self,
        name: str,
        sink: object,
        on_failure: Callable[[str, BaseException], None],
        keeps_all: bool = False,
    ) -> None:
        check_hooks(sink)
        self.name = name
        self.on = True
        self.cpu_seconds = 0.0
        self._hooks = bound_hooks(sink)
        self.bind = self._hooks.get("pulsegrad_bind")
        self._on_failure = on_failure
        self._keeps_all = keeps_all
        self._queue: deque[_Call] = deque()
        self._cells = 0
        self._troubles: dict[str, str | None] = {}
        self._waiters: list[threading.Event] = []
        self._open: dict[str, _Call] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._called = math.inf

    def send(self, hook: str, run: Run, binding: object) -> None:
        """Queue a hook that takes nothing but the run. An empty name only updates the run."""
        with self._changed:
            if not hook and self._queue and self._queue[-1].run.id == run.id:
                last = self._queue[-1]
                if last.binding == binding:
                    last.run = run
                    return
            self._put(_Call(hook, run, binding))

    def send_stats(self, run: Run, window: Window, binding: object) -> int:
        """Queue a window. Returns how many steps lost statistics to make room."""
        if "pulsegrad_stats" not in self._hooks:
            if "pulsegrad_flush" in self._hooks:
                self.send("", run, binding)
            return 0
        lost = 0
        with self._changed:
            if self._keeps_all and self._cells > MOST_CELLS:
                window, lost = thinned(window), len(window)
            while self._cells > MOST_CELLS * (20 if self._keeps_all else 1):
                oldest = next(call for call in self._queue if call.cells)
                self._queue.remove(oldest)
                self._cells -= oldest.cells
                lost += len(oldest.payload[0])
            self._put(_Call("pulsegrad_stats", run, binding, (window,), cells(window)))
        return lost

    def send_finding(self, run: Run, finding: Finding, change: Change, binding: object) -> None:
        """Queue a finding. If many wait, it replaces the last word on the same finding."""
        with self._changed:
            same = [
                call
                for call in self._queue
                if call.hook == "pulsegrad_finding"
                and (call.run.id, call.payload[0].id) == (run.id, finding.id)
            ]
            if len(same) > 8:
                self._queue.remove(same[-1])
            self._put(_Call("pulsegrad_finding", run, binding, (finding, change)))

    def _put(self, call: _Call) -> None:
        if not self.on or self._closed:
            return
        self._queue.append(call)
        self._cells += call.cells
        if self._thread is None:
            name = f"pulsegrad-{self.name}"
            self._thread = threading.Thread(target=self._work, name=name, daemon=True)
            self._thread.start()
        self._changed.notify()

    def _call(self, hook: str, *arguments: object) -> object:
        answer = None
        if hook in self._hooks and self.on:
            self._called = time.monotonic()
            try:
                answer = self._hooks[hook](*arguments)
            except BaseException as error:
                self.switch_off(error)
            self._called = math.inf
        return answer

    def trouble(self, run_id: str) -> str | None:
        """Why the sink is behind with a run, if it is."""
        if time.monotonic() - self._called > _SLOW_SECONDS:
            return "it is not answering"
        return self._troubles.get(run_id)

    def switch_off(self, error: BaseException) -> None:
        """Name the sink, and call it no more."""
        with self._changed:
            was_on, self.on, self.bind, self._cells = self.on, False, None, 0
            self._queue.clear()
        if was_on:
            self._on_failure(f"sink {self.name}", error)

    def _work(self) -> None:
        while True:
            with self._changed:
                if not (self._queue or self._waiters or self._closed):
                    self._changed.wait(_IDLE_SECONDS if "pulsegrad_flush" in self._hooks else None)
                burst, waiters, self._waiters = len(self._queue), self._waiters, []
                closing = self._closed
            for _ in range(burst):
                with self._changed:
                    if not self._queue:
                        break
                    call = self._queue.popleft()
                    self._cells -= call.cells
                self._call(call.hook, call.run, *call.payload, call.binding)
                self._open[call.run.id] = _Call("", call.run, call.binding)
                if call.hook == "pulsegrad_run_finished":
                    del self._open[call.run.id]
                    self._troubles.pop(call.run.id, None)
            for call in self._open.values():
                answer = self._call("pulsegrad_flush", call.run, call.binding, bool(waiters))
                self._troubles[call.run.id] = answer if isinstance(answer, str) else None
            self.cpu_seconds = time.thread_time()
            for waiter in waiters:
                waiter.set()
            if closing:
                return

    def request_flush(self) -> threading.Event:
        """An event that is set once all that is queued now has been delivered and flushed."""
        done = threading.Event()
        with self._changed:
            mine = self._thread is threading.current_thread()
            if self._thread is None or self._closed or mine:
                done.set()
            else:
                self._waiters.append(done)
                self._changed.notify()
        return done

    def wait(self, done: threading.Event, deadline: float) -> bool:
        """Wait for a flush, until the deadline or until the sink counts as hung."""
        while not done.is_set():
            if (left := min(deadline, self._called + _HUNG_SECONDS) - time.monotonic()) <= 0:
                return False
            done.wait(min(left, 0.5))
        return True

    def close(self, deadline: float) -> None:
        """Let the thread end, and wait for that until the deadline."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(
                max(0.0, min(deadline, self._called + _HUNG_SECONDS) - time.monotonic())
            )
