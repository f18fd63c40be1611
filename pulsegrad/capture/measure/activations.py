"""The size and spread of each module's output, and how often each module is called."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pulsegrad.capture.moments.calls import ModuleCall
from pulsegrad.capture.moments.measurement import Measurement
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.elements import pick_examples
from pulsegrad.capture.tensors.norms import on_host
from pulsegrad.records import ROOT
from pulsegrad.window import Floats

_MOST_CALLS = 4
"""A module's outputs are reduced for this many of its calls in a step."""


class _Outputs:
    """A few elements of each output of one step."""

    def __init__(self) -> None:
        self.places: list[tuple[str, int, int, float]] = []
        """Each output's module, rows and elements picked, and the largest value of its dtype."""
        self.elements: list[Tensor] = []
        self.extremes: list[Any] = []
        self._reduced: Counter[str] = Counter()

    def add(self, name: str, tensor: Tensor) -> None:
        if self._reduced[name] >= _MOST_CALLS:
            return
        self._reduced[name] += 1
        elements, rows = pick_examples(tensor)
        self.elements.append(elements)
        extremes = torch.aminmax(tensor)
        self.extremes += map(Tensor.item, extremes) if on_host(tensor) else extremes
        self.places.append((name, rows, elements.numel(), torch.finfo(tensor.dtype).max))


class Activations(Measurement):
    """Records ``calls`` and the ``act_*`` statistics."""

    name = "activations"

    def forward(self, step: Step, call: ModuleCall) -> None:
        if call.tensor is not None and call.info.role != "dropout":
            step.part(_Outputs).add(call.name, call.tensor)

    def finish(self, step: Step) -> None:
        if not (step.trace and step.trace.calls):
            return
        names = [m.name for m in step.trace.index.info.modules if m.trainable and m.name != ROOT]
        calls = [step.trace.calls[name] for name in names]
        if step.trace.complete:
            step.deferred.defer(lambda numbers: numbers.column("calls", names, calls))
        outputs = step.part(_Outputs)
        if outputs.places:
            work = partial(_statistics, outputs.places)
            step.deferred.defer(work, outputs.elements, outputs.extremes)


def _statistics(
    outputs: list[tuple[str, int, int, float]],
    numbers: StepValues,
    elements: Floats,
    extremes: Floats,
) -> None:
    names, rows, lengths, limits = zip(*outputs, strict=True)
    modules = list(dict.fromkeys(names))
    place = {name: index for index, name in enumerate(modules)}
    module = np.array([place[name] for name in names])
    starts = np.cumsum([0, *lengths[:-1]])
    size = np.bincount(module, lengths)

    def mean(values: Any) -> Any:
        return np.bincount(module, np.add.reduceat(values, starts, dtype=np.float64)) / size

    def largest(values: Floats) -> Floats:
        result = np.full(len(modules), -np.inf)
        np.maximum.at(result, module, values)
        return result

    average, square = mean(elements), mean(elements * elements)
    peaks = np.abs(extremes).reshape(-1, 2).max(axis=1)
    numbers.column("act_mean", modules, average)
    numbers.column("act_std", modules, np.sqrt(np.maximum(square - average**2, 0)))
    numbers.column("act_zero_frac", modules, mean(elements == 0))
    numbers.column("act_max", modules, largest(peaks))
    numbers.column("act_range_used", modules, largest(peaks / np.array(limits)))
    spread = np.full(len(names), -np.inf)
    shapes = np.array([rows, lengths]).T
    for count, length in {shape for shape in zip(rows, lengths, strict=True) if shape[0] > 1}:
        alike = np.flatnonzero((shapes == (count, length)).all(axis=1))
        grid = elements[starts[alike, None] + np.arange(length)].reshape(len(alike), count, -1)
        power = (grid * grid).mean(axis=(1, 2))
        spread[alike] = np.where(power == 0, 0, np.sqrt(grid.var(axis=1).mean(axis=1) / power))
        if grid.shape[2] >= 8:  # Outputs that differ only in length have collapsed too.
            ways = grid / np.sqrt((grid * grid).mean(axis=2, keepdims=True))
            spread[alike] = np.fmin(spread[alike], np.sqrt(ways.var(axis=1).mean(axis=1)))
    spread = largest(spread)
    numbers.column("act_spread", modules, spread, spread != -np.inf)
