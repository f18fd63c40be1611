"""Which layers train in eval mode, and which line put them in it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import nn

from pulsegrad._private.pytorch import own_parameters
from pulsegrad._util.source import user_line
from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.tap import Tap, Wires
from pulsegrad.capture.moments.update import Update
from pulsegrad.records import ROOT

_MOST_MODULES = 50_000


class _Switch(NamedTuple):
    """How a module came to be in eval mode."""

    source: str | None = None
    alone: bool = False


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


def _is_singled_out(name: str, index: ModelIndex) -> bool:
    """Whether the layers around it still train. A validation would have switched them all."""
    holder = name.rpartition(".")[0] or ROOT
    parent = index.module(holder) if holder in index.order else None
    if parent is None or not parent.training:
        return False
    kind = type(index.module(name))
    others = (other for other in parent.children() if type(other) is not kind)
    return all(other.training for other in others if own_parameters(other))


class EvalMode(Measurement):
    """Records ``eval_mode`` for each module that computes something else in that mode."""

    name = "modes"
    taps = (ModeSwitches,)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._told: dict[str, _Switch] = {}

    def gradients(self, step: Step, update: Update) -> None:
        if update.first and update.parameters:
            index = self.model.index
            names = list(index.mode_dependent)
            flags = [not getattr(index.module(name), "training", True) for name in names]
            step.deferred.defer(lambda numbers: numbers.column("eval_mode", names, flags))
            self._tell(step, [name for name, flag in zip(names, flags, strict=True) if flag])

    def _tell(self, step: Step, names: list[str]) -> None:
        switches, index = self.run.tap(ModeSwitches), self.model.index
        news: dict[_Switch, list[str]] = {}
        for name in names:
            switch = _Switch(switches.line_of(index.module(name)), _is_singled_out(name, index))
            if switch != self._told.get(name, _Switch()):
                self._told[name] = switch
                news.setdefault(switch, []).append(name)
        for switch, modules in news.items():
            known = {key: value for key, value in switch._asdict().items() if value}
            step.event("switched_to_eval", modules, known)
