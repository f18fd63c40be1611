"""The fast path on an accelerator.

A device that keeps up with the host gives each number within microseconds, and its steps are taken
as those on the CPU are. That is where time on the host counts. While a device is behind, a step
leaves a record with tensors, and its gradients are judged at the next step.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from pulsegrad._private.pytorch import foreach_norm, set_grad_enabled
from pulsegrad._util.devices import unless_device_fails
from pulsegrad.capture.moments.update import GradientNorms, NormReading
from pulsegrad.capture.step.fast.path import (
    FastPath,
    Norms,
    Surroundings,
    UnreadNorms,
    grad_of,
)
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.tensors.arrival import PromptReader, is_free
from pulsegrad.capture.tensors.norms import scalar


class DevicePath(FastPath):
    """Never waits for a device that has work to do, except for the loss, as the full path does."""

    def __init__(self, optimizer: Optimizer, last: StepRecord, around: Surroundings) -> None:
        super().__init__(optimizer, last, around)
        (self._counted,) = last.stepped.values()
        self._reader = PromptReader(self._device)
        self._has_caught_up = False
        """Whether the norms of all earlier steps are known to have been judged."""

    @staticmethod
    def can_read(last: StepRecord, parameters: list[Tensor]) -> bool:
        is_dense = not any(p.grad is not None and p.grad.is_sparse for p in parameters)
        return last.losses[0] is not None and is_dense and is_free(parameters[0])

    def _read_loss(self, loss: Tensor) -> float | Tensor | None:
        if not (loss.numel() == 1 and loss.is_floating_point() and loss.device == self._device):
            return None
        if (copy := self._reader.read(loss.detach())) is None:
            return scalar(loss)
        value: float = copy.item()
        return value if self._catch_up() and self._is_usual_loss(value) else None

    def _read_norms(self, parameters: list[Tensor], total: Tensor | None) -> Norms | None:
        grads = list(map(grad_of, parameters))
        if not self._has_all_gradients:
            pairs = zip(self._read_ids, grads, strict=True)
            present = [key for key, grad in pairs if grad is not None]
            if [tuple(present)] != self._parts:
                return None
            grads = [grad for grad in grads if grad is not None]
        try:
            norms = foreach_norm(grads)
            values = torch.stack(tuple(norms) if total is None else (*norms, total))
        except (TypeError, RuntimeError):  # A gradient is missing, or the device failed.
            return None
        if values.requires_grad:  # As after ``backward(create_graph=True)``.
            return None
        if type(self._loss) is not float or (copy := self._reader.read(values)) is None:
            if total is None:
                return values, None, None
            return values[:-1], None, values[-1]
        each = copy.tolist()
        clipped_by = None if total is None else each.pop()
        known, whole = self._known, math.hypot(*each)
        is_in_range = known.lowest_norm <= whole <= known.highest_norm
        if not is_in_range or len(each) - each.count(0.0) != known.present:
            return None
        return each, whole, clipped_by

    def _is_usual_loss(self, loss: float) -> bool:
        return -math.inf < loss < self._known.loss_bar

    def _catch_up(self) -> bool:
        """Judge norms that were put off, once this step's loss has come, and so they have too.

        False if they may be bad, so that the full path must judge them.
        """
        if not self._has_caught_up:
            judges = self.recorder.bad_steps, self.recorder.planner.trigger
            self._has_caught_up = all(judge.catch_up(self._key) for judge in judges)
            self._known.update_histories()
        return self._has_caught_up

    def _put_off(self, norms: UnreadNorms, parameters: list[Tensor], rate: float) -> bool:
        recorder, key = self.recorder, self._key
        readings = [GradientNorms(self._as_parts(norms), False, self._clip())]
        self._known.update_histories()
        is_usual = False  # If the device has failed, the full path keeps what it can of the step.
        with unless_device_fails():
            reading, loss = NormReading(readings, None), self._await_loss()
            is_usual = loss is not None and self._catch_up() and self._is_usual_loss(loss)
        if not is_usual or loss is None:
            return False
        self._pass_on_sound_calls()
        if self._spared_nodes is not None:
            self.calls.tell()
            self._kept.keep_spared(self._spared_nodes, loss)
        record = StepRecord(0, recorder.model.index)
        record.add_optimizer(key, self._counted, recorder.model.index, [loss], None)
        record.add_norms(readings, parameters)
        record.values.update(dict.fromkeys(self._rate_stats, rate))
        number = recorder.before_routine_update(record)
        self._has_caught_up = False
        recorder.planner.trigger.put_off(key, reading)
        enabled = torch.is_grad_enabled()
        try:
            recorder.bad_steps.put_off_routine(number, key, reading, parameters)
        finally:
            set_grad_enabled(enabled)  # Ctrl-C can keep a no_grad() from ending.
        return True

    def _await_loss(self) -> float | None:
        if isinstance(self._loss, float):
            return self._loss
        return self._kept.routine.loss if self._kept.routine else None
