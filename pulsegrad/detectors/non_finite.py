"""NaN and infinity."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from pulsegrad._util.text import count
from pulsegrad.detectors.base import ended
from pulsegrad.detectors.incidents import BadRows, incidents_in, usefulness
from pulsegrad.detectors.modules import label
from pulsegrad.detectors.series import events
from pulsegrad.parts import Detector
from pulsegrad.records import Finding, Kind, ModelInfo
from pulsegrad.report import incident_text
from pulsegrad.store.incidents import Incident, from_event
from pulsegrad.window import Event, Window

_CLEAN_STEPS = 100
"""This many finite steps end the finding: a NaN that reached the weights would not have gone."""
_REPEAT_STEPS = 10
"""After the first few bad steps, the finding is brought up to date once in this many."""
_REMEMBERED = 4096
"""So many bad steps are told from new ones, when word of them comes late."""


@dataclass
class _BadStep:
    """All that has been heard of one step."""

    number: int
    symptoms: list[Event] = field(default_factory=list)
    accounts: list[Incident] = field(default_factory=list)
    skipped_by: str = ""
    """Who kept it from the weights, if not PulseGrad itself."""


class NonFinite(Detector):
    """Reports the first NaN, and not the places that it spreads to."""

    needs = ("loss", "grad_norm")
    kinds = (
        Kind(
            "non_finite",
            "A NaN or infinity appeared, in the input, a module's forward or backward pass, the "
            "loss, the optimizer's update or a buffer.",
            title="NaN or infinity",
            signal="Exact, on every step. It resolves after 100 finite steps.",
            look_alikes="An overflow that the loss scaler skips is routine, and is not reported.",
            remedy="Go to the step and module named, and restart from a checkpoint before it.",
            symptoms=(
                "loss is NaN",
                "inf infinity nan gradients weights",
                "not a number",
                "overflow",
            ),
            explains=("*", "second_moment_swamped"),
            folds=False,
        ),
    )

    def __init__(self) -> None:
        self._first: _BadStep | None = None
        self._last: int | None = None
        """The latest bad step, while the finding is open."""
        self._latest = self._steps = 0
        self._seen: deque[int] = deque(maxlen=_REMEMBERED)
        self._bad = BadRows()
        self._modules: tuple[str, ...] = ()

    def observe(self, window: Window) -> Iterator[Finding]:
        for step in _bad_steps(window):
            if self._first and step.number == self._first.number:
                self._first.accounts += step.accounts
                yield from self._again(step, window.model)
            elif step.number in self._seen:
                yield from self._again(step, window.model)
            else:
                yield from self._resolve(step.number - 1)
                yield from self._count(step, window.model)
        if len(window):
            yield from self._resolve(int(window.steps[-1]))

    def _count(self, step: _BadStep, model: ModelInfo) -> Iterator[Finding]:
        self._seen.append(step.number)
        self._steps += 1
        is_fresh = self._last is None or bool(step.accounts)
        self._last = self._latest = max(step.number, self._latest)
        first = self._first
        is_worse = (
            first and _finding(step, model).severity.rank > _finding(first, model).severity.rank
        )
        if first is None or is_worse or step.number < first.number:
            self._first, is_fresh = step, True
        for incident in step.accounts:
            self._bad.add(incident)
        if is_fresh or self._steps < _REPEAT_STEPS or self._steps % _REPEAT_STEPS == 0:
            yield self._report(model)

    def _again(self, step: _BadStep, model: ModelInfo) -> Iterator[Finding]:
        """A device or another rank has brought word of a step that is known."""
        for incident in step.accounts:
            self._bad.add(incident)
        yield self._report(model)
        if self._last is None:
            yield ended(self.name, self._latest)

    def _report(self, model: ModelInfo) -> Finding:
        assert self._first is not None
        found = _finding(self._first, model)
        # A finding takes over from an earlier one only if it has that one's module too.
        self._modules = tuple(dict.fromkeys((*found.modules, *self._modules)))
        return replace(
            found,
            message=" ".join([found.message, *self._bad.repeat]),
            modules=self._modules,
            rows=self._bad.rows,
            last_step=self._latest,
            evidence={"steps": self._steps},
        )

    def _resolve(self, step: int) -> Iterator[Finding]:
        if self._last is not None and step - self._last >= _CLEAN_STEPS:
            yield ended(self.name, self._last)
            self._last = None


def _bad_steps(window: Window) -> list[_BadStep]:
    """In order. An account may be of a step before the window."""
    found: dict[int, _BadStep] = {}
    for event in events(window, "non_finite"):
        found.setdefault(event.step, _BadStep(event.step)).symptoms.append(event)
    for incident in incidents_in(window):
        if incident.kind == "non_finite":
            found.setdefault(incident.step, _BadStep(incident.step)).accounts.append(incident)
    for series in (window.series("loss"), window.series("grad_norm")):
        for number in series.steps[~np.isfinite(series.values)].tolist():
            found.setdefault(number, _BadStep(number))
    skips = window.series("skipped")
    for number in found.keys() & set(skips.steps[skips.values > 0].tolist()) if found else ():
        is_scaled = number in window.series("loss_scale").steps
        found[number].skipped_by = "the loss scaler" if is_scaled else "the training loop"
    for step in found.values():
        if step.symptoms and all(event.data.get("dropped") for event in step.symptoms):
            step.skipped_by = "the training loop"
    return [found[number] for number in sorted(found)]


def _account(step: _BadStep) -> tuple[Incident, tuple[str, ...]]:
    """The best account of a step, and its modules. A poisoned buffer is an effect, so it is last."""
    symptom = min(step.symptoms, key=lambda event: event.data["where"] == "buffer", default=None)
    data = dict(symptom.data) if symptom else {}
    where, modules = data.get("where", "unobserved"), symptom.modules if symptom else ()
    if incident := max(step.accounts, key=usefulness, default=None):
        if incident.where == where == "optimizer":
            return incident, modules
        if incident.where != "gradients":
            return incident, (incident.module,) if incident.module else ()
        return replace(incident, module=modules[0] if modules else None), modules
    data |= {
        "operation": data.get("op", ""),
        "where": "gradients" if where == "backward" else where,
    }
    return from_event(
        step.number, () if where in ("input", "optimizer") else modules, data
    ), modules


def _finding(step: _BadStep, model: ModelInfo) -> Finding:
    """The finding for one step."""
    poisoned = next((e.modules for e in step.symptoms if e.data["where"] == "buffer"), ())
    incident, modules = _account(step)
    module = incident.module
    message, advice = incident_text.origin(incident, module and label(module, model))
    if incident.where == "optimizer" and modules:
        message += f", in {count(len(modules), 'module')}"
    if poisoned and incident.where != "buffer":
        victim = label(poisoned[0], model)
        message += f". It poisoned the running statistics of {victim}, which evaluation uses"
    elif step.skipped_by and not (poisoned or incident.skipped):
        message += f"; {step.skipped_by} skipped the update"
    is_harmless = (step.skipped_by or incident.skipped) and not poisoned
    return Finding(
        "non_finite",
        "warning" if is_harmless else "critical",
        incident.step,
        " ".join([f"{message}.", *incident_text.details(incident)]),
        module=module or (poisoned[0] if poisoned else None),
        modules=list(dict.fromkeys((*modules, *poisoned))),
        advice=advice,
        stat="grad_norm"
        if incident.where in ("backward", "loss_backward", "gradients")
        else "loss",
        source=incident.source,
    )
