"""Settings: an argument wins over ``PULSEGRAD_*``, which wins over the settings file."""

from __future__ import annotations

import codecs
import json
import os
import re
import tomllib
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from pulsegrad._util.text import hint
from pulsegrad.config.check_plan import FORCED, TAG, CheckPlan
from pulsegrad.config.coerce import FALSE, TRUE, arguments_for, coerce, split, unquote
from pulsegrad.config.hyperparameters import flatten
from pulsegrad.errors import SettingsError
from pulsegrad.records import ConfigValue, Finding

_SKIPPED_KINDS = ("non_finite", "loss_spike", "grad_explosion")
_PARTS = ("sinks", "detectors", "probes")


@dataclass(frozen=True)
class Choice:
    """Which sinks, detectors or probes were asked for, and with which options."""

    only: tuple[str, ...] | None = None
    """Names given as a list; None when no list of names was given."""
    objects: tuple[Any, ...] = ()
    off: frozenset[str] = frozenset()
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Profile:
    """The rolling profiler window. A cycle is ``wait``, ``warmup`` and ``active`` steps."""

    wait: int = 0
    warmup: int = 0
    active: int = 3
    save_every: int = 0
    """Write every Nth finished window in advance, so that it survives any death; 0 for never."""
    rolling: bool = True
    """False arms the rescue of the user's own profiler, and records nothing itself."""


@dataclass(frozen=True)
class Settings:
    """Everything that ``init()`` can be told. docs/settings.md describes each."""

    name: str | None = None
    tags: tuple[str, ...] = ()
    dir: Path = Path("~/.pulsegrad")
    sinks: Choice = Choice()
    detectors: Choice = Choice()
    probes: Choice = Choice()
    diagnostics: tuple[Literal["gns", "plasticity", "batch"], ...] = ()
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    sample_every: int | None = None
    sample_budget: float = 0.005
    step: int | Callable[[], int] | None = None
    stop_on: Literal["warning", "critical"] | tuple[str, ...] | None = None
    profile: Profile | None = None
    crash_guard: bool = True
    stall_seconds: float = 45.0
    store: bool = True
    console: bool = True
    disabled: bool = False
    all_ranks: bool = False
    strict: bool = False
    block_plugins: tuple[str, ...] = ()
    discover_plugins: bool = True
    config: Mapping[str, ConfigValue] = field(default_factory=dict)
    deep_checks: bool = False
    resumes: str | bool = True
    skip: tuple[Literal["non_finite", "loss_spike", "grad_explosion"], ...] = ()
    max_skips: int = 10
    on_finding: Callable[[Finding], object] | None = None
    save_batches: bool = True
    save_weights: bool = False

    @property
    def stop_kinds(self) -> tuple[str, ...]:
        """The kinds that ``stop_on`` names; none if it is a severity."""
        return self.stop_on if isinstance(self.stop_on, tuple) else ()


_NAMES = tuple(item.name for item in fields(Settings))
_TYPES = typing.get_type_hints(Settings)


def _key(text: object) -> str:
    return str(text).strip().lower().replace("-", "_")


def read_table(path: Path) -> dict[str, Any]:
    """A TOML file's content. Raises ``SettingsError``."""
    try:
        raw = path.read_bytes()
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return tomllib.loads(raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text ({error.reason}). Save it so.") from None
    except RecursionError:
        raise SettingsError(f"Cannot read {path}: its lists or tables nest too deeply.") from None
    except (OSError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"Cannot read {path}: {error}") from None


def _mentions_us(path: Path) -> bool:
    """Someone else's broken pyproject.toml is none of our business."""
    try:
        return b"pulsegrad" in path.read_bytes().replace(b"\0", b"")
    except OSError:
        return False


def _from_file() -> tuple[Path | None, dict[str, Any]]:
    """The nearest settings file, from the working directory upwards."""
    try:
        here = Path.cwd()
    except OSError:
        return None, {}
    for folder in (here, *here.parents):
        if os.path.isfile(path := folder / "pulsegrad.toml"):
            table = read_table(path)
            tool = table.pop("tool") if isinstance(table.get("tool"), dict) else table
            inner = tool.pop("pulsegrad", {})
        elif _mentions_us(path := folder / "pyproject.toml"):
            tool = read_table(path).get("tool")
            table, inner = {}, tool.get("pulsegrad") if isinstance(tool, dict) else None
            if inner is None:
                continue
        else:
            continue
        if not isinstance(inner, dict):
            raise SettingsError(f"'pulsegrad' in {path} must be a table of settings.")
        values = {_key(key): value for key, value in {**table, **inner}.items()}
        if "dir" in values:
            values["dir"] = folder / coerce(values["dir"], Path, f"'dir' in {path}")
        return path, values
    return None, {}


def settings_file() -> Path | None:
    """The file whose settings are in force here."""
    return _from_file()[0]


def _from_environment() -> dict[str, str]:
    values = {name: os.environ.get(f"PULSEGRAD_{name.upper()}", "") for name in _NAMES}
    return {name: unquote(value) for name, value in values.items() if unquote(value)}


def environment_options(part: str) -> dict[str, str]:
    """A part's settings from variables such as ``PULSEGRAD_LOSS_SPIKE__SIGMA``."""
    prefix = f"PULSEGRAD_{_key(part).upper()}__"
    names = [name for name in os.environ if name.startswith(prefix)]
    values = {name: unquote(os.environ.get(name, "")) for name in names}
    return {name.removeprefix(prefix).lower(): value for name, value in values.items() if value}


def _structured(value: Any, label: str) -> Any:
    """A table may be typed into a variable as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except ValueError as error:
            raise SettingsError(f"{label} is not valid JSON: {error}") from None
    return value


def _choice(value: Any, below: Choice, label: str, selects: bool) -> Choice:
    """Lay one source's choice over those of weaker sources. Options add up; names replace."""
    value = _structured(value, label)
    if value is False or (isinstance(value, str) and value.strip().lower() in FALSE):
        return replace(below, only=(), objects=())
    if (
        not selects
        and isinstance(value, str | bool)
        and str(value).strip().lower() in {"all", *TRUE}
    ):
        return replace(below, only=None, off=frozenset())
    if isinstance(value, str):
        value = [word for item in split(value) for word in item.split()]
    elif isinstance(value, Mapping) or not isinstance(value, Iterable):
        value = [value]
    names: list[str] = []
    objects: list[Any] = []
    off, options = set(below.off), dict(below.options)
    for item in value:
        if isinstance(item, str) and item.strip().startswith("-"):
            off.add(_key(item.strip()[1:]))
        elif isinstance(item, str):
            names.append(_key(item))
            off.discard(_key(item))
        elif isinstance(item, Mapping):
            for name, given in ((_key(key), given) for key, given in item.items()):
                table = given if isinstance(given, Mapping) else {"enabled": given}
                table = {_key(key): option for key, option in table.items()}
                on = coerce(table.pop("enabled", True), bool, f"{name!r} under {label}")
                (off.discard if on else off.add)(name)
                options[name] = {**options.get(name, {}), **table}
                names += [name] if selects and on else []
        elif item is None or isinstance(item, bool | int | float | bytes):
            raise SettingsError(f"{label} takes names, objects or a table, not {item!r}.")
        else:
            objects.append(item)
    only = tuple(dict.fromkeys(names)) if names or (selects and off <= below.off) else below.only
    return Choice(only, (*below.objects, *objects), frozenset(off), options)


def _profile(value: Any, label: str) -> Profile | None:
    value = _structured(value, label)
    if isinstance(value, Mapping):
        options = {_key(key): option for key, option in value.items()}
        profile = Profile(**arguments_for(Profile, label, options))
        if profile.active < 1 or min(profile.wait, profile.warmup, profile.save_every) < 0:
            raise SettingsError(f"{label} needs active of 1 or more, and no negative count.")
        return profile
    word = unquote(str(value)).lower()
    if word not in TRUE | FALSE | {"rescue"}:
        raise SettingsError(f"{label} must be true, false, 'rescue' or a table, not {value!r}.")
    return None if word in FALSE else Profile(rolling=word != "rescue")


def _globs(text: str) -> list[str]:
    words = text.split()
    return words if all(re.search(r"[*?.]", word) for word in words) else [text]


def _words(value: Any) -> Any:
    """Names typed with commas or spaces between them."""
    if isinstance(value, str):
        return [_key(word) for item in split(value) for word in item.split()]
    return value


def _stop_on(value: Any, label: str) -> str | tuple[str, ...] | None:
    """A severity, or kinds. Whether those exist is known only once plugins are loaded."""
    words = tuple(map(_key, coerce(_words(value), tuple[str, ...], label)))
    if {"warning", "critical"}.isdisjoint(words):
        return words or None
    if len(words) > 1:
        raise SettingsError(f"{label} takes one severity or a list of kinds, not both: {value!r}.")
    return words[0]


def _value(name: str, value: Any, below: Settings, label: str) -> Any:
    if name in _PARTS:
        return _choice(value, getattr(below, name), label, selects=name == "sinks")
    if name == "profile":
        return _profile(value, label)
    if name == "config":
        try:
            return {**below.config, **flatten(_structured(value, label))}
        except TypeError as error:
            raise SettingsError(f"{label} takes {error}.") from None
    if name == "resumes":
        word = str(value).strip().lower()
        if word in TRUE | FALSE | {"auto"}:
            return word not in FALSE
        return coerce(value, str, label)
    if name == "step":
        return value if callable(value) else coerce(value, int | None, label)
    if name in ("stop_on", "skip") and str(value).lower() in FALSE:
        return None if name == "stop_on" else ()
    if name == "stop_on":
        return _stop_on(value, label)
    if name == "skip":
        is_all = str(value).strip().lower() in {"all", *TRUE}
        value = _SKIPPED_KINDS if is_all else _words(value)
    if name == "on_finding":
        if not callable(value):
            raise SettingsError(f"{label} takes a function of one finding, not {value!r}.")
        return value
    if name == "diagnostics" and isinstance(value, str):
        value = re.sub(r"(?<=\w)\s+(?=\w)", ",", value)
    if name in ("include", "exclude") and isinstance(value, str):
        # Several globs may be typed with spaces between them. A module's name may hold one too.
        value = [glob for item in split(value) for glob in _globs(item)]
    result = coerce(value, _TYPES[name], label)
    if name == "sample_every" and result is not None and result < 1:
        raise SettingsError(f"{label} must be 1 or more, not {value!r}.")
    if name == "max_skips" and result < 1:
        raise SettingsError(f"{label} must be 1 or more, not {value!r}.")
    if name == "stall_seconds" and result <= 0:
        raise SettingsError(f"{label} must be above 0, not {value!r}.")
    if name == "sample_budget" and not 0 < result <= 1:
        raise SettingsError(f"{label} must be a fraction above 0 and up to 1, not {value!r}.")
    return result


def overlay(settings: Settings, values: Mapping[str, Any], label: str = "{}=") -> Settings:
    """The settings with ``values`` on top. ``label`` names a setting in errors; None is unset."""
    for name, value in values.items():
        where = label.replace("{}", name.upper() if label.startswith("PULSEGRAD_") else name)
        if name not in _NAMES:
            raise SettingsError(f"Unknown setting {where}. {hint(name, _NAMES)}")
        if value is not None:
            settings = replace(settings, **{name: _value(name, value, settings, where)})
    return replace(settings, dir=Path(os.path.abspath(os.path.expanduser(settings.dir))))


def load_settings(**arguments: Any) -> Settings:
    """Read all three sources. The off switch works even when the others are broken."""
    environment = _from_environment()
    if coerce(environment.get("disabled", False), bool, "PULSEGRAD_DISABLED"):
        return Settings(disabled=True)
    path, from_file = _from_file()
    settings = overlay(Settings(), from_file, f"'{{}}' in {path}")
    settings = overlay(settings, environment, "PULSEGRAD_{}")
    for part in _PARTS:  # Variables beat the file's options, and arguments beat both.
        choice: Choice = getattr(settings, part)
        options = {k: {**v, **environment_options(k)} for k, v in choice.options.items()}
        settings = _with(settings, part, options)
    settings = overlay(settings, arguments)
    if CheckPlan.in_force():
        return overlay(settings, {**FORCED, "tags": [*settings.tags, TAG]})
    return settings


def _with(settings: Settings, part: str, options: Mapping[str, Mapping[str, Any]]) -> Settings:
    changes: dict[str, Any] = {part: replace(getattr(settings, part), options=options)}
    return replace(settings, **changes)


def store_dir(given: str | os.PathLike[str] | None = None) -> Path:
    """Where runs are kept. Readers need this one setting, so they check no other."""
    value = given or _from_environment().get("dir") or _from_file()[1].get("dir")
    return overlay(Settings(), {"dir": value}).dir
