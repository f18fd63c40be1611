"""One optimizer's gradient norms, taken now or kept from just before clipping."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor
from torch.optim import Optimizer

from pulsegrad.capture.moments.update import Clip, GradientNorms, Scale, key_of
from pulsegrad.capture.tensors.norms import NormPlan, NormPlans

_grad = attrgetter("grad")


def read_gradients(
    optimizer: Optimizer,
    reader: int,
    parameters: list[Tensor],
    plan: NormPlan,
    plans: NormPlans,
    clips: Sequence[Clip],
    scale: Scale | None,
) -> list[GradientNorms]:
    """Gradient norms from before any clipping. Each ``reader`` gets a clipping's norms once."""
    readings = []
    for clip in clips:
        if clip.ids.isdisjoint(plan.ids) or not clip.use(reader):
            continue
        readings.append(
            GradientNorms(clip.parts, bool(scale) and key_of(optimizer) not in clip.unscaled, clip)
        )
        if clip.ids >= plan.ids:
            return readings
        parameters = [parameter for parameter in parameters if id(parameter) not in clip.ids]
        plan = plans.get(parameters)
    parts = plan.read(list(map(_grad, parameters)))
    return [*readings, GradientNorms(parts, bool(scale and scale.applies))]
