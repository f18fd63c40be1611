"""Weights & Biases.

A W&B run has one step counter and one open row. So we join the user's open row without committing
it, once for each of their rows, and put findings in the summary, which needs no row.
"""

from __future__ import annotations

import netrc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pulsegrad._private import wandb as private
from pulsegrad._util.console import say
from pulsegrad._util.text import encodable
from pulsegrad.endings import Ending, ending_of
from pulsegrad.errors import SettingsError
from pulsegrad.records import Finding, Run, Severity, Status
from pulsegrad.report import death, markdown
from pulsegrad.report.verdict import Verdict, account, brief
from pulsegrad.sinks.tracker.base import TrackerSink, recall, remember, require
from pulsegrad.sinks.tracker.charts import Row, axis
from pulsegrad.sinks.tracker.delivery import Destination
from pulsegrad.stats import RUN_PULSE
from pulsegrad.store.paths import new_id

_FINISH_SECONDS = 6.0
_ANSWER_SECONDS, _START_SECONDS, _UPLOAD_SECONDS = 4.0, 30.0, 7.0
"""W&B's own exit handler waits for our runs too, so they need limits of their own."""
_RARELY = 1000
_BATCH = 100
_HISTOGRAM = ("_type", "values", "bins")


def _logged_in(settings: Any) -> bool:
    if (
        settings.api_key
        or os.environ.get("WANDB_API_KEY")
        or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
    ):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        return urlsplit(settings.base_url).netloc in netrc.netrc(private.netrc_path()).hosts
    return False


def _answers(url: str) -> bool:
    """Older clients never give up on a silent server, and then hold up the exit."""
    from ssl import SSLError
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    try:
        with urlopen(Request(f"{url}/graphql", method="HEAD"), timeout=_ANSWER_SECONDS):
            return True
    except HTTPError as error:
        return error.code not in (502, 503, 504)
    except OSError as error:  # The client has its own certificate settings.
        return isinstance(getattr(error, "reason", None), SSLError)


def _text(finding: Finding) -> str:
    advice = f" Try: {finding.advice}" if finding.advice else ""
    return encodable(f"{brief(finding)}. {account(finding)}{advice}")


def _headline(prefix: str, verdict: Verdict) -> dict[str, str]:
    worst = next(iter(verdict.headlines), None)
    return {
        f"{prefix}_health": verdict.health,
        f"{prefix}_verdict": encodable(verdict.line),
        f"{prefix}_worst_kind": worst.kind if worst else "",
        f"{prefix}_worst_finding": _text(worst) if worst else "",
    }


def _ending_at_finish(exit_code: int | None, older: int) -> Ending:
    """What a call of ``finish()`` on this thread says of the training that it has tracked.

    ``older`` is the id of the exception in whose handler that training began, as a retry does.
    """
    error = None if exit_code == 0 or id(sys.exception()) == older else sys.exception()
    status, why = ending_of(error or SystemExit(exit_code))
    if status is Status.COMPLETED:
        return Status.RUNNING, None
    if status is Status.CRASHED and not exit_code:  # The loop may catch it, as for early stopping.
        return Status.ENDED, f"W&B's run was finished during {why}"
    return status, why


class _Run(Destination):
    """Writes findings and the report to a W&B run. Its subclasses differ in how points are sent."""

    def __init__(self, target: Any, prefix: str, alerts: Severity | None) -> None:
        self._wandb = require("wandb", "wandb")
        self._target, self._prefix, self._alerts = target, prefix, alerts
        self._defined: set[str] = set()
        self._alerted: set[tuple[str, Severity]] = set()
        # A resumed run still shows the findings and the death of its earlier life.
        self._stale = bool(target.resumed)
        self._table: object = None if self._stale else []
        self.where = str(target.settings.sync_dir if target.offline else target.url)

    def _content(self, run: Run, row: Row, name: str) -> dict[str, Any]:
        """A row, on the axis of that name."""
        content: dict[str, Any] = dict(row.values)
        for key, item in row.histograms.items():
            content[key] = self._wandb.Histogram(np_histogram=(list(item.counts), list(item.edges)))
        if (x := f"{self._prefix}/{name}") not in self._defined:
            self._target.define_metric(x, hidden=True, summary="none")
        # By exact name, since a pattern would lose at random to the "*" that trainers define.
        # Such a pattern also matches a histogram's parts, and would repeat the user's step metric.
        keys = {*content, *(f"{key}.{part}" for key in row.histograms for part in _HISTOGRAM)}
        for key in keys - self._defined:
            summary = None if key.startswith(f"{self._prefix}/") else "none"
            self._target.define_metric(key, step_metric=x, step_sync=False, summary=summary)
        self._defined |= {x, *keys}
        return content | {x: axis(run, row.step)}

    def status(self, run: Run, verdict: Verdict, overall: Verdict) -> None:
        entries: dict[str, Any] = {"finding_count": len(verdict.headlines), "run_id": run.id}
        if (told := death.describe(run)) or self._stale:
            entries["ending"] = encodable(". ".join(told.lines())) if told else ""
        if (rows := markdown.rows(verdict)) or self._stale:
            entries["findings_text"] = "\n".join(" | ".join(map(str, row)) for row in rows)
        named = {f"{self._prefix}_{key}": value for key, value in entries.items()}
        self._target.summary.update(
            named | _headline(self._prefix, verdict) | _headline("pulsegrad", overall)
        )
        for finding in verdict.headlines:
            severe = self._alerts and finding.severity.rank >= self._alerts.rank
            if severe and (key := (finding.id, finding.severity)) not in self._alerted:
                self._alerted.add(key)
                self._target.alert(
                    title=encodable(f"PulseGrad: {finding.kind} in {run.name}")[:63],
                    text=_text(finding)[:4000],
                    level=("INFO", "WARN", "ERROR")[finding.severity.rank],
                )

    def documents(self, run: Run, verdict: Verdict) -> None:
        if self._target.offline and private.tables_ask_server():
            return  # It would wait for good. The text in the summary says the same.
        if (rows := markdown.rows(verdict)) != self._table:
            table = self._wandb.Table(columns=list(markdown.COLUMNS), data=rows)
            self._target.summary[f"{self._prefix}_findings"], self._table = table, rows

    def report(self, page: str) -> None:
        self._target.summary[f"{self._prefix}_report"] = self._wandb.Html(page, inject=False)


class _Own(_Run):
    """A W&B run that PulseGrad opened. Nobody else logs to it, so each step gets a row."""

    def __init__(self, target: Any, prefix: str, alerts: Severity | None) -> None:
        super().__init__(target, prefix, alerts)
        self.after: int | None = None
        """When syncing, the last step that the run has already."""
        self._first: int | None = None

    def points(self, run: Run, rows: list[Row], urgent: bool) -> None:
        for _ in range(min(len(rows), _BATCH)):
            row = rows[0]
            self._first = row.step if self._first is None else self._first
            if self.after is None:
                self._target.log(self._content(run, row, "step"))
            elif row.step > self.after:  # With the step given, a resumed run knows where it was.
                self._target.log(self._content(run, row, "step"), step=row.step, commit=True)
            del rows[0]

    def close(self, run: Run) -> None:
        if self.gone:
            return
        target, failed = (
            self._target,
            run.status not in (Status.COMPLETED, Status.RUNNING, Status.ENDED),
        )
        place = {"id": target.id, "where": self.where, "project": target.project}
        place |= {"offline": target.offline, "through": run.last_step, "status": run.status}
        target.finish(exit_code=int(failed))
        self.gone = True
        whole = self._first is not None and self._first <= run.last_step - run.steps + 1
        if whole or self.after is not None:
            remember(run, "wandb", **place)


class _Guest(_Run):
    """The user's W&B run. Points are added to their next row, or go to a companion run."""

    def __init__(
        self, *arguments: Any, closing: Mapping[int, Ending], companion: _Own | None
    ) -> None:
        super().__init__(*arguments)
        self._closing, self._companion = closing, companion
        self._pulse = {f"{self._prefix}/{stat}" for stat in RUN_PULSE}
        self._waiting: dict[str, Row] = {}
        """By axis. Only the latest of each can go in one row."""
        self._axes: dict[str, str] = {}
        self._their_step: int | None = None
        self._our_step = 0
        self._trouble_step = 0
        """The step at which the latest warning began. The charts must reach it."""
        self._told = False

    @property
    def gone(self) -> bool:  # type: ignore[override]
        return private.is_finished(self._target)

    @property
    def closing(self) -> bool:  # type: ignore[override]
        return id(self._target) in self._closing

    def as_seen(self, run: Run) -> Run:
        """Nothing can be written once the user's run has finished, which is before ours ends."""
        status, error = self._closing.get(id(self._target), (Status.RUNNING, None))
        if run.status is not Status.RUNNING or status is Status.RUNNING:
            return run
        return replace(run, status=status, error=error)

    def status(self, run: Run, verdict: Verdict, overall: Verdict) -> None:
        steps = [f.step for f in verdict.headlines if f.severity is not Severity.INFO]
        self._trouble_step = max(steps, default=0)
        super().status(run, verdict, overall)

    def _hold(self, row: Row) -> None:
        sampled = row.histograms or any(not k.startswith(f"{self._prefix}/") for k in row.values)
        parts = {"sample_step": Row(row.step, None, {}, row.histograms)} if sampled else {}
        for key, value in row.values.items():
            other = "sample_step" if sampled else f"{key.rpartition('/')[2]}_step"
            # A key stays on the axis that it was first given.
            name = self._axes.setdefault(key, "step" if key in self._pulse else other)
            parts.setdefault(name, Row(row.step, None)).values[key] = value
        for name, part in parts.items():
            held = self._waiting.setdefault(name, part)
            if held.step == part.step:
                held.values.update(part.values)
            elif held.step < part.step:
                self._waiting[name] = part

    def points(self, run: Run, rows: list[Row], urgent: bool) -> None:
        if self._companion:
            self._companion.points(run, rows, urgent)
            return
        has_news = bool(rows)
        for row in rows:
            self._hold(row)
        rows.clear()
        is_ending = self.closing or run.status is not Status.RUNNING
        # After the user's last row, one of ours would be left over as an extra step of theirs.
        if has_news and (self._their_step is None or not is_ending):
            self._join_row(run)
        if is_ending and self._waiting and self._our_step < self._trouble_step:
            self._send(run)

    def _send(self, run: Run) -> None:
        content: dict[str, Any] = {}
        for name, row in self._waiting.items():
            content |= self._content(run, row, name)
        self._target.log(content, commit=False)
        self._our_step = max((row.step for row in self._waiting.values()), default=run.last_step)
        self._waiting = {}

    def _join_row(self, run: Run) -> None:
        # A shared run has no step to read, so there the latest points before each row win.
        shared = self._target.settings.mode == "shared"
        if (step := run.last_step if shared else self._target.step) != self._their_step:
            self._send(run)
            self._their_step = step
        elif run.last_step - self._our_step > _RARELY and not self._told:
            self._told = True
            say("W&B charts get one point for each of your own log calls. For more, set "
                "sinks={'wandb': {'companion': True}}. Findings are not held up.")  # fmt: skip

    def report(self, page: str) -> None:
        if "step" in self._waiting:
            self._target.summary.update(self._waiting["step"].values)
        super().report(page)

    def close(self, run: Run) -> None:
        if self._companion:
            self._companion.close(run)


class WandbSink(TrackerSink):
    """Sends statistics to W&B as charts, and findings as summary values, a table and alerts.

    It writes to ``wandb.run``, or else opens a run of its own. In the user's run it adds its values
    to their next ``wandb.log`` call, so it never advances their step counter.
    """

    name = "wandb"

    def __init__(
        self,
        modules: Sequence[str] = (),
        every: int | None = None,
        own_run: bool = True,
        companion: bool = False,
        alerts: Severity | None = Severity.CRITICAL,
        project: str | None = None,
    ) -> None:
        super().__init__(modules, 1 if companion and every is None else every, own_run)
        self._wandb = require("wandb", "wandb")
        self._companion, self._project = companion, project
        self._alerts = alerts and Severity(alerts)
        self._hooked: dict[str, Any] = {}
        self._closing: dict[int, Ending] = {}
        """By the id of each W&B run that is being finished, how its training ended."""

    @classmethod
    def in_use(cls) -> bool:
        return hasattr(sys.modules.get("wandb"), "run")

    def identity(self, binding: Any) -> object:
        return binding.id, binding.start_time

    def pulsegrad_bind(self, run: Run, flush: Callable[[float], bool]) -> object:
        target = self._wandb.run or self._choose(run)
        if target is not None and self._hooked.get(run.id) is not target:
            self._hooked[run.id], older = target, id(sys.exception())

            def drain(exit_code: int | None) -> None:
                with suppress(Exception):  # It would abort the user's finish().
                    self._closing[id(target)] = _ending_at_finish(exit_code, older)
                    flush(_FINISH_SECONDS)

            self._closing.pop(id(target), None)
            if not private.before_finish(target, drain) and not target.disabled:
                say("this W&B client gives no word before finish(): call session.flush() first.")
        return target

    def _choose(self, run: Run) -> Any:
        """Among runs that are not in ``wandb.run``: the one that it is in, or else the newest."""
        found, joined = private.open_runs(), self._hooked.get(run.id)
        if any(other is joined for other in found):
            return joined
        if len(found) > 1:
            self.say_guessed(found[-1].name or found[-1].id, "W&B run")
        return found[-1] if found else None

    def _mode(self) -> str:
        """That of a run of our own. It is offline where W&B would ask for a login."""
        settings = self._wandb.setup().settings
        online = settings.mode in ("online", "shared", "run")
        return ("online" if _logged_in(settings) else "offline") if online else str(settings.mode)

    def _start(self, run: Run, run_id: str | None = None, /, **options: Any) -> Any:
        """A run that never prompts, and that ``wandb.run`` and ``wandb.init()`` know nothing of.

        ``run_id`` is for ``pug sync``, which can wait. A live run gets a fresh one, and time limits.
        """
        wandb, live, run_id = self._wandb, run_id is None, run_id or new_id()
        options.setdefault("mode", self._mode())
        quiet: dict[str, Any] = {"console": "off", "silent": True, "disable_git": True}
        quiet |= {"x_disable_stats": True, "x_disable_meta": True}
        if live and options["mode"] == "online":
            quiet["init_timeout"] = _START_SECONDS
            if hasattr(wandb.setup().settings, "finish_timeout"):
                quiet["finish_timeout"] = _UPLOAD_SECONDS
        tags = [encodable(tag)[:64] for tag in run.tags if tag]
        usual = {"project": self._project, "name": encodable(run.name), "tags": tags}
        try:
            if "init_timeout" in quiet and not _answers(wandb.setup().settings.base_url):
                raise wandb.Error("its server does not answer")
            with private.unlisted(wandb.setup(), run_id):
                settings = wandb.Settings(**quiet)
                return wandb.init(
                    id=run_id, reinit="create_new", settings=settings, **usual | options
                )
        except wandb.Error as error:
            if "init_timeout" not in quiet:
                raise
            say(f"W&B did not open a run ({str(error)[:120]}), so ours is kept offline.")
            return self._start(run, **options | {"mode": "offline"})

    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        sweep = "WANDB_SWEEP_ID" in os.environ
        if binding is None:
            if sweep or self._wandb.run or private.open_runs() or self._mode() == "disabled":
                return None
            own = _Own(self._start(run), prefix, self._alerts)
            say(f"no W&B run was live, so findings go to a new one: {own.where}")
            return own
        if binding.disabled or private.is_finished(binding):
            return None
        companion = None
        if self._companion and not (sweep or binding.sweep_id):
            beside = {key: getattr(binding, key) or None for key in ("project", "entity", "group")}
            beside["name"] = f"{binding.name or binding.id}-pulsegrad"
            beside["mode"] = "offline" if binding.offline else "online"
            companion = _Own(self._start(run, **beside), prefix, None)
        return _Guest(binding, prefix, self._alerts, closing=self._closing, companion=companion)

    def _still_holds(self, known: dict[str, Any], mode: str) -> bool:
        """Whether the earlier copy is where a new one would go."""
        if self._project not in (None, known.get("project")):
            return False
        if mode == "online" or not known.get("offline"):
            return (mode == "online") == (known.get("offline") is False)
        folder = Path(os.path.abspath(os.environ.get("WANDB_DIR") or known["where"]))
        return os.path.isdir(known["where"]) and Path(known["where"]).is_relative_to(folder)

    def reopen(self, run: Run) -> tuple[Destination, str] | str:
        """A run of its own, since rows cannot be added to the past of the user's."""
        if (mode := self._mode()) == "disabled":
            raise SettingsError("W&B is disabled: unset WANDB_MODE, or run `wandb enabled`")
        known, run_id = recall(run, "wandb"), f"pug-{run.id}"
        known = known if self._still_holds(known, mode) else {}
        if (known.get("through"), known.get("status")) == (run.last_step, run.status):
            return f"{known['where']} (it was up to date)"
        project = known.get("project") or self._project
        target = self._start(run, run_id, resume="allow", project=project)
        own = _Own(target, "pulsegrad", None)
        sent = known["through"] if known.get("id") == run_id else -1
        own.after = max(sent, target.step - 1)
        return own, "pulsegrad"
