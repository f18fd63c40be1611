"""Replacing a library's attribute for a while."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from contextlib import ExitStack
from functools import update_wrapper
from pkgutil import resolve_name
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

_displaced: dict[object, str] = {}
"""The built-in functions that have been replaced, each with its place, such as "sys:exit"."""


class _StandIn:
    """Takes the place of a module's built-in function, and is pickled as that place.

    Pickle stores a function by name, and refuses one that the name no longer leads to. So a script
    that has said ``from sys import exit`` could not send its functions to workers. Both the original
    and the stand-in are therefore pickled as a look-up of the name, which needs nothing of ours.
    """

    def __init__(self, call: Callable[..., Any], original: Any, place: str) -> None:
        update_wrapper(self, original)
        self._call, self._place = call, place
        _displaced[original] = place
        copyreg.pickle(BuiltinFunctionType, _reduce_built_in)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (self._place,)


def _reduce_built_in(function: Any) -> Any:
    place = _displaced.get(function)
    return (resolve_name, (place,)) if place else function.__reduce__()


def swap(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set it until ``undo`` closes. If someone wraps ours meanwhile, theirs is left in place."""
    original = getattr(owner, name)
    inherited = isinstance(owner, type) and name not in vars(owner)
    if isinstance(owner, type):  # A C++ class hands out its methods in a form that no longer binds.
        original = vars(owner).get(name, original)
    if isinstance(owner, ModuleType) and isinstance(original, BuiltinFunctionType):
        value = _StandIn(value, original, f"{owner.__name__}:{name}")
    if isinstance(original, MethodDescriptorType) and isinstance(value, FunctionType):
        # Pickle then finds it by its name, as it found the C method.
        value.__module__, value.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    setattr(owner, name, value)

    @undo.callback
    def restore() -> None:
        if (
            vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name)
        ) is not value:
            return
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
