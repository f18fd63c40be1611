"""The runs that are open in a process, and which of them a call means."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from torch import nn

from pulsegrad.capture.attribution.model_index import unwrapped
from pulsegrad.endings import Ending
from pulsegrad.records import Status
from pulsegrad.session.bridge import Inbox
from pulsegrad.session.call_stack import CallStack
from pulsegrad.session.live_run import LiveRun
from pulsegrad.session.trials import Scope

COMPLETED: Ending = (Status.COMPLETED, None)


class OpenRuns:
    """Any thread may use it. A ``Scope`` is one call of ``init()``, which may have several runs."""

    latest: LiveRun
    """The run that has stepped last, or else the first that was added."""

    def __init__(self) -> None:
        self.all: tuple[LiveRun, ...] = ()
        self._firsts: dict[Scope, LiveRun] = {}
        """For each call of ``init()`` that is in force, the run that it returned."""
        self._lock = threading.RLock()

    def add(self, recording: LiveRun) -> None:
        """A run has been made."""
        with self._lock:
            self.all += (recording,)
            self._firsts.setdefault(recording.lifetime.scope, recording)

    def make_latest(self, recording: LiveRun) -> None:
        """It has taken a step, or is the first of all."""
        self.latest = recording

    def remove(self, recordings: Sequence[LiveRun]) -> None:
        """These have ended."""
        with self._lock:
            self.all = tuple(r for r in self.all if r not in recordings)

    def remove_scope(self, scope: Scope) -> None:
        """This call of ``init()`` is no longer in force."""
        with self._lock:
            self._firsts.pop(scope, None)

    @property
    def scopes(self) -> list[Scope]:
        """The calls of ``init()`` that are in force."""
        return list(self._firsts)

    def of_scope(self, scope: Scope) -> list[LiveRun]:
        """The open runs of one of them."""
        return [recording for recording in self.all if recording.lifetime.scope is scope]

    @property
    def is_busy_elsewhere(self) -> bool:
        """Whether another thread has called ``init()``, and may still be training."""
        return any(scope.is_busy_elsewhere for scope in self.scopes)

    def scope(self) -> Scope:
        """The call of ``init()`` that this thread trains under: its own, or else the earliest."""
        scopes = self.scopes or [self.latest.lifetime.scope]
        own = [scope for scope in scopes if scope.thread is threading.current_thread()]
        return own[-1] if own else scopes[0]

    def unused_first(self, scope: Scope) -> LiveRun | None:
        """The run that ``init()`` returned, while it still waits for a model."""
        first = self._firsts.get(scope)
        return None if first is None or first.recorder or first.closed else first

    def inboxes(self) -> list[Inbox]:
        """Of the open runs that this thread has trained, the one that it stepped last first."""
        thread = threading.get_ident()
        own = [r for r in self.all if r.lifetime.thread == thread and not r.closed]
        return [r.inbox for r in sorted(own, key=lambda r: -r.last_time)]

    def newest_beside(self, recording: LiveRun) -> LiveRun:
        """The run that has taken this one's place under the same ``init()``; else itself."""
        latest, own = self.latest, recording.lifetime
        is_replaced = latest.lifetime.scope is own.scope and latest.first_time > recording.last_time
        return latest if is_replaced and own.is_first and recording.automatic else recording

    def store_finished(self) -> dict[str, Ending]:
        """On the worker: store the open runs that have stopped training. Gives their endings, by id."""
        endings = {}
        for recording in self.all:
            life, last, feed = recording.lifetime, recording.last_time, recording.feed
            if feed.opened and (life.is_followed(last) or life.is_paused(last)):
                feed.flush(time.monotonic() + 1.0, feed.stores)
                endings[feed.run.id] = life.ending(last, COMPLETED)[0]
        return endings

    def flush_stores(self) -> None:
        """Bring the store up to date, for a reader in this process."""
        for recording in self.all:
            if recording.recorder or recording.feed.opened:
                recording.flush(5.0, recording.feed.stores)

    def recording_of(self, model: nn.Module | None) -> LiveRun:
        """The run of this model, or else the one that stepped last."""
        key = None if model is None else id(unwrapped(model))
        owners = (
            r
            for r in (self.latest, *self.all)
            if r.recorder and key in r.recorder.model.index.names
        )
        return next(owners, self.latest)

    def make_way(self) -> CallStack:
        """This thread begins another training. Its earlier ones are over, unless they step again."""
        here = CallStack()
        for recording in self.of_this_thread():
            if not recording.lifetime.is_followed(recording.last_time):
                recording.lifetime.followed_by = here
        return here

    def of_this_thread(self) -> list[LiveRun]:
        """The open runs that it has trained. Those of threads that have ended count too."""
        others = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
        return [r for r in self.all if r.lifetime.thread not in (None, *others)]
