"""What tracker sinks share: following the user from one tracker run to the next."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, ClassVar

from pulsegrad._util.console import say
from pulsegrad.errors import SettingsError
from pulsegrad.parts import Sink
from pulsegrad.records import Finding, Run, Status
from pulsegrad.report.verdict import Verdict, judge
from pulsegrad.sinks.tracker.charts import Charts, Names
from pulsegrad.sinks.tracker.delivery import Delivery, Destination, page, stored_windows
from pulsegrad.store import evidence, paths
from pulsegrad.store.reader import StoredRun
from pulsegrad.window import Window

HEALTH = ("healthy", "unknown", "recovered", "warning", "critical")
_MOST_DELIVERIES = 16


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
    with suppress(TypeError, ValueError):
        return dict(json.loads(evidence.read_text(run.dir / f"{sink}.json"))) if run.dir else {}
    return {}


def remember(run: Run, sink: str, **where: Any) -> None:
    """Leave that in the run's folder, for ``pug sync``."""
    if run.dir:
        with suppress(OSError):
            paths.make_folder(run.dir)
            paths.write_whole(run.dir / f"{sink}.json", json.dumps(where))


@dataclass
class _Tenant:
    """A PulseGrad run that writes to a tracker run. Several can share one, each under a prefix."""

    prefix: str
    verdict: Verdict | None = None
    ended: bool = False


@dataclass
class _State:
    """One of our runs, and its deliveries to each tracker run that it has been in."""

    deliveries: list[Delivery] = field(default_factory=list)
    """The present one comes last."""
    tenancies: list[_Tenant] = field(default_factory=list)
    findings: dict[str, Finding] = field(default_factory=dict)
    steps: int = 0
    joined: bool = False
    lost: str | None = None
    """The trouble of a delivery that is gone."""

    def drop(self, delivery: Delivery) -> None:
        self.deliveries.remove(delivery)
        self.lost = delivery.trouble or self.lost


def _as_left(delivery: Delivery) -> Run:
    """The run, for a tracker run that it has left. One of our own has seen only its beginning."""
    if delivery.binding is None:
        return replace(
            delivery.run, status=Status.ENDED, error="it went on in your own tracker run"
        )
    return replace(delivery.run, status=Status.COMPLETED)


class TrackerSink(Sink, ABC):
    """The base of a sink for an experiment tracker. A subclass only opens a `Destination`.

    This class chooses the points to chart, sends findings ahead of them, retries what fails,
    catches up from the store after an outage, and serves ``pug sync``.

    To join the user's own tracker run, define ``pulsegrad_bind`` and return anything that names it.
    That answer is the ``binding``, and None means that they have no run.
    """

    _tenants: ClassVar[dict[object, dict[str, _Tenant]]] = {}
    """For each tracker run in this process, our runs in it by id."""

    def __init__(
        self, modules: Sequence[str] = (), every: int | None = None, own_run: bool = True
    ) -> None:
        if every is not None and every < 1:
            raise SettingsError(
                f"Setting 'every' of sink {self.name!r} must be 1 or more, not {every}."
            )
        self._globs = (modules,) if isinstance(modules, str) else tuple(modules)
        self._every, self._own_run = every, own_run
        self._states: dict[str, _State] = {}
        self._has_guessed = False

    @classmethod
    def auto_settings(cls) -> Mapping[str, object]:
        """``sinks="auto"`` only joins the user's runs, if the constructor offers that choice."""
        return {"own_run": False} if "own_run" in inspect.signature(cls).parameters else {}

    @abstractmethod
    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        """Join the tracker run that ``binding`` names, or without one make a new tracker run.

        Keys begin with ``prefix``. Return None to send nothing. If this raises, it is tried again.
        """

    @abstractmethod
    def reopen(self, run: Run) -> tuple[Destination, str] | str:
        """For ``pug sync``: the destination and prefix to which the whole run is to be sent.

        It must skip or replace the points that it has. If the tracker is known to have everything,
        return only a text that says where.
        """

    def identity(self, binding: Any) -> object:
        """What tells tracker runs apart, without keeping them alive."""
        return binding

    def say_guessed(self, chosen: str, noun: str) -> None:
        """Say once that several of the user's tracker runs are open, and which was joined."""
        if not self._has_guessed:
            self._has_guessed = True
            say(f"several {noun}s are open, and findings go to the newest, {chosen}. "
                f"If each is for another model, open it just before that model's first step.")  # fmt: skip

    def _new_delivery(self, run: Run, binding: object) -> Delivery:
        tenants: dict[str, _Tenant] = {}
        if binding is not None:
            tenants = self._tenants.setdefault((self.name, self.identity(binding)), tenants)
        if run.id not in tenants:
            if run.last_step > run.steps or run.resumes:
                # A resumed run carries on the charts of an ended one.
                for other in [other for other, tenant in tenants.items() if tenant.ended]:
                    del tenants[other]
            taken = {tenant.prefix for tenant in tenants.values()}
            named = f"pulsegrad_{Names()(run.label or run.name)}"
            choices = [*([] if run.label else ["pulsegrad"]), named, f"{named}-{run.id}"]
            tenants[run.id] = _Tenant(next(choice for choice in choices if choice not in taken))
        self._states[run.id].tenancies.append(tenant := tenants[run.id])

        def overall(verdict: Verdict) -> Verdict:
            tenant.verdict = verdict
            others = [other.verdict for other in list(tenants.values()) if other.verdict]
            return max([verdict, *others], key=lambda one: HEALTH.index(one.health))

        charts = Charts(tenant.prefix, self._globs, self._every)
        return Delivery(
            run, binding, charts, lambda now: self.open(now, binding, tenant.prefix), overall
        )

    def _move_to(self, run: Run, binding: object) -> Delivery | None:
        """Make the delivery for this binding the present one."""
        state = self._states[run.id]
        if binding is None and (state.joined or not self._own_run):
            return None
        if state.deliveries and state.deliveries[-1].binding == binding:
            return state.deliveries[-1]
        if delivery := next(
            (delivery for delivery in state.deliveries if delivery.binding == binding), None
        ):
            state.deliveries.remove(delivery)
        else:
            delivery = self._new_delivery(run, binding)
            if state.steps and not state.joined and binding is not None:
                delivery.begin_at_start()
        for finding in state.findings.values():
            # The first of their tracker runs stands for the whole; later ones for their own steps.
            if not (finding.resolved and state.joined) or finding.id in delivery.findings:
                delivery.add_finding(run, finding)
        state.joined |= binding is not None
        state.deliveries.append(delivery)
        if len(state.deliveries) > _MOST_DELIVERIES and state.deliveries[0].trouble:
            state.drop(state.deliveries[0])
        return delivery

    def pulsegrad_run_started(self, run: Run, binding: object) -> None:
        self._states[run.id] = _State()
        self._move_to(run, binding)

    def pulsegrad_stats(self, run: Run, window: Window, binding: object) -> None:
        delivery, state = self._move_to(run, binding), self._states[run.id]
        missed, state.steps = state.steps + len(window) < run.steps, run.steps
        if delivery:
            delivery.add_stats(run, window, missed, from_start=len(state.tenancies) == 1)

    def pulsegrad_finding(self, run: Run, finding: Finding, binding: object) -> None:
        state = self._states[run.id]
        state.findings[finding.id] = finding
        for delivery in state.deliveries:
            if delivery.binding == binding or delivery is state.deliveries[-1]:
                delivery.add_finding(run, finding)

    def _serve(self, run: Run, urgent: bool, ending: bool) -> bool:
        """Give each delivery a turn, the present one first. True if one has more to send."""
        state = self._states[run.id]
        deliveries = state.deliveries[::-1]
        for age, delivery in enumerate(deliveries):
            # How the run ends is no concern of a tracker run that it has left.
            seen = _as_left(delivery) if age else run
            notes = tuple(n for n in seen.notes if n.subject != f"delivery to {self.name}")
            # Detectors lag behind statistics, so the tracker run before the present one stays open.
            last = ending or age > 1 or (age == 1 and delivery.binding is None)
            delivery.serve(replace(seen, notes=notes), urgent, last)
            if delivery.closed and not ending:
                state.drop(delivery)
        return any(delivery.more for delivery in deliveries)

    def _trouble(self, run: Run) -> str | None:
        state = self._states[run.id]
        if state.deliveries and state.deliveries[-1].has_missed_warning:
            return "your run there had finished before the latest findings"
        return next(
            (delivery.trouble for delivery in state.deliveries[::-1] if delivery.trouble),
            state.lost,
        )

    def pulsegrad_flush(self, run: Run, urgent: bool) -> str | bool | None:
        return self._serve(run, urgent, ending=False) or self._trouble(run)

    def pulsegrad_run_finished(self, run: Run) -> str:
        while self._serve(run, urgent=True, ending=True):
            pass
        trouble = self._trouble(run)
        for tenant in self._states.pop(run.id).tenancies:
            tenant.ended = True
        return trouble or ""

    def sync(self, stored: StoredRun, progress: Callable[[int], None]) -> str:
        """Send a stored run, and say where it went. Doing so twice duplicates nothing."""
        run, verdict = stored.run, judge(stored.run, stored.findings)
        if isinstance(opened := self.reopen(run), str):
            return opened
        destination, prefix = opened
        notes = tuple(note for note in run.notes if note.subject != f"delivery to {self.name}")
        run, charts = replace(run, notes=notes), Charts(prefix, self._globs, self._every)
        charts.theirs = run.heard if destination.is_users else ()
        for finding in stored.findings:
            charts.follow(finding, run.model)
        destination.status(run, verdict, verdict)
        for window in stored_windows(stored):
            # A live run may have gone on since it was loaded.
            rows = charts.rows(window.between(-1, run.last_step) if run.ended is None else window)
            while rows:
                destination.points(run, rows, True)
            progress(len(window))
        destination.documents(run, verdict)
        destination.report(page(run, stored.findings))
        destination.close(run)
        return destination.where
