"""Finds the tensors in the tuples, lists, dicts and dataclasses that models take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pulsegrad._private import pytorch

_DEEPEST = 3
_MOST_ITEMS = 256


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense tensor that holds real values."""
    dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return dense and not tensor.is_meta and not pytorch.is_transformed(tensor)


def _is_long(value: Any) -> bool:
    return isinstance(value, tuple | list | Mapping) and len(value) > _MOST_ITEMS


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a container holds, each with its key. Nothing for any other value."""
    if isinstance(value, tuple | list | Mapping):
        return value.items() if isinstance(value, Mapping) else enumerate(value)
    if isinstance(value, SimpleNamespace):
        return vars(value).items()
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, torch.nn.Module):
        return [(f.name, getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    return ()


def first_tensor(value: Any, depth: int = 0) -> Tensor | None:
    """The main floating-point tensor of an output: the first one that is not a scalar."""
    if isinstance(value, Tensor):
        usable = is_plain(value) and value.is_floating_point() and value.element_size() > 1
        return value if usable and value.dim() and value.numel() else None
    if depth < _DEEPEST:
        for _, item in islice(_parts(value), _MOST_ITEMS):
            if (found := first_tensor(item, depth + 1)) is not None:
                return found
    return None


def named_tensors(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Each plain tensor in a value, with its path, such as "batch.labels". None in long lists."""
    if isinstance(value, Tensor):
        if is_plain(value):
            yield name, value
    elif depth < _DEEPEST and value is not None and not _is_long(value):
        for key, item in _parts(value):
            yield from named_tensors(item, f"{name}.{key}" if name else str(key), depth + 1)


def holds(test: Callable[[Tensor], bool], value: Any) -> bool:
    """Whether a value is or contains a plain tensor that passes the test."""
    if type(value) is Tensor:
        return test(value) and is_plain(value)
    if value is None or isinstance(value, int | float | str):
        return False
    return any(test(tensor) for _, tensor in named_tensors(value))


def _like(table: dict[Any, Any], parts: dict[Any, Any]) -> dict[Any, Any]:
    """Another of this subclass of dict, made without its constructor, which may take anything."""
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    made: dict[Any, Any] = base.__new__(type(table))
    for key, item in parts.items():
        base.__setitem__(made, key, item)
    if isinstance(table, defaultdict):
        object.__setattr__(made, "default_factory", table.default_factory)
    # Some hold their items as attributes too.
    for name, item in vars(table).items() if type(table).__dictoffset__ else ():
        vars(made)[name] = parts[name] if name in parts and item is table[name] else item
    return made


def map_tensors(change: Callable[[Tensor], Any], value: Any, depth: int = 0) -> Any:
    """A copy of a value with each plain tensor changed. Other objects are shared with it."""
    if isinstance(value, Tensor):
        return change(value) if is_plain(value) else value
    if depth >= _DEEPEST or not any(named_tensors(value, "", depth)):
        return value
    kind: Any = type(value)
    parts = {key: map_tensors(change, item, depth + 1) for key, item in _parts(value)}
    if isinstance(value, dict) and kind is not dict:
        return _like(value, parts)
    if isinstance(value, Mapping):
        return kind(parts)
    if isinstance(value, tuple | list):
        return kind(*parts.values()) if hasattr(value, "_fields") else kind(parts.values())
    record = copy.copy(value)
    for name, item in parts.items():
        object.__setattr__(record, name, item)  # It may be frozen.
    return record


def map_if_possible(change: Callable[[Tensor], Any], value: Any) -> Any:
    """The same, or the value itself if it is a container of the user's that cannot be rebuilt."""
    try:
        return map_tensors(change, value)
    except Exception:
        return value
