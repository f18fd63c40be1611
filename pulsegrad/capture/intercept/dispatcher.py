"""Sets up the hearing of every model call, backward pass, clipping and update in the process."""

from __future__ import annotations

import threading
from collections import deque
from contextlib import ExitStack
from functools import partial
from typing import cast

from pulsegrad._private import pytorch, saved_tensors, swapping
from pulsegrad.capture.attribution.backward_passes import BackwardPasses
from pulsegrad.capture.incidents.kept_passes import KeptPasses
from pulsegrad.capture.intercept import process_events
from pulsegrad.capture.intercept.clipping import Clips
from pulsegrad.capture.intercept.forward import ForwardHooks
from pulsegrad.capture.intercept.framework_calls import FrameworkCalls
from pulsegrad.capture.intercept.framework_methods import FrameworkMethods
from pulsegrad.capture.intercept.grad_scaler import Scaling
from pulsegrad.capture.intercept.guard import Guard
from pulsegrad.capture.intercept.hand_updates import HandUpdates
from pulsegrad.capture.intercept.loop_state import LoopState
from pulsegrad.capture.intercept.model_calls import ModelCalls
from pulsegrad.capture.intercept.on_backward import OnBackward
from pulsegrad.capture.intercept.on_clipping import OnClipping
from pulsegrad.capture.intercept.on_model_call import OnModelCall
from pulsegrad.capture.intercept.on_scaler import OnScaler
from pulsegrad.capture.intercept.on_update import OnUpdate
from pulsegrad.capture.intercept.optimizer_hooks import OptimizerHooks
from pulsegrad.capture.intercept.optimizer_views import OptimizerViews
from pulsegrad.capture.intercept.shortcut import Shortcut
from pulsegrad.capture.intercept.taps import Taps
from pulsegrad.capture.intercept.unheard_steps import UnheardSteps
from pulsegrad.capture.pause import pause
from pulsegrad.capture.step.loop_skips import LoopSkips
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.step.router import Router, RunFactory
from pulsegrad.capture.tensors.norms import NormPlans
from pulsegrad.records import Note

_MOST_EARLY_CALLS = 4
"""So many calls are kept for a model that has no run yet."""
_NO_SAVED_TENSORS = Note(
    "coverage",
    "saved tensors",
    "with checkpointing on a torch before 2.8, attention logits and the origin of a NaN "
    "may not be observed",
)


class Dispatcher:
    """Connects torch's calls to the recorders that they concern. An ``on_*`` file handles each kind.

    Nothing but ``TrainingStopped`` is raised into training: any other error switches capture off.
    Nothing is attached to a model or an optimizer, so both can still be copied, saved and scripted.

    Several threads may each train a model. One of them can free a gradient while another reads it,
    which crashes the process. So a call reaches only the recorders of its own thread, and those
    whose parameters it involves.
    """

    def __init__(self, host: RunFactory) -> None:
        self.lock = threading.RLock()
        self.passes = BackwardPasses()
        self._host, self._undo = host, ExitStack()
        plans, skips, scaling = NormPlans(), LoopSkips(), Scaling()
        clips = Clips(plans)
        shortcut = Shortcut(self.lock, plans, self.passes, clips, skips, self.switch_off)
        self._hooks = ForwardHooks(lambda: self._guard.on and not pause.depth)
        self._hooks.keep_from_compiler(self._undo)
        self._taps = Taps(self._undo, host.fail, shortcut.notice_unusual)
        self.kept = cast(KeptPasses, self._taps.by_class[KeptPasses])
        self.kept.scale = scaling.in_gradients
        self._undo.callback(self.kept.close)
        self.router = Router(host, plans, self._hooks, self.passes, self._taps.by_class)
        self._guard = Guard(self.lock, shortcut, self.router, self.switch_off)
        self._loop = LoopState(
            guard=self._guard,
            router=self.router,
            shortcut=shortcut,
            model_calls=ModelCalls(shortcut, host.fail),
            early_calls=deque(maxlen=_MOST_EARLY_CALLS),
            kept=self.kept,
            passes=self.passes,
            clips=clips,
            scaling=scaling,
            skips=skips,
            by_hand=HandUpdates(plans),
            views=OptimizerViews(self.router, self.passes, plans),
        )
        self._clipping = OnClipping(self._loop, host.note)
        self._updates = OnUpdate(self._loop, self._clipping)
        self._unheard = UnheardSteps(self._loop, self._updates)
        self._listen()
        for name, loss in pytorch.missing.items():
            host.note(Note("coverage", name, f"this torch lacks {name}, so {loss}"))

    def _listen(self) -> None:
        loop, undo, note = self._loop, self._undo, self._host.note
        scaler = OnScaler(loop, self._clipping, self._updates)
        frameworks = FrameworkCalls(loop, self._clipping, self._updates)
        methods = FrameworkMethods(frameworks, scaler, undo, note)
        self._calls = OnModelCall(loop, self._unheard, methods)
        loop.model_calls.listen(undo, self._calls.enter, self._calls.leave)
        OnBackward(loop, self._updates, self._unheard, methods, self._taps).listen(undo)
        self._clipping.listen(undo)
        scaler.listen(undo)
        OptimizerHooks.listen(undo, self._updates)
        process_events.listen_to_cuda_graphs(undo, self._before_cuda_graph)
        process_events.listen_to_group(undo, partial(self._guard.run, self._host.group_changed))
        swapping.overlook_our_references()
        saved_tensors.watch_saved_hooks(undo, partial(note, _NO_SAVED_TENSORS))

    @property
    def seconds(self) -> float:
        """Time taken from training."""
        return self._guard.seconds + self._loop.shortcut.seconds

    @property
    def stepped(self) -> bool:
        """Whether any optimizer has stepped."""
        return self._updates.count > 0

    def model_calls(self, thread: int) -> int:
        """A count that rises while this thread calls models, compiled or not, between steps."""
        return self._calls.by_thread[thread]

    def expect_changes(self) -> None:
        """Take the full path through the next step."""
        self._guard.end_fast_path()

    def retire(self, recorder: StepRecorder) -> None:
        """Finish a recorder's open step, and give it no more."""
        if recorder.is_on_this_thread:
            self._guard.run(self._unheard.record_skipped)
        self._guard.run(recorder.end)
        self.router.remove(recorder)

    def _before_cuda_graph(self) -> None:
        """A copy by the worker would spoil the capture, so it is left with nothing to copy."""
        if self._guard.on:
            self._host.note(Note("coverage", "cuda graph", "CUDA graphs run unobserved"))
            self._host.drain()

    def switch_off(self, error: BaseException) -> None:
        """Stop capturing after an error of our own, and say so."""
        self._stop()
        self.kept.close()
        self._host.fail("capture", error)

    def close(self) -> None:
        """Leave torch as it was."""
        self._stop()
        self._loop.early_calls.clear()
        self._loop.skips.forget_output()
        self._undo.close()

    def _stop(self) -> None:
        self._guard.close()
        self._loop.shortcut.close()
        self._hooks.remove()
