"""Ends runs: one, those of a trial or of a call of ``init()``, or all."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from pulsegrad.capture.intercept.dispatcher import Dispatcher
from pulsegrad.crash import Guard
from pulsegrad.endings import Ending, ending_of
from pulsegrad.pipeline.services import SharedServices
from pulsegrad.records import Status
from pulsegrad.session.live_run import LiveRun
from pulsegrad.session.open_runs import OpenRuns
from pulsegrad.session.trials import Scope, Trial
from pulsegrad.session.worker import Worker

EXIT_SECONDS = 8.0


def current(recordings: Sequence[LiveRun]) -> list[LiveRun]:
    """Those that an error which is raised now would end."""
    return [recording for recording in recordings if recording.is_current]


class RunEnder:
    """Drains a run's last steps within a deadline, and gives it its status and its evidence."""

    def __init__(
        self,
        runs: OpenRuns,
        dispatcher: Dispatcher,
        worker: Worker,
        hub: SharedServices,
        guard: Guard,
    ) -> None:
        self.trained = 0.0
        """Seconds of training in the runs that have ended."""
        self._runs, self._dispatcher, self._worker = runs, dispatcher, worker
        self._hub, self._guard = hub, guard
        self._lock = threading.RLock()

    def end(
        self,
        recordings: Sequence[LiveRun],
        ending: Ending,
        wait: bool = True,
        timeout: float = EXIT_SECONDS,
        dying: bool = False,
    ) -> float:
        """End these runs, and return the deadline."""
        deadline = time.monotonic() + timeout
        for recording in recordings:
            if (
                (recorder := recording.recorder)
                and not dying
                and self._dispatcher.lock.acquire(timeout=1)
            ):
                try:
                    self._dispatcher.retire(recorder)
                finally:
                    self._dispatcher.lock.release()
        self._worker.drain(deadline - timeout / 2)
        self._hub.runner.drain(deadline - timeout / 4, ending=True)
        for recording in recordings if wait and not dying else ():
            recording.feed.flush(deadline - timeout / 2)  # So that the run can say who is behind.
        for recording in recordings:
            recording.leave_group(min(deadline, time.monotonic() + 1))
            recording.finish(ending)
        with self._lock:
            self.trained += max((r.trained for r in recordings), default=0.0)
        self._runs.remove(recordings)
        for recording in recordings if wait else ():
            recording.feed.flush(deadline)
        return deadline

    def end_scope(self, scope: Scope, ending: Ending) -> None:
        """End the runs of one call of ``init()``."""
        self.end(self._runs.of_scope(scope), ending)
        self._runs.remove_scope(scope)

    def blame(self, recordings: Sequence[LiveRun], error: BaseException | None) -> Ending:
        """The ending of runs that stop while others go on. Each keeps its own evidence."""
        ending = ending_of(error)
        if error is not None and ending[0] is not Status.COMPLETED:
            for recording in current(recordings):
                recording.keep_traceback(error)
                if recording.records:
                    recording.feed.announce()  # It may have failed before its first step.
        return ending

    def open_if_failed(self, ending: Ending) -> None:
        """A failure before the first step makes a run too."""
        failed, latest = ending[0] is not Status.COMPLETED, self._runs.latest
        if failed and latest.records and not latest.closed and latest.is_current:
            latest.feed.announce(artifacts=self._guard.attach(latest.feed.run.dir))

    def trial_ended(self, trial: Trial, error: BaseException | None) -> None:
        """The runs of a trial's own ``init()`` end with it. Others end only if it failed."""
        for scope in self._runs.scopes:
            scope.is_over |= scope.trial is trial
        own = [r for r in self._runs.all if r.lifetime.scope.trial is trial]
        trained = [r for r in self._runs.all if r in own or r.lifetime.trial is trial]
        for recording in trained:
            recording.feed.add_config(trial.runner.config())
        if not trained:
            return
        if error is None and not own:
            for recording in current(trained):
                recording.pause(None)
        elif (own or trial.runner.is_only_trial) and len(self._runs.scopes) == 1:
            ending = self._guard.ending_by(error)
            self.open_if_failed(ending)
            self.end(trained, ending)
        else:
            self.end(trained, self.blame(trained, error))
        self._guard.attach(None)  # If the idle process is stopped now, that is no run's death.

    def cell_ended(self, error: BaseException | None) -> None:
        """A notebook's runs only pause, since a later cell may train on."""
        for recording in current(self._runs.of_this_thread()):
            recording.pause(error)
        self._runs.flush_stores()
