"""A stored run, read back."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from pulsegrad._util.codec import jsonable
from pulsegrad.records import Check, Finding, Run, checklist
from pulsegrad.store import incidents, liveness
from pulsegrad.store.database import last_step_time, read_findings, read_run, reading
from pulsegrad.store.incidents import Incident
from pulsegrad.window import Event, Histogram, Series, Table, Window

_ALL = (-(2**62), 2**62)


def _names(db: sqlite3.Connection) -> list[str]:
    """Hop from one statistic to the next along the index, instead of scanning every row."""
    names: list[str] = []
    query = "SELECT min(stat) FROM run_stats WHERE stat > ?"
    while (name := db.execute(query, names[-1:] or [""]).fetchone()[0]) is not None:
        names.append(name)
    return names


def _series(db: sqlite3.Connection, stat: str, span: tuple[int, int]) -> Series:
    query = "SELECT step, value FROM run_stats WHERE stat = ? AND step BETWEEN ? AND ? ORDER BY 1"
    # A list of rows would keep the garbage collector busy.
    cells = list(chain.from_iterable(db.execute(query, (stat, *span))))
    return Series(cells[::2], list(map(float, cells[1::2])))


def _table(db: sqlite3.Connection, stat: str, condition: str, values: list[Any]) -> Table:
    rows = db.execute(
        "SELECT step, module, value FROM module_values WHERE stat = (SELECT id FROM stats WHERE "
        f"name = ?) AND {condition}",
        (stat, *values),
    ).fetchall()
    if not rows:
        return Table()
    steps, row_of = np.unique([row[0] for row in rows], return_inverse=True)
    present = {row[1] for row in rows}
    ordered = db.execute("SELECT id, name FROM modules ORDER BY position IS NULL, position, id")
    names = {key: name for key, name in ordered if key in present}
    place = {key: index for index, key in enumerate(names)}
    cells = row_of, [place[row[1]] for row in rows]
    grid = np.zeros((len(steps), len(names)))
    observed = np.zeros(grid.shape, dtype=np.bool_)
    grid[cells], observed[cells] = [float(row[2]) for row in rows], True
    return Table(steps, tuple(names.values()), grid, observed)


def _event(row: Sequence[Any]) -> Event:
    return Event(row[0], row[1], *map(json.loads, row[2:]))


class StoredRun:
    """Reads one stored run: its description, its findings, and its statistics as arrays or rows.

    The run may still be training, so each method reads what is there now.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = Path(folder)
        with reading(self._folder) as db:
            run, findings = read_run(db, self._folder), read_findings(db)
            last_step = last_step_time(db, run)
        self.run: Run = liveness.settle(run, last_step)
        """Its description, when it was loaded."""
        self.findings: list[Finding] = findings
        """All of them, resolved and folded ones included, when it was loaded."""

    def __repr__(self) -> str:
        run = self.run
        return f"<StoredRun {run.name!r} {run.id}: {run.status}, {run.steps} steps>"

    @property
    def checks(self) -> list[Check]:
        """What was looked for and what came of it, one for each kind of finding."""
        return checklist(self.run, self.findings)

    @property
    def incidents(self) -> list[Incident]:
        """What is known of each bad step, with its saved batch, in order."""
        return incidents.read(self._folder)

    def run_stats(self) -> list[str]:
        """The names of the run-level statistics."""
        with reading(self._folder) as db:
            return _names(db)

    def module_stats(self) -> list[str]:
        """The names of the per-module statistics."""
        with reading(self._folder) as db:
            return [row[0] for row in db.execute("SELECT name FROM stats ORDER BY name")]

    def series(self, stat: str, module: str | None = None) -> Series:
        """One statistic of the run, or of one module."""
        if module is not None:
            return self.table(stat, module=module).column(module)
        with reading(self._folder) as db:
            return _series(db, stat, _ALL)

    def module_steps(self, stat: str, most: int | None = None) -> list[int]:
        """The steps at which any module has this statistic, or the ``most`` latest of them."""
        query = (
            "SELECT max(step) FROM module_values WHERE stat = (SELECT id FROM stats WHERE name "
            "= ?) AND step < ?"
        )
        steps: list[int] = []
        with reading(self._folder) as db:
            while len(steps) != most:
                step = db.execute(query, (stat, steps[-1] if steps else _ALL[1])).fetchone()[0]
                if step is None:
                    break
                steps.append(step)
        return steps[::-1]

    def table(
        self,
        stat: str,
        *,
        rows: int | None = None,
        module: str | None = None,
        modules: Sequence[str] | None = None,
        steps: Sequence[int] | None = None,
    ) -> Table:
        """A per-module statistic, of all modules and steps unless some are named.

        ``rows`` thins it to that many steps, ending with the last.
        """
        steps = self.module_steps(stat, 1 if rows == 1 else None) if steps is None else steps
        if rows is not None and len(steps) > rows:
            steps = [steps[-1 - i] for i in np.linspace(0, len(steps) - 1, rows).astype(int)]
        return self._table_at(stat, steps, modules if module is None else [module])

    def _table_at(self, stat: str, steps: Sequence[int], names: Sequence[str] | None) -> Table:
        condition = "step IN (SELECT value FROM json_each(?))"
        values = [json.dumps(list(map(int, steps)))]
        if names:
            condition += (
                " AND module IN (SELECT id FROM modules WHERE name IN"
                " (SELECT value FROM json_each(?)))"
            )
            values.append(json.dumps(list(names)))
        with reading(self._folder) as db:
            return _table(db, stat, condition, values)

    def events(self, name: str) -> list[Event]:
        """This run's own events of one name, in order."""
        with reading(self._folder) as db:
            rows = db.execute("SELECT * FROM events WHERE name = ? ORDER BY step, rowid", (name,))
            return list(map(_event, rows))

    def window(self, first: int = _ALL[0], last: int = _ALL[1], *, tables: bool = True) -> Window:
        """All that is stored from step ``first`` to step ``last``; per module only with ``tables``."""
        span, within = (first, last), "WHERE step BETWEEN ? AND ? ORDER BY step"
        with reading(self._folder) as db:
            steps = db.execute(f"SELECT step, time, sampled FROM steps {within}", span).fetchall()
            events = db.execute(f"SELECT * FROM events {within}, rowid", span).fetchall()
            histograms = db.execute(f"SELECT * FROM histograms {within}", span).fetchall()
            return Window(
                [row[0] for row in steps],
                times=[row[1] for row in steps],
                sampled=[row[2] for row in steps],
                run_stats={stat: _series(db, stat, span) for stat in _names(db)},
                module_stats={
                    stat: _table(db, stat, "step BETWEEN ? AND ?", list(span))
                    for (stat,) in db.execute("SELECT name FROM stats").fetchall()
                    if tables
                },
                events=list(map(_event, events)),
                histograms=[
                    Histogram(row[0], row[1], row[2], *(tuple(json.loads(x)) for x in row[3:]))
                    for row in histograms
                ],
                model=self.run.model,
            )

    def windows(self, size: int = 1000, after: int | None = None) -> Iterator[Window]:
        """The run in windows of ``size`` steps, from its start or from just ``after`` a step."""
        first = _ALL[0] if after is None else after + 1
        while True:
            with reading(self._folder) as db:
                query = "SELECT step FROM steps WHERE step >= ? ORDER BY step LIMIT 1 OFFSET ?"
                following = db.execute(query, (first, size)).fetchone()
            window = self.window(first, following[0] - 1 if following else _ALL[1])
            if len(window) or window.run_stats:
                yield window
            if not following:
                return
            first = following[0]

    def rows(self) -> Iterator[dict[str, Any]]:
        """Every value as step, module, stat and value, in step order. ``module`` is "" for the run.

        ``pandas.DataFrame(run.rows())`` takes this directly.
        """
        for window in self.windows(200):
            rows = [
                (step, "", stat, value)
                for stat, series in window.run_stats.items()
                for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True)
            ]
            for stat, table in window.module_stats.items():
                where = np.nonzero(table.observed)
                cells = table.steps[where[0]].tolist(), where[1], table.values[where].tolist()
                rows += [(s, table.modules[m], stat, v) for s, m, v in zip(*cells, strict=True)]
            for step, module, stat, value in sorted(rows, key=lambda row: row[0]):
                yield {"step": step, "module": module, "stat": stat, "value": value}

    def history(self) -> dict[str, list[float]]:
        """Run-level statistics as equally long columns, for ``pandas.DataFrame``; NaN in gaps."""
        found = {stat: self.series(stat) for stat in self.run_stats()}
        steps = np.unique(np.concatenate([Series().steps, *(s.steps for s in found.values())]))
        columns = {"step": steps.tolist()}
        for stat, series in found.items():
            values = np.full(len(steps), np.nan)
            values[np.searchsorted(steps, series.steps)] = series.values
            columns.setdefault(stat, values.tolist())
        return columns

    def finding_rows(self) -> list[dict[str, Any]]:
        """The findings as dictionaries, for ``pandas.DataFrame``."""
        return [jsonable(finding) for finding in self.findings]


def has_event(folder: Path, name: str) -> bool:
    """Whether the run in this folder has recorded an event of this name, at any step."""
    with reading(folder) as db:
        return bool(db.execute("SELECT 1 FROM events WHERE name = ?", (name,)).fetchone())
