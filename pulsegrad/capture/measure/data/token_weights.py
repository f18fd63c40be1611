"""Micro-batches whose tokens weigh differently in one step."""

from __future__ import annotations

from pulsegrad.capture.measure.data.scene import Scene
from pulsegrad.capture.tensors.deferred import StepValues

_UNEVEN = 3.0
"""The ratio of the greatest weight in a step to the least."""
_FEWEST_STEPS = 3


class TokenWeights:
    """Gathers a step's passes on the worker, and judges them when the step ends."""

    kind = "uneven_token_weights"

    def __init__(self) -> None:
        self._passes: list[tuple[int, float]] = []
        self._steps = self._uneven = self._since = 0

    def see(self, scene: Scene) -> None:
        """One more backward pass."""
        if scene.weight and scene.targets and scene.targets[0].shape[1] > 1:
            self._passes.append((int((scene.targets[0] >= 0).sum()), scene.weight))

    def end_step(self, numbers: StepValues) -> None:
        """All of the step's passes have been seen."""
        passes, self._passes = sorted(self._passes), []
        if len(passes) < 2:
            return
        if not self._steps:
            numbers.set_status(self.kind, "passed")
        self._steps += 1
        (fewest, heaviest), (most, lightest) = passes[0], passes[-1]
        ratio = heaviest / lightest
        # Any other weighting was chosen by hand.
        is_mean_of_means = abs(ratio * fewest / most - 1) < 0.05
        if ratio < _UNEVEN or not is_mean_of_means:
            return
        self._uneven += 1
        self._since = self._since or numbers.step
        if self._uneven >= _FEWEST_STEPS and 2 * self._uneven > self._steps:
            data = {"ratio": ratio, "fewest": fewest, "most": most, "since": self._since}
            numbers.event(self.kind, (), data)
