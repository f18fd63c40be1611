"""The fast path on the CPU, where each number can be read and judged at once."""

from __future__ import annotations

from math import hypot, inf, isfinite

from torch import Tensor

from pulsegrad._private.pytorch import foreach_norm
from pulsegrad.capture.step.fast.path import FastPath, KnownNorms, grad_of
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.tensors.norms import TINY, Values

_item = Tensor.item


class HostPath(FastPath):
    """Leaves a row of plain numbers for each step."""

    @staticmethod
    def can_read(last: StepRecord, parameters: list[Tensor]) -> bool:
        loss, parts = last.losses[0], last.readings[0].parts
        is_finite = type(loss) is float and isfinite(loss)
        return is_finite and all(_are_ordinary(values) for _, values in parts)

    def _read_loss(self, loss: Tensor) -> float | None:
        try:
            value = _item(loss)
        except RuntimeError:  # It is not one real number, which backward will complain of.
            return None
        return value if type(value) is float and -inf < value < self._known.loss_bar else None

    def _read_norms(self, parameters: list[Tensor], total: Tensor | None) -> KnownNorms | None:
        grads = list(map(grad_of, parameters))
        if self._has_all_gradients and self._plan.is_simple:
            try:
                norms = list(map(_item, foreach_norm(grads)))
            except (TypeError, RuntimeError):  # A gradient is missing or sparse.
                return None
        else:
            parts = self._plan.read(grads)
            if [part.ids for part in parts] != self._parts:
                return None
            norms = [norm for part in parts for norm in part.values]
        known, norm = self._known, hypot(*norms)
        if not (min(norms) > TINY and known.lowest_norm <= norm <= known.highest_norm):
            return None
        return norms, norm, None if total is None else float(_item(total))


def _are_ordinary(norms: Values) -> bool:
    return type(norms) is list and min(norms) > TINY and sum(norms) < inf
