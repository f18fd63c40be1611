"""One step as the training thread leaves it, before any number is worked out."""

from __future__ import annotations

import time
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import Tensor

from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.moments.update import GradientNorms, Scale
from pulsegrad.capture.tensors.deferred import DeferredWork, Job

_PATIENCE, _PATIENCE_WHEN_SETTLED = 2.0, 0.02
"""Seconds for which the worker lets another optimizer join a step."""


class StepRecord:
    """Passes from the training thread to the worker. Values are floats or tensors on a device."""

    def __init__(self, number: int, model_index: ModelIndex) -> None:
        self.number = number
        self.model_index = model_index
        self.time = 0.0
        self.values: dict[str, float | Tensor] = {}
        self.losses: list[float | Tensor | None] = []
        self.readings: list[GradientNorms] = []
        self.stepped: dict[int, Set[int]] = {}
        """For each optimizer that took part, by id, the ids of its parameters."""
        self.jobs: list[Job] = []
        self.sampled = False
        self.bindings: Any = None
        """The tracker runs that were live."""
        self.stream: Any = None
        """The CUDA stream on which its tensors were made."""
        self.busy = True
        """An optimizer is at work on it."""
        self.settled = False
        """All the optimizers that were expected have stepped."""
        self.done = False
        """Nothing more will be added."""

    def reopen(self) -> None:
        """Another optimizer begins."""
        self.busy = True

    def add_optimizer(
        self,
        key: int,
        counted: Set[int],
        index: ModelIndex,
        losses: Sequence[float | Tensor | None],
        scale: Scale | None,
    ) -> None:
        """An optimizer's gradients are complete."""
        self.stepped[key], self.model_index = counted, index
        self.losses += losses
        if scale:
            self.values["loss_scale"] = scale.value
            self.values["skipped"] = self.values.get("skipped", 0.0) + scale.skipped

    def add_norms(self, readings: Sequence[GradientNorms], parameters: Sequence[Tensor]) -> None:
        """Add the gradient norms of that optimizer's parameters."""
        self.readings += readings
        if parameters and parameters[0].is_cuda:
            self.stream = torch.cuda.current_stream(parameters[0].device)

    def bind(self, bindings: Any) -> None:
        """Note the tracker runs that are live."""
        self.bindings = bindings

    def add_work(self, deferred: DeferredWork) -> None:
        """Take over what measurements have left for the worker so far."""
        if deferred.jobs:
            self.jobs += deferred.take()

    def settle(self, sampled: bool) -> None:
        """All the optimizers that were expected have stepped."""
        self.sampled, self.settled = sampled, True

    def rest(self) -> None:
        """The optimizer has finished."""
        self.time, self.busy = time.time(), False

    def close(self) -> None:
        """Nothing more belongs to it."""
        self.time = self.time or time.time()
        self.busy, self.done = False, True

    def close_as_routine(self, number: int, seconds: float, bindings: Any) -> None:
        """The fast path's update has been made."""
        self.number, self.bindings, self.settled = number, bindings, True
        self.values["step_time"] = seconds
        self.close()

    def forget_tensors(self) -> None:
        """The device has failed. Keep what the host knows, such as the learning rate."""
        self.values = {k: v for k, v in self.values.items() if not isinstance(v, Tensor)}
        self.losses, self.readings, self.jobs, self.sampled = [], [], [], False

    def is_ripe(self, now: bool) -> bool:
        """Whether the worker may take it. ``now`` if it cannot wait for another optimizer."""
        patience = 0.0 if now else _PATIENCE_WHEN_SETTLED if self.settled else _PATIENCE
        return self.done or not (self.busy or time.time() - self.time < patience)
