"""What training does about a finding: it calls ``on_finding``, and stops for ``stop_on``."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from pulsegrad._private.pytorch import default_store
from pulsegrad.capture.distributed.channel import RankChannel
from pulsegrad.config.settings import Settings
from pulsegrad.crash import Guard
from pulsegrad.errors import TrainingStopped
from pulsegrad.pipeline.feed import Feed
from pulsegrad.records import Finding, Severity
from pulsegrad.report.verdict import account, brief
from pulsegrad.window import Floats

_FLUSH_SECONDS = 5.0
_LEAD_SECONDS = 2.0
"""How far ahead a stop is announced, so that every rank hears of it in time."""
_ANSWER_SECONDS = 30.0
"""For so long a rank waits to hear from rank 0 whether a bad step stops training."""


def _account(finding: Finding) -> str:
    return f"{brief(finding)}. {account(finding)} {finding.advice}".strip()


def _stops(settings: Settings, finding: Finding) -> bool:
    """Whether a finding reaches ``stop_on``."""
    if isinstance(settings.stop_on, str):
        return finding.severity.rank >= Severity(settings.stop_on).rank
    return finding.kind in settings.stop_kinds


class Reactions:
    """Hears of one run's findings on the detectors' thread, and acts on the training thread."""

    def __init__(
        self, settings: Settings, feed: Feed, guard: Guard, flush: Callable[..., bool]
    ) -> None:
        self._settings, self._feed, self._guard, self._flush = settings, feed, guard, flush
        self._to_tell: deque[Finding] = deque(maxlen=256)
        """Findings that ``on_finding`` has yet to be called with."""
        self._told: dict[str, Severity] = {}
        self._reason: Finding | None = None
        """The first finding that has reached ``stop_on``."""
        self._stopped = False
        self._ranks: RankChannel | None = None
        self._began = 0.0
        self._last_step = 0
        self._mean_seconds = self._quickest_seconds = math.inf
        """Of a step: over the whole run with its pauses, and in the quickest batch of steps."""

    def begin(self, step: int, ranks: RankChannel | None) -> None:
        """The first step is under way. ``ranks`` is given if others train the same model."""
        self._last_step, self._ranks, self._began = step, ranks, time.monotonic()

    def see_step_times(self, seconds: Floats) -> None:
        """On the worker, for each batch of steps."""
        if self._ranks and len(seconds):
            self._quickest_seconds = min(self._quickest_seconds, float(np.median(seconds)))

    def hear(self, finding: Finding) -> None:
        """A finding is new, or has changed."""
        if finding.resolved:
            self._told.pop(finding.id, None)
            return
        if self._settings.on_finding and self._told.get(finding.id) is not finding.severity:
            self._told[finding.id] = finding.severity
            self._to_tell.append(finding)
        if not self._reason and _stops(self._settings, finding):
            self._reason = finding
            if self._ranks:
                self._ranks.proposal = self._proposal

    def _proposal(self) -> tuple[int, str]:
        """The step at which all ranks are to stop, and why."""
        assert self._reason is not None
        lead = _LEAD_SECONDS / max(min(self._mean_seconds, self._quickest_seconds), 1e-4)
        return self._last_step + max(3, round(lead)), _account(self._reason)

    def _latest(self, finding_id: str) -> Finding | None:
        return next((item for item in self._feed.findings if item.id == finding_id), None)

    def _await_detectors(self) -> None:
        self._flush(_FLUSH_SECONDS, lanes=())

    def call_back(self, await_detectors: bool = False) -> None:
        """Give ``on_finding`` the findings that are new. What it raises is the user's own."""
        if await_detectors:
            self._await_detectors()
        while self._to_tell and self._settings.on_finding:
            told = self._to_tell.popleft()
            self._settings.on_finding(self._latest(told.id) or told)

    def stop_if_due(self, step: int, count: int, alarmed: bool) -> None:
        """After the step with this number, which is the ``count``-th in this process."""
        if self._stopped:
            return
        self._last_step, self._mean_seconds = step, (time.monotonic() - self._began) / count
        if alarmed and self._ranks is None:
            self._await_detectors()
        finding = self._reason
        if self._ranks and self._ranks.alive:
            agreed = self._ranks.stop
            message = agreed[1] if agreed and step >= agreed[0] else ""
        else:
            message = _account(finding) if finding else ""
        if message:
            self._stopped = True
            raise self._ending(step, message, finding)

    def before_damage(self, step: int, count: int, error: str | None) -> TrainingStopped | None:
        """See ``RunCallbacks.before_damage``."""
        if self._stopped and not error:
            return None
        self._await_detectors()
        reason = self._reason
        finding = self._latest(reason.id if reason else "skipped_update")
        message = error or (_account(finding) if finding and reason else "")
        if self._ranks and not error:
            message = self._ranks.agree(default_store(), str(count), message, _ANSWER_SECONDS)
        if not message:
            return None
        self._stopped = True
        self.call_back()
        return self._ending(step, f"{message} That step's update was not made.", finding)

    def _ending(self, step: int, message: str, finding: Finding | None) -> TrainingStopped:
        """Save the evidence, and give the error to raise."""
        self._guard.save_trace()
        self._flush(_FLUSH_SECONDS)
        return TrainingStopped(f"PulseGrad stopped training after step {step}: {message}", finding)
