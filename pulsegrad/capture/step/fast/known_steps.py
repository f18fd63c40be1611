"""Steps of the fast path whose numbers are known before their update."""

from __future__ import annotations

from pulsegrad.capture.step.recorder import StepRecorder


class KnownSteps:
    """Says which numbers are routine for one optimizer, and has the histories learn from them."""

    def __init__(self, recorder: StepRecorder, key: int) -> None:
        self.loss_bar = self.lowest_norm = self.highest_norm = 0.0
        """Within these, a loss and a gradient norm are neither sampled nor looked into."""
        self.present = 0
        """How many of a routine step's gradients are not zero."""
        self.new: list[float] = []
        """The loss and the whole norm of each step that the histories have yet to learn from."""
        self._recorder, self._key = recorder, key
        self.update_histories()

    def update_histories(self) -> None:
        """Have those that judge steps learn from the latest ones, and take the bars from them."""
        judge, trigger = self._recorder.bad_steps.judge, self._recorder.planner.trigger
        history = judge.norms(self._key)
        if new := self.new:
            losses, norms, self.new = new[::2], new[1::2], []
            judge.losses.learn(*losses)
            history.learn(*norms)
            trigger.learn(self._key, norms)
        self.loss_bar = judge.losses.bar
        self.lowest_norm, highest, self.present = trigger.routine_norms(self._key)
        self.highest_norm = min(highest, history.bar)
