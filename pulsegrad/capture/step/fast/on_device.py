"""The fast path on an accelerator.

A device that keeps up with the host gives each number within microseconds, and its steps are taken
as those on the CPU are. That is where time on the host counts. While a device is behind, a step
leaves a record with tensors, and its gradients are judged at the next step.
"""

from __future__ import annotations

import math
import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pulsegrad._private.pytorch import foreach_norm, set_grad_enabled, version
from pulsegrad._util.devices import is_device_error
from pulsegrad.capture.moments.calls import device_random_state
from pulsegrad.capture.moments.update import GradientNorms, NormReading
from pulsegrad.capture.step.fast.path import FastPath, Gradients, Surroundings, grad_of
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.tensors.arrival import PromptReader, is_free
from pulsegrad.capture.tensors.norms import scalar


class DevicePath(FastPath):
    """Never waits for a device that has work to do, except for the loss, as the full path does."""

    is_on_device = True

    def __init__(self, optimizer: Optimizer, last: StepRecord, around: Surroundings) -> None:
        super().__init__(optimizer, last, around)
        (self._counted,) = last.stepped.values()
        self._device_state = device_random_state(self._device)
        self._reader = PromptReader(self._device)
        self._has_all_gradients = self._parts == [self._ids]
        self._has_put_off = True
        """Whether the norms of an earlier step may still await their judgement."""

    @staticmethod
    def can_read(last: StepRecord, parameters: list[Tensor]) -> bool:
        is_dense = not any(p.grad is not None and p.grad.is_sparse for p in parameters)
        return last.losses[0] is not None and is_dense and is_free(parameters[0])

    def _read_loss(self, loss: Tensor) -> float | Tensor | None:
        if not (loss.numel() == 1 and loss.is_floating_point() and loss.device == self._device):
            return None
        if (copy := self._reader.read(loss.detach())) is None:
            return scalar(loss)
        if self._has_put_off and not self._judge_earlier_step():
            return None
        value: float = copy.item()
        return value if -math.inf < value < self._known.loss_bar else None

    def _read_gradients(self, parameters: list[Tensor], total: Tensor | None) -> Gradients | None:
        grads = list(map(grad_of, parameters))
        if not self._has_all_gradients:
            present = [key for key, grad in zip(self._ids, grads, strict=True) if grad is not None]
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
            return (values, None, None) if total is None else (values[:-1], None, values[-1])
        numbers = copy.tolist()
        clipped_by = None if total is None else numbers.pop()
        norm = math.hypot(*numbers)
        return (numbers, norm, clipped_by) if self._is_usual(numbers, norm) else None

    def _is_usual(self, norms: list[float], norm: float) -> bool:
        known, present = self._known, len(norms) - norms.count(0.0)
        is_in_range = known.lowest_norm <= norm <= known.highest_norm
        return is_in_range and present == self.recorder.trigger.present(self._key)

    def watch_gradients(self) -> None:
        leaf = self._leaf() if self._leaf else None
        if leaf is None or (grad := leaf.grad) is None:
            return
        self._gradient = weakref.ref(grad), version(grad)
        # Numbers that are known are usual, and no reason for the loop to skip the step.
        if clipping := self._clipping:
            if type(total := clipping[1][2]) is not float:
                self._skips.watch([leaf], None, total, {})
        elif type(self._loss) is not float:
            self._skips.watch([leaf], self._loss, None, {})

    # While the device is behind

    def _accept_unread(self, gradients: Gradients, parameters: list[Tensor], rate: float) -> bool:
        recorder, key = self.recorder, self._key
        readings = [GradientNorms(self._as_parts(gradients), False, self._clip())]
        try:
            reading = NormReading(readings, None)
            if (loss := self._usual_loss()) is None:
                return False
        except RuntimeError as error:
            if not is_device_error(error):  # The full path keeps what it can of such a step.
                raise
            return False
        if self._nodes is not None:
            self.tell_calls()
            self._kept.keep_spared(self._nodes, loss)
        record = StepRecord(0, recorder.model.index)
        record.add_optimizer(key, self._counted, recorder.model.index, [loss], None)
        record.add_norms(readings, parameters)
        number = recorder.before_routine_update(partial(self._queue_record, record, rate))
        self._has_put_off = True
        recorder.trigger.put_off(key, reading)
        enabled = torch.is_grad_enabled()
        try:
            recorder.bad_steps.put_off_routine(number, key, reading, parameters)
        finally:
            set_grad_enabled(enabled)  # Ctrl-C can keep a no_grad() from ending.
        self._skips.stepped()
        return True

    def _usual_loss(self) -> float | None:
        """Wait for the loss. None if it is not routine, or the step before this one was not."""
        if isinstance(self._loss, float):
            self._known.update_histories()
            return self._loss
        loss = self._kept.routine.loss if self._kept.routine else None
        if loss is None or not self._judge_earlier_step():
            return None
        return loss if -math.inf < loss < self._known.loss_bar else None

    def _judge_earlier_step(self) -> bool:
        """Its norms came before this step's loss. False if the full path must judge them."""
        recorder, key = self.recorder, self._key
        is_routine = recorder.bad_steps.catch_up(key) and recorder.trigger.catch_up(key)
        self._known.update_histories()
        self._has_put_off = not is_routine
        return is_routine

    def _queue_record(
        self, record: StepRecord, rate: float, number: int, seconds: float, bindings: Any
    ) -> None:
        record.close_as_routine(number, {"lr": rate, "step_time": seconds}, bindings)
        self.recorder.queue.add(record)
