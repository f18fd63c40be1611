"""Calls detectors, holding each to the contract."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pulsegrad._util.globs import matches
from pulsegrad.detectors.base import EventDetector
from pulsegrad.parts import Detector
from pulsegrad.pipeline.findings import Ledger
from pulsegrad.records import Finding, Kind
from pulsegrad.window import Window

_MOST_KINDS = 32
_SPARE = 1000
"""Findings or modules that a detector may name beyond what the model could account for."""


def check_findings(findings: list[Finding]) -> list[Finding]:
    """Raise for what no store or tracker could take, so that the detector alone pays for it."""
    for finding in findings:
        if not isinstance(finding.stat, str | None):
            raise TypeError(f"a finding's stat must be a name, not {finding.stat!r:.60}")
        if max(abs(finding.step), abs(finding.last_step)) >= 2**62:
            raise ValueError("a finding's step must be a step of the run")
    return findings


@dataclass(eq=False)
class Slot:
    """Holds one run's instance of a detector: checks its answers, and mutes the modules asked for."""

    name: str
    detector: Detector
    mute: Sequence[str] = ()
    on: bool = True
    _kinds: set[str] = field(default_factory=set)
    _modules: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        if self.mute and hasattr(self.detector, "muted"):
            self.detector.muted = self.mute

    @property
    def reads_only_events(self) -> bool:
        """Whether a window without events can tell it nothing."""
        return getattr(self.detector.observe, "__func__", None) is EventDetector.observe

    def observe(self, window: Window) -> list[Finding]:
        """Its findings for this window. Raises whatever it does, or if it breaks the contract."""
        answer = self.detector.observe(window)
        if answer is None:
            return []
        if isinstance(answer, Finding):
            answer = [answer]
        elif not isinstance(answer, Iterable):
            raise TypeError(f"observe() must yield findings, but returned {answer!r:.60}")
        found: list[Finding] = []
        known = len(window.model.modules)
        for item in answer:
            if not isinstance(item, Finding):
                raise TypeError(f"observe() must yield pulsegrad.Finding, not {item!r:.60}")
            found.append(item)
            self._kinds.add(item.kind)
            self._modules.update(item.modules)
            if (
                len(found) > _SPARE + len(window) * (known + 1)
                or len(self._kinds) > _MOST_KINDS
                or len(self._modules) > _SPARE + 2 * known
            ):
                raise RuntimeError("it flooded the run with findings")
        return [heard for item in found if (heard := self._unmuted(item))]

    def _unmuted(self, finding: Finding) -> Finding | None:
        if not self.mute or not finding.modules:
            return finding
        left = [name for name in finding.modules if not matches(name, self.mute)]
        if not left:
            return None
        if finding.module is None or finding.module in left:
            return replace(finding, modules=tuple(left))
        message = f"{finding.message} `{finding.module}` is muted, but `{left[0]}` is affected too."
        return replace(finding, module=left[0], modules=tuple(left), message=message)


def detect(
    slots: Sequence[Slot],
    windows: Iterable[Window],
    kinds: Mapping[str, Kind] | None = None,
) -> list[Finding]:
    """Run detectors over windows here and now. Their errors propagate."""
    ledger = Ledger(kinds or {})
    ledger.learn(kind for slot in slots for kind in slot.detector.kinds)
    for window in windows:
        for slot in slots:
            ledger.add(slot.observe(window) if slot.on else ())
    return ledger.findings
