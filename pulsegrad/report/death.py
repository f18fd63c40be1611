"""How a run died, in plain text, for the summary, the report and the trackers."""

from __future__ import annotations

from dataclasses import dataclass

from pulsegrad.records import Run, Status


@dataclass(frozen=True)
class Death:
    """Each field is plain text, and empty when there is no evidence for it."""

    how: str

    def lines(self) -> list[str]:
        """What is known, most important first."""
        return [self.how]


def describe(run: Run) -> Death | None:
    """The account of a run that ended badly or is stalled; None for any other."""
    if run.status in (Status.RUNNING, Status.COMPLETED):
        return None
    return Death(f"{run.status}: {run.error}")
