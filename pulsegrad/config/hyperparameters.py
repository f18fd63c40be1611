"""Turns whatever holds a run's hyperparameters into a flat mapping that JSON can carry."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any
from uuid import UUID

from pulsegrad._util.secrets import HIDDEN, is_secret_name, scrub
from pulsegrad.records import ConfigValue

# A config may hold a vocabulary or a whole data set. These keep a run's description small.
_MOST_KEYS = 1000
_MOST_ITEMS = 32
_MOST_CHARACTERS = 500
_DEEPEST = 8
_READ_AS_TEXT = (str, os.PathLike, date, time, timedelta, Decimal, UUID, complex)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, dataclass, named tuple, namespace or config object."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type | Enum):
        return None
    if dataclasses.is_dataclass(value):
        return {item.name: getattr(value, item.name, None) for item in dataclasses.fields(value)}
    for method in ("to_dict", "model_dump", "as_dict", "_asdict"):
        if hasattr(type(value), method):
            return dict(getattr(value, method)())
    return vars(value) if type(value).__name__.endswith(("Namespace", "Config")) else None


def _scalar(value: Any) -> str | int | float | bool | None:
    if isinstance(value, Enum):
        value = value.value
    if getattr(value, "shape", None) == ():
        value = value.item()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, _READ_AS_TEXT) or type(value).__name__ in ("dtype", "device"):
        return scrub(str(value))[:_MOST_CHARACTERS]
    # Not its repr, which may be huge, or differ between equal runs by an address.
    return str(getattr(value, "__name__", type(value).__name__))


def _entries(name: str, value: Any, depth: int) -> Iterator[tuple[str, ConfigValue]]:
    parts = _fields(value) if depth < _DEEPEST else None
    is_list = isinstance(value, Sequence | set | frozenset) and not isinstance(value, str | bytes)
    if parts is None and is_list and depth < _DEEPEST:
        items = (sorted(value, key=str) if isinstance(value, set | frozenset) else list(value))[
            :_MOST_ITEMS
        ]
        if any(isinstance(item, Mapping | list | tuple) or _fields(item) for item in items):
            parts = dict(enumerate(items))
        else:
            yield name, HIDDEN if items and is_secret_name(name) else [*map(_scalar, items)]
            return
    if parts is None:
        is_secret = is_secret_name(name) and value is not None and not isinstance(value, bool)
        yield name, HIDDEN if is_secret else _scalar(value)
        return
    for key in list(parts)[:_MOST_KEYS]:
        inner = f"{name}.{key}" if name else str(key)
        try:
            if not str(key).startswith("__"):
                yield from _entries(inner, parts[key], depth + 1)
        except Exception:  # Such as a missing value of OmegaConf's, which raises when it is read.
            yield inner, None


def flatten(config: object) -> dict[str, ConfigValue]:
    """Nested names are joined by dots, and credentials are hidden.

    Raises ``TypeError`` for something that has no named parts.
    """
    if isinstance(config, type):  # A class used as a namespace: `class CFG: lr = 0.1`.
        config = vars(config)
    parts = _fields(config)
    if parts is None:
        if not hasattr(config, "__dict__"):
            raise TypeError(f"a mapping, dataclass or namespace, not {type(config).__name__}")
        parts = {**vars(type(config)), **vars(config)}
        parts = {k: v for k, v in parts.items() if not k.startswith("_") and not callable(v)}
    return dict(islice(_entries("", parts, 0), _MOST_KEYS))
