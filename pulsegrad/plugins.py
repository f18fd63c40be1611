"""Finds plugins, each under its own guard, and builds the parts that settings ask for."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module, metadata
from typing import Any

import pluggy

from pulsegrad import __version__, hookspecs
from pulsegrad.coerce import arguments_for, coerce
from pulsegrad.errors import SettingsError
from pulsegrad.parts import Detector, Probe, Sink
from pulsegrad.records import Kind
from pulsegrad.settings import Choice, Settings, environment_options
from pulsegrad.text import describe, hint

_BUILT_IN = {
    "builtin-detectors": "pulsegrad.detectors",
    "builtin-sinks": "pulsegrad.sinks",
}
_BASES = {"detectors": Detector, "probes": Probe, "sinks": Sink}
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
        for parameter in inspect.signature(getattr(holder, name)).parameters.values():
            if parameter.name not in HOOKS[name] and parameter.kind is not parameter.VAR_KEYWORD:
                known = HOOKS[name]
                raise TypeError(
                    f"{name} gives no {parameter.name!r}. {hint(parameter.name, known)}"
                )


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


@dataclass
class Plugin:
    """One entry point, and what became of it."""

    name: str
    package: str
    version: str
    status: str = "loaded"
    """loaded, blocked or failed."""
    error: str | None = None
    offers: dict[str, list[Any]] = field(default_factory=dict)
    """By "detectors", "probes", "sinks" and "commands"."""
    listener: object | None = None
    """The plugin itself, if it implements fan-out hooks: it then hears of every run."""

    def load(self, find: Callable[[], object], commands: bool) -> None:
        """Import it and collect its offers. Whatever goes wrong fails this plugin alone."""
        try:
            holder = find()
            check_hooks(holder)
            manager = pluggy.PluginManager("pulsegrad")
            manager.add_hookspecs(hookspecs)
            manager.register(holder, self.name)
            manager.check_pending()
            for name in HOOKS:
                if hasattr(holder, name) and not getattr(manager.hook, name).get_hookimpls():
                    raise TypeError(f"{name} lacks the @pulsegrad.hookimpl decorator")
            for group in (*_BASES, *(["commands"] if commands else [])):
                answers = getattr(manager.hook, f"pulsegrad_{group}")()
                self.offers[group] = [item for answer in answers for item in _listed(group, answer)]
            self.listener = holder if bound_hooks(holder) else None
        except (Exception, SystemExit) as error:
            self.status, self.error, self.offers = "failed", describe(error), {}


def _listed(group: str, answer: object) -> list[Any]:
    if isinstance(answer, str | type) or not isinstance(answer, Iterable):
        raise TypeError(f"pulsegrad_{group} must return a list, not {answer!r}")
    items = list(answer)
    base = _BASES.get(group) or import_module("click").Command
    for item in items:
        if not issubclass(item if isinstance(item, type) else type(item), base):
            raise TypeError(f"pulsegrad_{group} returned {item!r}, which is no {base.__name__}")
    return items


@dataclass(frozen=True)
class Recipe:
    """How to make one detector, probe or sink."""

    name: str
    make: Callable[[], Any]
    mute: tuple[str, ...] = ()
    """For a detector: globs of the modules on which it is to be silent."""
    key: object = None
    """Equal for recipes that would make the same thing."""

    def check(self) -> None:
        """Have a class's constructor judge its settings now. Other failures come with the run."""
        if self.key is not None:
            try:
                self.make()
            except ValueError as error:
                raise SettingsError(f"Bad setting for {self.name!r}: {error}") from error
            except Exception:
                return


def _copier(item: object) -> Callable[[], Any]:
    """The first run gets the user's own object, and later runs copies of it as it was."""
    unused = [item]
    try:
        template = copy.deepcopy(item)
    except Exception:
        return lambda: unused.pop() if unused else copy.copy(item)
    return lambda: unused.pop() if unused else copy.deepcopy(template)


def _name(item: Any) -> str:
    name = getattr(item, "name", None) or getattr(item, "__name__", type(item).__name__)
    return str(name).lower().replace("-", "_")


class Plugins:
    """The built-in and installed plugins."""

    def __init__(self, settings: Settings, commands: bool = False) -> None:
        found: list[tuple[Plugin, Callable[[], object]]] = [
            (Plugin(name, "pulsegrad", __version__), partial(import_module, module))
            for name, module in _BUILT_IN.items()
        ]
        points = metadata.entry_points(group="pulsegrad") if settings.discover_plugins else ()
        for point in sorted(points, key=lambda point: point.name):
            package, version = (point.dist.name, point.dist.version) if point.dist else ("", "")
            found.append((Plugin(point.name, package, version), point.load))
        blocked = {name.lower().replace("_", "-") for name in settings.block_plugins}
        for plugin, find in found:
            if blocked & {text.lower().replace("_", "-") for text in (plugin.name, plugin.package)}:
                plugin.status = "blocked"
            else:
                plugin.load(find, commands)
        self.all = [plugin for plugin, _ in found]

    def offered(self, group: str) -> dict[str, Any]:
        """Parts by name. An installed plugin may replace a built-in part."""
        return {_name(item): item for plugin in self.all for item in plugin.offers.get(group, ())}

    def kinds(self) -> dict[str, Kind]:
        """The catalogue entries of all detectors on offer."""
        return {
            kind.name: kind for item in self.offered("detectors").values() for kind in item.kinds
        }

    def recipes(self, group: str, choice: Choice, names: Iterable[str] = ()) -> list[Recipe]:
        """What to build. Sinks are those in ``names``; other parts are on unless switched off."""
        offered = self.offered(group)
        given = {_name(item): item for item in choice.objects}
        named = {*(choice.only or ()), *choice.off, *choice.options, *names}
        for name in sorted(named - offered.keys() - given.keys() - {"auto"}):
            failed = [f"{p.name} ({p.error})" for p in self.all if p.error]
            raise SettingsError(
                f"Unknown {group[:-1]} {name!r}. {hint(name, offered)}"
                + (f" Plugins that failed to load: {'; '.join(failed)}" if failed else "")
            )
        if group != "sinks":
            names = offered if choice.only is None else choice.only
        items = [offered[name] for name in names if name not in given]
        return [
            _recipe(group, item, choice.options, shared=all(item is not o for o in choice.objects))
            for item in (*items, *choice.objects)
            if _name(item) not in choice.off
        ]


def _recipe(group: str, item: Any, all_options: Mapping[str, Any], shared: bool) -> Recipe:
    name, base = _name(item), _BASES[group]
    label = f"{group[:-1]} {name!r}"
    cls = item if isinstance(item, type) else type(item)
    if not issubclass(cls, base) and not (base is Sink and any(hasattr(item, h) for h in FAN_OUT)):
        raise SettingsError(f"{group}= was given {item!r}, which is no pulsegrad.{base.__name__}.")
    options = {**environment_options(name), **all_options.get(name, {})}
    mute = coerce(options.pop("mute", ()), tuple[str, ...], f"'mute' of {label}")
    if isinstance(item, type):
        arguments = arguments_for(item, label, options)
        return Recipe(name, partial(item, **arguments), mute, (item, repr(arguments)))
    if set(all_options.get(name, ())) - {"mute"}:
        raise SettingsError(f"{label} is an object already: give the settings to its constructor.")
    if base is Sink:
        return Recipe(name, lambda: item, key=id(item))
    return Recipe(name, partial(copy.deepcopy, item) if shared else _copier(item), mute)
