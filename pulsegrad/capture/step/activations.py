"""Tells the measurements of each module's call in a sampled step."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from pulsegrad._private import pytorch
from pulsegrad.capture.attribution.trained_model import TrainedModel
from pulsegrad.capture.moments.calls import ModelCall, ModuleCall
from pulsegrad.capture.moments.eager_pass import ModuleRan
from pulsegrad.capture.moments.forward_trace import ForwardTrace
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.step.compiled import CompiledActivations
from pulsegrad.capture.step.measurements import Measurements
from pulsegrad.capture.tensors.nested import first_tensor
from pulsegrad.records import Note

_SCRIPTED = "activations are not observed under TorchScript; gradients, weights and the loss are"


class Activations:
    """For one model. The calls come from forward hooks, or else from ``CompiledActivations``."""

    def __init__(
        self, model: TrainedModel, measurements: Measurements, note: Callable[[Note], None]
    ) -> None:
        self.hook_seconds = 0.0
        """Time taken from training."""
        self._model, self._measurements, self._note = model, measurements, note
        self._compiled = CompiledActivations(model, measurements, note)

    def new_trace(self, hooked: bool) -> ForwardTrace | None:
        """For a step that is to be sampled. None if its modules cannot be followed."""
        if self._model.index.scripted:
            self._note(Note("coverage", "activations", _SCRIPTED))
            return None
        return ForwardTrace(self._model.index, hooked=hooked) if pytorch.CAN_HIDE else None

    def before_model_call(
        self, step: Step, call: ModelCall, ran: ModuleRan, step_seconds: float
    ) -> ExitStack | None:
        """Follow a compiled model through this call. Close the result afterwards."""
        before = self.hook_seconds
        undo = self._compiled.before_call(step, call, ran, step_seconds)
        self.hook_seconds = before  # The caller counts all of this time.
        return undo

    def module_ran(
        self, step: Step, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        """A module has returned. Under checkpointing, it runs again inside backward."""
        if (trace := step.trace) is None:
            return
        began = time.perf_counter()
        is_repeat = trace.calls[name] and pytorch.is_inside_backward()
        if trace.leave(name) or is_repeat:
            info, enabled = trace.index.info.by_name[name], torch.is_grad_enabled()
            try:
                pytorch.set_grad_enabled(False)  # Ctrl-C can keep no_grad() from ending.
                with pytorch.hidden_from_modes():
                    tensor = first_tensor(output)
                    tensor = None if tensor is None else tensor.detach()
                    call = ModuleCall(name, info, module, args, kwargs, output, tensor)
                    self._measurements.tell("recomputed" if is_repeat else "forward", step, call)
            finally:
                pytorch.set_grad_enabled(enabled)
        self.hook_seconds += time.perf_counter() - began

    def step_ended(self, step: Step) -> None:
        """Say what a sampled step could not see."""
        self._compiled.step_ended(step)
