"""One run's way from windows to detectors to sinks."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pulsegrad._util.text import count
from pulsegrad.config.hyperparameters import flatten
from pulsegrad.pipeline.checklist import Checklist, kinds_of
from pulsegrad.pipeline.detector_slot import Slot
from pulsegrad.pipeline.detector_worker import Job
from pulsegrad.pipeline.findings import Ledger
from pulsegrad.pipeline.harm import LossLevels
from pulsegrad.pipeline.services import RunParts, SharedServices
from pulsegrad.pipeline.sink_worker import SinkWorker
from pulsegrad.records import Change, Finding, Kind, Note, Run, Status
from pulsegrad.window import Window

Bindings = Mapping[SinkWorker, object]
_DETAIL_SECONDS = 10.0
_AMEND_SECONDS = 1.0
"""Kept back from the last wait, for the store to record which sinks did not finish."""


class Feed:
    """Passes one run's windows to its sinks and detectors, and what those find on to the sinks.

    It holds the run's current description and findings. Any thread may call it.
    """

    def __init__(
        self, services: SharedServices, plan: RunParts, run: Run, flush: Callable[..., bool]
    ) -> None:
        self.run = run
        self.on_finding: Callable[[Finding], None] = lambda finding: None
        self._services, self._settings, self._flush = services, plan.settings, flush
        self._workers = plan.lanes
        self._ledger = Ledger(services.plugins.kinds())
        self._lock = threading.RLock()
        self._bindings: Bindings = {}
        self._started: set[SinkWorker] = set()
        self._behind: set[SinkWorker] = set()
        self._told: dict[str, Finding] = {}
        self._notes: dict[tuple[str, str], Note] = {}
        self._lost: dict[str, int] = {}
        self._observed: set[str] = set()
        """The keys of the config that we filled in ourselves."""
        self._details_due = 0.0
        self._opened = False
        self._flushes: dict[SinkWorker, Callable[[float], bool]] = {}
        self._slots = []
        chosen = {recipe.name for recipe in plan.detectors}
        absent = {
            kind: "the detector failed" if name in chosen else "the detector is switched off"
            for name, detector in services.plugins.offered("detectors").items()
            for kind in kinds_of(name, detector)
        }
        for recipe in plan.detectors:
            try:
                self._slots.append(Slot(recipe.name, recipe.make(), recipe.mute))
                self._ledger.learn(self._slots[-1].detector.kinds)
            except Exception as error:
                self.fail(f"detector {recipe.name}", error)
        self._slots_for_numbers = [slot for slot in self._slots if not slot.reads_only_events]
        self._checklist = Checklist(self._slots, absent, services.plugins.kinds().values())
        self._levels = LossLevels()
        self.join_trackers()

    @property
    def findings(self) -> list[Finding]:
        """So far."""
        return self._ledger.findings

    @property
    def opened(self) -> bool:
        """Whether anything has been reported, which makes this a run."""
        return self._opened

    @property
    def stores(self) -> list[SinkWorker]:
        """The sinks that keep the run on this machine."""
        return [worker for worker in self._workers if worker.durable]

    def join_trackers(self) -> None:
        """Take on the trackers that ``sinks="auto"`` now finds in use."""
        self._workers += tuple(
            self._services.automatic(self._settings, {x.name for x in self._workers})
        )

    @property
    def binds(self) -> bool:
        """Whether any sink follows a tracker's runs."""
        return any(worker.bind for worker in self._workers)

    def bind(self, trainer: object | None) -> Bindings:
        """Ask the sinks which tracker runs are live. On the training thread, after each step."""
        answers = {}
        for worker in self._workers:
            if (bind := worker.bind) is not None:
                try:
                    if (flush := self._flushes.get(worker)) is None:
                        flush = self._flushes[worker] = partial(self._flush, lanes=[worker])
                    answers[worker] = bind(self.run, trainer, flush)
                except Exception as error:
                    worker.switch_off(error)
        return answers

    def update(self, **changes: Any) -> None:
        """Change the run's description. Sinks see it with the next thing that they get."""
        with self._lock:
            if self.run.status is Status.RUNNING:
                changes["looked_for"] = self._checklist.checks()
                changes["harm"] = self._levels.harm(self.findings)
                if note := self._checklist.unreported_nan():
                    self.note(note)
            notes = tuple({**self._services.notes, **self._notes}.values())
            for worker in self._workers:
                if worker.on and (trouble := worker.trouble(self.run.id)):
                    text = f"sink {worker.name} is behind: {trouble}"
                    if worker.syncs and self.run.dir:
                        text += (
                            f". `pug sync {self.run.id} --to {worker.name}` sends what is missing"
                        )
                    notes += (note := Note("failure", f"delivery to {worker.name}", text),)
                    self._services.say_once(note)
                    self._behind.add(worker)
                elif worker.on and worker in self._behind and self.run.status is Status.RUNNING:
                    self._behind.discard(worker)
                    text = f"sink {worker.name} has caught up"
                    self._services.say_once(Note("coverage", f"delivery to {worker.name}", text))
            self.run = replace(self.run, notes=notes, **changes)

    def add_config(self, values: Mapping[str, Any], is_observed: bool = False) -> None:
        """Add hyperparameters. One that was stated stays as it is; one that was observed gives way."""
        with self._lock:
            flat, config = flatten(values), self.run.config
            new = {k: v for k, v in flat.items() if k not in config or k in self._observed}
            if is_observed:
                self._observed.update(new)
            else:
                self._observed.difference_update(new)
            self.run = replace(self.run, config={**config, **new})

    def announce(self, **changes: Any) -> None:
        """Change the run's description, and have sinks see it at once."""
        with self._lock:
            self.update(**changes)
            for worker in self._open_sinks():
                worker.send("", self.run, self._bindings.get(worker))

    def note(self, note: Note) -> None:
        """Say something once, and keep it with the run."""
        self._notes = {**self._notes, (note.topic, note.subject): note}
        self._services.say_once(note)

    def fail(self, subject: str, error: BaseException) -> None:
        """Record that a part of this run has been switched off."""
        self.note(self._services.failure(subject, error))

    def _lose(self, who: str, steps: int) -> None:
        self._lost[who] = self._lost.get(who, 0) + steps
        text = f"{who} fell behind: statistics of {count(self._lost[who], 'step')} were thinned"
        self.note(Note("coverage", who, text))

    def _open_sinks(self) -> tuple[SinkWorker, ...]:
        if self.run.status is not Status.RUNNING:
            return ()
        if not self._opened and not self._bindings:
            self._bindings = self.bind(None)
        self._opened = True
        for worker in self._workers:
            if worker not in self._started:
                self._started.add(worker)
                worker.send("pulsegrad_run_started", self.run, self._bindings.get(worker))
                for finding in self._told.values():  # For a tracker that has only now gone live.
                    opened = replace(finding, resolved=False)
                    worker.send_finding(self.run, opened, Change.OPENED, self._bindings.get(worker))
                    if finding.resolved:
                        worker.send_finding(
                            self.run, finding, Change.RESOLVED, self._bindings.get(worker)
                        )
        return self._workers

    def submit(self, window: Window, bindings: Bindings | None, **changes: Any) -> None:
        """Hand the next steps to sinks, and then to detectors."""
        with self._lock:
            self._bindings = bindings = self._bindings if bindings is None else bindings
            if len(window):
                changes["began_at_step"] = self.run.began_at_step or int(window.steps[0])
                changes.update(steps=self.run.steps + len(window), last_step=int(window.steps[-1]))
            self._checklist.see(window)
            self._levels.see(window)
            self.update(model=window.model, **changes)
            for worker in self._open_sinks():
                if lost := worker.send_stats(self.run, window, bindings.get(worker)):
                    self._lose(f"sink {worker.name}", lost)
        deliver = partial(self.report, bindings=bindings)
        slots = self._slots if window.events else self._slots_for_numbers
        if not self._services.runner.put(Job(window, deque(slots), deliver, self.fail)):
            self._lose("detection", len(window))

    def report(
        self,
        findings: Iterable[Finding],
        kinds: Iterable[Kind] = (),
        bindings: Bindings | None = None,
        details: bool = False,
    ) -> None:
        """Merge findings into the run's, and tell the sinks what has changed."""
        with self._lock:
            self._ledger.learn(kinds)
            self._ledger.add(findings)
            if details := details or time.monotonic() > self._details_due:
                self._details_due = time.monotonic() + _DETAIL_SECONDS
            for finding, change in self._ledger.news(details):
                for worker in self._open_sinks():
                    binding = (self._bindings if bindings is None else bindings).get(worker)
                    worker.send_finding(self.run, finding, change, binding)
                self._told[finding.id] = finding
                self.on_finding(finding)

    def flush(self, deadline: float, lanes: Sequence[SinkWorker] | None = None) -> bool:
        """Send the latest state of everything. True once these sinks, or all, have written it out."""
        if not self._opened:
            return True
        ended = self.run.status is not Status.RUNNING
        if not ended:
            self.report((), details=True)
            self.announce()
        wanted = self._workers if lanes is None else lanes
        stores = self.stores if wanted else []
        for store in stores:  # It goes first, since other sinks may read the run back from it.
            store.wait(store.request_flush(), min(deadline, time.monotonic() + 1.5))
        asked = [(worker, worker.request_flush()) for worker in wanted]
        spare = min(_AMEND_SECONDS, (deadline - time.monotonic()) / 4) if ended else 0.0
        done = [worker.wait(event, deadline - spare) for worker, event in asked]
        with self._lock:
            notes = self.run.notes
            self.update()
            amend = ended and self.run.notes != notes
        for store in stores if amend else ():
            store.send("pulsegrad_run_finished", self.run, self._bindings.get(store))
            store.wait(store.request_flush(), deadline)
        return all(done) and not any(worker.trouble(self.run.id) for worker in wanted)

    def finish(self, status: Status, error: str | None, **changes: Any) -> None:
        """End the run. After this, only durable sinks may hear of it again."""
        with self._lock:
            self.report((), details=True)
            lanes = self._open_sinks()
            if self.run.status is Status.RUNNING:
                self.update(status=status, error=error, **{"ended": time.time(), **changes})
            for worker in lanes:
                worker.send("pulsegrad_run_finished", self.run, self._bindings.get(worker))
