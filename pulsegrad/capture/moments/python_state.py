"""Undoes what an extra forward pass does to Python objects, such as appending to a history."""

from __future__ import annotations

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache, partial
from io import IOBase
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.quasirandom import SobolEngine

from pulsegrad._private import pytorch
from pulsegrad._util.source import is_users
from pulsegrad.capture.moments import saving
from pulsegrad.capture.moments.fence import Refused

_DEEPEST = 4
_WIDEST = 2_048
"""The items of a larger container are not looked into."""
_MOST_ENTRIES, _MOST_BYTES = 100_000, 16 << 20
"""A larger table or array is data, and is not copied."""
_SIMPLE = (ModuleType, str, bytes, int, float, type(None), IOBase)
_NOT_THE_USERS = {*sys.stdlib_module_names, "torch", "numpy", "pulsegrad"} - {"types", "argparse"}
_THREADING = {"threading", "_thread", "queue"}
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _NOT_THE_USERS


def _is_own_code(module: object) -> bool:
    """Whether a Python module is a script, a notebook or a file of the user's project."""
    scope = vars(module) if type(module) is ModuleType else {}
    return scope.get("__name__") == "__main__" or is_users(scope.get("__file__") or "<none>")


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    """The global variables and attributes that it names, in its comprehensions too."""
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    return tuple(dict.fromkeys((*code.co_names, *(name for names in inner for name in names))))


def _refuse_iterator(value: object, name: str) -> None:
    if isinstance(value, Iterator) and not isinstance(value, IOBase):
        raise Refused(f"{name} is an iterator, which cannot be wound back")


class _Keeper:
    """Walks over objects, and adds to ``undo`` how to put each back."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._seen: dict[int, object] = {}
        self._waiting: deque[tuple[Any, int]] = deque()
        """Each with its depth. The shallow ones come first, so each is met by its shortest way."""
        self._called: set[int] = set()
        self._empty: list[dict[Any, Any]] = []
        """Most tables of most modules are empty, and are saved all at once."""
        undo.callback(self._empty_again)

    def _empty_again(self) -> None:
        for table in self._empty:
            table.clear()

    def _is_new(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def walk(self, model: nn.Module, others: Iterable[object]) -> None:
        """Save the model, the other objects, and all that they lead to."""
        modules = list(model.modules())
        self._called = set(map(id, modules))
        self._waiting.extend((module, -1) for module in modules)
        self._waiting.extend((value, 0) for value in others)
        while self._waiting:
            value, depth = self._waiting.popleft()
            if isinstance(value, _SIMPLE) or not self._is_new(value):
                continue
            inner = list(self._save(value))
            if depth < _DEEPEST and (len(inner) <= _WIDEST or isinstance(value, nn.Module)):
                self._waiting.extend((item, depth + 1) for item in inner)

    def _save(self, value: Any) -> Iterable[Any]:
        """Save one object. Returns the objects that it holds."""
        undo = self._undo
        if isinstance(value, Tensor):
            return saving.save_tensor(undo, value)
        if isinstance(value, nn.Module):
            return self._save_module(value)
        if isinstance(value, tuple):
            return value
        if isinstance(value, list | set | deque):
            return saving.save_items(undo, value)
        if isinstance(value, dict) and len(value) <= _MOST_ENTRIES:
            return saving.save_table(undo, value)
        if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES and value.flags.writeable:
            saving.save_array(undo, value)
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
        elif isinstance(value, type):
            return self._save_own_classes(value)
        elif isinstance(value, SobolEngine) or not _is_library(type(value).__module__):
            return self._save_attributes(value)
        return ()

    def _save_module(self, module: nn.Module) -> Iterator[Any]:
        """One of the model's, or another that it leads to, such as a metric or a teacher."""
        saving.save_table(self._undo, vars(module))
        for name, value in list(vars(module).items()):
            if name not in _MODULE_INTERNALS:
                if id(module) in self._called:
                    _refuse_iterator(value, f"its attribute {name!r}")
                yield value
            elif isinstance(value, dict) and value:
                yield from saving.save_table(self._undo, value)
            elif isinstance(value, dict):
                self._empty.append(value)
        for cls in type(module).__mro__:
            is_model_code = "forward" in vars(cls) or cls is type(module)
            if is_model_code and not _is_library(cls.__module__) and self._is_new(cls):
                yield from self._save_class(cls)
        yield from self._save_own_bases(type(module))

    def _save_own_classes(self, cls: type) -> Iterator[Any]:
        if _is_own_code(sys.modules.get(cls.__module__)):
            yield from self._save_class(cls)
            yield from self._save_own_bases(cls)

    def _save_own_bases(self, cls: type) -> Iterator[Any]:
        for base in cls.__mro__:
            if _is_own_code(sys.modules.get(base.__module__)) and self._is_new(base):
                yield from self._save_class(base)

    def _save_class(self, cls: type) -> Iterator[Any]:
        for name, value in list(vars(cls).items()):
            if name.startswith("__") and name != "__call__":
                continue
            if isinstance(value, staticmethod | classmethod):
                yield value.__func__
            elif isinstance(value, property):
                yield value.fget
            elif hasattr(type(value), "__get__"):
                yield value
            else:
                yield saving.save_attribute(self._undo, cls, name)

    def _save_attributes(self, value: object) -> Iterator[Any]:
        table = getattr(value, "__dict__", None)
        held = list(table.values()) if type(table) is dict else []
        # What another thread does to an object meanwhile must not be undone.
        if any(type(item).__module__ in _THREADING for item in held):
            return
        if type(table) is dict:
            yield from saving.save_table(self._undo, table)
        for cls in type(value).__mro__:
            for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
                if isinstance(slot, MemberDescriptorType):
                    yield saving.save_attribute(self._undo, value, name)
        yield from self._save_own_bases(type(value))

    def _save_variables(self, function: FunctionType) -> Iterator[Any]:
        """The outer and global variables that a function names."""
        scope, code = function.__globals__, function.__code__
        if _is_library(scope.get("__name__") or scope.get("__package__")):
            yield getattr(function, "__wrapped__", None)
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():  # It is not empty.
                _refuse_iterator(cell.cell_contents, f"the variable {name!r}")
                yield saving.save_attribute(self._undo, cell, "cell_contents")
        names, scopes = _names_in(code), [scope]
        for scope in scopes:  # A name may follow that of a file, as in ``losses.collected``.
            for name in filter(scope.__contains__, names):
                if scope is function.__globals__:
                    _refuse_iterator(scope[name], f"the variable {name!r}")
                if _is_own_code(scope[name]) and not any(vars(scope[name]) is s for s in scopes):
                    scopes.append(vars(scope[name]))
            yield from saving.save_entries(self._undo, scope, names)


def keep_python_state(
    undo: ExitStack, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> None:
    """Have ``undo`` put back the containers, objects and generators that a call can reach.

    They are found from its arguments, the modules' attributes and hooks, and the variables that
    the modules' methods name, a few references deep.
    """
    saving.save_table(undo, pytorch.parametrization_cache())
    _Keeper(undo).walk(model, (*args, *kwargs.values()))
