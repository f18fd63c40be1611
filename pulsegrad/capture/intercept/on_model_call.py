"""What happens when the loop calls a model."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from threading import get_ident

import torch

from pulsegrad._private.pytorch import hidden_from_modes
from pulsegrad.capture.intercept.framework_methods import FrameworkMethods
from pulsegrad.capture.intercept.loop_state import LoopState
from pulsegrad.capture.intercept.unheard_steps import UnheardSteps
from pulsegrad.capture.moments.calls import ModelCall


class OnModelCall:
    """Tells the recorders of each call that ``ModelCalls`` reports."""

    def __init__(self, loop: LoopState, unheard: UnheardSteps, methods: FrameworkMethods) -> None:
        self._loop, self._unheard, self._methods = loop, unheard, methods
        self.by_thread: Counter[int] = Counter()
        """How many calls have returned. Those of the fast path, which end in a step, are left out."""

    def enter(self, call: ModelCall) -> ExitStack | None:
        """Gives a compiled model's run its chance to see a sampled forward pass."""
        loop = self._loop
        if loop.guard.on:
            if path := loop.shortcut.path:
                loop.guard.run_plainly(path.before_full_call)
            loop.guard.run_plainly(loop.kept.entering, call)
        for recorder in loop.router.recorders:
            trace = recorder.coming.trace
            if trace is None or trace.hooked or not torch.is_grad_enabled():
                continue
            if id(call.module) in trace.index.names:
                with hidden_from_modes():
                    return loop.guard.run(recorder.before_model_call, call)
        return None

    def leave(self, call: ModelCall, output: object) -> None:
        """The call has returned."""
        self.by_thread[get_ident()] += 1
        guard, shortcut = self._loop.guard, self._loop.shortcut
        if not guard.on:
            return
        training, key = torch.is_grad_enabled(), id(call.module)
        if training:
            if self._methods.has_news and not shortcut.path:
                guard.run(self._methods.wrap_imported)
            self._unheard.model_called(key, output)
            guard.run_plainly(self._loop.kept.called, call, output)
            if shortcut.takes_call(call, output):
                return
            if shortcut.serves(key):
                guard.end_fast_path()
        with hidden_from_modes():
            guard.run_unlocked(self._tell_recorders, call, output, training)

    def _tell_recorders(self, call: ModelCall, output: object, training: bool) -> None:
        router, key, has_run = self._loop.router, id(call.module), False
        for recorder in router.recorders:
            if key in recorder.model.index.all_modules:
                has_run = True
                (recorder.model_called if training else recorder.model_evaluated)(call, output)
            else:
                recorder.other_model_called(call)
        if training and not has_run and router.automatic and not call.is_dry_run:
            self._loop.early_calls.append(call.cut_loose())
