"""One run from the inside: it takes a recorder's records to a feed."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from pulsegrad._private.pytorch import default_store
from pulsegrad._util.globs import matches
from pulsegrad._util.text import count, describe
from pulsegrad.capture.attribution.sharding import rank_and_size
from pulsegrad.capture.distributed.channel import RankChannel
from pulsegrad.capture.distributed.merge import Follower, Leader
from pulsegrad.capture.distributed.stages import Stages
from pulsegrad.capture.measure.module_order import ModuleOrder
from pulsegrad.capture.measure.repetition.first_batches import STEPS as FIRST_BATCHES
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.windows.build import assemble
from pulsegrad.capture.windows.fetch import Fetcher
from pulsegrad.capture.windows.totals import StepTotals
from pulsegrad.config.settings import Settings
from pulsegrad.crash import Guard
from pulsegrad.crash.exits import write_traceback
from pulsegrad.endings import Ending, ending_of
from pulsegrad.errors import StoreError
from pulsegrad.parts import Probe
from pulsegrad.pipeline.feed import Bindings, Feed
from pulsegrad.pipeline.services import RunParts, SharedServices
from pulsegrad.pipeline.sink_worker import SinkWorker
from pulsegrad.records import Finding, Kind, ModelInfo, Note, Run, Severity, Status
from pulsegrad.session import run_info
from pulsegrad.session.bridge import Bridge, Inbox
from pulsegrad.session.check_stop import CheckStop
from pulsegrad.session.incident_log import IncidentLog
from pulsegrad.session.reactions import Reactions
from pulsegrad.session.replayed_data import with_replay_check
from pulsegrad.session.resuming import Seam, mark, named_run, tracker_runs, was_trained
from pulsegrad.session.trials import Lifetime
from pulsegrad.session.user_log import UserLog
from pulsegrad.session.worker import Worker
from pulsegrad.store import evidence, paths
from pulsegrad.window import Event, Window

_NO_LOSS = Note(
    "coverage",
    "loss",
    "the loss is not observed: no call of backward() on a loss was seen for this model",
)


def _selection_note(settings: Settings, model: ModelInfo) -> Note | None:
    """Says so if ``include`` and ``exclude`` leave nothing, or if a glob of ``include`` is idle."""
    if not model.modules and (settings.include or settings.exclude):
        text = f"include= and exclude= leave no module of {model.type or 'the model'} to check"
        return Note("coverage", "modules", text, blinds=True)
    for glob in settings.include:
        if not any(matches(name, [glob]) for name in model.by_name):
            return Note("coverage", "modules", f"{glob!r} in include= selects no module")
    return None


class RunHost(Protocol):
    """What a run needs of the runtime that it shares with the process's other runs."""

    hub: SharedServices
    worker: Worker
    guard: Guard
    bridge: Bridge
    in_notebook: bool

    def next_channel(self, kind: str) -> str: ...

    def overhead(self) -> float | None: ...

    def stepped(self, recording: LiveRun, number: int, first: bool) -> None: ...

    def close_run(self, recording: LiveRun, error: BaseException | None) -> None: ...

    def newest_beside(self, recording: LiveRun) -> LiveRun: ...

    def store_finished(self) -> dict[str, Ending]: ...

    def raise_errors(self) -> None: ...


class LiveRun:
    """One run while it trains: turns its recorder's steps into windows, and gives those to its feed."""

    def __init__(self, runtime: RunHost, plan: RunParts, run: Run, lifetime: Lifetime) -> None:
        self.runtime, self.lifetime = runtime, lifetime
        self.recorder: StepRecorder | None = None
        self.automatic = self.closed = False
        self.first_time = self.last_time = 0.0
        self.trained = 0.0
        """Seconds between its steps."""
        self.logbook = UserLog(self.note)
        self._is_same_model = False
        self._own_evidence: dict[str, str] | None = None
        self._fetcher, self._summer = Fetcher(self.note), StepTotals(self.fail)
        self._incidents = IncidentLog(self.note)
        self._exchange: RankChannel | None = None
        self._ranks: Leader | Follower | Stages | None = None
        self._has_loss = self._awaits_end = self._has_met_ranks = self._reacts = False
        self._lock = threading.RLock()
        self.configure(plan, run)

    def configure(self, plan: RunParts, run: Run) -> None:
        """Take settings. Only before the first step."""
        self.settings, self._plan = plan.settings, plan
        self._resumed = named_run(plan.settings) if self.records else None
        self.feed = Feed(self.runtime.hub, plan, run, self.flush)
        self.feed.on_finding, self.binds = self._on_finding, self.feed.binds
        self.reactions = Reactions(plan.settings, self.feed, self.runtime.guard, self.flush)
        self.feed.add_config(run_info.code_version(), is_observed=True)
        self.inbox = Inbox(self.runtime.bridge, self.feed, self.logbook, lambda: self.last_step)

    @property
    def records(self) -> bool:
        """False on a rank that only contributes to rank 0's run."""
        if self.recorder and self.recorder.count:
            return self.recorder.records
        return self.settings.all_ranks or rank_and_size()[0] == 0

    @property
    def is_current(self) -> bool:
        """Whether an error that is raised now ends this run, and not a later one."""
        last = self.last_time
        return not (self.lifetime.is_paused(last) or self.lifetime.is_followed(last))

    @property
    def last_step(self) -> int:
        """The number of the latest step; 0 before the first."""
        return self.recorder.model.numbering.last if self.recorder else 0

    # What the recorder calls, on the training thread.

    def probes(self) -> Sequence[Probe]:
        made = []
        for recipe in self._plan.probes:
            try:
                made.append(recipe.make())
            except Exception as error:
                self.fail(f"probe {recipe.name}", error)
        return made

    def bind(self, trainer: object | None) -> Any:
        if not self.first_time:
            self._begin()
        if not (self.recorder and self.recorder.records):
            return None
        bindings, driver = self.feed.bind(trainer), self.recorder.model.numbering.driver
        if driver or bindings != self.inbox.bindings:
            is_unnamed = not (self.settings.name or self.feed.run.label)
            self.inbox.follow(driver, bindings, is_unnamed)
        return bindings

    def observed(self, settings: Mapping[str, object]) -> None:
        self.feed.add_config(settings, is_observed=True)

    def note(self, note: Note) -> None:
        if self.records or note.topic == "failure":
            self.feed.note(note)

    def fail(self, subject: str, error: BaseException) -> None:
        self.feed.fail(subject, error)

    def report(self, findings: Sequence[Finding], kinds: Sequence[Kind]) -> None:
        """Take findings from outside the detectors. Any thread may call it."""
        self.feed.update(artifacts=self.runtime.guard.attach(self.feed.run.dir))
        self.feed.report(findings, kinds)

    def _begin(self) -> None:
        assert self.recorder is not None
        self.first_time = time.monotonic()
        self._is_same_model = was_trained(self.recorder.model.roots)
        sharding, source = self.recorder.model.sharding, self.recorder.model.numbering.source
        rank, size = rank_and_size()
        self.feed.update(
            step_source=source,
            chart_offset=self.recorder.model.numbering.chart_offset,
            rank=rank,
            world_size=size,
            loss_is_local=size > max(1, len(sharding.pipeline)),
        )
        if sharding.ranks > 1 and (store := default_store()) is not None:

            def broken(error: BaseException) -> None:
                text = f"other ranks can no longer be heard: {describe(error)}"
                self.note(Note("coverage", "exchange", text))

            stops = self.settings.stop_on is not None
            channel = self.runtime.next_channel("shared" if sharding.shared_model else "plain")
            self._exchange = RankChannel(store, channel, rank, size, stops, broken)
            own = (Follower if rank else Leader)(self._exchange, sharding, self.note)
            self._ranks = (
                Stages(own, self._exchange, sharding, self.note) if sharding.pipeline else own
            )
        self._has_met_ranks = True
        self.reactions.begin(self.last_step, self._exchange)
        if self.records:
            self._join_trackers()
            self.feed.update(artifacts=self.runtime.guard.attach(self.feed.run.dir))

    def _join_trackers(self) -> None:
        self.feed.join_trackers()
        self.binds = self.feed.binds

    def stepped(self, alarmed: bool) -> None:
        assert self.recorder is not None
        self.last_time = time.monotonic()
        self.runtime.stepped(self, self.recorder.model.numbering.last, self.recorder.count == 1)
        try:
            if self.recorder.device_type != "cpu":
                self._fetcher.after_step(self.recorder)
        except Exception as error:
            self.fail("reading from the device", error)
        self._reacts = bool(CheckStop.active or self.settings.on_finding or self.settings.stop_on)
        self._react(alarmed)

    def stepped_again(self, number: int) -> None:
        self.last_time = time.monotonic()
        self.runtime.guard.step(number)
        if self._reacts:
            self._react(False)

    def _react(self, alarmed: bool) -> None:
        assert self.recorder is not None
        if CheckStop.active:
            CheckStop.active.stepped(self.recorder.count)
        if self.settings.on_finding:
            has_news = alarmed or self.recorder.bad_steps.take_news()
            self.reactions.call_back(await_detectors=has_news and self.records)
        if self.settings.stop_on:
            self.reactions.stop_if_due(self.last_step, self.recorder.count, alarmed)

    def before_damage(self, error: str | None) -> Exception | None:
        assert self.recorder is not None
        return self.reactions.before_damage(self.last_step, self.recorder.count, error)

    def _on_finding(self, finding: Finding) -> None:
        self.reactions.hear(finding)
        if finding.resolved:
            return
        if self.recorder and finding.severity is not Severity.INFO:
            self.recorder.planner.request()
        if finding.severity is Severity.CRITICAL and finding.caused_by is None:
            self.runtime.guard.want_trace(finding.id)

    # The worker's side.

    def pump(self, everything: bool, patience: float | None = None) -> bool:
        """Pass on what the training thread has left. False while another rank's part is awaited."""
        # Outside the lock, so that a device that is stuck cannot keep the run from ending.
        fetched = self._fetcher.take(self.recorder, everything) if self.recorder else []
        with self._lock, np.errstate(all="ignore"):
            recorder, feed = self.recorder, self.feed
            batches = [batch for steps in fetched for batch in self._summer.batches(steps)]
            if self._ranks:
                batches = self._ranks.merge(batches, patience)
            # The first step's incident is made before the channel that it must go through.
            if recorder and (self._has_met_ranks or recorder.model.sharding.ranks == 1):
                self._incidents.take(recorder.bad_steps.outbox, self._exchange, self.records)
            if self.closed or not self.records:
                self.logbook.take(range(0), feed.run.model)
                return self.closed or not (self._ranks and self._ranks.waiting)
            changes: dict[str, Any] = {}
            if feed.run.paused and not self.lifetime.is_paused(self.last_time):
                self._own_evidence = None
                feed.update(
                    paused=None, error=None, artifacts=self.runtime.guard.attach(feed.run.dir)
                )
            if self._exchange and self.settings.all_ranks:
                changes["group"] = self._exchange.group
            for batch in batches:
                assert recorder is not None
                window = assemble(batch, recorder.measurements.get(ModuleOrder).order)
                if not feed.run.steps and len(window):
                    window = self._with_link(window, batch.bindings)
                if feed.run.steps < FIRST_BATCHES:
                    window = with_replay_check(feed.run, window)
                self._take_stock(window)
                feed.submit(window, batch.bindings, overhead=self.runtime.overhead(), **changes)
            waiting = bool(self._ranks and self._ranks.waiting)
            if feed.opened or everything:
                held = range(feed.run.last_step + 1, self.last_step + 1)
                held = range(0) if everything and not waiting else held
                if (logged := self.logbook.take(held, feed.run.model)) is not None:
                    changes = (
                        {}
                        if feed.opened
                        else {"artifacts": self.runtime.guard.attach(self.feed.run.dir)}
                    )
                    feed.submit(logged, None, **changes)
            if self._ranks and (events := self._ranks.comparisons(feed.run.model)):
                feed.submit(Window(events=events, model=feed.run.model), None, **changes)
            if feed.run.steps and (events := self._fetcher.events_aside(self.last_step)):
                feed.submit(Window(events=events, model=feed.run.model), None, **changes)
            if events := self._incidents.from_ranks(self._exchange, feed.run.last_step):
                feed.submit(Window(events=events, model=feed.run.model), None, **changes)
            self._incidents.store(feed.run.dir if feed.opened else None, feed.findings)
            if recorder and (dropped := recorder.queue.dropped):
                self.note(Note("coverage", "steps", f"{count(dropped, 'step')} could not be kept"))
            if batches:
                self._join_trackers()
            return not ((self._ranks and self._ranks.waiting) or self._incidents.awaits_ranks)

    def _with_link(self, window: Window, bindings: Bindings | None) -> Window:
        """The first window, with word of the run that this one resumes."""
        run = self.feed.run
        if run.dir is None or not self.settings.resumes:
            return window
        try:
            joined = tracker_runs(bindings or {})
            seam = Seam(run, window, joined, self._is_same_model)
            may_resume = self._resumed or seam.is_under_way
            link = seam.link(self._resumed, self.runtime.store_finished() if may_resume else {})
            mark(run.dir, joined)
        except StoreError as error:
            self.note(Note("coverage", "resuming", f"the earlier run was not read: {error}"))
            return window
        except Exception as error:
            self.fail("the link to an earlier run", error)
            return window
        if link is None:
            return window
        resumed = link.earlier[-1].id
        self.feed.update(resumes=resumed, earlier=link.earlier, earlier_findings=link.findings)
        return Window.join([Window(events=[link.event]), window])

    def _take_stock(self, window: Window) -> None:
        if not self.feed.run.steps and (note := _selection_note(self.settings, window.model)):
            self.note(note)
        self._awaits_end |= any("awaits_end" in event.data for event in window.events)
        times = window.series("step_time").values
        self.trained += float(times.sum())
        self.reactions.see_step_times(times)
        self._has_loss = self._has_loss or len(window.series("loss")) > 0
        if not self._has_loss and self.feed.run.steps + len(window) >= 3:
            self.note(_NO_LOSS)

    def flush(self, timeout: float, lanes: Sequence[SinkWorker] | None = None) -> bool:
        """Drain capture, the detectors, and these sinks or else all."""
        if self.closed:
            return True
        deadline = time.monotonic() + timeout
        done = self.runtime.worker.drain(deadline) and self.runtime.hub.runner.drain(deadline)
        with self._lock:  # Findings have come since the worker looked.
            self._incidents.store(self.feed.run.dir, self.feed.findings)
        return self.feed.flush(deadline, lanes) and done

    def leave_group(self, deadline: float) -> None:
        """Send the last messages to other ranks."""
        if self._exchange:
            self._exchange.close(deadline)

    def pause(self, error: BaseException | None) -> None:
        """Its cell or trial has ended so. That is its ending too, unless it takes another step."""
        ending = ending_of(error)
        self.lifetime.pause = time.monotonic(), ending
        if error is not None and ending[0] is not Status.COMPLETED:
            self.keep_traceback(error)
        self.flush(5.0, lanes=())
        if self.feed.opened:
            artifacts = self._own_evidence or self.feed.run.artifacts
            self.feed.update(paused=time.time(), error=ending[1], artifacts=artifacts)
            self.flush(5.0, lanes=self.feed.stores)

    def keep_traceback(self, error: BaseException) -> None:
        """In the run's own folder, since the process lives on and may see other errors."""
        self._own_evidence = {}
        if folder := self.feed.run.dir:
            with suppress(OSError):
                paths.make_folder(folder)
                write_traceback(folder, error)
                self._own_evidence = {"evidence": str(folder), **evidence.artifacts(folder)}

    def _announce_completion(self, otherwise: Ending) -> None:
        """Some faults show only in how long the run was meant to be, as a warm-up that never ends."""
        if not self._awaits_end or self.closed or CheckStop.active:
            return
        (status, _), _ = self.lifetime.ending(self.last_time, otherwise)
        if status in (Status.COMPLETED, Status.ENDED):
            event = Event(self.feed.run.last_step, "run_completed", (), {})
            self.feed.submit(Window(events=[event], model=self.feed.run.model), None)
            self.runtime.hub.runner.drain(time.monotonic() + 1.0)

    def finish(self, otherwise: Ending) -> None:
        """End the run, if it ever began. ``otherwise`` is for one that was training until now."""
        self._fetcher.give_up()
        self._announce_completion(otherwise)
        with self._lock:
            if not self.closed and self.feed.opened:
                self.inbox.close()
                self._incidents.store(self.feed.run.dir, self.feed.findings)
                (status, error), when = self.lifetime.ending(self.last_time, otherwise)
                artifacts = self._own_evidence
                if artifacts is None and status is not Status.ENDED:
                    artifacts = {**self.feed.run.artifacts, **self.runtime.guard.artifacts(status)}
                self.feed.finish(
                    status,
                    error,
                    ended=max(when, self.feed.run.started),
                    paused=None,
                    overhead=self.runtime.overhead(),
                    artifacts=artifacts or {},
                )
            self.closed = True
