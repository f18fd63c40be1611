"""Works out, from what is on disk, whether a run that says it is running still is."""

from __future__ import annotations

from pathlib import Path

from pulsegrad.records import Run


def settle(folder: Path, run: Run) -> Run:
    """The run with its true status, error and artifacts."""
    return run


def adopt_orphans(root: Path) -> None:
    """Make runs of the processes that died before their first step."""
