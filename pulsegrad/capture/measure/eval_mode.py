"""Which layers train in eval mode, and which line put them in it."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from pulsegrad._util.source import user_line
from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.tap import Tap, Wires
from pulsegrad.capture.moments.update import Update

_MOST_MODULES = 50_000


class ModeSwitches(Tap):
    """Keeps the user's line that last took each module out of training mode."""

    def __init__(self, wires: Wires) -> None:
        super().__init__(wires)
        self._lines: dict[int, tuple[weakref.ref[nn.Module], str | None]] = {}
        wires.listen(nn.Module, "train", before=self._switches)

    def _switches(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        module, mode = args[0], args[1] if len(args) > 1 else kwargs.get("mode", True)
        if mode is False and getattr(module, "training", False):
            if len(self._lines) > _MOST_MODULES:
                self._lines.clear()
            self._lines[id(module)] = weakref.ref(module), user_line()

    def line_of(self, module: nn.Module | None) -> str | None:
        """None if that happened before ``init()``."""
        reference, line = self._lines.get(id(module), (None, None))
        return line if reference is not None and reference() is module else None


def _is_held(name: str, index: ModelIndex) -> bool:
    """Whether quantization-aware training has frozen this batch norm, so that ``train()`` skips it."""
    parent, _, own = name.rpartition(".")
    if own != "bn" or parent not in index.order:
        return False
    return getattr(index.module(parent), "freeze_bn", None) is True


class EvalMode(Measurement):
    """Records ``eval_mode`` for each module that computes something else in that mode."""

    name = "modes"
    taps = (ModeSwitches,)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._told: dict[str, str] = {}

    def gradients(self, step: Step, update: Update) -> None:
        if update.first and update.parameters:
            index = self.model.index
            names = [name for name in index.mode_dependent if not _is_held(name, index)]
            flags = [not getattr(index.module(name), "training", True) for name in names]
            step.deferred.defer(lambda numbers: numbers.column("eval_mode", names, flags))
            self._tell_lines(step, [name for name, flag in zip(names, flags, strict=True) if flag])

    def _tell_lines(self, step: Step, names: list[str]) -> None:
        switches, by_line = self.run.tap(ModeSwitches), dict[str, list[str]]()
        for name in names:
            line = switches.line_of(self.model.index.module(name))
            if line and self._told.get(name) != line:
                self._told[name] = line
                by_line.setdefault(line, []).append(name)
        for line, modules in by_line.items():
            step.event("switched_to_eval", modules, {"source": line})
