"""One process's crash guard: it owns the evidence folder, and the thread that watches for trouble."""

from __future__ import annotations

import faulthandler
import json
import os
import shutil
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pulsegrad._private import profiler
from pulsegrad._private.python import is_importing_for_spawn
from pulsegrad.crash import endings
from pulsegrad.crash.endings import Ending, Endings
from pulsegrad.crash.host import Host
from pulsegrad.crash.rescue import Rescue
from pulsegrad.crash.rolling import Rolling
from pulsegrad.crash.stacks import Stacks
from pulsegrad.crash.stall import Stall
from pulsegrad.records import Note, Status
from pulsegrad.settings import Settings
from pulsegrad.store import evidence, paths
from pulsegrad.store.liveness import Heartbeat
from pulsegrad.text import describe

_CALM, _ALERT = 0.4, 0.05
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


class Guard:
    """A part of it that fails is named and switched off alone."""

    def __init__(self, settings: Settings, host: Host, name: str, command: str) -> None:
        self._settings, self._host = settings, host
        self._about = {"name": name, "tags": settings.tags, "command": command}
        self._folder: Path | None = None
        self._undo = ExitStack()
        self._stacks: Stacks | None = None
        self._rolling: Rolling | None = None
        self._rescue: Rescue | None = None
        self._heartbeat: Heartbeat | None = None
        self._stall = Stall(settings.stall_seconds)
        self._step = self._steps = 0
        self._times: deque[float] = deque([0.0], maxlen=4)
        self._rolls = True
        self._attend = True
        """Asks the training thread for the chores that only it can do."""
        self._begun = self._keep = self._trace_wanted = False
        self._traced: set[str] = set()
        self._sigterms = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="pulsegrad-guard", daemon=True)

    @contextmanager
    def _part(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._host.note(Note("coverage", name, f"{name} cannot be kept: {describe(error)}"))
        except Exception as error:
            self._host.fail(name, error)

    def start(self) -> None:
        """A spawned child may be a mere data loader worker, so there it waits for a step."""
        self._endings = Endings(self._undo)
        self._endings.thread = threading.get_ident()
        if not is_importing_for_spawn():
            self._begin()

    def _begin(self) -> None:
        self._begun, settings = True, self._settings
        if not settings.store or not (settings.crash_guard or settings.profile):
            return
        with self._part("crash evidence"):
            folder = paths.processes_folder(settings.dir) / paths.new_id()
            self._heartbeat, self._folder, self._started = Heartbeat(folder), folder, time.time()
            self.ranks_known()
            lacks = settings.profile and profiler.lacks()
            if lacks:
                self._host.note(
                    Note("coverage", "profile", f"no trace is kept: this torch lacks {lacks}")
                )
            rescues = bool(settings.profile and not lacks)
            if settings.crash_guard:
                self._stacks = Stacks(folder, self._undo, defer_sigterm=rescues)
            if settings.profile and rescues:
                self._rolling = Rolling(settings.profile, folder, self._undo, self._host.note)
                if self._stacks:
                    self._rescue = Rescue(folder, self._undo, self._stacks, self.save_trace)
        if self._folder:
            self._thread.start()

    def ranks_known(self) -> None:
        """Describe the process, again whenever its rank may have changed."""
        if self._folder is None:
            return
        rank, size = self._host.ranks()
        launch = [os.environ.get(name, "") for name in _JOB_VARIABLES]
        job = "/".join(launch) if any(launch) else f"{socket.gethostname()}/{os.getppid()}"
        about = self._about | {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": self._started,
        }
        about |= {"rank": rank, "world_size": size, "records": self._host.records}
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
        if self._trace_wanted:
            self.save_trace()
        wanted = self._folder and (self._keep or status is not Status.COMPLETED)
        return evidence.artifacts(self._folder) if self._folder and wanted else {}

    def step(self, number: int) -> None:
        """On the training thread."""
        self._step = number
        self._steps += 1
        self._times.append(time.time())
        if self._attend:
            self._attend = False
            with self._part("crash evidence"):
                if not self._begun:
                    self._begin()
                self._endings.thread, self._endings.error = threading.get_ident(), None
                self._stall.mark()
                if self._stacks:
                    self._stacks.follow_sigterm()
        if self._rolling and self._rolls:
            self._rolls = False
            with self._part("the profile"):
                self._rolling.step()
                self._rolls = True

    def want_trace(self, reason: str) -> None:
        """Have a trace saved soon, once for each reason."""
        if self._rolling and reason not in self._traced:
            self._traced.add(reason)
            self._trace_wanted = self._keep = True

    def save_trace(self) -> None:
        """Save the trace and the flight recorder's state now, as far as there are any."""
        self._trace_wanted = False
        self._save_flight()
        if rolling := self._rolling:
            self._keep = True
            with self._part("the trace"):
                rolling.snapshot()

    def _save_flight(self) -> None:
        with suppress(OSError, RuntimeError, ValueError):  # The group may be going just now.
            if self._folder and (record := profiler.flight_record()):
                paths.write_whole(self._folder / evidence.FLIGHT, record.decode())

    def _watch(self) -> None:
        seen, quiet, last, asked = 0, 0.0, time.monotonic(), 0.0
        watch_after = min(5.0, self._stall.floor / 4)
        with self._part("the crash guard"):
            while not self._closed.wait(_ALERT if self._rescue or quiet > watch_after else _CALM):
                assert self._heartbeat and self._folder
                # A suspended process has not stalled.
                elapsed, last = min(time.monotonic() - last, 1.0), time.monotonic()
                self._heartbeat.beat()
                self._rescue_if_dying()
                if self._trace_wanted:
                    self.save_trace()
                if seen != self._steps:
                    if ended := self._stall.moved(quiet if seen else 0.0, self._step):
                        self._host.report(ended)
                    seen, quiet = self._steps, 0.0
                    if last - asked > 1:
                        self._attend, asked = True, last
                        self._note_progress()
                elif self._settings.crash_guard:
                    self._while_quiet(quiet, quiet := quiet + elapsed)

    def _note_progress(self) -> None:
        if self._folder and self._host.ranks()[1] > 1:
            with suppress(OSError):
                paths.write_whole(
                    self._folder / evidence.PROGRESS, json.dumps({"step": self._step})
                )

    def _while_quiet(self, before: float, quiet: float) -> None:
        assert self._folder is not None
        # An abort may come at any time now, and leave no chance to ask.
        if before <= max(0.5, 2 * self._stall.longest) < quiet:
            self._note_progress()
            self._save_flight()
        thread = self._endings.thread or 0
        if finding := self._stall.look(
            thread, quiet - before, self._step, profiler.group_timeout()
        ):
            self._keep = True
            with suppress(OSError), open(self._folder / evidence.STALL, "w") as file:
                faulthandler.dump_traceback(file)
            self.save_trace()
            self._host.report(finding)

    def _rescue_if_dying(self) -> None:
        if not (self._rescue and self._stacks and self._folder):
            return
        try:
            number, size = (
                self._rescue.fatal_signal(),
                (self._folder / evidence.SIGTERM).stat().st_size,
            )
        except OSError:  # The store has been deleted.
            return
        if number is None and size == self._sigterms:
            return
        self._sigterms = size
        dies = number or (signal.SIGTERM if self._stacks.deferring else None)
        try:
            self.save_trace()
            if dies:
                self._host.die(*evidence.cause_of_death(self._folder, time.time()), timeout=2.0)
        finally:
            if dies:
                self._rescue.let_go(dies)

    def trains_elsewhere(self) -> bool:
        """Whether training goes on in a thread that the process will wait for."""
        others = [
            t for t in threading.enumerate() if t is not threading.main_thread() and not t.daemon
        ]
        return any(thread.ident == self._endings.thread or not self._steps for thread in others)

    def ending_by(self, error: BaseException | None) -> Ending:
        """How this exception, or none, ends a run. It saves the evidence."""
        status, why = endings.judge(error)
        if self._folder is None:
            return status, why
        if error is not None and status is not Status.COMPLETED:
            self._keep = True
            with self._part("the traceback"):
                endings.write_traceback(self._folder, error)
            self._note_progress()
            self.save_trace()
        # A handler of the user's may end the run in its own way, within a few steps.
        # A file's time is a little coarse.
        if evidence.written(self._folder / evidence.SIGTERM) > max(0.0, self._times[0] - 0.02):
            return Status.TERMINATED, "SIGTERM"
        return status, why

    def ending_at_exit(self) -> Ending:
        """How the process is ending."""
        return self.ending_by(self._endings.cause())

    def stop(self, keep: bool) -> None:
        """Undo everything. The folder stays if it holds evidence."""
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(5)
        with self._part("the crash guard"):
            self._undo.close()
        if self._folder and self._heartbeat:
            with suppress(OSError):  # Whoever reads it later must not take it for a death.
                (self._folder / evidence.HAS_RUN).write_text("")
            self._heartbeat.close()
            if not (keep or self._keep):
                shutil.rmtree(self._folder, ignore_errors=True)

    def abandon(self) -> None:
        """In a forked child: give back the signals."""
        with suppress(Exception):
            self._undo.close()
