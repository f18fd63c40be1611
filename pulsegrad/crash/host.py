"""What the guard needs from the session that drives it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from pulsegrad.records import Finding, Note, Status


class Host(Protocol):
    """Every method may be called from any thread."""

    @property
    def last_step(self) -> int:
        """The number of the latest step; 0 before the first."""

    def report(self, finding: Finding) -> None:
        """Hand a finding to all open runs."""

    def note(self, note: Note) -> None:
        """Add a note to all open runs, and to later ones."""

    def add_artifacts(self, artifacts: Mapping[str, str]) -> None:
        """Add paths of evidence to all open runs, and to later ones."""

    def ensure_run(self) -> None:
        """Open a run with no steps, if this process should record one and has none."""

    def flush(self, timeout: float) -> bool:
        """Wait until the sinks have all that is known."""

    def finish(self, status: Status, error: str | None, timeout: float) -> None:
        """End all runs and drain the sinks."""

    def fail(self, subject: str, error: BaseException) -> None:
        """Record that a part of the guard failed and was switched off."""
