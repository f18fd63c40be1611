"""Positions that were counted in half precision, where neighbours become the same number."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from pulsegrad._private import pytorch, saved_tensors
from pulsegrad.capture.moments.calls import ModuleCall
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.tensors.nested import is_plain, named_tensors
from pulsegrad.capture.tensors.norms import local
from pulsegrad.window import Bools, Floats

_KIND = "position_precision"
_LIMITS = {torch.bfloat16: 256, torch.float16: 2048}
"""Each holds every whole number up to here."""
_BEFORE, _AFTER = 24, 8
"""The rows that are read, around a limit."""
_SHORTEST = min(_LIMITS.values()) + _AFTER
_COLUMNS = 4
_MOST_TABLES = 24
"""In each of the three places where they are looked for."""
_LOOKS = 3
_MOST_POSITIONS = 64
_POSITIONAL = re.compile(r"rotary|rope|position|sinusoid|alibi|pos_?(emb|enc)", re.IGNORECASE)
_ROTARY = re.compile(r"rotary|rope", re.IGNORECASE)


@cache
def _collisions(dtype: torch.dtype) -> Bools:
    """For each row that is read, whether its position rounds to the same number as the next."""
    limit = _LIMITS[dtype]
    rounded = torch.arange(limit - _BEFORE, limit + _AFTER, device="cpu").to(dtype).float()
    return np.asarray(np.diff(rounded.numpy()) == 0)


def _rows(table: Tensor, axis: int, start: int, rows: int) -> Tensor:
    """Some rows along an axis, as a copy with a few columns."""
    part = table.narrow(axis, start, rows).movedim(axis, 0)
    while part.dim() > 2:
        part = part.select(1, 0)
    return part.reshape(rows, -1)[:, :_COLUMNS].float().clone().reshape(-1)


def _report_rounding(
    names: list[str], dtype: torch.dtype, numbers: StepValues, flat: Floats
) -> None:
    """Only rounding makes just these rows equal, so no name or role is needed to be sure."""
    steps = np.diff(flat.reshape(_BEFORE + _AFTER, -1), axis=0)
    if np.isfinite(flat).all() and ((steps.T == 0) == _collisions(dtype)).all(axis=1).any():
        limit, precision = _LIMITS[dtype], str(dtype).removeprefix("torch.")
        numbers.event(_KIND, names, {"first": limit, "second": limit + 1, "dtype": precision})


def _report_equal(names: list[str], numbers: StepValues, positions: Floats, flat: Floats) -> None:
    rows = flat.reshape(len(positions), -1)
    is_equal = (np.diff(rows, axis=0) == 0).all(axis=1)
    is_next = (np.diff(positions) == 1) & (positions[:-1] >= _SHORTEST - _AFTER)
    if len(places := np.flatnonzero(is_equal & is_next)) >= _AFTER and np.ptp(rows, axis=0).any():
        first = int(positions[places[0]])
        numbers.event(_KIND, names, {"first": first, "second": first + 1})


class _Budget:
    """How many tables one step has read, for each place where they are looked for."""

    def __init__(self) -> None:
        self.used: dict[str, int] = {}


class PositionPrecision(Measurement):
    """Reports ``position_precision``.

    It reads the constant tables that a model keeps, that its position modules return, and that
    autograd saves. The last is there in a compiled model too.
    """

    name = "position tables"

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._looks = 0

    def forward(self, step: Step, call: ModuleCall) -> None:
        words = f"{call.info.type} {call.name.rpartition('.')[2]}"
        if not _POSITIONAL.search(words):
            return
        tables = [tensor for _, tensor in named_tensors(call.output) if not tensor.requires_grad]
        self._read(step, "outputs", [call.name], tables)
        if tables and _ROTARY.search(words) and tables[0].shape[-2:-1] < (_SHORTEST,):
            self._read_by_position(step, call, tables[0])

    def before_backward(self, step: Step, loss: LossGraph, first: bool) -> None:
        if step.passes > 1 or _longest(step) < _SHORTEST:
            return
        for operation in loss.operations(lambda name: name in ("Mul", "CompiledFunction")):
            node, inside = (
                operation.node,
                step.trace and step.trace.timeline.inside(operation.number),
            )
            if operation.name == "Mul":
                saved = [tensor for _, tensor in saved_tensors.all_saved(node)]
                self._read(step, "graph", [inside] if inside else [], saved)
            else:  # All that it saves lacks a gradient, and a table is smaller than the rest.
                saved = [t for t in saved_tensors.saved_by_function(node) if is_plain(t)]
                self._read(step, "graph", [], sorted(saved, key=Tensor.numel))

    def gradients(self, step: Step, update: Update) -> None:
        if not update.first:
            return
        if (longest := _longest(step)) < _SHORTEST:
            if longest and not self._looks:
                self.run.not_applicable(step, "no input is longer than 256", _KIND)
            return
        self._looks += 1
        self.run.checked(step, _KIND)
        if self._looks == 1:
            for name, module in self.model.index.modules():
                held = (*pytorch.buffer_table(module).values(), *vars(module).values())
                self._read(step, "buffers", [name], held)
        if self._looks >= _LOOKS:
            self.when = When.NEVER

    def _read(self, step: Step, where: str, names: list[str], found: Iterable[object]) -> None:
        used = step.part(_Budget).used
        for table in found:
            if not isinstance(table, Tensor) or table.requires_grad or not is_plain(table):
                continue
            if not (table.is_floating_point() or table.is_complex()) or table.itemsize < 2:
                continue
            axes = [axis for axis, size in enumerate(table.shape) if size >= _SHORTEST]
            if not (axes and table.numel()) or used.get(where, 0) >= _MOST_TABLES:
                continue
            used[where] = used.get(where, 0) + 1
            length = table.shape[axes[0]]
            if where == "buffers":  # Rows that no input reaches do no harm.
                length = min(length, _longest(step))
            for dtype, limit in _LIMITS.items():
                if length >= limit + _AFTER:
                    rows = _rows(local(table), axes[0], limit - _BEFORE, _BEFORE + _AFTER)
                    step.deferred.defer(partial(_report_rounding, names, dtype), rows)

    def _read_by_position(self, step: Step, call: ModuleCall, table: Tensor) -> None:
        """The positions that a module is given need not begin at 0."""
        used = step.part(_Budget).used
        given = (tensor for _, tensor in named_tensors((call.args, call.kwargs)))
        positions = next((t for t in given if t.dtype is torch.int64 and t.dim() in (1, 2)), None)
        if positions is None or "positions" in used or not positions.numel():
            return
        if table.shape[:-1] != positions.shape or not table.is_floating_point():
            return
        used["positions"], length = 1, positions.shape[-1]
        rows = min(length, _MOST_POSITIONS)
        last = positions.reshape(-1, length)[0, -rows:].clone()
        values = _rows(table, positions.dim() - 1, length - rows, rows)
        step.deferred.defer(partial(_report_equal, [call.name]), last, values)


def _longest(step: Step) -> int:
    """The largest size in the shapes of the model's inputs."""
    tensors = (tensor for call in step.calls[-1:] for tensor in call.tensors().values())
    return max((max(tensor.shape) for tensor in tensors if tensor.dim() > 1), default=0)
