"""What happens when the loop calls backward."""

from __future__ import annotations

import operator
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pulsegrad._private import pytorch
from pulsegrad._private.pytorch import frame_compiler, graph_task
from pulsegrad._util.patching import swap
from pulsegrad.capture.attribution.backward_pass import BackwardPass, has_no_loss, loss_value
from pulsegrad.capture.intercept.framework_methods import FrameworkMethods
from pulsegrad.capture.intercept.loop_state import LoopState
from pulsegrad.capture.intercept.on_update import OnUpdate
from pulsegrad.capture.intercept.taps import Taps
from pulsegrad.capture.intercept.unheard_steps import UnheardSteps
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.pause import pause
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors import graph

_DORMANT = 50
"""After this many steps of other optimizers, graphs are no longer searched for a model."""
_is_young = operator.attrgetter("is_young")


class _Thread(threading.local):
    running: tuple[BackwardPass | None, Sequence[StepRecorder]] | None = None
    """The pass that is running, and the runs that it concerns."""


def _depth() -> int:
    """How many calls of ``torch.autograd.backward`` are on this thread's stack."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_name == "backward" and code.co_filename == __file__ for code in codes)


class OnBackward:
    """Finds the models that a pass reaches, and tells their recorders."""

    def __init__(
        self,
        loop: LoopState,
        updates: OnUpdate,
        unheard: UnheardSteps,
        methods: FrameworkMethods,
        taps: Taps,
    ) -> None:
        self._loop, self._updates, self._unheard = loop, updates, unheard
        self._methods, self._taps = methods, taps
        self._thread = _Thread()

    def listen(self, undo: ExitStack) -> None:
        """Wrap ``torch.autograd.backward``."""
        original = torch.autograd.backward

        def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():  # If that breaks the graph, this runs again.
                return original(tensors, *args, **kwargs)
            if frame_compiler():
                call = pytorch.outside_compiler
                must_leave = call(self._enter, tensors, args, kwargs)
            else:
                call, must_leave = operator.call, self._enter(tensors, args, kwargs)
            try:
                return original(tensors, *args, **kwargs)
            except Exception:
                call(self._raised)
                raise
            finally:
                if must_leave:
                    call(self._leave)

        swap(undo, torch.autograd, "backward", pytorch.not_compiled(original, backward))

    def _enter(self, tensors: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """True if ``_leave`` must follow. Reentrant checkpoints' inner passes do not count."""
        if graph_task() != -1:
            return False
        shortcut = self._loop.shortcut
        path = shortcut.usable
        if path and shortcut.offer(FastPath.take_loss, path, tensors, args, kwargs):
            if path.is_on_device:
                self._thread.running = None, ()
            return path.is_on_device
        # Tensor subclasses call backward twice over. Otherwise Ctrl-C kept the last pass open.
        if self._thread.running and _depth() > 1:
            return False
        if not pause.depth:
            self._unheard.before_pass()
        begun = self._thread.running = self._loop.guard.run(self._begin, tensors, args, kwargs)
        return begun is not None

    def _begin(
        self, tensors: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[BackwardPass, list[StepRecorder]] | None:
        loop = self._loop
        loop.skips.forget_output()  # The fast path may have just told of it.
        if isinstance(tensors, Tensor):
            tensors = (tensors,)
        elif not isinstance(tensors, list | tuple):
            return None
        for tensor in tensors:
            if isinstance(tensor, Tensor) and not pytorch.is_real(tensor):
                return None
        if self._methods.has_news:
            self._methods.wrap_imported()
        only = graph.listed_inputs(args[4] if len(args) > 4 else kwargs.get("inputs"))
        weights = args[0] if args else kwargs.get("grad_tensors")
        relay = weights is not None and has_no_loss(tensors)
        loss = None if relay else loss_value(tensors, weights)
        roots, recorders = graph.roots_of(tensors), loop.router.recorders
        awake = recorders
        if len(recorders) > 1:
            awake = tuple(r for r in recorders if self._updates.count - r.last_turn < _DORMANT)
        thorough = not awake or any(map(_is_young, awake)) or loop.by_hand.wants_whole_graph
        loss_graph = LossGraph(tensors, roots, loss, is_weighted=weights is not None)
        models, notes = [r.model.in_graphs for r in awake], self._taps.notes_on(loss_graph)
        item = loop.passes.begin(loss, roots, only, models, thorough, relay, notes)
        reached = [r for r in recorders if not item.reach.isdisjoint(r.model.in_graphs)]
        for recorder in reached:
            recorder.move_to(item.thread)
        concerned = reached or [recorder for recorder in awake if recorder.thread == item.thread]
        for recorder in recorders:
            if recorder.thread == item.thread:
                first = partial(self._is_first, recorder, item) if recorder in concerned else None
                recorder.before_backward(loss_graph, first)
        loop.views.close()
        loop.views.masters.before_pass(item, roots, self._is_unknown(item))
        return item, concerned

    def _is_unknown(self, item: BackwardPass) -> bool:
        """Whether a pass reaches no model that has taken a step."""
        for recorder in self._loop.router.recorders:
            if recorder.count and not item.reach.isdisjoint(recorder.model.reach):
                return False
        return True

    def _is_first(self, recorder: StepRecorder, item: BackwardPass) -> bool:
        if item.reach.isdisjoint(recorder.model.in_graphs):  # FSDP may hide the parameters.
            return not recorder.coming.passes
        if not recorder.coming.passes and item.number == recorder.last_pass + 1:
            return True
        model = recorder.model
        return len(self._loop.passes.pending(model.reach, recorder.last_pass, model.gathered)) == 1

    def _raised(self) -> None:
        """The loop may catch that and go on, as after running out of memory."""
        if graph_task() != -1:
            return
        passes, (item, _) = self._loop.passes, self._thread.running or (None, ())
        # A pass of the fast path gets the next number, when the guard has that path hand over.
        self._loop.guard.run(passes.forget, item.number if item else passes.count + 1)

    def _leave(self) -> None:
        """The pass has run, or raised."""
        (item, concerned), self._thread.running = self._thread.running or (None, ()), None
        if item or not (path := self._loop.shortcut.path):
            for recorder in self._loop.guard.run(self._end, item, concerned) or ():
                recorder.report_step()
        elif path.is_on_device:
            self._loop.guard.run_plainly(path.watch_gradients)

    def _end(
        self, item: BackwardPass | None, concerned: Sequence[StepRecorder]
    ) -> list[StepRecorder]:
        loop, leaves = self._loop, item.leaves if item else ()
        if item:
            loop.views.masters.after_pass(item, self._is_unknown(item))
            loop.passes.end(item)
        if loop.clips.waiting:
            loop.clips.drop_stale()
        stepped = [
            recorder
            for recorder in loop.router.recorders
            if recorder.last_pass == loop.passes.count and recorder.is_on_this_thread
        ]
        for recorder in (*stepped, *concerned):
            recorder.after_backward(loop.scaling.in_gradients if recorder in concerned else None)
        return stepped + self._unheard.after_pass(item, leaves) if item else stepped
