"""The noise scale, plasticity and the guard, on a schedule."""

from __future__ import annotations

from typing import Any

from torch import nn

from pulsegrad.diagnostics import live
from pulsegrad.diagnostics.guard import GuardReport, TrainGuard
from pulsegrad.diagnostics.noise import NoiseHistory, estimate_gns
from pulsegrad.diagnostics.plasticity import PlasticityProbe


class DiagnosticsTracker:
    """Each runs at the first step that brings a batch, and then every so many steps; 0 for never."""

    def __init__(
        self,
        model: nn.Module,
        loss_fn: live.LossFunction,
        gns_every: int = 100,
        plasticity_every: int = 100,
        guard: TrainGuard | None = None,
    ) -> None:
        self.noise = NoiseHistory(0.8)
        self.plasticity = PlasticityProbe(model, listen=False)
        self.guard = guard or TrainGuard()
        self.decision = GuardReport(should_stop=False, reason="No validation loss has been given.")
        self._model, self._loss_fn = model, loss_fn
        self._every = {"gns": gns_every, "plasticity": plasticity_every}
        self._last: dict[str, int] = {}
        self._step = 0

    def due(self, step: int) -> list[str]:
        """The tools that want a batch at this step."""
        return [
            name
            for name, every in self._every.items()
            if every and (name not in self._last or abs(step - self._last[name]) >= every)
        ]

    def step(
        self, step: int | None = None, inputs: Any = None, targets: Any = None, val_loss: Any = None
    ) -> GuardReport:
        """Call after the update. Returns the latest decision, which is true if training should stop."""
        self._step = number = self._step + 1 if step is None else step
        for name in self.due(number) if inputs is not None else ():
            if name == "plasticity":
                self.plasticity.measure(step, inputs)
            elif (size := live.batch_size(inputs)) >= 4:
                parts = min(8, size // 2)
                estimate_gns(self._model, self._loss_fn, inputs, targets, parts, step, self.noise)
            self._last[name] = number
        if val_loss is not None:
            self.guard.record(number, val_loss)
            self.decision = self.guard.evaluate()
        return self.decision
