"""Joins the reasons to sample a step: the schedule, a step that looks wrong, and requests."""

from __future__ import annotations

from pulsegrad.capture.moments.update import NormReading
from pulsegrad.capture.step.sample_schedule import Schedule
from pulsegrad.capture.step.sample_trigger import SampleTrigger


class SamplePlanner:
    """For one model. Each ``count`` is that of the step under way, from 1."""

    def __init__(self, every: int | None, budget: float) -> None:
        self.schedule = Schedule(every, budget)
        self.trigger = SampleTrigger()
        self.wake_at: float = 0
        """After a step with a lower count, ``next_is_due`` would say no. ``sleep`` raises it."""
        self._requested = self._alarmed = False

    def request(self) -> None:
        """Ask for a closer look at the next steps. Any thread may call it."""
        self._requested, self.wake_at = True, 0

    def promise(self, count: int) -> None:
        """Sample this step, or the next one if it has passed. Any thread may call it."""
        self.schedule.promise(count)
        self.wake_at = 0

    def sleep(self, latest: float) -> None:
        """Set ``wake_at`` as late as can be, up to this count."""
        self.wake_at = wake_at = min(latest, self.schedule.soonest - 1, self.schedule.promised - 1)
        # Another thread may just have asked.
        if self._requested or self.schedule.promised <= wake_at:
            self.wake_at = 0

    def next_is_due(self, count: int) -> bool:
        """Whether the next step is to be sampled."""
        if self._requested:
            self._requested = False
            self.schedule.alarm(count)
        return self.schedule.due(count + 1)

    def sounds_alarm(
        self, count: int, key: int, norms: NormReading, share: float, modes: object, rate: object
    ) -> bool:
        """Whether an optimizer's step looks wrong, and the schedule allows a closer look."""
        changed = self.trigger.changed(key, modes, rate)
        if not (self.trigger.odd(key, norms, share) or changed):
            return False
        self._alarmed = self.schedule.alarm(count, pressing=changed)
        return self._alarmed

    def take_alarm(self) -> bool:
        """Whether an alarm has sounded since this was last asked."""
        alarmed, self._alarmed = self._alarmed, False
        return alarmed
