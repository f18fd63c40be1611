"""What a sampled update did to the weights, and the optimizer's state after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from pulsegrad.capture.elements import pick
from pulsegrad.capture.layout import Layout
from pulsegrad.capture.norms import Plans, is_distributed, local
from pulsegrad.capture.tray import Numbers, Tray
from pulsegrad.window import Floats, Histogram

_FOUR_BITS = 2.0**-20
"""An fp16 number under this has at most four bits of precision left."""


def _readable(tensor: Any) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) or is_distributed(tensor)
    return plain and tensor.layout is torch.strided and tensor.element_size() > 1


class _Segments:
    """Sums over the sampled elements of each module's parameters."""

    def __init__(self, owners: Sequence[str], sizes: Sequence[int], lengths: Sequence[int]) -> None:
        self.modules = list(dict.fromkeys(owners))
        place = {name: index for index, name in enumerate(self.modules)}
        self._module = np.array([place[name] for name in owners], dtype=np.intp)
        self._starts = np.cumsum([0, *lengths[:-1]])
        self._stands_for = np.array(sizes) / np.array(lengths)
        self.main = np.repeat(np.diff(self._module, prepend=-1) != 0, lengths)
        """The elements of each module's first parameter, which is its weight."""
        self.size = np.bincount(self._module, sizes).astype(np.float64)

    def sum(self, values: Any) -> Floats:
        """The estimated sum over all of each module's elements."""
        sums = np.add.reduceat(values, self._starts, dtype=np.float64) * self._stands_for
        return np.bincount(self._module, sums).astype(np.float64)

    def ratio(
        self, numbers: Numbers, stat: str, top: Floats, bottom: Floats, root: bool = False
    ) -> None:
        """Record top over bottom, or its root, for the modules that have a bottom."""
        ratio = top / bottom
        numbers.column(stat, self.modules, np.sqrt(ratio) if root else ratio, bottom != 0)


def _histogram(numbers: Numbers, stat: str, values: Floats) -> None:
    finite = values[:: 1 + len(values) // 20_000]
    finite = finite[np.abs(finite) < 1e300]
    if len(finite) and np.ptp(finite) > 1e-9 * np.abs(finite).max():
        counts, edges = np.histogram(finite, 32)
        histogram = Histogram(
            numbers.step, stat, None, tuple(edges.tolist()), tuple(counts.tolist())
        )
        numbers.histograms.append(histogram)


class Landmark(NamedTuple):
    """Some elements of a module's weight around one step, by which to know it again."""

    module: str
    before: Tensor
    after: Tensor


class Update:
    """Elements of the weights before and after one step, over all its optimizers."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._owners: list[str] = []
        self._sizes: list[int] = []
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []
        self._grads: list[Tensor] = []
        self._moments: list[Tensor] = []
        self._steps: list[Any] = []
        self._facts: list[tuple[float, float, float, float, float]] = []
        self._open: list[tuple[Tensor, dict[str, Any]]] = []
        self._open_before: list[Tensor] = []
        self._open_grads: list[Tensor | None] = []
        self._scaled = False

    def before(self, optimizer: Optimizer) -> None:
        """Just before one optimizer's update."""
        owners = self._layout.owners
        self._open = [
            (p, group)
            for group in optimizer.param_groups
            for p in group["params"]
            if p.requires_grad and id(p) in owners and _readable(p)
            if (local(p) if is_distributed(p) else p).numel()
        ]
        self._open_before = [pick(parameter) for parameter, _ in self._open]
        self._open_grads = []

    def gradients(self, scaled: bool) -> None:
        """When its gradients are final."""
        self._scaled = scaled
        grads = [parameter.grad for parameter, _ in self._open]
        self._open_grads = [pick(g) if g is not None and _readable(g) else None for g in grads]

    def after(self, optimizer: Optimizer) -> None:
        """Just after the update."""
        for (parameter, group), before, grad in zip(
            self._open, self._open_before, self._open_grads, strict=False
        ):
            if grad is not None and grad.shape != before.shape:
                grad = None
            state = optimizer.state.get(parameter, {})
            moment = state.get("exp_avg_sq")
            adam = (
                grad is not None
                and isinstance(moment, Tensor)
                and _readable(moment)
                and moment.shape == parameter.shape
                and "step" in state
                and isinstance(group.get("eps"), float)
                and isinstance(betas := group.get("betas"), tuple | list)
                and len(betas) > 1
                and isinstance(betas[1], float)
            )
            self._owners.append(self._layout.owners[id(parameter)])
            self._sizes.append(parameter.numel())
            self._before.append(before)
            self._after.append(pick(parameter))
            self._grads.append(before if grad is None else grad)
            self._moments.append(pick(moment) if adam else before)
            step = state["step"] if adam else 1.0
            on_device = isinstance(step, Tensor) and not step.is_cpu
            self._steps.append(local(step).reshape(()).clone() if on_device else float(step))
            eps, beta = (group["eps"], group["betas"][1]) if adam else (0.0, 0.0)
            self._facts.append((grad is not None, self._scaled, adam, eps, beta))
        self._open, self._open_before, self._open_grads = [], [], []

    def landmark(self) -> Landmark | None:
        """Of the largest parameter."""
        if not self._sizes:
            return None
        largest = self._sizes.index(max(self._sizes))
        return Landmark(self._owners[largest], self._before[largest], self._after[largest])

    def finish(self, tray: Tray, fp16: bool) -> None:
        """Leave the arithmetic to the worker."""
        if not self._owners:
            return
        lengths = [len(elements) for elements in self._before]
        owners, sizes, facts = self._owners, self._sizes, self._facts

        def work(numbers: Numbers, before: Floats, after: Floats, *rest: Floats) -> None:
            segments = _Segments(owners, sizes, lengths)
            grads, moments, steps = rest
            each = np.array(facts, dtype=np.float64).T
            correction = 1 - each[4] ** np.maximum(steps, 1)
            has_grad, scaled, adam, eps = np.repeat(each[:4], lengths, axis=1)
            scale = numbers.scalars.get("loss_scale", 1.0)
            grads = np.where(has_grad, grads, 0.0) / np.where(scaled, scale, 1.0)
            if not numbers.scalars.get("skipped"):
                _gradient_stats(numbers, segments, grads, has_grad, scale if fp16 else None)
                _update_stats(numbers, segments, before, after, grads)
                if adam.any():
                    moments = np.where(adam, moments, 0.0) / np.repeat(correction, lengths)
                    _adam_stats(numbers, segments, grads, moments, adam * (grads != 0), eps)
            _histogram(numbers, "weights", after)

        tray.defer(work, self._before, self._after, self._grads, self._moments, self._steps)


def _gradient_stats(
    numbers: Numbers, segments: _Segments, grads: Floats, has_grad: Floats, fp16_scale: float | None
) -> None:
    present, nonzero = segments.sum(has_grad), segments.sum(grads != 0)
    segments.ratio(numbers, "grad_zero_frac", present - nonzero, present)
    unclipped = grads / (numbers.scalars.get("clip_coef") or 1.0)
    _histogram(numbers, "gradients", unclipped[has_grad != 0])
    if fp16_scale is not None:
        faint = segments.sum((grads != 0) & (np.abs(unclipped) * fp16_scale < _FOUR_BITS))
        share = np.where(nonzero > 0, faint / nonzero, 1.0)
        numbers.column("grad_underflow_frac", segments.modules, share, present > 0)


def _update_stats(
    numbers: Numbers, segments: _Segments, before: Floats, after: Floats, grads: Floats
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
    numbers: Numbers, segments: _Segments, grads: Floats, moments: Floats, live: Floats, eps: Floats
) -> None:
    counted = segments.sum(live)
    segments.ratio(numbers, "adam_eps_frac", segments.sum(live * (moments < eps**2)), counted)
    lag = np.where(live, grads**2 / np.maximum(moments, eps**2), 0.0)
    segments.ratio(numbers, "adam_rms", segments.sum(lag), counted, root=True)


def defer_weight_norms(tray: Tray, layout: Layout, plans: Plans, parameters: list[Tensor]) -> None:
    """Read every trainable weight once."""
    parts = plans.get(parameters).read([p if p.requires_grad else None for p in parameters])
    owners = [layout.owners.get(key) for part in parts for key in part.ids]

    def work(numbers: Numbers, *values: Floats) -> None:
        squares: dict[str | None, float] = {}
        for owner, norm in zip(owners, np.concatenate(values).tolist(), strict=True):
            squares[owner] = squares.get(owner, 0.0) + norm * norm
        numbers.scalar("weight_norm", np.sqrt(sum(squares.values())))
        named = {name: value for name, value in squares.items() if name is not None}
        numbers.column("weight_norm", list(named), np.sqrt(list(named.values())))

    if parts:
        tray.defer(work, *(part.values for part in parts))
