"""How a run ends, given the exception that ends it."""

from __future__ import annotations

from pulsegrad._util.secrets import scrub
from pulsegrad._util.text import describe
from pulsegrad.records import Status

Ending = tuple[Status, str | None]


def _is_a(name: str, error: BaseException | None) -> bool:
    """By the name of its class, whose package need not be installed."""
    return any(cls.__name__ == name for cls in type(error).__mro__)


def ending_of(error: BaseException | None) -> Ending:
    """The status of a run that this exception ends."""
    if _is_a("Exit", error) and isinstance(code := getattr(error, "exit_code", None), int):
        return ending_of(SystemExit(code))  # Click's and Typer's.
    if isinstance(error, SystemExit):
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns Ctrl-C into this.
            return Status.INTERRUPTED, "KeyboardInterrupt"
        if error.code in (0, None):
            return Status.COMPLETED, None
        said = (
            f"exit code {error.code}"
            if isinstance(error.code, int)
            else scrub(f"exit: {error.code}")
        )
        return (
            Status.CRASHED,
            f"{said} after {describe(error.__context__)}" if error.__context__ else said,
        )
    if isinstance(error, KeyboardInterrupt):
        return Status.INTERRUPTED, "KeyboardInterrupt"
    if _is_a("TrialPruned", error):
        return Status.INTERRUPTED, "pruned by Optuna"
    if error is None or isinstance(error, GeneratorExit):
        return Status.COMPLETED, None
    return Status.CRASHED, describe(error)
