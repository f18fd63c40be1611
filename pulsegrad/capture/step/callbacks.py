"""What a recorder needs from its run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pulsegrad.config.settings import Settings
from pulsegrad.parts import Probe
from pulsegrad.records import Note


class RunCallbacks(Protocol):
    """The run that a recorder works for. It is called on the training thread."""

    settings: Settings
    binds: bool
    """Whether any sink follows a tracker's runs. If not, ``bind`` always gives the same."""

    @property
    def records(self) -> bool:
        """False on a rank that only contributes to another's run."""

    def probes(self) -> Sequence[Probe]:
        """New instances."""

    def bind(self, trainer: object | None) -> Any:
        """Which tracker runs are live."""

    def stepped(self, alarmed: bool) -> None:
        """A step has ended. This may raise ``TrainingStopped``."""

    def stepped_again(self, number: int) -> None:
        """The same but quicker, for a step of the fast path. No other run has stepped meanwhile."""

    def observed(self, settings: Mapping[str, object]) -> None:
        """Add to the run's config."""

    def before_damage(self, error: str | None) -> Exception | None:
        """A bad step's update is next. The answer is to be raised, if ``stop_on`` applies.

        ``error`` is a reason to stop in any case.
        """

    def note(self, note: Note) -> None:
        """Say what cannot be observed."""

    def fail(self, subject: str, error: BaseException) -> None:
        """Say that a part is switched off."""
