"""PulseGrad's exceptions. Only ``TrainingStopped`` is ever raised once training has begun."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pulsegrad.records import Finding


class SettingsError(ValueError):
    """A bad setting, an unknown name or a missing package. The message names the fix."""


class StoreError(LookupError):
    """A run that does not exist or cannot be read. The message says what to do."""


class TrainingStopped(RuntimeError):
    """Raised at a step boundary when a finding reaches the ``stop_on`` severity."""

    def __init__(self, message: str, finding: Finding | None = None) -> None:
        super().__init__(message)
        self.finding = finding
