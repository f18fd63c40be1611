"""Weights & Biases.

A W&B run has one step counter and one open row. So we join the user's open row without committing
it, once for each of their rows, and put findings in the summary, which needs no row.
"""

from __future__ import annotations

import netrc
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from pulsegrad._private import wandb as private
from pulsegrad.records import Run, Severity
from pulsegrad.report import death, markdown
from pulsegrad.report.verdict import Verdict, brief
from pulsegrad.say import say
from pulsegrad.sinks.charts import Row
from pulsegrad.sinks.tensorboard import TensorBoardSink
from pulsegrad.sinks.tracker import Destination, TrackerSink, failed, recall, remember, require
from pulsegrad.store.paths import new_id

_FINISH_SECONDS = 6.0
_RARELY = 1000


def _logged_in(settings: Any) -> bool:
    if (
        settings.api_key
        or os.environ.get("WANDB_API_KEY")
        or os.environ.get("WANDB_IDENTITY_TOKEN_FILE")
    ):
        return True
    with suppress(OSError, netrc.NetrcParseError):
        return urlsplit(settings.base_url).netloc in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


class _Run(Destination):
    """A run that is ours alone, so every row can be committed."""

    def __init__(self, wandb: Any, target: Any, prefix: str, alerts: Severity | None) -> None:
        self._wandb, self._target, self._prefix, self._alerts = wandb, target, prefix, alerts
        self._defined: set[str] = set()
        self._alerted: set[tuple[str, Severity]] = set()
        self._table: object = None
        self.after = -1
        """Rows up to this step have been sent before."""
        self.where = str(target.settings.sync_dir if target.offline else target.url)

    def _content(self, run: Run, row: Row, axis: str) -> dict[str, Any]:
        content: dict[str, Any] = dict(row.values)
        for key, item in row.histograms.items():
            content[key] = self._wandb.Histogram(np_histogram=(list(item.counts), list(item.edges)))
        if axis not in self._defined:
            self._target.define_metric(axis, hidden=True, summary="none")
        # By exact name, since a pattern would lose at random to the "*" that trainers define.
        for key in content.keys() - self._defined:
            summary = None if key.startswith(f"{self._prefix}/") else "none"
            self._target.define_metric(key, step_metric=axis, step_sync=False, summary=summary)
        self._defined |= {axis, *content}
        return content | {axis: row.step + run.chart_offset}

    def points(self, run: Run, rows: list[Row], urgent: bool) -> int:
        for row in rows:
            if row.step > self.after:
                self._target.log(self._content(run, row, f"{self._prefix}/step"))
        return len(rows)

    def status(self, run: Run, verdict: Verdict, overall: str) -> None:
        worst, told = next(iter(verdict.headlines), None), death.describe(run)
        entries: dict[str, Any] = {
            "health": verdict.health,
            "verdict": verdict.line,
            "worst_kind": worst.kind if worst else "",
            "worst_finding": f"{brief(worst)}. {worst.message} Try: {worst.advice}"
            if worst
            else "",
            "finding_count": len(verdict.headlines),
            "run_id": run.id,
        }
        if told:
            entries["ending"] = ". ".join(told.lines())
        if (rows := markdown.rows(verdict)) and rows != self._table:
            entries["findings"] = self._wandb.Table(columns=list(markdown.COLUMNS), data=rows)
            entries["findings_text"] = "\n".join(" | ".join(map(str, row)) for row in rows)
        named = {f"{self._prefix}_{key}": value for key, value in entries.items()}
        self._target.summary.update(named | {"pulsegrad_health": overall})
        self._table = rows
        for finding in verdict.headlines if self._alerts else ():
            key = finding.id, finding.severity
            if (
                self._alerts
                and finding.severity.rank >= self._alerts.rank
                and key not in self._alerted
            ):
                self._alerted.add(key)
                level = ("INFO", "WARN", "ERROR")[finding.severity.rank]
                title = f"PulseGrad: {finding.kind} in {run.name}"[:63]
                text = f"{brief(finding)}. {finding.message} Try: {finding.advice}"[:4000]
                self._target.alert(title=title, text=text, level=level)

    def report(self, page: Callable[[], str]) -> None:
        self._target.summary[f"{self._prefix}_report"] = self._wandb.Html(page(), inject=False)

    def close(self, run: Run) -> None:
        self._target.finish(exit_code=int(failed(run)))
        self.gone = True
        remember(
            run, "wandb", **recall(run, "wandb") | {"through": run.last_step, "status": run.status}
        )


class _Guest(_Run):
    """The user's run. Points go to a companion run instead, if there is one."""

    def __init__(self, *arguments: Any, closing: set[int], companion: _Run | None) -> None:
        super().__init__(*arguments)
        self._closing, self._companion = closing, companion
        self._waiting: dict[str, Row] = {}
        self._their_step: int | None = None
        self._our_step = 0
        self._told = False

    @property
    def gone(self) -> bool:  # type: ignore[override]
        return private.is_finished(self._target)

    @property
    def closing(self) -> bool:  # type: ignore[override]
        return id(self._target) in self._closing

    def points(self, run: Run, rows: list[Row], urgent: bool) -> int:
        if self._companion:
            return self._companion.points(run, rows, urgent)
        if self._wandb.patched["tensorboard"] and TensorBoardSink.writing:
            return len(rows)  # W&B takes them from our TensorBoard file.
        pulse = {
            f"{self._prefix}/{stat}"
            for stat in ("loss", "lr", "grad_norm", "step_time", "loss_scale", "clip_coef")
        }
        for (
            row
        ) in rows:  # Only the latest of each kind can go in one row, each kind with its own axis.
            sampled = row.histograms or any(
                not key.startswith(f"{self._prefix}/") for key in row.values
            )
            rest = {key: value for key, value in row.values.items() if key not in pulse}
            if len(rest) < len(row.values):
                self._waiting["step"] = Row(
                    row.step, None, {k: row.values[k] for k in row.values.keys() & pulse}
                )
            for key in () if sampled else rest:
                self._waiting[f"{key.rpartition('/')[2]}_step"] = Row(
                    row.step, None, {key: rest[key]}
                )
            if sampled:
                self._waiting["sample_step"] = Row(row.step, None, rest, row.histograms)
        # After the user's last row, one of ours would be left over as an extra step of theirs.
        late = self._their_step is not None and (self.closing or run.status != "running")
        if not late and (step := self._target.step) != self._their_step:
            content: dict[str, Any] = {}
            for axis, row in self._waiting.items():
                content |= self._content(run, row, f"{self._prefix}/{axis}")
            self._target.log(content, commit=False)
            self._their_step, self._our_step, self._waiting = step, run.last_step, {}
        elif run.last_step - self._our_step > _RARELY and not late and not self._told:
            self._told = True
            say("W&B charts get one point for each of your own log calls. For more, set "
                "sinks={'wandb': {'companion': True}}. Findings are not held up.")  # fmt: skip
        return len(rows)

    def report(self, page: Callable[[], str]) -> None:
        if "step" in self._waiting:
            self._target.summary.update(self._waiting["step"].values)
        super().report(page)

    def close(self, run: Run) -> None:
        if self._companion:
            self._companion.close(run)


class WandbSink(TrackerSink):
    """Joins ``wandb.run``, and never moves its step."""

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
        self._closing: set[int] = set()

    @classmethod
    def in_use(cls) -> bool:
        return getattr(sys.modules.get("wandb"), "run", None) is not None

    def identity(self, binding: Any) -> object:
        return binding.id, binding.start_time

    def pulsegrad_bind(self, run: Run, flush: Callable[[float], bool]) -> object:
        target = self._wandb.run
        if target is not None and self._hooked.get(run.id) is not target:
            self._hooked[run.id] = target

            def drain() -> None:
                self._closing.add(id(target))
                with suppress(Exception):  # It would abort the user's finish().
                    flush(_FINISH_SECONDS)

            self._closing.discard(id(target))
            if not private.before_finish(target, drain) and not target.disabled:
                say("this W&B client gives no word before finish(): call session.flush() first.")
        return target

    def _start(self, run: Run, run_id: str, **options: Any) -> Any:
        """A run that never prompts, and that ``wandb.run`` and ``wandb.init()`` know nothing of."""
        wandb, setup = self._wandb, self._wandb.setup()
        if setup.settings.mode == "online" and not _logged_in(setup.settings):
            options["mode"] = "offline"
        quiet = wandb.Settings(
            console="off", silent=True, x_disable_stats=True, x_disable_meta=True, disable_git=True
        )
        options = {"project": self._project, "name": run.name, "tags": list(run.tags)} | options
        with private.unlisted(setup, run_id):
            return wandb.init(id=run_id, reinit="create_new", settings=quiet, **options)

    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        sweep = "WANDB_SWEEP_ID" in os.environ
        if binding is None:
            if (
                sweep
                or self._wandb.run is not None
                or self._wandb.setup().settings.mode == "disabled"
            ):
                return None
            own = _Run(self._wandb, self._start(run, run_id := new_id()), prefix, self._alerts)
            remember(run, "wandb", id=run_id, where=own.where)
            say(f"no W&B run was live, so findings go to a new one: {own.where}")
            return own
        if binding.disabled or private.is_finished(binding):
            return None
        companion = None
        if self._companion and not (sweep or binding.sweep_id):
            beside = {
                "project": binding.project,
                "entity": binding.entity or None,
                "group": binding.group or None,
            }
            mode = {"mode": "offline"} if binding.offline else {}
            target = self._start(
                run,
                run_id := new_id(),
                name=f"{binding.name or binding.id}-pulsegrad",
                **beside,
                **mode,
            )
            companion = _Run(self._wandb, target, prefix, None)
            remember(run, "wandb", id=run_id, where=companion.where, project=binding.project)
        return _Guest(
            self._wandb, binding, prefix, self._alerts, closing=self._closing, companion=companion
        )

    def reopen(self, run: Run) -> tuple[Destination, str] | str:
        """A run of its own, since rows cannot be added to the past of the user's."""
        known = recall(run, "wandb")
        if (known.get("through"), known.get("status")) == (run.last_step, run.status):
            return f"{known['where']} (it was up to date)"
        run_id = known["id"] if "through" in known else f"pug-{run.id}"
        project = {"project": known["project"]} if "project" in known else {}
        own = _Run(
            self._wandb, self._start(run, run_id, resume="allow", **project), "pulsegrad", None
        )
        own.after = known.get("through", -1)
        remember(run, "wandb", **known | {"id": run_id, "where": own.where})
        return own, "pulsegrad"
