"""Says so where a way of training hides a statistic that the model would otherwise have."""

from __future__ import annotations

from torch import Tensor, nn

from pulsegrad.capture.attribution.step_numbers import states
from pulsegrad.capture.moments.measurement import Measurement
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.norms import is_distributed
from pulsegrad.records import Note

_COPIES = "activations are not observed under DataParallel, which runs copies of the model"


def _is_readable(moment: object) -> bool:
    if not isinstance(moment, Tensor):
        return False
    return (type(moment) is Tensor or is_distributed(moment)) and moment.element_size() > 1


class BlindSpots(Measurement):
    """Adds coverage notes for ``DataParallel`` on several devices, and for a quantised Adam."""

    name = "blind spots"
    _judged: object = None
    """The optimizer that was looked at last, and how many states it had."""

    def model_changed(self) -> None:
        for root in self.model.roots:
            for module in root.modules():
                if isinstance(module, nn.DataParallel) and len(module.device_ids) > 1:
                    self.run.note(Note("coverage", "activations", _COPIES))

    def after_update(self, step: Step, update: Update, applied: bool) -> None:
        kind = update.tracked.type
        seen = update.tracked, len(update.optimizer.state)
        if "Adam" not in kind or "Adamax" in kind or seen == self._judged:
            return
        self._judged = seen
        if not all(_is_readable(s.get("exp_avg_sq")) for s in states(update.optimizer) if s):
            text = f"Adam's second moment is not observed where {kind} quantises or renames it"
            self.run.note(Note("coverage", "second moment", text))
