"""Sends one run to one tracker run: findings before points, and again after an outage."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from pulsegrad._util.text import describe
from pulsegrad.errors import StoreError
from pulsegrad.records import Finding, Run, Severity, Status
from pulsegrad.report.verdict import Verdict, judge
from pulsegrad.sinks.tracker.charts import Charts, Row
from pulsegrad.store.reader import StoredRun
from pulsegrad.window import Window

_MOST_POINTS = 50_000
_TURN_SECONDS = 0.5
"""A backlog is sent in turns of this length, so that a new finding never waits behind it."""
_STORE_SECONDS = 30.0
"""How long a store that lacks the missed steps may hold up the later ones."""
_DETAIL_SECONDS = 30.0


class Destination(ABC):
    """Writes one PulseGrad run into one tracker run, with the tracker's client.

    Methods are called on the sink's thread. Any may raise, and is then tried again after a pause.
    """

    where = ""
    """For people: the tracker run or directory."""
    gone = False
    """The tracker's run has finished, and takes nothing more."""
    closing = False
    """It is about to."""
    is_users = False
    """For ``pug sync``: it is the user's own tracker run, and so has what they logged."""

    @abstractmethod
    def points(self, run: Run, rows: list[Row], urgent: bool) -> None:
        """Send some or all of the first rows, and remove those from the list once they are sent.

        The list may be empty. Unless ``urgent``, sending can be put off by removing none.
        """

    @abstractmethod
    def status(self, run: Run, verdict: Verdict, overall: Verdict) -> None:
        """Show the findings. ``overall`` is the worst verdict of our runs in this tracker run."""

    def as_seen(self, run: Run) -> Run:
        """The run as it is to be shown. A tracker run that is closing may know how it ends."""
        return run

    def documents(self, run: Run, verdict: Verdict) -> None:  # noqa: B027 (optional)
        """Attach the findings as files."""

    def report(self, page: str) -> None:  # noqa: B027 (optional)
        """Attach the HTML report."""

    def close(self, run: Run) -> None:  # noqa: B027 (optional)
        """Finish what is our own."""


class _Attempts:
    """Failures in a row, and when to try again."""

    def __init__(self, longest_pause: float) -> None:
        self.trouble: str | None = None
        self._longest, self._failures, self._next = longest_pause, 0, 0.0

    def make(self, action: Callable[[], None], urgent: bool) -> None:
        if not urgent and time.monotonic() < self._next:
            return
        try:
            action()
        except Exception as error:
            self._failures += 1
            self._next = time.monotonic() + min(2 ** min(self._failures, 16) / 2, self._longest)
            if urgent or self._failures > 1:  # One dropped request is not worth a word.
                self.trouble = describe(error)[:200].rstrip(".")
        else:
            self._failures, self._next, self.trouble = 0, 0.0, None


def stored_windows(stored: StoredRun, after: int | None = None) -> Iterator[Window]:
    """In pieces that stay small however large the model is."""
    return stored.windows(min(1000, 10 + 50_000 // (1 + len(stored.run.model.modules))), after)


def page(run: Run, findings: list[Finding]) -> str:
    """The HTML report, from the store and what is newer than it."""
    from pulsegrad.report.html import render

    assert run.dir is not None
    return render(StoredRun(run.dir), run, findings)


class Delivery:
    """Keeps what one `Destination` has yet to get, and sends it in turns, with retries.

    When too many points wait it lets go of later ones, and reads them back from the store.
    """

    def __init__(
        self,
        run: Run,
        binding: object,
        charts: Charts,
        connect: Callable[[Run], Destination | None],
        overall: Callable[[Verdict], Verdict],
    ) -> None:
        self.run = run
        """As it was at the last step that went here."""
        self.binding = binding
        self.more = self.closed = False
        """Whether the last turn left a backlog, and whether all is done."""
        self.has_missed_warning = False
        """Whether one came when the tracker's run had finished."""
        self._charts, self._connect, self._overall = charts, connect, overall
        self._destination: Destination | None = None
        self.findings: dict[str, Finding] = {}
        self._rows: list[Row] = []
        self._through: int | None = None
        """The last step that has been made into rows."""
        self._latest = 0
        self._behind = False
        """Later steps were let go, and must come from the store."""
        self._stored: StoredRun | None = None
        self._store_due = math.inf
        self._gap: str | None = None
        self._shown: tuple[object, object] = None, None
        self._began, self._details_due = time.monotonic(), 0.0
        self._unfiled: Verdict | None = None
        self._reported: object = None
        # Files often go to another service, which may refuse them for good.
        self._sending, self._filing = _Attempts(8), _Attempts(120)

    @property
    def trouble(self) -> str | None:
        """Why the tracker lacks something."""
        files = self._filing.trouble and f"its files are refused ({self._filing.trouble})"
        return self._sending.trouble or files or self._gap

    def begin_at_start(self) -> None:
        """Send the steps so far too, if the store has them."""
        if self.run.dir is not None:
            self._through, self._latest, self._behind = -1, self.run.last_step, True

    def add_finding(self, run: Run, finding: Finding) -> None:
        """Take a finding's latest state."""
        is_new_warning = finding.id not in self.findings and finding.severity is not Severity.INFO
        if is_new_warning and self._destination and self._destination.gone:
            self.has_missed_warning = True
        self.findings[finding.id] = finding
        self._rows += self._charts.follow(finding, run.model)

    def add_stats(self, run: Run, window: Window, missed: bool, from_start: bool) -> None:
        """Take the next steps. ``missed`` says that some before them never came."""
        self.run = run
        self._charts.theirs = () if self.binding is None else run.heard
        if len(window):
            self._latest = int(window.steps[-1])
            if self._through is None:
                self._through = -1 if missed and from_start else int(window.steps[0]) - 1
        self._behind |= missed and run.dir is not None and self._through is not None
        if self._behind:
            assert self._through is not None
            if not len(window) and self._points() <= 2 * _MOST_POINTS:
                self._rows += self._charts.rows(window.between(-1, self._through))
            return
        self._rows += self._charts.rows(window)
        self._through = self._latest if len(window) else self._through
        if self._points() > _MOST_POINTS:
            self._behind = run.dir is not None and self._through is not None
            if not self._behind:
                self._rows, self._gap = self._rows[::2], "points were left out during an outage"

    def _points(self) -> int:
        return sum(len(row.values) for row in self._rows)

    def serve(self, run: Run, urgent: bool, last: bool) -> None:
        """Take one turn. With ``last``, the turn that ends the backlog closes the destination."""
        self.more = False
        if not self.closed:
            self._sending.make(lambda: self._turn(run, urgent, last), urgent)

    def _turn(self, run: Run, urgent: bool, last: bool) -> None:
        destination = self._destination = self._destination or self._connect(run)
        if destination is None or destination.gone:
            self._rows.clear()
            self._behind = False
        else:
            final, run = last or destination.closing, destination.as_seen(run)
            self._show(run, destination, urgent, final)
            self.more = self._send_points(run, destination, urgent or last, last)
            # While a tracker run closes, only the urgent turn comes after the last findings.
            if (last or (final and urgent)) and not self.more and not self._filing.trouble:
                self._filing.make(lambda: self._report(run, destination), urgent)
        if last and not self.more:
            if destination:
                destination.close(run)
            self.closed = True

    def _show(self, run: Run, destination: Destination, urgent: bool, final: bool) -> None:
        verdict, now = judge(run, self.findings.values()), time.monotonic()
        if verdict.health == "healthy" and not final:  # A count of steps would go stale.
            verdict = replace(verdict, line="HEALTHY: no warnings so far")
        substance = (
            verdict.line.removesuffix(run.harm or ""),  # Its numbers change with every step.
            [(f.id, f.severity, f.module, f.resolved, f.caused_by) for f in verdict.ordered],
            run.status,
            run.status is not Status.RUNNING and run.last_step,  # An ending may precede its steps.
            [note.subject for note in run.notes],
            verdict.unchecked,
        )
        details = (
            [(f.title, f.message, f.advice, f.source, f.rows) for f in verdict.ordered],
            run.notes,
        )
        # Trackers keep every version, so new numbers alone are sent ever more rarely.
        due = urgent or final or now > self._details_due
        changed = substance != self._shown[0] or (due and details != self._shown[1])
        if changed and (run.steps or verdict.ordered or final):
            destination.status(run, verdict, self._overall(verdict))
            self._shown, self._unfiled = (substance, details), verdict
            self._details_due = now + _DETAIL_SECONDS + (now - self._began) / 10
        if self._unfiled:
            self._filing.make(lambda: self._file(run, destination), urgent)

    def _file(self, run: Run, destination: Destination) -> None:
        assert self._unfiled is not None
        destination.documents(run, self._unfiled)
        self._unfiled = None

    def _report(self, run: Run, destination: Destination) -> None:
        # Making the page is costly, and some destinations have no place for it.
        wanted = type(destination).report is not Destination.report
        if run.dir and wanted and self._reported != self._shown:
            with suppress(StoreError):
                destination.report(page(run, list(self.findings.values())))
            self._reported = self._shown

    def _send_points(self, run: Run, destination: Destination, urgent: bool, last: bool) -> bool:
        """True if the turn ended with more to send."""
        until = time.monotonic() + _TURN_SECONDS
        while True:
            if self._behind and not self._rows:
                self._catch_up(run, last)
            before = len(self._rows)
            destination.points(run, self._rows, urgent or self._behind)
            if len(self._rows) == before or not (self._rows or self._behind):
                return False
            if time.monotonic() > until:
                return True

    def _catch_up(self, run: Run, last: bool) -> None:
        """Make rows of the next steps in the store."""
        assert run.dir is not None and self._through is not None
        with suppress(StoreError):
            self._stored = self._stored or StoredRun(run.dir)
            for window in stored_windows(self._stored, self._through):
                if not len(window := window.between(self._through + 1, self._latest)):
                    break
                self._rows, self._through = self._charts.rows(window), int(window.steps[-1])
                self._store_due = math.inf
                if self._rows:
                    break
        if not self._rows and self._through < self._latest:
            self._store_due = min(self._store_due, time.monotonic() + _STORE_SECONDS)
            if last or time.monotonic() > self._store_due:
                self._gap = f"it missed steps up to {self._latest:,}, which the store did not have"
                self._through, self._store_due = self._latest, math.inf
        if self._through >= self._latest:
            self._behind, self._stored = False, None
