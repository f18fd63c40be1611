"""The gradient noise scale of McCandlish et al. 2018, arXiv:1812.06162, appendix A."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook

from pulsegrad._util.text import number
from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.tensors.norms import local, norms
from pulsegrad.diagnostics import live
from pulsegrad.diagnostics.intervals import (
    Sketches,
    Uncertainty,
    jackknife,
    of_average,
    ratio_interval,
)
from pulsegrad.diagnostics.reports import History, Report, WithHistory

_NARROW = 2
"""An interval whose ends are within this factor names a regime, even if it lies across a border."""
_MEMORY = 14
"""A history keeps estimates for this many time constants, when their weight is under 1e-6."""


@dataclass(frozen=True, kw_only=True)
class NoiseReport(Report):
    """tr(Σ) / |G|², in examples. It is infinite when no signal can be told from the noise."""

    gns: float
    critical_batch: float
    """The noise scale, rounded: beyond it, a larger batch saves few steps."""
    batch_size: int
    regime: str
    """under-batched, near the frontier (within a factor of 2) or over-batched.

    It is unknown when ``interval`` is too wide to tell.
    """
    noise: float
    signal: float
    interval: tuple[float, float] = (0.0, math.inf)
    """A 90% interval for the noise scale."""
    note: str | None = None
    """Why the regime is unknown, and what would settle it."""
    uncertainty: Uncertainty | None = field(default=None, repr=False)
    """Of ``noise`` and ``signal``, so that a history can combine reports."""
    tool: ClassVar = "gradient_noise_scale"
    charted: ClassVar = {"gns": "gns"}


def _regime(size: int, gns: float) -> str:
    if size < gns / 2:
        return "under-batched"
    return "over-batched" if size > 2 * gns else "near the frontier"


def _report(
    noise: float, signal: float, size: int, step: int | None, spread: Uncertainty | None = None
) -> NoiseReport:
    broken = not math.isfinite(noise + signal)
    regime, note = "unknown", None
    if broken:
        gns = low = high = math.nan
    else:
        gns = max(noise, 0.0) / signal if signal > 0 else math.inf
        low, high = ratio_interval(noise, signal, spread)
        is_narrow = high <= _NARROW * low
        if high < math.inf and (is_narrow or _regime(size, low) == _regime(size, high)):
            regime = _regime(size, gns)
        else:
            reach = "or more" if high == math.inf else f"to {number(high)}"
            note = (
                f"The noise scale is {number(low)} {reach}, too wide to name a regime. Use a "
                "larger batch, or average more steps in a NoiseHistory."
            )
    return NoiseReport(
        step=step,
        warnings=("The gradients are not finite.",) if broken else (),
        gns=gns,
        critical_batch=max(1, round(gns)) if math.isfinite(gns) else gns,
        batch_size=size,
        regime=regime,
        noise=noise,
        signal=signal,
        interval=(low, high),
        note=note,
        uncertainty=spread,
    )


class NoiseHistory(History[NoiseReport]):
    """One estimate's ratio is biased. So noise and signal are averaged apart, and then divided."""

    def __init__(self, decay: float = 0.95) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay must be from 0 up to, but not, 1; it is {decay}.")
        self._decay = decay
        self._estimates: deque[NoiseReport] = deque(maxlen=math.ceil(_MEMORY / (1 - decay)))

    def update(self, report: NoiseReport) -> NoiseReport:
        """Take one estimate, and return the smoothed one."""
        if not report.ok:
            return report
        self._estimates.appendleft(report)
        values = np.array([(item.noise, item.signal) for item in self._estimates])
        weights = self._decay ** np.arange(len(values), dtype=np.float64)
        noise, signal = np.average(values, axis=0, weights=weights).tolist()
        spread = of_average(values, weights, [item.uncertainty for item in self._estimates])
        return self.add(_report(noise, signal, report.batch_size, report.step, spread))


def _square(tensors: list[Tensor]) -> float:
    return sum(norm * norm for norm in norms(tensors))


class _Parts:
    """What the estimate needs of a batch's parts. Their gradients are not kept."""

    def __init__(self, parts: Iterable[live.Part], splits: int) -> None:
        self.rows: list[int] = []
        self.squares: list[float] = []
        self.sketches = Sketches(max(splits, 1))
        self.mean: list[Tensor] = []
        """The gradient of the whole batch."""
        self._weights: list[float] = []
        for part in parts:
            self.rows.append(part.rows)
            self.squares.append(_square(part.grads))
            self.sketches.add(part.grads)
            self._weights.append(weight := part.rows if part.divisor is None else part.divisor)
            self.mean = self.mean or [torch.zeros_like(grad) for grad in part.grads]
            for total, grad in zip(self.mean, part.grads, strict=True) if weight else ():
                total.add_(grad, alpha=weight)
        self._per_row = sum(self._weights) / sum(self.rows)
        for total in self.mean:
            total.div_(sum(self._weights))

    @property
    def weigh_alike(self) -> bool:
        """Not so if rows differ in their number of tokens, or in their classes' weights."""
        return np.allclose(self._weights, self._per_row * np.array(self.rows), rtol=1e-3)

    def evened(self, part: live.Part) -> live.Part:
        """A part of ordinary weight that moves the batch's gradient just as far, to first order."""
        share = 1.0 if part.divisor is None else part.divisor / (self._per_row * part.rows)
        pairs = zip(self.mean, part.grads, strict=True)
        grads = [mean.lerp(grad, share) if share else mean for mean, grad in pairs]
        return live.Part(part.rows, grads, None)


def estimate_gns(
    model: nn.Module,
    loss_fn: live.LossFunction,
    x: Any,
    y: Any,
    n_splits: int | None = None,
    step: int | None = None,
    history: NoiseHistory | None = None,
) -> NoiseReport:
    """Estimate the noise scale from one batch, with a backward pass for each of its parts.

    ``loss_fn(outputs, targets)`` must be a mean over examples, or torch's mean cross-entropy. By
    default a small model gets up to 512 parts and a large one 16. With ``history``, the result is
    smoothed over calls.
    """
    size = live.batch_size(x)
    if n_splits is None:
        pairs = bool(ModelIndex([model]).with_role("batch_norm"))
        small = sum(p.numel() for p in model.parameters()) < 200_000
        n_splits = max(2, min(size // 8 if pairs else size, 512 if small else 16))

    def parts() -> Iterator[live.Part]:
        with live.untouched(model) as inner:
            yield from live.split_gradients(inner, loss_fn, x, y, n_splits)

    found = _Parts(parts(), n_splits)
    if not found.weigh_alike:  # This takes the whole batch's gradient, and so a second round.
        found = _Parts(map(found.evened, parts()), n_splits)
    counts, squares, sketches, whole = (
        found.rows,
        found.squares,
        found.sketches,
        _square(found.mean),
    )
    noise = (float(np.dot(counts, squares)) - size * whole) / (n_splits - 1)
    spread = None
    if math.isfinite(noise):
        spread = jackknife(sketches.products(), np.array(squares), np.array(counts, dtype=float))
    report = _report(noise, whole - noise / size, size, step, spread)
    report = report if history is None else history.update(report)
    live.publish(report, model)
    return report


class Accumulation:
    """Hears each micro-batch's gradient on its way into ``.grad``, and keeps only its norm."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._heard: list[Tensor] = []
        self._squares: list[float] = []
        self._total = 0.0
        heard = self._heard

        @unserializable_hook  # type: ignore[untyped-decorator]
        def hear(grad: Tensor | None) -> None:
            if grad is not None and not live.state.measuring:
                values = local(grad)
                heard.append(
                    torch.linalg.vector_norm(
                        values, dtype=torch.promote_types(values.dtype, torch.float32)
                    )
                )

        handles = [parameter.register_hook(hear) for parameter in self._parameters]
        self.close = weakref.finalize(self, lambda: [handle.remove() for handle in handles])

    @property
    def has_heard(self) -> bool:
        """Whether a gradient has come since the last ``record``."""
        return bool(self._heard)

    def record(self, scale: float = 1.0) -> None:
        """After a backward pass."""
        grads = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        if not grads or not self._heard:
            raise RuntimeError(
                "No new gradient was found: call record_microbatch() once after each backward()."
            )
        self._squares.append(_square(self._heard) / scale**2)
        self._total = _square(grads) / scale**2
        self._heard.clear()

    def reset(self) -> None:
        """Forget the step."""
        self._squares.clear()
        self._heard.clear()

    def estimate(self, size: int, replicas: int, step: int | None) -> NoiseReport | None:
        """None with fewer than two micro-batches. How the loss was divided makes no difference."""
        if (count := len(self._squares)) * replicas < 2 or not count:
            return None
        small, big, whole = (
            sum(self._squares) / count,
            self._total / count**2,
            size * count * replicas,
        )
        noise = (small - big) / (1 / size - 1 / whole)
        return _report(noise, big - noise / whole, whole, step)


class GradientAccumulationGNS(WithHistory):
    """The noise scale from the accumulation that a loop does anyway, smoothed over steps."""

    def __init__(self, model: nn.Module, micro_batch_size: int, decay: float = 0.98) -> None:
        if micro_batch_size < 1:
            raise ValueError(f"micro_batch_size must be 1 or more, not {micro_batch_size}.")
        self.history: NoiseHistory = NoiseHistory(decay)
        self._model, self._size = model, micro_batch_size
        self._accumulation = Accumulation(model)

    def record_microbatch(self) -> None:
        """Call after each ``backward()``, before any clipping."""
        self._accumulation.record()

    def compute(self, step: int | None = None) -> NoiseReport | None:
        """The smoothed estimate, with this step's added. None until a step has two micro-batches."""
        averaged = isinstance(self._model, nn.parallel.DistributedDataParallel)
        replicas = torch.distributed.get_world_size(self._model.process_group) if averaged else 1  # type: ignore[arg-type]
        if (report := self._accumulation.estimate(self._size, replicas, step)) is None:
            return self.history[-1] if self.history else None
        self._accumulation.reset()
        report = self.history.update(report)
        live.publish(report, self._model)
        return report

    def reset_accumulation(self) -> None:
        """Call with ``zero_grad()``. The smoothing carries on."""
        self._accumulation.reset()

    def close(self) -> None:
        """Take the hooks off the parameters, as also happens when this object goes."""
        self._accumulation.close()
