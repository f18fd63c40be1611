"""Compares the values that the model is given in evaluation with those of training."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pulsegrad._util.source import user_line
from pulsegrad.capture.measure.data.arguments import arguments_of
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.elements import pick
from pulsegrad.window import Floats

_KIND = "eval_input_scale"
_VALUES, _FEWEST_VALUES = 1024, 128
_KEPT_BATCHES, _FEWEST_BATCHES = 4, 2
_FEWEST_ROWS = 16
"""One example may be a dark image or a quiet clip."""
_MOST_LOOKS = 8
_FEWEST_PIXELS = 32
_LEVELS = np.linspace(0.05, 0.95, 10)
_NORMAL = np.array([NormalDist().inv_cdf(level) for level in _LEVELS])
_SAME_FORM = 0.3
"""In standard deviations: the most by which quantiles differ between two scalings of one data set."""
_FAR, _FAR_FOR_IMAGES = 12.0, 3.0
"""Ratios of sizes that no drift explains. A series can wander a long way, and images cannot."""
_NO_NARROWER, _WIDER = 0.8, 1.5
"""How many times as wide normalising leaves an image, and any other input, at the least."""
_NOT_EVALUATED = "the model has not been evaluated on real numbers"


class _Input(NamedTuple):
    """Which of a model's inputs was sampled, and what it is like."""

    name: str
    is_alone: bool
    """Whether the model gets nothing beside it, such as a level of noise that explains its size."""
    has_pixels: bool
    is_image: bool


def _main_input(call: ModelCall) -> tuple[_Input, Tensor] | None:
    """The largest argument of real numbers, unless another network has made it."""
    given = arguments_of(call)
    real = {name: t for name, t in given.features.items() if t.is_floating_point() and t.dim() > 1}
    if not real:
        return None
    name = max(real, key=lambda name: real[name].numel())
    if (tensor := real[name]).requires_grad or not tensor.numel():
        return None
    if tensor.itemsize < 2:  # float8 has few kernels.
        return None
    is_alone = len(call.tensors()) - len(given.labels) == 1
    has_pixels = tensor.numel() >= _FEWEST_PIXELS * len(tensor)
    is_image = tensor.dim() > 3 and tensor.shape[-2] > 1 and has_pixels
    return _Input(name, is_alone, has_pixels, is_image), tensor


def _range_name(values: Floats) -> str | None:
    """Which of the usual ranges of pixels they fill."""
    low, high = values.min(), values.max()
    if 0 <= low < 0.2 * high:
        return "unit" if 0.5 < high <= 1 else "bytes" if 100 < high <= 255 else None
    return "signed" if np.mean(values < 0) > 0.2 and high > 0 else None


def _form(values: Floats) -> Floats:
    """The same for any scaling and shifting of the values."""
    return np.asarray(np.quantile((values - values.mean()) / values.std(), _LEVELS))


def _is_made_up(values: Floats) -> bool:
    """Whether they come from ``rand`` or ``randn``, as an input for a test of speed does."""
    quantiles = np.quantile(values, _LEVELS)
    return bool(
        np.allclose(quantiles, _LEVELS, atol=0.06) or np.allclose(quantiles, _NORMAL, atol=0.2)
    )


def _is_another_range(kind: _Input, first: Floats, second: Floats) -> bool:
    """Whether they are pixels that fill two of the usual ranges."""
    by_name = {_range_name(first): first, _range_name(second): second}
    if not kind.has_pixels or None in by_name or len(by_name) < 2:
        return False
    # A series may wander below 0, but normalising also widens it.
    least = _NO_NARROWER if kind.is_image else _WIDER
    return "bytes" in by_name or by_name["signed"].std() > least * by_name["unit"].std()


def _differ(kind: _Input, rows: int, trained: Floats, evaluated: Floats) -> bool:
    has_same_form = np.abs(_form(trained) - _form(evaluated)).max() < _SAME_FORM
    if has_same_form and _is_another_range(kind, trained, evaluated):
        return True
    if not kind.is_alone or rows < _FEWEST_ROWS:
        return False
    ratio = float(np.sqrt(np.mean(evaluated**2) / np.mean(trained**2)))
    if has_same_form:
        is_normalised_image = kind.is_image and min(trained.min(), evaluated.min()) < 0
        return max(ratio, 1 / ratio) >= (_FAR_FOR_IMAGES if is_normalised_image else _FAR)
    return ratio >= _FAR and not _is_made_up(evaluated)


@dataclass
class _Evaluation:
    """Samples of an evaluation's first batches, and of the training before it."""

    kind: _Input
    source: str
    step: int
    trained: list[Tensor]
    samples: list[Tensor] = field(default_factory=list)
    rows: int = 0


class _Comparison:
    """On the worker. The first evaluation that tells anything settles it."""

    def __init__(self) -> None:
        self.is_settled = False

    def see(
        self, seen: _Evaluation, numbers: StepValues, trained: Floats, evaluated: Floats
    ) -> None:
        if self.is_settled or not all(0 < values.std() < np.inf for values in (trained, evaluated)):
            return
        numbers.set_status(_KIND, "passed")
        differ = _differ(seen.kind, seen.rows, trained, evaluated)
        self.is_settled = differ or not _is_made_up(evaluated)
        if differ:
            data: dict[str, str | float] = {"input": seen.kind.name, "source": seen.source}
            for side, values in ("training", trained), ("evaluation", evaluated):
                data |= {f"{side}_low": values.min(), f"{side}_high": values.max()}
                data |= {f"{side}_mean": values.mean(), f"{side}_deviation": values.std()}
            numbers.event(_KIND, (), {**data, "since": seen.step})


class EvalInputs(Measurement):
    """Reports ``eval_input_scale``."""

    name = "the inputs of evaluation"

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._trained: dict[tuple[int, str], deque[Tensor]] = {}
        """Samples of the latest batches, by the id of the module and the name of its argument."""
        self._open: _Evaluation | None = None
        """Until it has enough rows."""
        self._comparison, self._looks = _Comparison(), 0

    def model_call(self, step: Step, call: ModelCall, output: object) -> None:
        if step.count == 1:
            self.run.not_applicable(self.run.aside, _NOT_EVALUATED, _KIND)
        if found := _main_input(call):
            kind, tensor = found
            kept = self._trained.setdefault(
                (id(call.module), kind.name), deque(maxlen=_KEPT_BATCHES)
            )
            kept.append(pick(tensor, _VALUES).float())

    def evaluation_call(self, step: Step, call: ModelCall, output: object) -> None:
        if self._comparison.is_settled or self._looks == _MOST_LOOKS or not self._trained:
            self.when = When.NEVER
            return
        if call.module.training or (found := _main_input(call)) is None:
            return
        kind, tensor = found
        if len(trained := self._trained.get((id(call.module), kind.name), ())) < _FEWEST_BATCHES:
            return
        if self._open is None or self._open.kind != kind:
            self._open = _Evaluation(kind, user_line() or "", step.number - 1, list(trained))
        self._open.samples.append(pick(tensor, _VALUES).float())
        self._open.rows += len(tensor)
        if self._open.rows >= _FEWEST_ROWS:
            self._compare()

    def closing(self, step: Step) -> None:
        self._compare()

    def _compare(self) -> None:
        if (seen := self._open) and sum(map(len, seen.samples)) >= _FEWEST_VALUES:
            self._looks, self._open = self._looks + 1, None
            self.run.aside.deferred.defer(
                partial(self._comparison.see, seen), seen.trained, seen.samples
            )
