"""All that one ``init()`` sets going in a process, and how it ends."""

from __future__ import annotations

import copy
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pulsegrad import crash, runs
from pulsegrad._private.python import at_exit, is_importing_for_spawn
from pulsegrad._private.runners import after_each_cell
from pulsegrad._util.console import say
from pulsegrad.capture.attribution import frameworks
from pulsegrad.capture.attribution.model_index import unwrapped
from pulsegrad.capture.attribution.sharding import rank_and_size
from pulsegrad.capture.intercept.dispatcher import Dispatcher
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.config.settings import Settings
from pulsegrad.endings import Ending
from pulsegrad.integrations import BUILT_IN
from pulsegrad.parts import Integration
from pulsegrad.pipeline.services import SharedServices
from pulsegrad.records import Finding, Note, Status
from pulsegrad.session import run_info
from pulsegrad.session.bridge import Bridge
from pulsegrad.session.live_run import LiveRun
from pulsegrad.session.open_runs import COMPLETED, OpenRuns
from pulsegrad.session.run_ender import RunEnder, current
from pulsegrad.session.trials import Lifetime, Scope, Trial, Trials
from pulsegrad.session.worker import Worker
from pulsegrad.store import listing, starts

_channels: Counter[str] = Counter()
_FEW_PASSES = 16


class Runtime:
    """The host of the dispatcher and of the crash guard. Making one has no effect until ``start``."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.closed = False
        self.hub = SharedServices(settings)
        self.worker = Worker(self._tick)
        self.in_notebook = False
        self.runs = OpenRuns()
        self._undo = ExitStack()
        self._trials = Trials(self._undo, self._trial_ended)
        self._this_thread = threading.local()
        """Its ``latest`` is the run that the thread stepped last."""
        self.bridge = Bridge(self._undo, self.runs.inboxes, self.fail)
        self._start_up = 0.0
        self._lock = threading.RLock()
        scope = Scope(settings, settings.name or run_info.script_name())
        self.guard = crash.Guard(settings, self, scope.name, run_info.command())
        self.runs.make_latest(self._add(scope, settings, scope.name, None))
        self._start: starts.Start | None = None
        """What the store knows of this call of ``init()``, for as long as that has no run."""

    def start(self) -> LiveRun:
        """Begin to watch."""
        runs.before_reading(self._undo, self.runs.flush_stores)
        self._forget_frameworks = frameworks.use(self._integrations(), self.fail)
        self.dispatcher = Dispatcher(self)
        self._ender = RunEnder(self.runs, self.dispatcher, self.worker, self.hub, self.guard)
        self._protect_buffers(self.settings)
        self.worker.start()
        self.guard.keep_from_compiler(self._undo)
        self.guard.start()
        self._cancel_exit = at_exit(self._at_exit)
        is_own_process = not is_importing_for_spawn()  # That may be a mere data loader worker.
        if is_own_process and self.records:
            self.hub.note_misspellings(self.settings)
        if is_own_process and self.settings.store:
            self._start = starts.Start(
                self.runs.latest.feed.run.name, self.runs.latest.feed.run.started
            )
            starts.record(self.settings.dir, self._start)
        with self._guarded("the end of trials"):
            self.in_notebook = after_each_cell(self._undo, self._cell_ended)
            self.runs.scope().trial = self._trials.current()
        return self.runs.latest

    def join(self, settings: Settings) -> LiveRun:
        """A further call of ``init()``, which leaves the runs of other threads alone."""
        self._protect_buffers(settings)
        earlier = [scope for scope in self.runs.scopes if not scope.is_busy_elsewhere]
        scope = Scope(settings, settings.name or run_info.script_name())
        first = self._add(scope, settings, scope.name, None)
        self.runs.make_way()
        for other in earlier:
            self._ender.end_scope(other, COMPLETED)
        self._this_thread.latest = None
        with self._guarded("the end of trials"):
            scope.trial = self._trials.current()
        return first

    @contextmanager
    def _guarded(self, subject: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(subject, error)

    def _protect_buffers(self, settings: Settings) -> None:
        """A first step may be the bad one, and its model is not known until it is over."""
        self.dispatcher.kept.buffers.on |= bool(settings.skip or settings.stop_on)

    def _integrations(self) -> list[Integration]:
        """Plugins' come first, so that one can answer for a subclass of a known trainer."""
        made = []
        for name, item in self.hub.plugins.offered("integrations").items():
            try:
                integration = item() if isinstance(item, type) else item
                frameworks.check_targets(integration)
                made.append(integration)
            except Exception as error:
                self.fail(f"integration {name}", error)
        return sorted(made, key=lambda integration: type(integration) in BUILT_IN)

    def _add(self, scope: Scope, settings: Settings, name: str, label: str | None) -> LiveRun:
        plan, lifetime = self.hub.plan(settings), Lifetime(scope, scope not in self.runs.scopes)
        recording = LiveRun(self, plan, run_info.new_run(settings, name, label), lifetime)
        self.runs.add(recording)
        return recording

    def watch(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        settings: Settings,
        label: str | None,
    ) -> LiveRun:
        """Give a model a run."""
        with self.dispatcher.lock:
            self.dispatcher.expect_changes()
            inner = unwrapped(model)
            for recording in self.runs.all:
                recorder = recording.recorder
                if recorder and [unwrapped(root) for root in recorder.model.roots] == [inner]:
                    if label in (None, recording.feed.run.label) or recording.automatic:
                        recording.automatic = False
                        self.dispatcher.router.stop_discovering()
                        if label:
                            recording.feed.update(name=label, label=label)
                        return recording
                    self._ender.end([recording], COMPLETED, wait=False)
            scope = self.runs.scope()
            if (chosen := self.runs.unused_first(scope)) is None:
                name = label or f"{scope.name}-{next(scope.numbers)}"
                chosen = self._add(scope, settings, name, label)
            elif chosen.feed.opened:
                chosen.feed.update(name=label or scope.name, label=label)
            elif settings != scope.settings or label:
                run = run_info.new_run(settings, label or scope.name, label)
                chosen.configure(self.hub.plan(settings), run)
            self.dispatcher.router.watch(model, optimizers, chosen)
            return chosen

    def log(self, values: Mapping[str, Any], step: int | None) -> None:
        """``pug.log``: into the run that this thread stepped last, or that its trial will have."""
        recording: LiveRun | None = getattr(self._this_thread, "latest", None)
        if recording and recording.closed:
            recording = None
        if recording is None or recording.lifetime.is_paused(recording.last_time):
            with self._guarded("the end of trials"):
                if (trial := self._own_trial()) and trial is not self.runs.scope().trial:
                    trial.early_logs.append((copy.copy(values), step))
                    return
            recording = recording or self.runs.unused_first(self.runs.scope())
        recording = recording or self.runs.latest
        recording.logbook.add(values, recording.last_step if step is None else step)

    def newest_beside(self, recording: LiveRun) -> LiveRun:
        return self.runs.newest_beside(recording)

    def store_finished(self) -> dict[str, Ending]:
        return self.runs.store_finished()

    def raise_errors(self) -> None:
        """In strict mode, raise the first of our own failures."""
        if self.hub.errors:
            error = self.hub.errors[0]
            self.hub.errors.clear()
            raise error

    def overhead(self) -> float | None:
        """Our time on all threads, over the time that training would have taken without us."""
        steps = max((r.trained for r in self.runs.all), default=0.0) + self._ender.trained
        taken = self.dispatcher.seconds - self._start_up
        taken += sum(r.recorder.activations.hook_seconds for r in self.runs.all if r.recorder)
        ours = taken + self.worker.cpu_seconds + self.hub.cpu_seconds
        return ours / (steps - taken) if steps > 2 * taken > 0 else None

    def next_channel(self, kind: str) -> str:
        """The same on every rank. Kinds count apart, as one rank may train a model of its own."""
        _channels[kind] += 1
        return f"{kind}{_channels[kind]}"

    # What the dispatcher calls.

    def open_run(self, part: str | None) -> LiveRun | None:
        scope = self.runs.scope()
        if (recording := self.runs.unused_first(scope)) is None:
            name = f"{scope.name}-{part or next(scope.numbers)}"
            settings = replace(scope.settings, step=None, resumes=bool(scope.settings.resumes))
            recording = self._add(scope, settings, name, part)
        recording.automatic = True
        return recording

    def awaits_model(self) -> bool:
        trial = self._own_trial()
        is_new_trial = trial and all(r.lifetime.trial is not trial for r in self.runs.all)
        return bool(is_new_trial or self.runs.unused_first(self.runs.scope()))

    def started(self, recorder: StepRecorder) -> None:
        assert isinstance(recorder.run, LiveRun)
        recorder.run.recorder = recorder

    def ended(self, recorder: StepRecorder) -> None:
        self.runs.make_way()
        self._ender.end([r for r in self.runs.all if r.recorder is recorder], COMPLETED, wait=False)

    def group_changed(self, ending: bool) -> None:
        if not ending:
            self.guard.ranks_known()
            return
        deadline = time.monotonic() + 5
        self.worker.drain(deadline)
        for recording in self.runs.all:
            recording.leave_group(deadline)

    def drain(self) -> None:
        self.worker.drain(time.monotonic() + 5)

    def stepped(self, recording: LiveRun, number: int, first: bool) -> None:
        """On the training thread, after each step of any run."""
        self.runs.make_latest(recording)
        self._this_thread.latest = recording
        if first:
            with self._guarded("the end of trials"):
                self._begin(recording)
            self._start_up = self._start_up or self.dispatcher.seconds  # Finding the model.
            self.worker.wake()
        self.guard.step(number)

    def _begin(self, recording: LiveRun) -> None:
        """Note where a run takes its first step."""
        lifetime = recording.lifetime
        lifetime.began_at = self.runs.make_way()
        lifetime.thread = threading.get_ident()
        if trial := self._own_trial():
            lifetime.trial = trial
            recording.feed.add_config(trial.runner.config())
            for values, step in trial.early_logs:
                recording.logbook.add(values, recording.last_step - 1 if step is None else step)
            trial.early_logs.clear()

    def _own_trial(self) -> Trial | None:
        """The trial that a run which begins now belongs to."""
        trial = self._trials.current()
        # A fixture's run may last for many tests, so only a test's own init() ends with it.
        is_shared = trial and trial.runner.name == "pytest" and trial is not self.runs.scope().trial
        return None if is_shared else trial

    def note(self, note: Note) -> None:
        if self.records or note.topic == "failure":
            self.hub.note(note)

    def fail(self, subject: str, error: BaseException) -> None:
        self.hub.fail(subject, error)

    # What the guard calls.

    @property
    def records(self) -> bool:
        return self.runs.latest.records

    def ranks(self) -> tuple[int, int]:
        return rank_and_size()

    def model_calls(self, thread: int) -> int:
        return self.dispatcher.model_calls(thread)

    def report(self, finding: Finding) -> None:
        if self.records and not self.runs.latest.closed:
            self.runs.latest.report([finding], crash.KINDS)

    def die(self, status: Status, error: str, timeout: float) -> None:
        self._ender.end(self.runs.all, (status, error), timeout=timeout, dying=True)

    # Endings.

    def _tick(self, everything: bool, patience: float | None) -> bool:
        done = True
        self.hub.runner.check()
        for recording in self.runs.all:
            try:
                # Read first: a model that goes during the pump may have stepped once more.
                gone = recording.recorder is not None and not recording.recorder.model.roots
                idle = time.monotonic() - recording.last_time > 1
                drained = recording.pump(everything or gone, patience)
                done &= drained
                if gone and drained and idle and recording is not self.runs.latest:
                    self._ender.end([recording], COMPLETED, wait=False)
            except Exception as error:
                self.dispatcher.switch_off(error)
        self._forget_start()
        return done

    def _forget_start(self) -> None:
        # Another rank records for one that has taken a step, or for one that is not rank 0.
        if (start := self._start) and (self.runs.latest.last_time or not self.records):
            self._start = None
            starts.forget(self.settings.dir, start)

    def close_run(self, recording: LiveRun, error: BaseException | None) -> None:
        """End one run. The session of ``init()`` takes with it the runs that it found by itself."""
        scope, is_first = recording.lifetime.scope, recording.lifetime.is_first
        if self.closed or scope not in self.runs.scopes or (recording.closed and not is_first):
            return
        members = self.runs.of_scope(scope)
        found = is_first and all(r.automatic or not r.recorder for r in members)
        ends_scope = found or all(other is recording for other in members)
        if not any(other is not scope and not other.is_over for other in self.runs.scopes):
            ending = self.guard.ending_by(error)
            if ends_scope:
                self.close(ending)
            else:
                self._ender.end([recording], ending)
        elif ends_scope:
            self._ender.end_scope(scope, self._ender.blame(members, error))
        else:
            self._ender.end([recording], self._ender.blame([recording], error))

    def _trial_ended(self, trial: Trial, error: BaseException | None) -> None:
        with self._guarded("the end of trials"):
            if not self.closed:
                self._ender.trial_ended(trial, error)

    def _cell_ended(self, error: BaseException | None) -> None:
        with self._guarded("the end of cells"):
            self._ender.cell_ended(error)

    def _at_exit(self, last_chance: bool) -> None:
        if self.closed or (not last_chance and self.guard.trains_elsewhere()):
            return
        training = current(self.runs.all)
        ending = self.guard.ending_at_exit()
        for recording in training if ending == COMPLETED else ():
            with self._guarded("the end of trials"):
                own = recording.lifetime.ending_at_clean_exit(recording.last_time)
                recording.lifetime.pause = time.monotonic(), own
        self.close(ending)
        if self._start and ending == COMPLETED and not self.dispatcher.passes.count:
            self._say_if_idle(self._start)
        crash.record_exit_code([r.feed.run.dir for r in training if r.feed.run.dir])

    def _say_if_idle(self, start: starts.Start) -> None:
        if not listing.any_since(self.settings.dir, start.time):
            say(
                "nothing was recorded: no optimizer stepped in this process. "
                "If training runs in worker processes, call pug.init() in the function that they run."
            )

    def close(self, ending: Ending = COMPLETED) -> None:
        """End all runs and threads, and leave torch as it was."""
        with self._lock:
            if self.closed:
                return
            self.closed = True
        self._cancel_exit()
        self._undo.close()
        failed = ending[0] is not Status.COMPLETED
        if (passes := self.dispatcher.passes.count) >= _FEW_PASSES and not self.dispatcher.stepped:
            text = f"nothing was recorded: {passes:,} backward passes ran, and no torch.optim.Optimizer stepped"
            self.note(Note("coverage", "optimizer", text))
        self._ender.open_if_failed(ending)
        deadline = self._ender.end(self.runs.all, ending)
        self._forget_start()
        self.dispatcher.close()
        self._forget_frameworks()
        self.worker.close(deadline)
        self.hub.close(deadline)
        self.guard.stop(keep=failed)

    def abandon(self) -> None:
        """In a forked child: go inert, touching no lock and no file."""
        if not self.closed:
            self.closed = True
            self._undo.close()
            self.dispatcher.close()
            self.guard.abandon()
