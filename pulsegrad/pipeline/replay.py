"""Runs detectors over a stored run."""

from __future__ import annotations

import math
import sqlite3
import sys
import threading
from collections import deque
from contextlib import closing, redirect_stdout
from dataclasses import dataclass, field, replace

from pulsegrad._util.metric_names import with_aliases
from pulsegrad._util.text import describe
from pulsegrad.config.plugins import Plugins
from pulsegrad.config.settings import Settings
from pulsegrad.errors import StoreError
from pulsegrad.pipeline.detector_slot import Slot
from pulsegrad.pipeline.detector_worker import DetectorWorker, Job
from pulsegrad.pipeline.findings import Ledger
from pulsegrad.records import Finding, Status
from pulsegrad.store.reader import StoredRun
from pulsegrad.store.writer import RunWriter

_PATIENCE = 15.0
"""Stored windows are longer than live ones."""


@dataclass
class Replay:
    """The result of running detectors over a stored run: what they found, and what they could not."""

    findings: list[Finding] = field(default_factory=list)
    missing: dict[str, list[str]] = field(default_factory=dict)
    """For each detector, the statistics that it reads and the store lacks."""
    failures: dict[str, str] = field(default_factory=dict)
    kinds: set[str] = field(default_factory=set)
    """Those that the detectors were able to look for."""


def replay_run(stored: StoredRun, settings: Settings) -> Replay:
    """Nothing in the store changes. What a plugin prints goes to standard error."""
    with redirect_stdout(sys.stderr):
        return _replay(stored, settings)


def _replay(stored: StoredRun, settings: Settings) -> Replay:
    plugins, result, slots = Plugins(settings), Replay(), []
    result.failures = {plugin.name: plugin.error for plugin in plugins.all if plugin.error}
    have = {*with_aliases(stored.run_stats()), *stored.module_stats()}
    for recipe in plugins.recipes("detectors", settings.detectors):
        recipe.check()
        try:
            slots.append(Slot(recipe.name, recipe.make(), recipe.mute))
        except Exception as error:
            result.failures[recipe.name] = describe(error)

    def failed(subject: str, error: BaseException) -> None:
        result.failures[subject.removeprefix("detector ")] = describe(error)

    def deliver(findings: list[Finding]) -> None:
        with adding:
            ledger.add(findings)

    ledger, adding, runner = Ledger(plugins.kinds()), threading.Lock(), DetectorWorker(_PATIENCE)
    ledger.learn(kind for slot in slots for kind in slot.detector.kinds)
    try:
        for window in stored.windows():
            runner.put(Job(window, deque(slots), deliver, failed))
            runner.drain(math.inf)
    finally:
        runner.close(0.0)
    result.findings = ledger.findings
    for slot in slots:
        if lacking := [stat for stat in slot.detector.needs if stat not in have]:
            result.missing[slot.name] = lacking
        if slot.on:
            result.kinds |= {slot.name, *(kind.name for kind in slot.detector.kinds)}
    return result


def with_the_rest(stored: StoredRun, result: Replay) -> list[Finding]:
    """The replay's findings, after the stored ones of the kinds that it did not look for."""
    replaced = result.kinds | {finding.kind for finding in result.findings}
    kept = [finding for finding in stored.findings if finding.kind not in replaced]
    ids = {finding.id for finding in (*kept, *result.findings)}
    kept = [f if f.caused_by in ids else replace(f, caused_by=None) for f in kept]
    return [*kept, *result.findings]


def save_findings(stored: StoredRun, result: Replay) -> None:
    """Replace the findings of the kinds that were looked for, and keep the others."""
    if stored.run.status is Status.RUNNING:
        raise StoreError(
            f"Run {stored.run.id} is still running, so its findings cannot be replaced."
        )
    assert stored.run.dir is not None
    try:
        with closing(RunWriter(stored.run.dir)) as writer:
            writer.write(findings=with_the_rest(stored, result), replace_findings=True)
    except (sqlite3.Error, OSError) as error:
        raise StoreError(f"Cannot write to run {stored.run.id}: {error}.") from error
