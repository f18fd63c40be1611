"""A sink that keeps everything."""

from __future__ import annotations

from pulsegrad.parts import Sink
from pulsegrad.records import Change, Finding, Run
from pulsegrad.window import Window


class MemorySink(Sink):
    """Pass it to ``init(sinks=[...])``, and read it after ``flush()`` or ``close()``."""

    name = "memory"

    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        """The latest state of each run, by id, in the order in which they began."""
        self.windows: dict[str, list[Window]] = {}
        self.changes: list[tuple[Run, Finding, Change]] = []

    @property
    def findings(self) -> list[Finding]:
        """The latest state of every finding of every run."""
        return list({(run.id, finding.id): finding for run, finding, _ in self.changes}.values())

    def window(self, run_id: str | None = None) -> Window:
        """All of one run's statistics; by default the first run's."""
        return Window.join(self.windows[run_id or next(iter(self.runs))])

    def pulsegrad_run_started(self, run: Run) -> None:
        self.runs[run.id], self.windows[run.id] = run, []

    def pulsegrad_stats(self, run: Run, window: Window) -> None:
        self.runs[run.id] = run
        self.windows[run.id].append(window)

    def pulsegrad_finding(self, run: Run, finding: Finding, change: Change) -> None:
        self.changes.append((run, finding, change))

    def pulsegrad_run_finished(self, run: Run) -> None:
        self.runs[run.id] = run
