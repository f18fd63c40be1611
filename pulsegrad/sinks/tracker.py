"""What the three tracker sinks share: following the user's run, riding out outages, catching up."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, ClassVar

from pulsegrad.errors import SettingsError, StoreError
from pulsegrad.parts import Sink
from pulsegrad.records import Finding, Run, Status
from pulsegrad.report.verdict import Verdict, judge
from pulsegrad.sinks.charts import Charts, Names, Row
from pulsegrad.store import StoredRun, evidence, paths
from pulsegrad.text import describe
from pulsegrad.window import Window

_MOST_POINTS = 50_000
_HEALTH = ("healthy", "unknown", "recovered", "warning", "critical")


def require(module: str, extra: str) -> Any:
    """Import a tracker's client, or say how to get it."""
    try:
        return import_module(module)
    except ImportError as error:
        fix = f"pip install {extra}, or PulseGrad's [{extra}] extra"
        raise SettingsError(
            f"The {extra} sink needs a package that is missing ({error}): {fix}."
        ) from error


def recall(run: Run, sink: str) -> dict[str, Any]:
    """Where a sink has sent this run before."""
    with suppress(ValueError):
        return dict(json.loads(evidence.read_text(run.dir / f"{sink}.json"))) if run.dir else {}
    return {}


def remember(run: Run, sink: str, **where: Any) -> None:
    """Leave that in the run's folder, for ``pug sync``."""
    if run.dir:
        with suppress(OSError):
            run.dir.mkdir(parents=True, exist_ok=True)
            paths.write_whole(run.dir / f"{sink}.json", json.dumps(where))


class Destination(ABC):
    """One of our runs inside one tracker run. Any method may raise, and is then tried again."""

    where = ""
    """For people: the tracker run or directory."""
    gone = False
    """The tracker's run has finished, and takes nothing more."""
    closing = False
    """It is about to."""

    @abstractmethod
    def points(self, run: Run, rows: list[Row], urgent: bool) -> int:
        """Send the first of these rows. Returns how many it is done with."""

    @abstractmethod
    def status(self, run: Run, verdict: Verdict, overall: str) -> None:
        """Show the findings. ``overall`` is the worst health of our runs in this tracker run."""

    def report(self, page: Callable[[], str]) -> None:  # noqa: B027 (optional)
        """Attach the HTML report."""

    def close(self, run: Run) -> None:  # noqa: B027 (optional)
        """Finish what is our own."""


@dataclass(eq=False)
class _Link:
    """What one destination is still owed."""

    binding: object
    charts: Charts
    destination: Destination | None = None
    findings: dict[str, Finding] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    through: int | None = None
    """The last step that has been made into rows."""
    latest: int = 0
    behind: bool = False
    """Later steps were let go, and must come from the store."""
    shown: object = None
    reported: bool = False
    retry_at: float = 0.0
    failures: int = 0
    trouble: str | None = None


@dataclass
class _State:
    links: list[_Link] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    steps: int = 0
    joined: bool = False


class TrackerSink(Sink, ABC):
    """A binding names one of the user's tracker runs. None means that they have none."""

    _tenants: ClassVar[dict[object, dict[str, tuple[str, str]]]] = {}
    """For each tracker run in this process, the prefix and health of each of our runs in it."""
    _ended: ClassVar[set[str]] = set()

    def __init__(self, modules: Sequence[str], every: int | None, own_run: bool) -> None:
        if every is not None and every < 1:
            raise SettingsError(
                f"Setting 'every' of sink {self.name!r} must be 1 or more, not {every}."
            )
        self._globs = (modules,) if isinstance(modules, str) else tuple(modules)
        self._every, self._own_run = every, own_run
        self._states: dict[str, _State] = {}

    @abstractmethod
    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        """Join that tracker run, or with no binding make our own. None if there is to be none."""

    @abstractmethod
    def reopen(self, run: Run) -> tuple[Destination, str] | str:
        """For ``pug sync``: a destination that skips what it has, and its prefix; or where all is."""

    def identity(self, binding: Any) -> object:
        """What tells tracker runs apart, without keeping them alive."""
        return binding

    def _prefix(self, run: Run, binding: object) -> str:
        key = self.name, run.id if binding is None else self.identity(binding)
        tenants = self._tenants.setdefault(key, {})
        if run.id not in tenants:
            if (
                run.last_step > run.steps
            ):  # A resumed run carries on the charts of those that ended.
                for other in tenants.keys() & self._ended:
                    del tenants[other]
            taken = {prefix for prefix, _ in tenants.values()}
            named = f"pulsegrad_{Names()(run.label or run.name)}"
            choices = [*([] if run.label else ["pulsegrad"]), named, f"{named}-{run.id}"]
            tenants[run.id] = next(choice for choice in choices if choice not in taken), "healthy"
        return tenants[run.id][0]

    def _link(self, run: Run, binding: object, moves: bool = True) -> _Link | None:
        """The link for a binding. With ``moves``, the run goes on there."""
        state = self._states.setdefault(run.id, _State())
        known = next((link for link in state.links if link.binding == binding), None)
        if known or not moves or (binding is None and (state.joined or not self._own_run)):
            return known
        state.joined |= binding is not None
        link = _Link(binding, Charts(self._prefix(run, binding), self._globs, self._every))
        link.findings = {
            key: finding for key, finding in state.findings.items() if not finding.resolved
        }
        state.links.append(link)
        return link

    def pulsegrad_run_started(self, run: Run, binding: object) -> None:
        self._link(run, binding)

    def pulsegrad_stats(self, run: Run, window: Window, binding: object) -> None:
        link, state = self._link(run, binding), self._states[run.id]
        missed, state.steps = state.steps + len(window) < run.steps, run.steps
        if link is None:
            return
        if len(window):
            link.latest = int(window.steps[-1])
            if link.through is None:
                link.through = 0 if missed and len(state.links) == 1 else int(window.steps[0]) - 1
        link.behind |= missed and run.dir is not None
        if not link.behind:
            if len(window) and link.through is not None and link.through >= window.steps[0]:
                window = window.between(link.through + 1, link.latest)
            link.rows += link.charts.rows(window)
            link.through = max(link.through or 0, link.latest) if len(window) else link.through
            if sum(len(row.values) for row in link.rows) > _MOST_POINTS:
                link.behind = run.dir is not None
                link.rows = link.rows if link.behind else link.rows[len(link.rows) // 2 :]

    def pulsegrad_finding(self, run: Run, finding: Finding, binding: object) -> None:
        state = self._states[run.id]
        state.findings[finding.id] = finding
        for link in {self._link(run, binding, moves=False), *state.links[-1:]}:
            if link:
                link.findings[finding.id] = finding
                link.charts.follow(finding, run.model)

    def pulsegrad_flush(self, run: Run, urgent: bool) -> str | None:
        state = self._states[run.id]
        for link in list(state.links):
            # Detectors lag behind statistics, so the tracker run before the present one stays open.
            left = link in state.links[:-2] or (
                link.binding is None and link is not state.links[-1]
            )
            self._serve(run, link, urgent or left, last=left)
            if left:
                state.links.remove(link)
        return next((link.trouble for link in state.links if link.trouble), None)

    def pulsegrad_run_finished(self, run: Run) -> None:
        for link in self._states.pop(run.id).links:
            self._serve(run, link, urgent=True, last=True)
        self._ended.add(run.id)

    def _serve(self, run: Run, link: _Link, urgent: bool, last: bool) -> None:
        if not urgent and time.monotonic() < link.retry_at:
            return
        try:
            link.destination = link.destination or self.open(run, link.binding, link.charts.prefix)
            if link.destination is None or link.destination.gone:
                link.rows.clear()
                if link.destination and last:
                    link.destination.close(run)
                return
            self._deliver(run, link, link.destination, urgent, last)
            if last:
                link.destination.close(run)
            link.failures, link.trouble = 0, None
        except Exception as error:
            link.failures += 1
            link.retry_at = time.monotonic() + min(2**link.failures / 2, 8)
            link.trouble = f"{describe(error)[:160]}. `pug sync {run.id} --to {self.name}` sends what is missing"

    def _deliver(
        self, run: Run, link: _Link, destination: Destination, urgent: bool, last: bool
    ) -> None:
        verdict = judge(run, link.findings.values())
        exact = last or destination.closing
        state = verdict.health, verdict.ordered, run.status, run.notes, run.steps if exact else 0
        if state != link.shown and (run.steps or verdict.ordered or last):
            tenants = self._tenants[
                self.name, run.id if link.binding is None else self.identity(link.binding)
            ]
            tenants[run.id] = link.charts.prefix, verdict.health
            destination.status(
                run, verdict, max((h for _, h in tenants.values()), key=_HEALTH.index)
            )
            link.shown = state
        while True:
            if link.rows:
                del link.rows[: destination.points(run, link.rows, urgent or link.behind)]
            if link.rows or not link.behind or not self._catch_up(run, link):
                break
        if exact and run.dir and not link.reported:
            with suppress(StoreError):
                destination.report(lambda: _page(run, verdict.ordered))
            link.reported = True

    @staticmethod
    def _catch_up(run: Run, link: _Link) -> bool:
        """Make rows of the next steps in the store. False if it has none yet."""
        assert run.dir is not None
        try:
            window = next(StoredRun(run.dir).windows(2000, link.through), None)
        except StoreError:
            link.behind = False
            return False
        if window is None or not len(
            window := window.between((link.through or 0) + 1, link.latest)
        ):
            link.behind = (link.through or 0) < link.latest
            return False
        link.rows, link.through = link.charts.rows(window), int(window.steps[-1])
        link.behind = link.through < link.latest
        return True

    def sync(self, stored: StoredRun, progress: Callable[[int], None]) -> str:
        """Send a stored run, and say where it went. Doing so twice duplicates nothing."""
        run, verdict = stored.run, judge(stored.run, stored.findings)
        if isinstance(opened := self.reopen(run), str):
            return opened
        destination, prefix = opened
        charts = Charts(prefix, self._globs, self._every)
        for finding in stored.findings:
            charts.follow(finding, run.model)
        for window in stored.windows():
            rows = charts.rows(window)
            while rows:
                del rows[: destination.points(run, rows, True)]
            progress(len(window))
        destination.status(run, verdict, verdict.health)
        destination.report(lambda: _page(run, stored.findings))
        destination.close(run)
        return destination.where


def failed(run: Run) -> bool:
    """Whether a tracker run of our own should end as failed."""
    return run.status not in (Status.COMPLETED, Status.RUNNING)


def _page(run: Run, findings: list[Finding]) -> str:
    from pulsegrad.report.html import render

    assert run.dir is not None
    return render(StoredRun(run.dir), run, findings)
