"""Opens the fast path after a plain step, and closes it again at anything unusual."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Set
from threading import RLock, get_ident
from time import perf_counter, sleep
from typing import Any

from torch.optim import Optimizer

from pulsegrad.capture.attribution.backward_passes import BackwardPasses
from pulsegrad.capture.intercept.clipping import Clips
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.step import MOST_CALLS
from pulsegrad.capture.pause import pause
from pulsegrad.capture.step.fast.noted_calls import PlainModules, batch_shape, still_plain
from pulsegrad.capture.step.fast.on_device import DevicePath
from pulsegrad.capture.step.fast.on_host import HostPath
from pulsegrad.capture.step.fast.path import FastPath, Surroundings
from pulsegrad.capture.step.fast.retries import Retries
from pulsegrad.capture.step.loop_skips import LoopSkips
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors.norms import NormPlans

_Take = Callable[[FastPath, Any, Any, Any], bool]
_PATIENCE, _NAP = 1.0, 1e-4
"""Seconds for which another thread waits until the path's own has left it, and between looks."""


class Shortcut:
    """Holds the process's fast path, if it has one. Each call is offered to it first."""

    def __init__(
        self,
        lock: RLock,
        plans: NormPlans,
        passes: BackwardPasses,
        clips: Clips,
        skips: LoopSkips,
        switch_off: Callable[[BaseException], None],
    ) -> None:
        self.path: FastPath | None = None
        """It may hold notes on the present step, until ``hand_over``."""
        self.usable: FastPath | None = None
        """The same, for as long as it may take further calls."""
        self._is_busy = False
        """Whether the path's own thread is at work in it. A lock for that would cost much more."""
        self.seconds = 0.0
        """Time taken from training."""
        self._lock, self._plans, self._passes, self._clips = lock, plans, passes, clips
        self._skips, self._switch_off = skips, switch_off
        self._latest_calls: deque[tuple[int, object]] = deque(maxlen=MOST_CALLS)
        """Since the last full step: the id of each module called, and the shape of its batch."""
        self._earlier_shapes: Set[object] = frozenset()
        """The shapes that the model was given up to that step."""
        self._served_shapes: Set[object] = frozenset()
        """Those that the fast path was serving until this step, such as an epoch's last."""
        self._served_modules: PlainModules = {}
        """The modules that it was serving with them."""
        self._retries = Retries()

    def notice_unusual(self) -> None:
        """The next call takes the full path. Any thread may call this."""
        self.usable = None

    def close(self) -> None:
        """Capture has ended."""
        self.path = self.usable = None

    def offer(self, take: _Take, path: FastPath, subject: Any, first: Any, second: Any) -> bool:
        """Try one of the path's ``take_`` methods. False if the full path must take the call."""
        if path.thread != get_ident() or pause.depth:
            return False
        began = perf_counter()
        try:
            self._is_busy = True
            return self.usable is path and take(path, subject, first, second)
        except Exception as error:
            self._switch_off(error)
            return False
        finally:
            self._is_busy = False
            self.seconds += perf_counter() - began

    def serves(self, key: int) -> bool:
        """Whether there is a fast path for the model that has the module with this id."""
        return self.path is not None and key in self.path.recorder.model.index.all_modules

    def takes_call(self, call: ModelCall, output: object) -> bool:
        """For a training call that came the full way. False if the full path must take it."""
        path, key = self.usable, id(call.module)
        self._latest_calls.append((key, batch_shape(call.args, call.kwargs)))
        return path is not None and self.serves(key) and path.calls.take(call, output)

    def end_step(self, path: FastPath) -> None:
        """The update of a step that took the fast path has been made."""
        began, recorder = perf_counter(), path.recorder
        try:
            self._is_busy = True
            if self.path is path and recorder.count < path.planner.wake_at:
                number = recorder.after_routine_update(began)
            else:
                self._is_busy = False
                number = self._end_step_and_plan(path, began)
        except Exception as error:
            self._switch_off(error)
            return
        finally:
            self._is_busy = False
            self.seconds += perf_counter() - began
        if number is not None:  # Otherwise another thread has ended the run.
            recorder.run.stepped_again(number)

    def _end_step_and_plan(self, path: FastPath, now: float) -> int | None:
        with self._lock:
            if (number := path.recorder.after_routine_update(now)) is not None:
                if self.path is not path:
                    path.recorder.plan_next_step()
                elif not path.wake():
                    self._leave(path)
            return number

    def _leave(self, path: FastPath) -> None:
        self.path = self.usable = None
        if path.thread != get_ident():
            deadline = perf_counter() + _PATIENCE
            while self._is_busy and perf_counter() < deadline:
                sleep(_NAP)
        path.leave()
        self._served_shapes, self._served_modules = path.served_shapes, path.calls.modules
        self._retries.path_ended(has_served=bool(path.served_shapes))

    def hand_over(self) -> None:
        """The full path takes over, with what the fast path has noted of the step so far."""
        if path := self.path:
            self._leave(path)
            if clip := path.hand_over(self._passes):
                self._clips.add(clip)

    def after_full_step(self, recorder: StepRecorder | None, optimizer: Optimizer) -> None:
        """``recorder`` is given if its step had the process to itself."""
        calls, self._latest_calls = self._latest_calls, deque(maxlen=MOST_CALLS)
        served, self._served_shapes = self._served_shapes, frozenset()
        modules, self._served_modules = self._served_modules, {}
        last = recorder.latest if recorder else None
        if not (recorder and last):
            return
        own = recorder.model.index.all_modules
        latest = frozenset(shape for key, shape in calls.copy() if key in own)
        # New shapes must come twice: batches that vary would have a path made for each, in vain.
        shapes = served or (latest if latest == self._earlier_shapes else frozenset())
        self._earlier_shapes = latest
        if not self._retries.count_full_step():
            return
        kind = HostPath if recorder.device_type == "cpu" else DevicePath
        # Only its shape tells the fast path of a short batch.
        if shapes and None not in shapes and kind.fits(recorder, optimizer, last):
            around = Surroundings(recorder, self._plans, self._skips, shapes)
            path = kind(optimizer, last, around)
            if served:
                path.calls.modules = still_plain(modules, own)
            self.path = self.usable = path
