"""How a run ends, given the exception that ends it."""

from __future__ import annotations

from pulsegrad._util.secrets import scrub
from pulsegrad._util.text import describe
from pulsegrad.records import Status

Ending = tuple[Status, str | None]


def ending_of(error: BaseException | None) -> Ending:
    """The status of a run that this exception ends."""
    if isinstance(error, SystemExit):
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into this.
            return Status.INTERRUPTED, "KeyboardInterrupt"
        if error.code in (0, None):
            return Status.COMPLETED, None
        code = (
            f"exit code {error.code}"
            if isinstance(error.code, int)
            else scrub(f"exit: {error.code}")
        )
        return (
            Status.CRASHED,
            f"{code} after {describe(error.__context__)}" if error.__context__ else code,
        )
    if isinstance(error, KeyboardInterrupt):
        return Status.INTERRUPTED, "KeyboardInterrupt"
    if any(cls.__name__ == "TrialPruned" for cls in type(error).__mro__):
        return Status.INTERRUPTED, "pruned by Optuna"
    return (Status.COMPLETED, None) if error is None else (Status.CRASHED, describe(error))
