"""Writes one run's database. Each call to ``write`` is one transaction."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from pathlib import Path
from typing import Any

from pulsegrad._util.codec import dumps
from pulsegrad._util.text import encodable
from pulsegrad.records import Finding, ModelInfo, Run
from pulsegrad.store import paths, schema
from pulsegrad.window import Floats, Series, Table, Window

_RUN_KEYS = [item.name for item in fields(Run) if item.name not in ("dir", "model", "artifacts")]


def _cells(values: Floats) -> list[Any]:
    cells: list[Any] = values.tolist()
    if (total := sum(cells)) == total:
        return cells
    return [cell if cell == cell else schema.NAN for cell in cells]


def _numbers(values: Sequence[float]) -> str:
    """As ``dumps`` gives them, with no look at each one where that can be spared."""
    try:
        return json.dumps(values, allow_nan=False)
    except (TypeError, ValueError):
        return dumps(values)


@cache
def _statement(table: str, columns: int, rows: int) -> str:
    marks = ",".join([f"({','.join('?' * columns)})"] * rows)
    return f"INSERT OR REPLACE INTO {table} VALUES {marks}"


class RunWriter:
    """Creates or migrates a run's database, and adds windows and findings to it.

    A run has one writer at a time. A failed ``write`` leaves nothing behind, and may be repeated.
    """

    def __init__(self, folder: Path, timeout: float = 1.0) -> None:
        self._folder = folder
        path = folder / schema.FILE
        if not path.exists():
            paths.make_folder(folder)
            # SQLite gives its journals the permissions of this file.
            os.close(paths.open_in_store(path, os.O_WRONLY | os.O_CREAT))
        self._db = sqlite3.connect(
            path, timeout=timeout, isolation_level=None, check_same_thread=False
        )
        try:
            # A write-ahead log needs shared memory, which network file systems do not keep.
            mode = "WAL" if paths.on_local_disk(folder) else "TRUNCATE"
            self._db.execute(f"PRAGMA journal_mode = {mode}")
            self._db.execute("PRAGMA synchronous = NORMAL")
            self._db.execute("PRAGMA mmap_size = 0")
            schema.migrate(self._db)
        except BaseException:
            self._db.close()
            raise
        self._forget()

    def _forget(self) -> None:
        self._artifacts: object = None
        self._written: dict[str, object] = {}
        self._model: ModelInfo | None = None
        self._ids: dict[str, dict[str, int]] = {"modules": {}, "stats": {}}

    def write(
        self,
        run: Run | None = None,
        windows: Sequence[Window] = (),
        findings: Iterable[Finding] = (),
        replace_findings: bool = False,
    ) -> None:
        """Store all of this, or raise ``sqlite3.Error`` and store none."""
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                if run is not None:
                    self._write_run(run)
                for window in windows:
                    self._write_window(window)
                if replace_findings:
                    self._db.execute("DELETE FROM findings")
                for finding in findings:
                    self._write_finding(finding)
        except BaseException:
            self._forget()
            raise

    def _write_run(self, run: Run) -> None:
        values = {key: getattr(run, key) for key in _RUN_KEYS}
        values["model"] = {"type": run.model.type, "optimizers": run.model.optimizers}
        if run.artifacts is self._artifacts and self._written:
            values["artifacts"] = self._written["artifacts"]
        else:  # Relative to the run, so that a store can be moved or mounted elsewhere.
            relative = partial(os.path.relpath, start=self._folder)
            values["artifacts"] = {key: relative(path) for key, path in run.artifacts.items()}
        self._artifacts = run.artifacts
        changed = [
            (key, dumps(value))
            for key, value in values.items()
            if key not in self._written or self._written[key] != value
        ]
        self._db.executemany("INSERT OR REPLACE INTO run VALUES (?, ?)", changed)
        self._written = values
        if run.model is not self._model:
            self._model = run.model
            self._db.execute("UPDATE modules SET position = NULL")
            self._db.executemany(
                "UPDATE modules SET position=?, type=?, parameters=?, trainable=?, dtype=?, "
                "role=?, adapter=? WHERE id=?",
                [
                    (
                        *(place, info.type, info.parameters, info.trainable, info.dtype),
                        *(info.role, info.adapter, self._id("modules", info.name)),
                    )
                    for place, info in enumerate(run.model.modules)
                ],
            )

    def _id(self, table: str, name: str) -> int:
        known = self._ids[table]
        if name not in known:
            row = (encodable(name),)
            self._db.execute(f"INSERT OR IGNORE INTO {table} (name) VALUES (?)", row)
            query = f"SELECT id FROM {table} WHERE name = ?"
            known[name] = self._db.execute(query, row).fetchone()[0]
        return known[name]

    def _insert(self, table: str, *columns: list[Any]) -> None:
        """Many rows to a statement: each statement trades the GIL with the training thread."""
        width, done = len(columns), 0
        values: list[Any] = [None] * (width * len(columns[0]))
        for place, column in enumerate(columns):
            values[place::width] = column
        for size in (192, 48, 16, 8, 4, 2, 1):  # Few sizes, so that the statements stay prepared.
            while len(values) - done >= size * width:
                some = values[done : (done := done + size * width)]
                self._db.execute(_statement(table, width, size), some)

    def _write_window(self, window: Window) -> None:
        many = self._db.executemany
        self._insert("steps", window.steps.tolist(), window.times.tolist(), window.sampled.tolist())
        self._write_series(window.run_stats)
        self._write_tables(window.module_stats)
        if window.events:
            many(
                "INSERT INTO events VALUES (?, ?, ?, ?)",
                [(e.step, e.name, dumps(e.modules), dumps(e.data)) for e in window.events],
            )
        if window.histograms:
            many(
                "INSERT INTO histograms VALUES (?, ?, ?, ?, ?)",
                [
                    (h.step, h.stat, h.module, _numbers(h.edges), _numbers(h.counts))
                    for h in window.histograms
                ],
            )

    def _write_series(self, stats: Mapping[str, Series]) -> None:
        names: list[str] = []
        steps: list[int] = []
        cells: list[Any] = []
        for stat, series in stats.items():
            names += [encodable(stat)] * len(series)
            steps += series.steps.tolist()
            cells += _cells(series.values)
        self._insert("run_stats", names, steps, cells)

    def _write_tables(self, stats: Mapping[str, Table]) -> None:
        names: list[int] = []
        steps: list[int] = []
        modules: list[int] = []
        cells: list[Any] = []
        for stat, table in stats.items():
            ids = [self._id("modules", name) for name in table.modules]
            rows, columns = table.observed.nonzero()
            names += [self._id("stats", stat)] * len(rows)
            steps += table.steps[rows].tolist()
            modules += map(ids.__getitem__, columns.tolist())
            cells += _cells(table.values[rows, columns])
        self._insert("module_values", names, steps, modules, cells)

    def _write_finding(self, finding: Finding) -> None:
        row = {key: getattr(finding, key) for key in schema.FINDING_COLUMNS}
        row.update({key: dumps(row[key]) for key in schema.JSON_COLUMNS})
        self._db.execute(
            f"INSERT OR REPLACE INTO findings VALUES ({', '.join('?' * len(row))})",
            [encodable(value) if isinstance(value, str) else value for value in row.values()],
        )

    def close(self) -> None:
        """Leave one plain file, which opens on a read-only disk too."""
        with suppress(sqlite3.Error):
            self._db.execute("PRAGMA busy_timeout = 100")
            self._db.execute("PRAGMA journal_mode = DELETE")
        self._db.close()
