"""The rolling profiler window, and snapshots of whichever profiler is recording."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from torch.autograd import profiler as autograd_profiler
from torch.autograd.profiler import record_function

from pulsegrad._private import profiler
from pulsegrad.records import Note
from pulsegrad.settings import Profile
from pulsegrad.store import evidence
from pulsegrad.swap import swap

_SNAPSHOT_SECONDS = 4


def _in_compiled_code() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "compile_wrapper":
            return True
    return False


class Rolling:
    """Windows are cycled on the thread that made this. ``snapshot`` is for any thread."""

    def __init__(
        self, plan: Profile, folder: Path, undo: ExitStack, note: Callable[[Note], None]
    ) -> None:
        self._plan, self._folder, self._note = plan, folder, note
        self._lock = threading.RLock()
        self._thread, self._pid = threading.get_ident(), os.getpid()
        self._on = plan.rolling
        self._recording = False
        self._start: Callable[[], None] | None = None
        self._previous: Any = None
        self._position = self._windows = 0
        self._annotations: dict[int, record_function] = {}
        self._enter: Callable[..., Any] = record_function.__enter__
        self._exit: Callable[..., Any] = record_function.__exit__
        if self._on and threading.current_thread() is not threading.main_thread():
            self._give_up("init() ran off the main thread, so no rolling profile is kept")
        if self._on and profiler.user_has_one():
            self._yield()
        if not self._on:
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Else each window prints two lines.
        for name in profiler.STARTERS:
            swap(undo, autograd_profiler, name, self._yielding(getattr(autograd_profiler, name)))
        self._follow_annotations(undo)
        undo.callback(self._close)
        self._advance(may_start=True)

    def _follow_annotations(self, undo: ExitStack) -> None:
        def enter(annotation: record_function) -> Any:
            if threading.get_ident() == self._thread:
                self._annotations[id(annotation)] = annotation
            return self._enter(annotation)

        def leave(annotation: record_function, *error: Any) -> Any:
            self._annotations.pop(id(annotation), None)
            return self._exit(annotation, *error)

        swap(undo, record_function, "__enter__", enter)
        swap(undo, record_function, "__exit__", leave)

    def _yielding(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def start(*args: Any, **kwargs: Any) -> Any:
            if self._on:
                self._yield()
            return original(*args, **kwargs)

        return start

    def _yield(self) -> None:
        self._give_up("your own profiler is in use: ours has stopped, and yours is the one rescued")

    def _give_up(self, why: str) -> None:
        self._close()
        self._note(Note("coverage", "profile", why))

    def _close(self) -> None:
        self._on = False
        if self._pid == os.getpid() and threading.get_ident() == self._thread:
            with self._lock, self._between_annotations():
                if self._start:
                    self._begin()
                self._end()

    def _between_annotations(self) -> ExitStack:
        """An annotation that opens in one window and closes in the next crashes the process."""
        reopen = ExitStack()
        for annotation in reversed([*self._annotations.values()]):
            self._exit(annotation, None, None, None)
            reopen.callback(self._enter, annotation)
        return reopen

    def _begin(self) -> None:
        (self._start or profiler.prepare())()
        self._start, self._recording = None, True

    def _end(self) -> None:
        if self._recording:
            self._recording, self._previous = False, profiler.stop()

    def step(self) -> None:
        """After each step."""
        if not self._on:
            return
        if threading.get_ident() != self._thread:
            self._give_up("training runs on another thread than init() did, so it is not profiled")
            return
        plan = self._plan
        self._position += 1
        if self._position < plan.wait + plan.warmup + plan.active and self._recording:
            return
        with self._lock, self._between_annotations():
            ended = self._recording
            if ended:
                self._end()
                self._position, self._windows = 0, self._windows + 1
                if plan.save_every and self._windows % plan.save_every == 0:
                    self._write([self._previous])
                    self._previous = None
            # A compiled region is an annotation that we cannot close, so let it end first.
            self._advance(may_start=not (ended and _in_compiled_code()))

    def _advance(self, may_start: bool) -> None:
        if may_start and self._position >= self._plan.wait + self._plan.warmup:
            self._begin()
        elif may_start and self._position >= self._plan.wait and self._start is None:
            self._start = profiler.prepare()

    def _write(self, results: list[Any], earlier: bool = False) -> None:
        """Export windows as one trace, after the one on disk if ``earlier``."""
        target = self._folder / evidence.TRACE
        partial = target.with_name(f".trace-{os.getpid()}.json")
        traces = [evidence.read_text(target)] if earlier and target.exists() else []
        for result in results:
            result.save(str(partial))
            traces.append(evidence.read_text(partial) if earlier or len(results) > 1 else "")
        if len(traces) > 1:
            *older, last = (json.loads(text, strict=False) for text in traces)
            last["traceEvents"][:0] = [event for trace in older for event in trace["traceEvents"]]
            partial.write_text(json.dumps(last))
        partial.replace(target)

    def snapshot(self) -> None:
        """Write the last steps, those in flight included, and leave the profiler as it is.

        Stopping a profiler from another thread destroys it, so that is done in a forked copy.
        """
        if not self._lock.acquire(timeout=2):
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
                child = os.fork()
            if child == 0:
                self._snapshot_here()
        finally:
            self._lock.release()
        deadline = time.monotonic() + _SNAPSHOT_SECONDS + 0.3
        with suppress(ChildProcessError):
            while os.waitpid(child, os.WNOHANG) == (0, 0):
                if time.monotonic() > deadline:
                    os.kill(child, signal.SIGKILL)
                time.sleep(0.01)

    def _snapshot_here(self) -> None:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_SNAPSHOT_SECONDS)
            results = [self._previous] if self._previous is not None else []
            if profiler.adopt():
                results.append(profiler.stop())
            if results:
                self._write(results, earlier=self._previous is None and self._windows > 0)
        finally:
            os._exit(0)
