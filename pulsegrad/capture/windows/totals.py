"""Turns step records into numbers, on the worker thread."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np

from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.moments.update import GradientNorms, clip_coefficient
from pulsegrad.capture.step import queue
from pulsegrad.capture.step.queue import Queued, RoutineSteps
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.tensors.deferred import HostCopies, Job, StepValues
from pulsegrad.capture.tensors.norms import Ids
from pulsegrad.capture.windows.fetch import Fetched
from pulsegrad.window import Bools, Floats, Ints

_SMALLEST_LIMIT = 0.05
"""Hardly anyone clips true gradients to a smaller norm."""


@dataclass
class Batch:
    """Consecutive steps with one model index and one set of tracker runs."""

    model_index: ModelIndex
    bindings: Any
    steps: list[int]
    times: list[float]
    sampled: list[bool]
    scalars: list[dict[str, float]]
    numbers: dict[int, StepValues]
    """By row, for the steps that have more than a loss and norms."""
    places: Ints
    """The module of each column but the last, which is for parameters that belong to none."""
    squares: Floats
    """Sums of squared gradients, steps by columns."""
    seen: Bools
    known: Bools
    """For each step, whether its gradients were observed, all ranks' parts included."""


_Groups = dict[Any, tuple[list[int], list[Floats | list[list[float]]]]]
"""For each arrangement of gradient norms, the rows that have it, and their norms in blocks."""


class _Columns:
    """How one arrangement of gradient norms adds up to modules."""

    def __init__(
        self, model_index: ModelIndex, parts: Sequence[Ids], counted: Sequence[Set[int]]
    ) -> None:
        wanted = set().union(*counted)
        places: dict[int, tuple[int, int]] = {}
        for position, key in enumerate(key for ids in parts for key in ids):
            if key in wanted:
                places.setdefault(
                    key, (model_index.order.get(model_index.owners.get(key, ""), -1), position)
                )
        pairs = np.array(sorted(places.values()), dtype=np.int64).reshape(-1, 2)
        self.take = pairs[:, 1]
        self.places, self.starts = np.unique(pairs[:, 0], return_index=True)


def _coefficient(reading: GradientNorms, fetched: HostCopies) -> float:
    assert reading.clip and reading.clip.max_norm is not None
    return clip_coefficient(reading.clip.max_norm, fetched.number(reading.clip.total))


def _scalars(record: StepRecord, fetched: HostCopies) -> dict[str, float]:
    """A step's run-level values, with its loss unscaled and summed over its passes."""
    values = {stat: fetched.number(value) for stat, value in record.values.items()}
    if "skipped" in values:
        values["skipped"] = float(values["skipped"] != 0)
    losses = [fetched.number(loss) for loss in record.losses if loss is not None]
    if losses and len(losses) == len(record.losses):
        scale = values.get("loss_scale", 1.0)
        values["loss"] = sum(losses) / scale if scale else float("nan")
        if len(losses) > 1:
            values["micro_batches"] = len(losses)
    return values


def _routine_scalars(table: Floats, rate_stats: Sequence[str]) -> list[dict[str, float]]:
    """The same for steps of the fast path."""
    columns = table.T[[queue.LOSS, queue.RATE, queue.SECONDS]].tolist()
    found = [{"loss": a, "lr": b, "step_time": c} for a, b, c in zip(*columns, strict=True)]
    for values in found if len(rate_stats) > 1 else ():
        values.update(dict.fromkeys(rate_stats, values["lr"]))
    limits, totals = table.T[[queue.CLIP_LIMIT, queue.CLIP_TOTAL]].tolist()
    for values, limit, total in zip(found, limits, totals, strict=True):
        if limit < math.inf:
            values["clip_coef"], values["clip_max_norm"] = clip_coefficient(limit, total), limit
    return found


def _limit(reading: GradientNorms) -> float | None:
    """The norm to which these gradients were clipped, if they were."""
    limit = reading.clip.max_norm if reading.clip else None
    return limit if limit is not None and limit < np.inf else None


def _norms(
    record: StepRecord, values: dict[str, float], fetched: HostCopies
) -> tuple[tuple[Any, ...], list[float]]:
    """How a step's gradient norms are arranged, and their true values. Adds its clipping to ``values``."""
    shape: list[Any] = [*record.stepped.values(), None]
    flat: list[float] = []
    for reading in record.readings:
        divisor = values.get("loss_scale", 1.0) if reading.scaled else 1.0
        if reading.clip and (limit := _limit(reading)) is not None:
            coefficient = _coefficient(reading, fetched)
            values.setdefault("clip_coef", coefficient)
            values.setdefault("clip_max_norm", limit)
            divisor *= coefficient if reading.clip.read_late else 1.0
        for ids, norms in reading.parts:
            shape.append(ids)
            exact = divisor == 1 and isinstance(norms, list)
            flat += norms if exact else (fetched.array(norms) / divisor).tolist()
    total = values.pop("clip_total", None)
    if "clip_max_norm" in values and "clip_coef" not in values:  # A framework's update clipped.
        total = total or math.hypot(*flat)
        values["clip_coef"] = min(1.0, values["clip_max_norm"] / (total + 1e-6))
    return tuple(shape), flat


def _clipped_while_scaled(record: StepRecord, values: dict[str, float]) -> bool:
    """A limit that has been multiplied by the loss scale is right for scaled gradients."""
    if (scale := values.get("loss_scale", 1.0)) == 1:
        return False
    limits = (_limit(reading) for reading in record.readings if reading.scaled)
    return any(limit is not None and limit < _SMALLEST_LIMIT * scale for limit in limits)


class StepTotals:
    """Turns one run's records into numbers, and adds its gradient norms up by module."""

    def __init__(self, fail: Callable[[str, BaseException], None]) -> None:
        self._columns: dict[Any, _Columns] = {}
        self._fail = fail
        self._broken: set[str] = set()

    def batches(self, fetched: Fetched) -> list[Batch]:
        """Convert steps whose values are on the host."""
        alike = groupby(fetched.steps, attrgetter("model_index", "bindings"))
        return [self._batch(*shared, items, fetched) for shared, items in alike]

    def _batch(
        self, model_index: ModelIndex, bindings: Any, items: Iterable[Queued], fetched: Fetched
    ) -> Batch:
        steps: list[int] = []
        times: list[float] = []
        sampled: list[bool] = []
        known: list[bool] = []
        scalars: list[dict[str, float]] = []
        numbers: dict[int, StepValues] = {}
        groups: _Groups = {}
        for item in items:
            start = len(steps)
            norms: Floats | list[list[float]]
            if isinstance(item, RoutineSteps):
                table = item.table()
                arrangement, norms = item.arrangement, table[:, queue.FIRST_NORM :]
                steps += table[:, queue.NUMBER].astype(np.int64).tolist()
                times += table[:, queue.TIME].tolist()
                sampled += [False] * len(norms)
                known += [True] * len(norms)
                scalars += _routine_scalars(table, item.rate_stats)
            else:
                values = _scalars(item, fetched.copies)
                arrangement, flat = _norms(item, values, fetched.copies)
                norms = [flat]
                steps.append(item.number)
                times.append(item.time)
                sampled.append(item.sampled)
                known.append(bool(item.readings))
                scalars.append(values)
                if (own := self._own_numbers(item, values, fetched)) is not None:
                    numbers[start] = own
            rows, cells = groups.get(arrangement) or groups.setdefault(arrangement, ([], []))
            rows += range(start, len(steps))
            cells.append(norms)
        places, squares, seen = self._add_up(model_index, len(steps), groups)
        return Batch(
            model_index=model_index,
            bindings=bindings,
            steps=steps,
            times=times,
            sampled=sampled,
            scalars=scalars,
            numbers=numbers,
            places=places,
            squares=squares,
            seen=seen,
            known=np.array(known),
        )

    def _own_numbers(
        self, record: StepRecord, values: dict[str, float], fetched: Fetched
    ) -> StepValues | None:
        """What a step has beyond its loss and its norms."""
        is_misclipped = _clipped_while_scaled(record, values)
        if not (is_misclipped or record.jobs):
            return None
        numbers = StepValues(record.number, values)
        if is_misclipped:
            numbers.event("clipped_before_unscale")
        for job in fetched.jobs.get(id(record), ()):
            self._run(job, numbers, fetched.copies)
        return numbers

    def _run(self, job: Job, numbers: StepValues, fetched: HostCopies) -> None:
        """A job that raises switches off the jobs from its own file, and no others."""
        finish, deferred = job
        if (origin := getattr(finish, "func", finish).__module__) not in self._broken:
            try:
                finish(numbers, *map(fetched.array, deferred))
            except Exception as error:
                self._broken.add(origin)
                self._fail(f"sampling of {origin.rpartition('.')[2].replace('_', ' ')}", error)

    def _add_up(
        self, model_index: ModelIndex, steps: int, groups: _Groups
    ) -> tuple[Ints, Floats, Bools]:
        plans = []
        if len(self._columns) > 64:
            self._columns.clear()
        for shape in groups:
            if (plan := self._columns.get((model_index, shape))) is None:
                cut = shape.index(None)
                plan = self._columns[model_index, shape] = _Columns(
                    model_index, shape[cut + 1 :], shape[:cut]
                )
            plans.append(plan)
        only = plans[0]
        if len(plans) == 1 and len(only.take) and only.places[0] >= 0:  # The usual case.
            norms = np.concatenate(next(iter(groups.values()))[1])[:, only.take]
            squares = np.zeros((steps, len(only.places) + 1))
            np.add.reduceat(norms * norms, only.starts, axis=1, out=squares[:, :-1])
            return only.places, squares, np.ones(squares.shape, dtype=np.bool_)
        places = np.unique(np.concatenate([plan.places for plan in plans]))
        places = places[places >= 0]
        squares = np.zeros((steps, len(places) + 1))
        seen = np.zeros(squares.shape, dtype=np.bool_)
        for plan, (rows, cells) in zip(plans, groups.values(), strict=True):
            if len(plan.take):
                where = np.ix_(np.array(rows), columns_of(places, plan.places))
                norms = np.concatenate(cells)[:, plan.take]
                squares[where], seen[where] = (
                    np.add.reduceat(norms * norms, plan.starts, axis=1),
                    True,
                )
        return places, squares, seen


def columns_of(places: Ints, wanted: Ints) -> Ints:
    """Where some modules are among a batch's columns. Those that are not go to the last."""
    found = np.searchsorted(places, wanted)
    return np.where(np.append(places, -2)[found] == wanted, found, len(places))
