"""Gradients that are cleared before any update has used them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pulsegrad._private import pytorch
from pulsegrad._util.source import Position, call_path, user_position
from pulsegrad._util.tensor_ref import TensorRef
from pulsegrad.capture.measure.loop.streak import OWN_WAY, LoopCheck
from pulsegrad.capture.moments.calls import is_computed
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.samples import cosine, sample
from pulsegrad.window import Floats

_MOST_OPTIMIZERS = 4
_MOST_GRAPHS = 2
_FEWEST_ELEMENTS = 8
_READ_NO_GRADIENT = {"zero_grad", "item", "detach", "optimizer", "optim", "opt", "model"}
_RESCALED = 0.9999
"""Clipping and unscaling keep a gradient's direction."""


@dataclass
class _Witness:
    """One parameter of an optimizer, whose gradient stands for them all."""

    parameter: TensorRef[Tensor]
    first_weights: Tensor
    grad: TensorRef[Tensor] | None = None
    version: int = 0
    values: Tensor | None = None
    """A sample of the gradient as the latest pass left it."""
    cleared_at: Position | None = None
    may_be_cleared: bool = False
    """Whether the gradient was dropped or written to just before the latest pass."""
    rewritten: Tensor | None = None
    """A sample of it then, if it was written to. Clearing leaves zeros."""

    def note_pass(self) -> None:
        parameter = self.parameter()
        grad = None if parameter is None else parameter.grad
        self.values = sample(grad)
        if grad is not None:
            self.grad, self.version = TensorRef(grad, self._freed), pytorch.version(grad)

    def note_gap(self) -> None:
        parameter = self.parameter()
        grad = None if parameter is None else parameter.grad
        is_written = grad is not None and pytorch.version(grad) != self.version
        self.rewritten = sample(grad) if is_written and self.grad and grad is self.grad() else None
        self.may_be_cleared = grad is None or self.rewritten is not None

    @pytorch.uncompiled
    def _freed(self, reference: Any) -> None:
        """Runs inside ``zero_grad``, so that its line is known with no wrapper around it."""
        self.cleared_at = user_position()


class _Passes:
    """The backward passes of one step."""

    def __init__(self) -> None:
        self.paths: set[int] = set()
        self.count = 0
        self.position: Position | None = None
        """Of the latest call of backward."""
        self.first_position: Position | None = None
        self.is_for_inputs = False
        self.modes: set[bool] = set()
        """Whether the model was in training mode. A pass in the other mode is an analysis."""
        self.reach: list[frozenset[int]] = []
        self.witnesses: dict[int, _Witness] = {}
        """By the optimizer's id."""


def _choose(parameters: Sequence[Tensor]) -> _Witness | None:
    for parameter in reversed(parameters):
        is_fit = parameter.grad is not None and parameter.numel() >= _FEWEST_ELEMENTS
        if (
            is_fit
            and sample(parameter.grad) is not None
            and (weights := sample(parameter)) is not None
        ):
            return _Witness(TensorRef(parameter), weights)
    return None


def _is_cleared_at_once(passes: _Passes, witness: _Witness) -> bool:
    """Whether the loop does nothing between the first pass and the clearing that could read it."""
    if not (passes.first_position and witness.cleared_at):
        return False
    names = passes.first_position.names_up_to(witness.cleared_at)
    return names is not None and "zero_grad" in names and names <= _READ_NO_GRADIENT


class DiscardedGradients(LoopCheck):
    """Reports ``gradients_discarded``.

    GANs, saliency maps and attacks also clear gradients unused. So a pass counts as lost only if
    the very same call makes the pass that is kept, or if the next statement clears it, or if no
    pass is kept at all.
    """

    name = "discarded gradients"
    kind = "gradients_discarded"
    _has_other_lines = False
    """Whether a pass from another line has been seen to be cleared at once."""

    def before_backward(self, step: Step, loss: LossGraph, first: bool) -> None:
        passes = step.part(_Passes)
        passes.count += 1
        for witness in passes.witnesses.values():
            witness.note_gap()
        passes.paths.add(call_path())
        passes.modes.add(self.model.is_training())
        passes.position = user_position()
        passes.first_position = passes.first_position or passes.position
        inputs = (tensor for call in step.calls for tensor in call.tensors().values())
        passes.is_for_inputs |= any(t.requires_grad and not is_computed(t) for t in inputs)
        has_company = self.model.has_rival or len(self.model.optimizers) > 1
        if (has_company or self._has_other_lines) and passes.count <= _MOST_GRAPHS:
            passes.reach.append(frozenset(loss.survey().first_uses))

    def after_backward(self, step: Step, grad_scale: Tensor | float) -> None:
        witnesses, optimizers = step.part(_Passes).witnesses, self.model.live_optimizers()
        for optimizer in optimizers if len(optimizers) <= _MOST_OPTIMIZERS else ():
            key = id(optimizer)
            if key not in witnesses and (witness := _choose(self.model.share_of(optimizer))):
                witnesses[key] = witness
            if key in witnesses:
                witnesses[key].note_pass()

    def gradients(self, step: Step, update: Update) -> None:
        if self.model.hides_gradients:
            self.run.could_not_check(step, OWN_WAY, self.kind)
            return
        passes = step.part(_Passes)
        witness = passes.witnesses.pop(id(update.optimizer), None)
        parameter = witness.parameter() if witness else None
        if not witness or parameter is None or witness.values is None or passes.count < step.passes:
            return
        self.run.checked(step, self.kind)
        is_gone = all(p.grad is None for p in update.parameters)
        now = sample(parameter.grad)
        is_lost = witness.may_be_cleared and not passes.is_for_inputs and len(passes.modes) == 1
        if is_lost and len(passes.paths) > 1:
            is_unread = passes.count == 2 and _is_cleared_at_once(passes, witness)
            is_lost = is_unread and bool(passes.reach)
            self._has_other_lines |= is_unread
        is_lost = is_lost and all(reach <= update.tracked.ids for reach in passes.reach)
        weights = sample(parameter) if is_lost else None
        data: dict[str, str | float] = {
            "passes": passes.count,
            "source": str(witness.cleared_at or passes.position or ""),
        }
        step.deferred.defer(
            partial(self._compare, data, is_gone),
            witness.values,
            [] if now is None else now,
            [] if witness.rewritten is None else witness.rewritten,
            witness.first_weights,
            [] if weights is None else weights,
        )

    def _compare(
        self,
        data: dict[str, str | float],
        is_gone: bool,
        numbers: StepValues,
        left: Floats,
        now: Floats,
        between: Floats,
        first_weights: Floats,
        weights: Floats,
    ) -> None:
        if not (np.isfinite(left).all() and left.any()):
            return
        is_zeroed = len(now) and not now.any() and numbers.scalars.get("clip_coef") != 0
        if is_gone or is_zeroed:
            self.streak.bad({**data, "used": 0}, (), numbers)
            return
        # A loop that saves each gradient and writes their sum back loses none.
        is_last_alone = len(now) == len(left) and cosine(left, now) > _RESCALED
        if is_last_alone and not between.any() and np.array_equal(first_weights, weights):
            self.streak.bad({**data, "used": 1}, (), numbers)
        else:
            self.streak.good(numbers)
