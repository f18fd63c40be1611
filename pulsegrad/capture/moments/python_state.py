"""Undoes what an extra forward pass does to Python objects, such as appending to a history."""

from __future__ import annotations

import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from io import IOBase
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from pulsegrad._private import pytorch
from pulsegrad.capture.moments.fence import Refused
from pulsegrad.capture.tensors.nested import is_plain

_DEEPEST = 4
_WIDEST = 256
"""The items of a larger container are not looked into."""
_LARGEST = 100_000
"""A larger array or table is data, and is not copied."""
_SIMPLE = (nn.Module, ModuleType, type, str, bytes, int, float, type(None), IOBase)
_NOT_THE_USERS = {*sys.stdlib_module_names, "torch", "numpy", "pulsegrad"} - {"types", "argparse"}
_THREADING = {"threading", "_thread", "queue"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_ABSENT = object()


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _NOT_THE_USERS


def _same(now: Iterable[Any], then: list[Any]) -> bool:
    listed = list(now)
    return len(listed) == len(then) and all(map(operator.is_, listed, then))


def _restore_items(items: Any, saved: list[Any]) -> None:
    if not _same(items, saved):
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(saved)


def _restore_table(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in dict.keys(table) - saved.keys():
        del table[key]
    _restore_entries(table, saved)


def _restore_entries(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key, value in saved.items():
        if dict.get(table, key, _ABSENT) is not value:  # A subclass may load on reading.
            table[key] = value


def _restore_attribute(owner: Any, name: str, saved: Any) -> None:
    if getattr(owner, name) is not saved:
        setattr(owner, name, saved)


def _restore_array(array: np.ndarray, saved: np.ndarray) -> None:
    if array.tobytes() != saved.tobytes():
        array[...] = saved


def _place(tensor: Tensor) -> tuple[object, ...]:
    return pytorch.memory_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _restore_data(tensor: Tensor, saved: Tensor) -> None:
    if _place(tensor) != _place(saved):
        tensor.data = saved


def keep_data(undo: ExitStack, tensor: Tensor) -> None:
    """Have ``undo`` take back ``tensor.data = ...``, which no dispatch mode hears of."""
    if not nn.parameter.is_lazy(tensor) and is_plain(data := tensor.data):
        undo.callback(_restore_data, tensor, data)


def _refuse_iterator(value: object, name: str) -> None:
    if isinstance(value, Iterator) and not isinstance(value, IOBase):
        raise Refused(f"{name} is an iterator, which cannot be wound back")


class _Keeper:
    """Walks over objects, and adds to ``undo`` how to put each back."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._seen: dict[int, object] = {}

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def keep_module(self, module: nn.Module) -> None:
        for name, value in list(vars(module).items()):
            _refuse_iterator(value, f"its attribute {name!r}")
            if name not in _MODULE_INTERNALS:
                self.keep(value, 0)
        for hook in pytorch.forward_hooks(module):
            self.keep(hook, 0)
        for cls in type(module).__mro__:
            is_model_code = "forward" in vars(cls) or cls is type(module)
            if is_model_code and not _is_library(cls.__module__) and self._is_new(cls):
                self._keep_class(cls)

    def _keep_class(self, cls: type) -> None:
        for name, value in list(vars(cls).items()):
            if isinstance(value, int | float) and not name.startswith("__"):
                self._undo.callback(_restore_attribute, cls, name, value)
            elif not name.startswith("__"):
                self.keep(value, 0)

    def keep(self, value: Any, depth: int) -> None:
        if depth > _DEEPEST or isinstance(value, _SIMPLE) or not self._is_new(value):
            return
        inner = list(self._save(value))
        for item in inner if len(inner) <= _WIDEST else ():
            self.keep(item, depth + 1)

    def _save(self, value: Any) -> Iterable[Any]:
        """Save one object. Returns the objects that it holds."""
        undo = self._undo
        if isinstance(value, tuple):
            return value
        if isinstance(value, list | set | deque):
            undo.callback(_restore_items, value, items := list(value))
            return items
        if isinstance(value, dict) and len(value) <= _LARGEST:
            undo.callback(_restore_table, value, table := dict(dict.items(value)))
            return table.values()
        if isinstance(value, Tensor):
            keep_data(undo, value)
        elif isinstance(value, np.ndarray) and value.size <= _LARGEST and value.flags.writeable:
            undo.callback(_restore_array, value, value.copy())
        elif isinstance(value, np.random.Generator):
            undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, np.random.RandomState):
            undo.callback(value.set_state, value.get_state())
        elif type(value) is random.Random:
            undo.callback(value.setstate, value.getstate())
        elif isinstance(value, FunctionType):
            return self._save_variables(value)
        elif isinstance(value, MethodType):
            return value.__self__, value.__func__
        elif isinstance(value, partial):
            return value.func, *value.args, *value.keywords.values()
        elif not _is_library(type(value).__module__):
            return self._save_attributes(value)
        return ()

    def _save_attributes(self, value: object) -> Iterable[Any]:
        table = getattr(value, "__dict__", None)
        # What another thread does to an object meanwhile must not be undone.
        if type(table) is not dict or any(type(v).__module__ in _THREADING for v in table.values()):
            return ()
        return self._save(table)

    def _save_variables(self, function: FunctionType) -> Iterator[Any]:
        """The outer and global variables that a function names."""
        if _is_library(function.__globals__.get("__name__")):
            yield getattr(function, "__wrapped__", None)
            return
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if cell != CellType():  # It is not empty.
                _refuse_iterator(cell.cell_contents, f"the variable {name!r}")
                self._undo.callback(_restore_attribute, cell, "cell_contents", cell.cell_contents)
                yield cell.cell_contents
        scope = function.__globals__
        named = {name: scope[name] for name in function.__code__.co_names if name in scope}
        for name, value in named.items():
            _refuse_iterator(value, f"the variable {name!r}")
        self._undo.callback(_restore_entries, scope, named)
        yield from named.values()


def keep_python_state(
    undo: ExitStack, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    """Have ``undo`` put back the containers, objects and generators that a call can reach.

    They are found from its arguments, the modules' attributes and hooks, and the variables that
    the modules' methods name, a few references deep.
    """
    keeper = _Keeper(undo)
    for argument in (*args, *kwargs.values()):
        keeper.keep(argument, 0)
    for module in model.modules():
        keeper.keep_module(module)
