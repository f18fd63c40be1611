"""One process's crash guard: it owns the evidence folder, and the thread that watches for trouble."""

from __future__ import annotations

import faulthandler
import json
import os
import shutil
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Protocol

from pulsegrad._private import profiler
from pulsegrad._private.python import is_importing_for_spawn
from pulsegrad._util.text import describe
from pulsegrad.config.settings import Settings
from pulsegrad.crash import exits
from pulsegrad.crash.exits import Endings
from pulsegrad.crash.signals.fatal import Fatal
from pulsegrad.crash.signals.handlers import on_main_thread
from pulsegrad.crash.signals.sigterm import Sigterm
from pulsegrad.crash.stall import Stall
from pulsegrad.crash.trace.rolling_profiler import Rolling
from pulsegrad.crash.trace.saver import TraceSaver
from pulsegrad.endings import Ending, ending_of
from pulsegrad.records import Finding, Note, Status
from pulsegrad.store import evidence, paths
from pulsegrad.store.liveness import Heartbeat

_CALM, _ALERT = 0.4, 0.05
"""Seconds between the guard's rounds: usually, and while a death or a stall must be caught in time."""
_UNHURRIED_SECONDS = 8
"""For writing a trace after SIGTERM or an exception, when no parked thread is about to wake."""
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class GuardedRuns(Protocol):
    """What the guard needs from the runs that it guards. Any thread may call these."""

    @property
    def records(self) -> bool:
        """Whether this process records a run."""

    def ranks(self) -> tuple[int, int]:
        """This process's rank, and how many there are."""

    def model_calls(self, thread: int) -> int:
        """A count that rises while this thread calls models, compiled or not, between steps."""

    def report(self, finding: Finding) -> None:
        """Hand a finding to the run that stepped last, opening it if need be."""

    def note(self, note: Note) -> None:
        """Add a note to all runs."""

    def die(self, status: Status, error: str, timeout: float) -> None:
        """End all runs and drain the sinks, since the process is about to go."""

    def fail(self, subject: str, error: BaseException) -> None:
        """Record that a part of the guard failed and was switched off."""


class Guard:
    """Makes sure that a process which dies or hangs leaves evidence of how and where.

    It installs the handlers for signals and exits, and runs a thread that keeps the heartbeat,
    looks for stalls and saves the trace of a dying process. A part of it that fails is named and
    switched off alone.
    """

    def __init__(self, settings: Settings, runs: GuardedRuns, name: str, command: str) -> None:
        self._settings, self._runs = settings, runs
        self._about = {"name": name, "tags": settings.tags, "command": command}
        self._folder: Path | None = None
        self._undo = ExitStack()
        self._fatal: Fatal | None = None
        self._sigterm: Sigterm | None = None
        self._traces: TraceSaver | None = None
        self._profiles = settings.profile
        self._heartbeat: Heartbeat | None = None
        self._stall = Stall(settings.stall_seconds)
        self._step = self._steps = self._model_calls = 0
        self._times: deque[float] = deque([0.0], maxlen=4)
        self._attend = True
        """Asks the training thread for the chores that only it can do."""
        self._begun = self._keep = False
        self._trainer: int | None = None
        """The training thread, unless that is the main one."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="pulsegrad-guard", daemon=True)

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._runs.note(Note("coverage", name, f"{name} cannot be kept: {describe(error)}"))
        except Exception as error:
            self._runs.fail(name, error)

    def start(self) -> None:
        """A spawned child may be a mere data loader worker, so there it waits for a step."""
        self._endings = Endings(self._undo)
        self._note_thread()
        if not is_importing_for_spawn():
            self._begin()

    def keep_from_compiler(self, undo: ExitStack) -> None:
        """Capture wraps the same function of torch's, so the caller decides when ours is undone."""
        self._stall.keep_from_compiler(undo)

    def _begin(self) -> None:
        self._begun, settings = True, self._settings
        if not settings.store or not (settings.crash_guard or settings.profile):
            return
        with self._part("crash evidence"):
            folder = paths.processes_folder(settings.dir) / paths.new_id()
            self._heartbeat, self._folder, self._started = Heartbeat(folder), folder, time.time()
            traces = self._traces = TraceSaver(folder, self._part)
            self.ranks_known()
            lacks = settings.profile and profiler.lacks()
            if lacks:
                self._runs.note(
                    Note("coverage", "profile", f"no trace is kept: this torch lacks {lacks}")
                )
            rescues = bool(settings.profile and not lacks)
            self._thread.start()
            rescuer = rescues * (self._thread.native_id or 0)
            if settings.crash_guard:
                self._fatal = Fatal(folder, self._undo, rescuer)
                if hasattr(faulthandler, "register"):
                    self._sigterm = Sigterm(folder, self._undo, rescuer)
                exits.watch_sudden_exits(self._undo, self._before_exit, self._before_abort)
            if settings.profile and rescues:
                traces.use(Rolling(settings.profile, folder, self._undo, self._runs.note))

    def _before_exit(self, status: int) -> None:
        if self._closed.is_set() or not (self._folder and self._traces):
            return
        (self._folder / evidence.EXIT_CODE).write_bytes(bytes([status & 255]))
        if status:
            self._dump_stacks(evidence.STACKS)
            self._traces.save()
        if self._traces.profiles:
            self._die(Status.CRASHED if status else Status.COMPLETED)

    def _before_abort(self) -> None:
        if self._traces and self._traces.profiles and self._fatal:
            self._traces.save()
            self._fatal.stop_parking()

    def _note_thread(self) -> None:
        self._endings.thread = threading.get_ident()
        trainer = None if on_main_thread() else self._endings.thread
        if trainer != self._trainer:
            self._trainer = trainer
            self.ranks_known()

    def ranks_known(self) -> None:
        """Describe the process, again whenever its rank may have changed."""
        if self._folder is None:
            return
        rank, size = self._runs.ranks()
        launch = [os.environ.get(name, "") for name in _JOB_VARIABLES]
        job = "/".join(launch) if any(launch) else f"{socket.gethostname()}/{os.getppid()}"
        about = self._about | {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": self._started,
            "thread": self._trainer,
        }
        about |= {"rank": rank, "world_size": size, "records": self._runs.records}
        with suppress(OSError):
            text = json.dumps(about | {"job": job if size > 1 else None})
            paths.write_whole(self._folder / evidence.PROCESS, text)

    def attach(self, run: Path | None) -> dict[str, str]:
        """A run has begun, in this folder. Returns its artifacts."""
        if not self._begun:
            self._begin()
        if self._folder is None:
            return {}
        if not (marker := self._folder / evidence.HAS_RUN).exists():
            with suppress(OSError):
                paths.write_whole(marker, run.name if run else "")
        return {"evidence": str(self._folder), **evidence.artifacts(self._folder)}

    def artifacts(self, status: Status) -> dict[str, str]:
        """The evidence to name in a run that ends so."""
        if not (self._folder and self._traces):
            return {}
        self._traces.save_if_wanted()
        wanted = self._keeps_evidence or status is not Status.COMPLETED
        return evidence.artifacts(self._folder) if wanted else {}

    @property
    def _keeps_evidence(self) -> bool:
        return self._keep or bool(self._traces and self._traces.keeps_evidence)

    def step(self, number: int) -> None:
        """Note that a step has been taken. On the training thread."""
        self._step = number
        self._steps += 1
        self._times.append(time.time())
        if self._attend:
            self._attend = False
            with self._part("crash evidence"):
                if not self._begun:
                    self._begin()
                self._endings.error = None
                self._note_thread()
                self._stall.mark()
                if self._sigterm:
                    self._sigterm.follow()
        if self._profiles and self._traces:
            self._traces.step()

    def want_trace(self, reason: str) -> None:
        """Have a trace saved soon, once for each reason."""
        if self._traces:
            self._traces.want(reason)

    def save_trace(self) -> None:
        """Save the trace now, if there is one."""
        if self._traces:
            self._traces.save()

    def _dump_stacks(self, name: str) -> None:
        assert self._folder is not None
        with suppress(OSError), open(self._folder / name, "a", opener=paths.open_in_store) as file:
            faulthandler.dump_traceback(file)

    def _watch(self) -> None:
        assert self._heartbeat and self._traces
        seen, quiet, last, asked, noted = 0, 0.0, time.monotonic(), 0.0, 0.0
        watch_after, profiles = min(5.0, self._stall.floor / 4), self._settings.profile
        with self._part("the crash guard"):
            while not self._closed.wait(_ALERT if profiles or quiet > watch_after else _CALM):
                # A suspended process has not stalled.
                elapsed, last = min(time.monotonic() - last, 1.0), time.monotonic()
                self._heartbeat.beat()
                self._rescue_if_dying()
                self._traces.tend()
                if seen != self._steps:
                    self._moved(first=not seen, noted=bool(noted))
                    seen, quiet, noted = self._steps, 0.0, 0.0
                    if last - asked > 1:
                        self._attend, asked = True, last
                elif self._settings.crash_guard:
                    quiet += elapsed
                    # An abort may come at any time now, and leave no chance to ask.
                    if quiet > max(0.3, 2 * self._pace()) and last - noted > 1:
                        noted = last
                        self._note_pause()
                    self._look(elapsed)
        if not self._closed.is_set():  # Nobody is left to let a death go ahead.
            for handlers in filter(None, (self._fatal, self._sigterm)):
                handlers.close()

    def _pace(self) -> float:
        times = [when for when in list(self._times) if when]
        return min((late - early for early, late in pairwise(times)), default=0.0)

    def _note_pause(self) -> None:
        if self._folder and self._traces and self._runs.ranks()[1] > 1:
            self._traces.save_flight_in_pause()
            with suppress(OSError):
                if not (path := self._folder / evidence.PAUSE).exists():
                    paths.write_whole(path, json.dumps({"step": self._step}))

    def _moved(self, first: bool, noted: bool) -> None:
        """What was noted of a pause must not be taken for the state at a later death."""
        assert self._folder and self._traces
        ended = self._stall.moved(self._step, first)
        if ended or noted or self._traces.has_flight:
            self._traces.forget_flight()
            for name in (evidence.PAUSE, evidence.STALLED):
                with suppress(OSError):
                    (self._folder / name).unlink()
        if ended:
            self._runs.report(ended)

    def _look(self, elapsed: float) -> None:
        assert self._folder and self._traces
        thread = self._endings.thread or 0
        if (calls := self._runs.model_calls(thread)) != self._model_calls:
            self._model_calls = calls
            self._stall.rest()
        if finding := self._stall.look(thread, elapsed, self._step, profiler.group_timeout()):
            self._keep = True
            self._dump_stacks(evidence.STALL)
            with suppress(OSError):
                (self._folder / evidence.STALLED).touch()
            self._traces.save()
            self._runs.report(finding)

    def _rescue_if_dying(self) -> None:
        assert self._traces
        fatal, sigterm = self._fatal, self._sigterm
        if fatal and (number := fatal.parked()):
            try:
                self._traces.save()
                self._die(Status.ABORTED)
            finally:
                fatal.let_go()
                os.kill(os.getpid(), number)
        elif sigterm and sigterm.heard():
            try:
                self._traces.save(_UNHURRIED_SECONDS)
                if sigterm.owed:
                    self._die(Status.TERMINATED)
            finally:
                if sigterm.owed:
                    sigterm.close()

    def _die(self, otherwise: Status) -> None:
        assert self._folder is not None
        status, why = evidence.cause_of_death(self._folder, time.time())
        if status is Status.KILLED:  # No evidence could be written.
            status, why = otherwise, None
        self._runs.die(status, why or "", timeout=2.0)

    def trains_elsewhere(self) -> bool:
        """Whether training goes on in a thread that the process will wait for."""
        others = [
            t for t in threading.enumerate() if t is not threading.main_thread() and not t.daemon
        ]
        return any(thread.ident == self._endings.thread or not self._steps for thread in others)

    def ending_by(self, error: BaseException | None) -> Ending:
        """How this exception, or none, ends a run. It saves the evidence."""
        status, why = ending_of(error)
        if not (self._folder and self._traces):
            return status, why
        if self._stall.open and self._step != self._stall.open.step:
            self._moved(first=False, noted=False)
        heard = self._sigterm and self._sigterm.heard(thorough=True)
        owed, failed = self._sigterm and self._sigterm.owed, status is not Status.COMPLETED
        # A handler of the user's may end the run in its own way, within a few steps.
        # A file's time is a little coarse.
        lately = evidence.written(self._folder / evidence.SIGTERM) > max(0.0, self._times[0] - 0.02)
        if (not failed) if owed else lately:
            status, why = Status.TERMINATED, "SIGTERM"
        if error is not None and failed:
            self._keep = True
            with self._part("the traceback"):
                paths.write_whole(self._folder / evidence.ENDING, f"{status} {why}")
                exits.write_traceback(self._folder, error)
        if heard or failed:
            self._traces.save(_UNHURRIED_SECONDS)
        return status, why

    def ending_at_exit(self) -> Ending:
        """How the process is ending."""
        return self.ending_by(self._endings.cause())

    def stop(self, keep: bool) -> None:
        """Undo everything. The folder stays if it holds evidence."""
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(10)
        self._stall.rest()
        with self._part("the crash guard"):
            self._undo.close()
        if self._folder and self._heartbeat:
            with suppress(OSError):  # Whoever reads it later must not take it for a death.
                (self._folder / evidence.HAS_RUN).write_text("")
            self._heartbeat.close()
            if not (keep or self._keeps_evidence):
                shutil.rmtree(self._folder, ignore_errors=True)

    def abandon(self) -> None:
        """In a forked child: give back the signals."""
        with suppress(Exception):
            self._stall.rest()
            self._undo.close()
