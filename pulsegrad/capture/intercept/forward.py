"""Global forward hooks, which exist only while some run waits for a sampled forward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from pulsegrad._private import dynamo, pytorch
from pulsegrad._private.pytorch import HOOK_CHECK, forget_forward_hook, outside_compiler, skip_code
from pulsegrad._util.patching import swap
from pulsegrad.capture.step.recorder import StepRecorder

_KWARGS = {"with_kwargs": True} if torch.__version__ >= "2.6" else {}
_MOST_CALLS = 200_000
"""A run waits for its next step through this many calls of modules. It may have ended."""


class ForwardHooks:
    """Hands each module's calls to the run that the module belongs to."""

    def __init__(self, listening: Callable[[], bool]) -> None:
        self._listening = listening
        self._recorders: dict[StepRecorder, int] = {}
        """For each, the call at which it stops waiting. It is replaced, never changed."""
        self._calls = 0
        self._undo: ExitStack | None = None
        self._met_compiler = self._is_told = False

    def keep_from_compiler(self, undo: ExitStack) -> None:
        """Stand down once compiled code calls a module. A compiled loss or optimizer calls none."""
        self._met_compiler = pytorch.compiled_forward()
        self._is_told = dynamo.before_tracing_module(undo, self._stand_down)

    @property
    def barred(self) -> bool:
        """Whether the hooks would make compiled code compile again."""
        return self._met_compiler or (not self._is_told and pytorch.compiled_forward())

    def add(self, recorder: StepRecorder) -> None:
        """Start to serve a run."""
        self._recorders = {**self._recorders, recorder: self._calls + _MOST_CALLS}
        if self._undo is None:
            self._undo = undo = ExitStack()
            undo.callback(
                forget_forward_hook, modules.register_module_forward_pre_hook(self._before)
            )
            after = modules.register_module_forward_hook(self._after, always_call=True, **_KWARGS)
            undo.callback(forget_forward_hook, after)
            if check := getattr(modules, HOOK_CHECK, None):
                swap(undo, modules, HOOK_CHECK, partial(self._give_way, check))

    def remove(self, recorder: StepRecorder | None = None) -> None:
        """Stop serving one run, or all."""
        self._recorders = {
            t: end for t, end in self._recorders.items() if recorder not in (None, t)
        }
        if not self._recorders and (undo := self._undo):
            self._undo = None
            undo.close()

    def _give_way(self, check: Callable[[], object]) -> object:
        """A compiled module is about to run, and must neither trace our hooks nor warn of them."""
        if not torch.compiler.is_compiling():
            outside_compiler(self._stand_down)
        return check()

    skip_code(_give_way.__code__)

    def _stand_down(self) -> None:
        self._met_compiler = True
        for recorder in self._recorders:
            recorder.hooks_gave_way()
        self.remove()

    def _before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for recorder in self._recorders:
            trace = recorder.coming.trace
            if trace and id(module) in trace.index.names and self._sees(recorder):
                trace.enter()

    def _after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._calls += 1
        for recorder, end in self._recorders.items():
            if self._calls > end:
                self.remove(recorder)
            trace = recorder.coming.trace
            if trace and (name := trace.index.names.get(id(module))) and self._sees(recorder):
                # torch 2.5 passes no keyword arguments, and nor does any when forward raises.
                kwargs, output = rest if len(rest) == 2 else ({}, rest[0])
                recorder.module_ran(name, module, args, kwargs, output)

    def _sees(self, recorder: StepRecorder) -> bool:
        return self._listening() and recorder.in_training_mode() and not pytorch.is_tracing()
