"""What a sampled update did to the weights, and the optimizer's state after it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.measure.swamped_moments import SwampedMoments
from pulsegrad.capture.moments.calls import ModuleCall
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.deferred import DeferredWork, StepValues
from pulsegrad.capture.tensors.elements import PER_PARAMETER, likeness, pick, pick_each
from pulsegrad.capture.tensors.norms import is_distributed, local
from pulsegrad.window import Bools, Floats, Histogram

_FOUR_BITS = 2.0**-20
"""An fp16 number under this has at most four bits of precision left."""


def _readable(tensor: Any) -> bool:
    plain = type(tensor) in (Tensor, Parameter) or is_distributed(tensor)
    return plain and tensor.layout is torch.strided and tensor.element_size() > 1


class _Entry(NamedTuple):
    """One parameter of a sampled update."""

    place: int
    """In the optimizers' own order."""
    owner: str
    size: int
    length: int
    """How many of its elements are sampled."""
    has_grad: bool
    scaled: bool
    adam: bool
    eps: float
    beta: float


class _Segments:
    """Sums over the sampled elements of each module's parameters."""

    def __init__(self, entries: Sequence[_Entry]) -> None:
        _, owners, sizes, lengths, *_ = zip(*entries, strict=True)
        first = {entry.owner: entry.place for entry in sorted(entries, reverse=True)}
        self.modules = sorted(first, key=first.__getitem__)
        column = {name: index for index, name in enumerate(self.modules)}
        self._module = np.array([column[name] for name in owners], dtype=np.intp)
        self._starts = np.cumsum([0, *lengths[:-1]])
        self._stands_for = np.array(sizes) / np.array(lengths)
        self.main = np.repeat([first[e.owner] == e.place for e in entries], lengths)
        """The elements of each module's first parameter, which is its weight."""
        self.size = np.bincount(self._module, sizes).astype(np.float64)

    def sum(self, values: Any) -> Floats:
        """The estimated sum over all of each module's elements."""
        sums = np.add.reduceat(values, self._starts, dtype=np.float64) * self._stands_for
        return np.bincount(self._module, sums).astype(np.float64)

    def ratio(
        self, numbers: StepValues, stat: str, top: Floats, bottom: Floats, root: bool = False
    ) -> None:
        """Record ``top / bottom``, or its root, for the modules whose ``bottom`` is not 0."""
        ratio = top / bottom
        numbers.column(stat, self.modules, np.sqrt(ratio) if root else ratio, bottom != 0)


def _histogram(numbers: StepValues, stat: str, values: Floats) -> None:
    finite = values[:: 1 + len(values) // 20_000]
    finite = finite[np.abs(finite) < 1e300]
    if len(finite) and np.ptp(finite) > 1e-9 * np.abs(finite).max():
        counts, edges = np.histogram(finite, 32)
        histogram = Histogram(
            numbers.step, stat, None, tuple(edges.tolist()), tuple(counts.tolist())
        )
        numbers.histograms.append(histogram)


class WeightFingerprint(NamedTuple):
    """Some elements of a module's weight around one step, by which to know it again."""

    module: str
    before: Tensor
    after: Tensor


def _adam_settings(group: dict[str, Any]) -> tuple[float, float] | None:
    """Epsilon and the second beta, if the group has them."""
    eps, betas = group.get("eps"), group.get("betas")
    beta = betas[1] if isinstance(betas, tuple | list) and len(betas) > 1 else None
    return (eps, beta) if isinstance(eps, float) and isinstance(beta, float) else None


def _second_moment(state: dict[str, Any]) -> object:
    """The one that Adam divides by. With ``amsgrad`` that is the largest so far."""
    if "step" not in state:
        return None
    largest = state.get("max_exp_avg_sq")
    return state.get("exp_avg_sq") if largest is None else largest


def _held(tensor: Tensor) -> Tensor:
    """As ``pick`` sees it."""
    return local(tensor) if is_distributed(tensor) or tensor.is_complex() else tensor


def _if_like(tensor: Any, weight: Tensor) -> Tensor:
    """The tensor if its elements pair up with the weight's, or else the weight."""
    if type(tensor) is Tensor and type(weight) is Parameter and tensor.dtype is weight.dtype:
        return tensor if tensor.layout is torch.strided and tensor.shape == weight.shape else weight
    if not (isinstance(tensor, Tensor) and _readable(tensor) and tensor.shape == weight.shape):
        return weight
    return tensor if _held(tensor).numel() == _held(weight).numel() else weight


class _Elements:
    """Elements of the weights before and after one step, over all its optimizers.

    Where a gradient or a moment is missing, the weight stands in for it and is masked out later.
    """

    def __init__(self, model_index: ModelIndex) -> None:
        self.fingerprint: WeightFingerprint | None = None
        """Of the largest parameter."""
        self._largest = 0
        self._model_index = model_index
        self._entries: list[_Entry] = []
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []
        self._grads: list[Tensor] = []
        self._moments: list[Tensor] = []
        self._steps: list[Any] = []
        self._open: list[tuple[int, Tensor, tuple[float, float] | None]] = []
        """The parameters of the optimizer at work, like ones together, with their places."""
        self._open_before: list[Tensor] = []
        self._open_grads: list[Tensor] = []
        self._open_largest: tuple[Tensor, Tensor] | None = None
        self._has_grad: list[bool] = []
        self._scaled = False
        self._unclipped = False
        """Whether the gradients are read before a clipping that the update itself does."""

    def before(self, optimizer: Optimizer) -> None:
        """Just before one optimizer's update."""
        owners, places = self._model_index.owners, count(len(self._entries))
        alike: dict[object, list[tuple[int, Tensor, tuple[float, float] | None]]] = {}
        largest, most = None, self._largest
        for group in optimizer.param_groups:
            settings = _adam_settings(group)
            for p in group["params"]:
                if p.requires_grad and id(p) in owners and _readable(p) and _held(p).numel():
                    alike.setdefault(likeness(p), []).append((next(places), p, settings))
                    if p.numel() > most:
                        largest, most = p, p.numel()
        self._open = [item for items in alike.values() for item in items]
        self._open_before = pick_each([parameter for _, parameter, _ in self._open])
        self._open_largest = None if largest is None else (largest, pick(largest))
        self._has_grad = []
        self._unclipped = isinstance(optimizer, OptimizerView) and optimizer.clips_inside

    def gradients(self, scaled: bool) -> None:
        """When its gradients are final."""
        weights = [parameter for _, parameter, _ in self._open]
        grads = [_if_like(weight.grad, weight) for weight in weights]
        self._scaled, self._has_grad = scaled, list(map(is_not, grads, weights))
        self._open_grads = pick_each(grads)

    def after(self, optimizer: Optimizer) -> None:
        """Just after the update."""
        parameters, self._open = self._open, []
        largest, self._open_largest = self._open_largest, None
        if not (parameters and self._has_grad):
            return
        owners, moments = self._model_index.owners, []
        for (place, weight, settings), has_grad in zip(parameters, self._has_grad, strict=True):
            state = optimizer.state.get(weight, {}) if has_grad and settings else {}
            moments.append(_if_like(_second_moment(state), weight))
            adam = moments[-1] is not weight
            step = state["step"] if adam else 1.0
            on_device = isinstance(step, Tensor) and not step.is_cpu
            self._steps.append(local(step).reshape(()).clone() if on_device else float(step))
            sizes = weight.numel(), min(_held(weight).numel(), PER_PARAMETER)
            eps, beta = settings if adam and settings else (0.0, 0.0)
            self._entries.append(
                _Entry(place, owners[id(weight)], *sizes, has_grad, self._scaled, adam, eps, beta)
            )
        self._before += self._open_before
        self._after += pick_each([weight for _, weight, _ in parameters])
        self._grads += self._open_grads
        self._moments += pick_each(moments)
        if largest:
            self._largest = largest[0].numel()
            self.fingerprint = WeightFingerprint(
                owners[id(largest[0])], largest[1], pick(largest[0])
            )

    def finish(self, deferred: DeferredWork, fp16: bool, swamping: SwampedMoments) -> None:
        """Leave the arithmetic to the worker."""
        if not (entries := self._entries):
            return
        unclipped = self._unclipped

        def work(numbers: StepValues, before: Floats, after: Floats, *rest: Floats) -> None:
            segments, lengths = _Segments(entries), [entry.length for entry in entries]
            grads, moments, steps = rest
            each = np.array([entry[4:] for entry in entries], dtype=np.float64).T
            correction = 1 - each[4] ** np.maximum(steps, 1)
            has_grad, scaled, adam = np.repeat(each[:3] != 0, lengths, axis=1)
            eps = np.repeat(each[3], lengths)
            scale = numbers.scalars.get("loss_scale", 1.0)
            grads = np.where(has_grad, grads, 0.0) / np.where(scaled, scale, 1.0)
            if unclipped:
                grads = grads * numbers.scalars.get("clip_coef", 1.0)
            if not numbers.scalars.get("skipped"):
                _gradient_stats(numbers, segments, grads, has_grad, scale if fp16 else None)
                _update_stats(numbers, segments, before, after, grads)
                if adam.any():
                    moments = np.where(adam, moments, 0.0) / np.repeat(correction, lengths)
                    _adam_stats(numbers, segments, grads, moments, adam & (grads != 0), eps)
                    _look_for_swamping(numbers, segments, swamping, grads, moments, adam, steps)
            _histogram(numbers, "weights", after)

        deferred.defer(work, self._before, self._after, self._grads, self._moments, self._steps)


def _gradient_stats(
    numbers: StepValues,
    segments: _Segments,
    grads: Floats,
    has_grad: Bools,
    fp16_scale: float | None,
) -> None:
    present, nonzero = segments.sum(has_grad), segments.sum(grads != 0)
    segments.ratio(numbers, "grad_zero_frac", present - nonzero, present)
    unclipped = grads / (numbers.scalars.get("clip_coef") or 1.0)
    _histogram(numbers, "gradients", unclipped[has_grad])
    if fp16_scale is not None:
        faint = segments.sum((grads != 0) & (np.abs(unclipped) * fp16_scale < _FOUR_BITS))
        share = np.where(nonzero > 0, faint / nonzero, 1.0)
        numbers.column("grad_underflow_frac", segments.modules, share, present > 0)


def _update_stats(
    numbers: StepValues, segments: _Segments, before: Floats, after: Floats, grads: Floats
) -> None:
    moved, weight = segments.sum((after - before) ** 2), segments.sum(before**2)
    segments.ratio(numbers, "update_ratio", moved, weight, root=True)
    segments.ratio(numbers, "update_rms", moved, segments.size, root=True)
    if weight.sum():
        numbers.scalar("update_ratio", np.sqrt(moved.sum() / weight.sum()))
    # A bias near zero moves even when the gain beside it, near one, cannot.
    pushed = (grads != 0) & segments.main
    segments.ratio(
        numbers, "update_lost_frac", segments.sum(pushed & (after == before)), segments.sum(pushed)
    )


def _adam_stats(
    numbers: StepValues,
    segments: _Segments,
    grads: Floats,
    moments: Floats,
    live: Bools,
    eps: Floats,
) -> None:
    counted = segments.sum(live)
    segments.ratio(numbers, "adam_eps_frac", segments.sum(live & (moments < eps**2)), counted)
    lag = np.where(live, grads**2 / np.maximum(moments, eps**2), 0.0)
    segments.ratio(numbers, "adam_rms", segments.sum(lag), counted, root=True)


def _look_for_swamping(
    numbers: StepValues,
    segments: _Segments,
    swamping: SwampedMoments,
    grads: Floats,
    moments: Floats,
    adam: Bools,
    steps: Floats,
) -> None:
    if not np.isfinite(grads).all():  # Then the weights are spoiled, which is reported as that.
        return
    swamped = swamping.find(grads, moments, is_fresh=steps.max() <= 1)
    if swamped.any() or swamping.has_named:
        counts = zip(segments.modules, segments.sum(swamped), segments.sum(adam), strict=True)
        shares = {name: float(some / whole) for name, some, whole in counts if whole}
        swamping.report(numbers, shares, float(moments.max(initial=0.0, where=swamped)))


class WeightUpdates(Measurement):
    """Records the ``update_*`` and ``adam_*`` statistics, and the histograms."""

    name = "weights"

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self.fingerprints: list[WeightFingerprint] = []
        """From the first sample and the latest."""
        self._saw_fp16_at = 0
        self._swamping = SwampedMoments()

    def _elements(self) -> _Elements:
        return _Elements(self.model.index)

    def forward(self, step: Step, call: ModuleCall) -> None:
        if call.tensor is not None and call.tensor.dtype is torch.float16:
            self._saw_fp16_at = step.count

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, OptimizerView) or optimizer.reads_weights:
            step.part(self._elements).before(optimizer)

    def gradients(self, step: Step, update: Update) -> None:
        if update.parameters:
            step.part(self._elements).gradients(bool(update.scale and update.scale.applies))

    def after_update(self, step: Step, update: Update, applied: bool) -> None:
        step.part(self._elements).after(update.optimizer)

    def finish(self, step: Step) -> None:
        elements, modules = step.part(self._elements), self.model.index.info.modules
        halves = any(module.trainable and module.dtype == "float16" for module in modules)
        elements.finish(step.deferred, halves or self._saw_fp16_at >= step.count, self._swamping)
        if elements.fingerprint:
            self.fingerprints[1:] = [elements.fingerprint]
