"""The life cycle of a run's findings: merging repeats, resolving, and folding under causes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from pulsegrad._util.secrets import scrub
from pulsegrad.records import Change, Finding, Kind, Severity, title_from

SLACK = 25
"""Steps by which a symptom may be seen before its cause, or after the cause has ended."""


def _merge(old: Finding, new: Finding) -> Finding:
    last_step = max(old.last_step, new.last_step)
    if new.resolved:
        left = tuple(name for name in old.modules if name not in new.modules)
        if new.modules and left:
            return replace(old, module=old.module if old.module in left else left[0], modules=left)
        return replace(old, resolved=True, last_step=last_step)
    if (old.severity is Severity.INFO) != (new.severity is Severity.INFO):
        # What is harmless neither dates nor reopens what is not.
        if new.severity is Severity.INFO:
            return old
        return replace(new, id=old.id, caused_by=old.caused_by)
    leads = new.severity.rank > old.severity.rank or (
        new.severity is old.severity and (old.module is None or old.module in new.modules)
    )
    lead = new if leads or old.resolved else old
    return replace(
        lead,
        id=old.id,
        caused_by=old.caused_by,
        severity=max(old.severity, new.severity, key=lambda severity: severity.rank),
        step=min(old.step, new.step),
        last_step=last_step,
        modules=tuple(dict.fromkeys((*lead.modules, *old.modules, *new.modules))),
        resolved=False,
        source=lead.source or old.source or new.source,
        rows=lead.rows or old.rows or new.rows,
    )


def _substance(finding: Finding) -> object:
    place = finding.module, finding.modules, finding.source, bool(finding.rows)
    return finding.severity, place, finding.caused_by, finding.resolved


class Ledger:
    """Merges what detectors report into the findings that users see, one for each kind.

    It folds a symptom under its cause, and `news` says what the sinks have yet to hear.
    The outcome is the same however the reports are batched.
    """

    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._kinds = dict(kinds)
        self._found: dict[str, Finding] = {}
        self._told: dict[str, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """In the order in which they began."""
        return sorted(self._found.values(), key=lambda finding: (finding.step, finding.id))

    def learn(self, kinds: Iterable[Kind]) -> None:
        """Add catalogue entries."""
        self._kinds.update((kind.name, kind) for kind in kinds)

    def add(self, reports: Iterable[Finding]) -> None:
        """Take what detectors yielded."""
        found = dict(self._found)
        for report in reports:
            if (message := scrub(report.message)) != report.message:
                report = replace(report, message=message)
            if not report.advice and report.kind in self._kinds:
                report = replace(report, advice=self._kinds[report.kind].remedy)
            if report.title == title_from(report.kind) and report.kind in self._kinds:
                report = replace(report, title=self._kinds[report.kind].title)
            if report.kind in found:
                found[report.kind] = _merge(found[report.kind], report)
            elif not report.resolved:
                found[report.kind] = replace(report, id=report.kind, caused_by=None)
        self._found = self._folded(found) if found != self._found else found

    def _explains(self, cause: Finding, symptom: Finding) -> bool:
        if cause.kind not in self._kinds:
            return False
        if symptom.kind in self._kinds and not self._kinds[symptom.kind].folds:
            return False
        if cause.severity is Severity.INFO and symptom.severity is not Severity.INFO:
            return False
        explains = self._kinds[cause.kind].explains
        # A known effect may outlast its cause: units stay dead after the step that killed them.
        latest = symptom.step if symptom.kind in explains else symptom.last_step
        if cause.resolved and latest > cause.last_step + SLACK:
            return False
        if cause.resolved and cause.step > symptom.step and not symptom.resolved:
            return False  # It came and went while the symptom stayed.
        if symptom.kind in explains:
            mutual = (
                symptom.kind in self._kinds and cause.kind in self._kinds[symptom.kind].explains
            )
            if mutual and cause.step > symptom.step:
                return False
            return cause.step <= symptom.last_step + SLACK or not symptom.resolved
        return "*" in explains and cause.step <= symptom.step

    def _folded(self, found: Mapping[str, Finding]) -> dict[str, Finding]:
        ordered = sorted(found.values(), key=lambda finding: (finding.step, finding.id))
        parent: dict[str, str] = {}

        def root(key: str) -> str:
            return root(parent[key]) if key in parent else key

        # Causes that came first choose first, so that a late effect cannot head its own cause.
        for lateness in (0, SLACK, math.inf):
            for symptom in reversed(ordered):
                for cause in ordered:
                    if symptom.id in parent or cause.step > symptom.step + lateness:
                        break
                    if root(cause.id) != symptom.id and self._explains(cause, symptom):
                        parent[symptom.id] = cause.id
        return {
            key: replace(finding, caused_by=root(key) if key in parent else None)
            for key, finding in found.items()
        }

    def news(self, details: bool = False) -> list[tuple[Finding, Change]]:
        """What sinks have not been told, causes first. New numbers count only with ``details``."""
        news = []
        for finding in sorted(self.findings, key=lambda finding: finding.caused_by is not None):
            told = self._told.get(finding.id)
            if told is finding or (
                told and not details and _substance(told) == _substance(finding)
            ):
                continue
            if told is None or (told.resolved and not finding.resolved):
                news.append((replace(finding, resolved=False), Change.OPENED))
            elif told != finding and told.resolved == finding.resolved:
                news.append((finding, Change.CHANGED))
            if finding.resolved and not (told and told.resolved):
                news.append((finding, Change.RESOLVED))
            self._told[finding.id] = finding
        return news
