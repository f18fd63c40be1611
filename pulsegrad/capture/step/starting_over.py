"""Tells when a known model begins another training, as in a further fold, and so needs a new run."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.optim import Optimizer

from pulsegrad._private.pytorch import own_parameters
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.measure.weight_updates import WeightFingerprint, WeightUpdates
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors.elements import pick
from pulsegrad.capture.tensors.norms import local

_SHORTEST_TRAINING = 50
"""Test-time adaptation and federated clients restore a model and its optimizer more often."""


def _elements_now(recorder: StepRecorder, fingerprint: WeightFingerprint) -> Tensor | None:
    module = (
        recorder.model.index.module(fingerprint.module)
        if fingerprint.module in recorder.model.index.order
        else None
    )
    largest = max(own_parameters(module), key=torch.numel, default=None) if module else None
    if largest is None or not local(largest).numel():
        return None
    now = pick(largest.detach())
    return now.float().cpu() if now.shape == fingerprint.after.shape else None


def is_reinitialised(recorder: StepRecorder) -> bool:
    """Whether the weights are back at the run's start, or bear no likeness to those last seen."""
    if not (fingerprints := recorder.measurements.get(WeightUpdates).fingerprints):
        return False
    first, last = fingerprints[0], fingerprints[-1]
    if (now := _elements_now(recorder, last)) is None:
        return False
    start, then = first.before.float().cpu(), last.after.float().cpu()
    if torch.equal(now, then):
        return False
    return torch.equal(now, start) or (
        len(now) >= 32 and float(torch.cosine_similarity(now, then, dim=0)) < 0.3
    )


def starts_over(recorder: StepRecorder, optimizer: Optimizer) -> bool:
    """Whether a known optimizer begins another training, as in a further fold."""
    if recorder.model.numbering.has_gone_back():
        return True
    member = recorder.model.optimizers.get(id(optimizer))
    # A view has no state between its updates.
    if (
        member is None
        or isinstance(optimizer, OptimizerView)
        or not member.has_lost_state(optimizer)
    ):
        return False
    return recorder.count + 1 - member.started_at >= _SHORTEST_TRAINING and is_reinitialised(
        recorder
    )
