"""A look at the weights that all ranks take at the same steps, with no word between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pulsegrad._private import ddp
from pulsegrad.capture.attribution.trained_model import TrainedModel
from pulsegrad.capture.moments.measurement import Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.elements import pick
from pulsegrad.capture.tensors.norms import NormPlan, local
from pulsegrad.window import Floats, Ints

_ELEMENTS = 8


def due(count: int) -> bool:
    """Whether the weights are looked at after this step of the run."""
    return count in (1, 2, 3, 5, 8, 13, 20, 32, 50) or count % 100 == 0


@dataclass(frozen=True)
class Census:
    """One rank's weights at one step."""

    step: int
    """-1 before the first update."""
    owners: Ints
    """For each parameter, its module's place in the model; -1 for none."""
    squares: Floats
    """Its sum of squares, if this rank counts it."""
    elements: Floats
    """A row of the same few elements for each parameter."""
    gradients: Floats
    """The same for its gradient, with zeros if it has none."""
    ids: Sequence[int] = ()
    """The parameters' ids. Like ``promised``, they are not sent to another rank."""
    promised: Sequence[bool | None] = ()
    """Whether a wrapper keeps it equal on all ranks, or was told not to. None if none says."""


class Replicas(Measurement):
    """Takes a census of the trainable weights, which rank 0 compares with its own."""

    name = "replicas"
    when = When.UNLESS_ROUTINE
    all_ranks = True

    def gradients(self, step: Step, update: Update) -> None:
        if step.count == 1 and update.first and self.model.sharding.ranks > 1:
            _take_census(step, self.model, before=True)

    def finish(self, step: Step) -> None:
        if self.model.sharding.ranks > 1 and due(step.count):
            _take_census(step, self.model, before=False)


def _promises(model: TrainedModel, parameters: Sequence[Tensor]) -> list[bool | None]:
    modules = (module for root in model.roots for module in root.modules())
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    ignored = {key for wrapper in wrappers for key in ddp.ignored(wrapper)}
    spans_all = all(w.process_group.size() == model.sharding.ranks for w in wrappers)
    is_kept = model.sharding.replicated and spans_all
    inside = {id(p) for wrapper in wrappers for p in wrapper.parameters()}

    def promise(key: int) -> bool | None:
        if key in ignored:
            return False
        if is_kept and (key in inside or not wrappers):
            return True
        # Each rank's own experts may well begin from one seed.
        return False if "expert" in model.index.owners.get(key, "") else None

    return [promise(id(parameter)) for parameter in parameters]


def _picked(tensor: Tensor) -> Tensor:
    return pick(tensor, _ELEMENTS) if local(tensor).numel() else local(tensor).reshape(-1)


def _take_census(step: Step, model: TrainedModel, before: bool) -> None:
    model_index, sharding = model.index, model.sharding
    parameters = [p for p in model.parameters(step.optimizers) if p.requires_grad]
    if sharding.unsupported or sharding.is_uneven or model.is_between_shapes or not parameters:
        return
    counted = [p if sharding.split and id(p) in sharding.shared else None for p in parameters]
    parts = NormPlan(parameters).read(counted)
    place = {id(p): index for index, p in enumerate(parameters)}
    order = [place[key] for part in parts for key in part.ids]
    owners = np.array(
        [model_index.order.get(model_index.owners.get(id(p), ""), -1) for p in parameters]
    )
    picked = [_picked(p) for p in parameters]
    filled = np.arange(_ELEMENTS) < np.array([len(row) for row in picked])[:, None]
    dense = [
        p.grad if p.grad is not None and p.grad.layout is torch.strided else None
        for p in parameters
    ]
    pushes = [None if grad is None else _picked(grad) for grad in dense]
    pushed = np.arange(_ELEMENTS) < np.array([0 if r is None else len(r) for r in pushes])[:, None]
    own = list(place), _promises(model, parameters)

    def work(numbers: StepValues, flat: Floats, flat_gradients: Floats, *norms: Floats) -> None:
        squares, elements = np.zeros(len(owners)), np.zeros(filled.shape)
        squares[order] = np.concatenate([np.zeros(0), *norms]) ** 2
        elements[filled] = flat
        gradients = np.zeros(filled.shape)
        gradients[pushed] = flat_gradients
        number = -1 if before else numbers.step
        numbers.censuses.append(Census(number, owners, squares, elements, gradients, *own))

    present = [row for row in pushes if row is not None]
    step.deferred.defer(work, picked, present, *(part.values for part in parts))
