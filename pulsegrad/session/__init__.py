"""``init``, ``watch`` and ``log``: they wire capture, the pipeline and the crash guard together."""

from pulsegrad.session.api import Session, init, log, shutdown, watch

__all__ = ["Session", "init", "log", "shutdown", "watch"]
