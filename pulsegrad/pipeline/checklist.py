"""Keeps track of what a run has really been checked for, so that its verdict can say so."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pulsegrad._util.metric_names import with_aliases
from pulsegrad._util.text import count
from pulsegrad.parts import Detector
from pulsegrad.pipeline.detector_slot import Slot
from pulsegrad.records import Check, Kind, Note, Outcome, title_from
from pulsegrad.window import Window

_ALWAYS_THERE = {
    "loss": "the loss was not observed",
    "lr": "the learning rate was not observed",
    "grad_norm": "gradients were not observed",
    "weight_norm": "weights were not observed",
    "update_ratio": "updates were not observed",
}
"""Every training has these, so a run that lacks one was not seen whole."""
_FROM_FORWARD_HOOKS = ("act_", "attn_", "dead_", "saturated_", "eval_mode")
_NO_ACTIVATIONS = "activations were not observed"
_FIRST_HOOKED_STEP = 2
"""The model is found during the first step, when its forward pass is already over."""


def kinds_of(name: str, detector: Detector | type[Detector]) -> list[str]:
    """The kinds that a detector looks for. One that declares none is known by its name."""
    return [kind.name for kind in detector.kinds] or [name]


class Checklist:
    """Works out a run's checks from its detectors and from what its windows held.

    A detector has looked if it is on, the first statistic that it ``needs`` was observed, and the
    run is long enough for it. A measurement speaks for itself through ``check`` events.
    """

    def __init__(
        self, slots: Sequence[Slot], absent: Mapping[str, str], kinds: Iterable[Kind]
    ) -> None:
        """``absent`` says why a kind is not checked, should none of the slots look for it."""
        self._first_non_finite: int | None = None
        self._slots, self._absent = slots, absent
        own = (kind for slot in slots for kind in slot.detector.kinds)
        self._titles = {kind.name: kind.title for kind in (*kinds, *own)}
        self._observed: set[str] = set()
        self._reported: dict[str, tuple[Outcome, str]] = {}
        self._steps = 0
        self._waits = sorted({1, _FIRST_HOOKED_STEP, *(s.detector.fewest_steps for s in slots)})
        """The counts of steps at which an answer may change."""
        self._made_from: object = None
        self._checks: tuple[Check, ...] = ()

    def see(self, window: Window) -> None:
        """Take the next window."""
        self._steps += len(window)
        self._observed.update(with_aliases(window.run_stats), window.module_stats)
        for event in window.events:
            status = event.data.get("status")
            if event.name == "check" and status in tuple(Outcome):
                answer = Outcome(str(status)), str(event.data.get("why", ""))
                self._reported = {**self._reported, str(event.data.get("kind")): answer}
        if self._first_non_finite is None:
            watched = window.series("loss"), window.series("grad_norm")
            bad = [int(s) for series in watched for s in series.steps[~np.isfinite(series.values)]]
            self._first_non_finite = min(bad, default=None)

    def unreported_nan(self) -> Note | None:
        """The note for a run that has had a NaN or infinity, and has no detector to report it."""
        if self._first_non_finite is None or any(
            slot.on and "non_finite" in kinds_of(slot.name, slot.detector) for slot in self._slots
        ):
            return None
        text = (
            f"NaN or infinity at step {self._first_non_finite:,}, with the non_finite detector off"
        )
        return Note("coverage", "non_finite", text, blinds=True)

    def checks(self) -> tuple[Check, ...]:
        """By kind. Findings are left aside: ``records.checklist`` adds them."""
        made_from = (
            len(self._observed),
            bisect_right(self._waits, self._steps),
            self._reported,
            [slot.on for slot in self._slots],
        )
        if made_from != self._made_from:
            self._made_from = made_from
            self._checks = tuple(
                Check(kind, status, why, self._titles.get(kind) or title_from(kind))
                for kind, (status, why) in sorted(self._answers().items())
            )
        return self._checks

    def _answers(self) -> dict[str, tuple[Outcome, str]]:
        answers = dict(self._reported)
        answers |= {kind: (Outcome.COULD_NOT_CHECK, why) for kind, why in self._absent.items()}
        for slot in self._slots:
            for kind in kinds_of(slot.name, slot.detector):
                answers.pop(kind, None)
                if not slot.on:
                    answers[kind] = Outcome.COULD_NOT_CHECK, "the detector failed"
                elif kind in self._reported:
                    answers[kind] = self._reported[kind]
                elif slot.detector.needs:
                    answers[kind] = self._judge(slot.detector)
                elif not type(slot.detector).__module__.startswith("pulsegrad."):
                    answers[kind] = Outcome.PASSED, ""  # A plugin's need not say what it reads.
        return answers

    def _judge(self, detector: Detector) -> tuple[Outcome, str]:
        stat = detector.needs[0]
        fewest = max(detector.fewest_steps, 1 if stat in self._observed else _FIRST_HOOKED_STEP)
        if self._steps < fewest:
            return Outcome.NOT_APPLICABLE, f"it takes {count(fewest, 'step')}"
        if stat in self._observed:
            return Outcome.PASSED, ""
        if stat in _ALWAYS_THERE:
            return Outcome.COULD_NOT_CHECK, _ALWAYS_THERE[stat]
        if stat.startswith(_FROM_FORWARD_HOOKS) and "act_max" not in self._observed:
            return Outcome.COULD_NOT_CHECK, _NO_ACTIVATIONS
        return Outcome.NOT_APPLICABLE, f"the run has no {stat}"
