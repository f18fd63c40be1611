"""Checks that a plugin or part fits the hooks, and adapts a sink's methods to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from pulsegrad import hookspecs
from pulsegrad._util.text import hint
from pulsegrad.parts import PROBE_MOMENTS, Detector, Probe, Sink
from pulsegrad.records import Kind

HOOKS = {
    name: tuple(inspect.signature(spec).parameters)
    for name, spec in vars(hookspecs).items()
    if name.startswith("pulsegrad_")
}
FAN_OUT = tuple(name for name, arguments in HOOKS.items() if arguments)


def check_hooks(holder: object) -> None:
    """Raise TypeError for a hook that does not exist, or an argument that it does not give."""
    for name in dir(holder):
        if not name.startswith("pulsegrad_") or not inspect.isroutine(getattr(holder, name)):
            continue
        if name not in HOOKS:
            raise TypeError(f"there is no hook {name}. {hint(name, HOOKS)}")
        if inspect.iscoroutinefunction(getattr(holder, name)):
            raise TypeError(f"{name} must not be async: nothing would await it")
        parameters = [*inspect.signature(getattr(holder, name)).parameters.values()]
        unbound = isinstance(holder, type) and inspect.isfunction(
            inspect.getattr_static(holder, name)
        )
        for parameter in parameters[unbound:]:
            if parameter.name not in HOOKS[name] and parameter.kind is not parameter.VAR_KEYWORD:
                known = HOOKS[name]
                raise TypeError(
                    f"{name} gives no {parameter.name!r}. {hint(parameter.name, known)}"
                )


def check_part(item: Any) -> None:
    """Raise TypeError for a detector, probe or sink that is put together wrongly."""
    cls = item if isinstance(item, type) else type(item)
    if issubclass(cls, Detector):
        for key, kind in (("kinds", Kind), ("needs", str)):
            value = getattr(item, key)
            if not isinstance(value, tuple | list) or not all(isinstance(x, kind) for x in value):
                raise TypeError(
                    f"{cls.__name__}.{key} must be a tuple of {kind.__name__}, not {value!r:.60}"
                )
    elif issubclass(cls, Probe):
        if all(getattr(cls, moment) is getattr(Probe, moment) for moment in PROBE_MOMENTS):
            raise TypeError(f"{cls.__name__} defines none of {', '.join(PROBE_MOMENTS)}")
    elif issubclass(cls, Sink):
        check_hooks(item)


def bound_hooks(sink: object) -> dict[str, Callable[..., Any]]:
    """A sink's fan-out hooks, as functions that take all of a hook's arguments by position."""

    def adapt(method: Callable[..., Any], offered: tuple[str, ...]) -> Callable[..., Any]:
        wanted = inspect.signature(method).parameters
        if tuple(wanted) == offered and all(p.kind != p.KEYWORD_ONLY for p in wanted.values()):
            return method
        takes_all = any(p.kind is p.VAR_KEYWORD for p in wanted.values())
        places = [(name, i) for i, name in enumerate(offered) if takes_all or name in wanted]
        return lambda *values: method(**{name: values[i] for name, i in places})

    return {
        name: adapt(getattr(sink, name), HOOKS[name]) for name in FAN_OUT if hasattr(sink, name)
    }
