"""The whole plugin contract. An implementation names only the arguments that it wants."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import click

    from pulsegrad.parts import Detector, Integration, Probe, Sink
    from pulsegrad.records import Change, Finding, Run
    from pulsegrad.window import Window

hookspec = pluggy.HookspecMarker("pulsegrad")
hookimpl = pluggy.HookimplMarker("pulsegrad")

# Offering things: functions of a plugin module.


@hookspec
def pulsegrad_detectors() -> Iterable[type[Detector] | Detector] | None:
    """Offer detectors. They are on unless the user switches them off.

    Runs: in ``init()`` and in the ``pug`` commands that need it; the caller's thread; every rank.
    """


@hookspec
def pulsegrad_probes() -> Iterable[type[Probe] | Probe] | None:
    """Offer probes. They are on unless the user switches them off.

    Runs: in ``init()`` and in ``pug plugins``; the caller's thread; every rank.
    """


@hookspec
def pulsegrad_sinks() -> Iterable[type[Sink]] | None:
    """Offer sinks. One is used only when ``sinks`` names it.

    Runs: in ``init()`` and in ``pug plugins``; the caller's thread; every rank.
    """


@hookspec
def pulsegrad_integrations() -> Iterable[type[Integration] | Integration] | None:
    """Offer integrations. They are asked before the built-in ones.

    Runs: in ``init()`` and in ``pug plugins``; the caller's thread; every rank.
    """


@hookspec
def pulsegrad_commands() -> Iterable[click.Command] | None:
    """Offer ``pug`` commands.

    Runs: when ``pug`` meets a command that is not built in; the main thread; outside training.
    """


# The fan-out: methods of a sink.


@hookspec
def pulsegrad_bind(run: Run, trainer: object | None, flush: Callable[[float], bool]) -> object:
    """Say which of the user's tracker runs is live. No I/O, and only microseconds.

    The answer comes back as ``binding``; steps with unequal answers never share a window.
    ``trainer`` is the Hugging Face or Lightning trainer, if any. ``flush(timeout)`` drains all
    that is under way, for use just before the tracker's run finishes.

    Runs: after every step; the training thread; ranks that record a run.
    """


@hookspec
def pulsegrad_run_started(run: Run, binding: object) -> None:
    """A run has begun.

    Runs: at its first step, or a failure before that; the sink's thread; ranks that record a run.
    """


@hookspec
def pulsegrad_stats(run: Run, window: Window, binding: object) -> None:
    """Take the next steps. A sink that falls far behind misses some, which the store still has.

    Runs: about once a second; the sink's thread; ranks that record a run.
    """


@hookspec
def pulsegrad_finding(run: Run, finding: Finding, change: Change, binding: object) -> None:
    """A finding has opened, changed or resolved. Its latest state always arrives.

    Runs: after the window that showed it; the sink's thread; ranks that record a run.
    """


@hookspec
def pulsegrad_flush(run: Run, binding: object, urgent: bool) -> str | bool | None:
    """Write out what is buffered. ``urgent`` means that someone waits, and nothing may be put off.

    A sink that cannot deliver for now returns a sentence on why, which ``pug summary`` shows. One
    that has sent only part of a backlog returns True, and is called again while someone waits.

    Runs: after each burst of calls, about once a second when idle, and for ``Session.flush()``;
    the sink's thread; ranks that record a run.
    """


@hookspec
def pulsegrad_run_finished(run: Run, binding: object) -> str | None:
    """A run has ended, with ``run.status``. This is the last call for it.

    Like ``pulsegrad_flush``, it may return a sentence on what could not be delivered.

    Runs: on ``close()`` or at exit, within a deadline; the sink's thread; ranks that record a run.
    """
