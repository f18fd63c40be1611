"""MLflow, through a client of our own. The fluent API is only read, never called to log."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from pulsegrad._private import mlflow as private
from pulsegrad._private.trainers import lightning_mlflow_run
from pulsegrad.records import Run
from pulsegrad.report import markdown
from pulsegrad.report.verdict import Verdict
from pulsegrad.say import say
from pulsegrad.sinks.charts import Row
from pulsegrad.sinks.tracker import Destination, TrackerSink, failed, recall, remember, require
from pulsegrad.text import encodable

_BATCH = 250
"""Larger requests would hold a SQLite backend's lock for long enough to slow the user's calls."""
_PERIOD = 5.0
_DESCRIPTION, _TABLES = "mlflow.note.content", "mlflow.loggedArtifacts"
_LONGEST_TAG = 5000


def _check_server(uri: str) -> None:
    """The client would retry for minutes, drawing on Python's global random numbers as it does."""
    if uri.startswith(("http://", "https://")):
        import requests  # type: ignore[import-untyped,unused-ignore]

        try:
            answer = requests.get(f"{uri.rstrip('/')}/health", timeout=(3, 20))
        except requests.exceptions.SSLError:
            return  # The client has its own certificate settings.
        except requests.RequestException as error:
            raise ConnectionError(
                f"the MLflow server does not answer ({type(error).__name__})"
            ) from None
        if answer.status_code in (502, 503, 504):
            raise ConnectionError(f"the MLflow server answers {answer.status_code}")


class _Run(Destination):
    def __init__(self, client: Any, uri: str, run_id: str, prefix: str, own: bool) -> None:
        from mlflow import entities

        self._entities = entities
        self._client, self._uri, self._id, self._prefix, self._own = (
            client,
            uri,
            run_id,
            prefix,
            own,
        )
        self._due = 0.0
        self._document: str | None = None
        self.known: dict[str, set[int]] | None = None
        """When syncing, the steps that each metric has already."""
        self.where = f"run {run_id} at {re.sub(r'//[^/]*@', '//', uri)}"

    def _is_new(self, key: str, step: int) -> bool:
        if self.known is None:
            return True
        if key not in self.known:
            self.known[key] = {
                point.step for point in self._client.get_metric_history(self._id, key)
            }
        return step not in self.known[key]

    def points(self, run: Run, rows: list[Row], urgent: bool) -> int:
        if not urgent and time.monotonic() < self._due:
            return 0
        _check_server(self._uri)
        metrics = [
            self._entities.Metric(key, value, int(1000 * (row.time or run.started)), step)
            for row in rows
            for key, value in row.values.items()
            if self._is_new(key, step := max(0, row.step + run.chart_offset))
        ]
        for start in range(0, len(metrics), _BATCH):  # A point that is sent twice is kept once.
            self._client.log_batch(self._id, metrics[start : start + _BATCH], synchronous=True)
        self._due = time.monotonic() + _PERIOD
        return len(rows)

    def status(self, run: Run, verdict: Verdict, overall: str) -> None:
        _check_server(self._uri)
        client, prefix = self._client, self._prefix
        document = encodable(markdown.document(run, verdict.ordered))
        table = f"{prefix}/findings.json"
        if document != self._document:
            client.log_text(self._id, document, f"{prefix}/findings.md")
            content = {"columns": markdown.COLUMNS, "data": markdown.rows(verdict)}
            client.log_text(self._id, json.dumps(content), table)
            self._document = document
        tags = {
            f"{prefix}.health": verdict.health,
            "pulsegrad.health": overall,
            f"{prefix}.verdict": verdict.line[:500],
            f"{prefix}.run_id": run.id,
        }
        present = client.get_run(
            self._id
        ).data.tags  # As late as can be, since the user edits these too.
        listed = json.loads(present.get(_TABLES, "[]"))
        if (entry := {"path": table, "type": "table"}) not in listed:
            tags[_TABLES] = json.dumps([*listed, entry])
        text = with_block(present.get(_DESCRIPTION, ""), prefix, markdown.headline(run, verdict))
        if len(text) <= _LONGEST_TAG:
            tags[_DESCRIPTION] = text
        changed = [
            self._entities.RunTag(k, encodable(v)) for k, v in tags.items() if present.get(k) != v
        ]
        count = self._entities.Metric(
            f"{prefix}/findings",
            len(verdict.headlines),
            int(1000 * run.started),
            max(0, run.last_step + run.chart_offset),
        )
        metrics = [count] if self._is_new(count.key, count.step) else []
        client.log_batch(self._id, metrics, tags=changed, synchronous=True)

    def report(self, page: Callable[[], str]) -> None:
        self._client.log_text(self._id, page(), f"{self._prefix}/report.html")

    def close(self, run: Run) -> None:
        if self._own:
            self._client.set_terminated(self._id, "FAILED" if failed(run) else "FINISHED")


def with_block(description: str, prefix: str, text: str) -> str:
    """The description with our block replaced, or added after the user's own text."""
    opening, closing = f"<!-- {prefix}:begin -->", f"<!-- {prefix}:end -->"
    block = f"{opening}\n\n{text}\n\n{closing}"
    before, found, rest = description.rpartition(opening)
    if found and closing in rest:
        return before + block + rest.partition(closing)[2]
    return f"{description}\n\n{block}" if description else block


class MlflowSink(TrackerSink):
    """Joins the active run, or that of Lightning's logger."""

    name = "mlflow"

    def __init__(
        self,
        modules: Sequence[str] = (),
        every: int | None = None,
        own_run: bool = True,
        tracking_uri: str | None = None,
        experiment: str | None = None,
    ) -> None:
        super().__init__(modules, every, own_run)
        self._mlflow = require("mlflow", "mlflow")
        self._uri, self._experiment = tracking_uri, experiment
        self._bound: tuple[str, str] | None = None

    @classmethod
    def in_use(cls) -> bool:
        return hasattr(sys.modules.get("mlflow"), "active_run")

    def pulsegrad_bind(self, trainer: object | None) -> object:
        if trainer is not None and (logger := lightning_mlflow_run(trainer)):
            run_id, uri = logger
        elif active := self._mlflow.active_run() or private.run_of_any_thread():
            run_id, uri = active.info.run_id, None
        else:
            return None
        if self._bound is None or self._bound[0] != run_id:
            self._bound = run_id, str(uri or self._mlflow.get_tracking_uri())
        return self._bound

    def _connect(
        self, run: Run, run_id: str | None, uri: str | None, prefix: str, own: bool
    ) -> _Run:
        _check_server(uri := uri or self._uri or str(self._mlflow.get_tracking_uri()))
        client = self._mlflow.MlflowClient(uri)
        if run_id is None:
            tags = {"pulsegrad.tags": ", ".join(run.tags)} if run.tags else {}
            started = int(1000 * run.started)
            run_id = client.create_run(
                self._experiment_id(client, uri), started, tags, encodable(run.name)
            ).info.run_id
        # An address with a password in it is not written down.
        remember(
            run, "mlflow", run_id=run_id, uri=None if "@" in uri else uri, prefix=prefix, own=own
        )
        return _Run(client, uri, run_id, prefix, own)

    def _experiment_id(self, client: Any, uri: str) -> str:
        if self._experiment:
            found = client.get_experiment_by_name(self._experiment)
            return str(found.experiment_id if found else client.create_experiment(self._experiment))
        return (private.experiment_id() if uri == self._mlflow.get_tracking_uri() else None) or "0"

    def open(self, run: Run, binding: Any, prefix: str) -> Destination | None:
        run_id, uri = binding or (os.environ.get("MLFLOW_RUN_ID"), None)
        destination = self._connect(run, run_id, uri, prefix, own=run_id is None)
        if run_id is None:
            say(f"no MLflow run was active, so findings go to a new one: {destination.where}")
        return destination

    def reopen(self, run: Run) -> tuple[Destination, str]:
        """The tracker run that it was sent to before, unless another server is named now."""
        known = recall(run, "mlflow")
        named = self._uri or os.environ.get("MLFLOW_TRACKING_URI")
        if named and known.get("uri") not in (None, named):
            known = {}
        prefix = known.get("prefix", "pulsegrad")
        destination = self._connect(
            run, known.get("run_id"), named or known.get("uri"), prefix, known.get("own", True)
        )
        destination.known = {}
        return destination, prefix
