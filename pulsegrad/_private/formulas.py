"""Tells whether a user's function is a mere formula, so that calling it can change nothing.

It reads the function's byte code, and allows only what it knows to be harmless.
"""

from __future__ import annotations

import bisect
import builtins
import dis
import inspect
import math
import warnings
from collections.abc import Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

_DEEPEST = 6
_PLAIN = (int, float, str, bool, type(None), np.ndarray, np.float32, np.float64, np.int64)
_HARMLESS = {
    id(function)
    for function in (
        *(abs, all, any, bool, divmod, enumerate, float, int, isinstance, len, list, max, min),
        *(pow, range, reversed, round, sorted, sum, tuple, zip),
        *(bisect.bisect_left, bisect.bisect_right, warnings.warn, np.clip, np.interp),
        *vars(math).values(),
    )
}
_READING_METHODS = {"get", "items", "keys", "values", "index", "count"}
_WRITES = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_", "IMPORT_")
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOCAL, _UNSEEN = object(), object()
"""A value that the function has worked out itself, and one that cannot be read without running code."""


def is_formula(value: Any, depth: int = 0) -> bool:
    """Whether this is plain data, or a function that only computes with such data."""
    if type(value) in _PLAIN or value is _LOCAL or id(value) in _HARMLESS:
        return True
    if isinstance(value, np.ufunc) or (isinstance(value, type) and issubclass(value, Exception)):
        return True
    if depth > _DEEPEST:
        return False
    if type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, dict) else value
        return all(is_formula(item, depth + 1) for item in items)
    given: dict[str, Any] = {}
    args: tuple[Any, ...] = ()
    if isinstance(value, partial):
        value, args, given = value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        value, args = value.__func__, (value.__self__, *args)
    return isinstance(value, FunctionType) and _only_computes(value, args, given, depth)


def _only_computes(
    function: FunctionType, args: tuple[Any, ...], given: dict[str, Any], depth: int
) -> bool:
    code = function.__code__
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return False
    parameters = code.co_varnames[: code.co_argcount]
    known = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    known |= (function.__kwdefaults__ or {}) | dict(zip(parameters, args, strict=False)) | given
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    known |= dict(zip(code.co_freevars, cells, strict=True))
    return _reads_only(code, known, vars(builtins) | function.__globals__, depth)


def _attribute(owner: Any, name: str) -> Any:
    """Its value, found without running any code of the owner's."""
    if owner is _LOCAL or (type(owner) in (list, tuple, dict) and is_formula(owner)):
        return _LOCAL if name in _READING_METHODS else _UNSEEN
    found = inspect.getattr_static(owner, name, _UNSEEN)
    is_method = isinstance(found, FunctionType) and found is getattr(type(owner), name, None)
    return MethodType(found, owner) if is_method else found


def _reads_only(
    code: CodeType, known: Mapping[str, Any], module: Mapping[str, Any], depth: int
) -> bool:
    """An object such as a config may be named, if all that is taken from it is plain attributes."""
    loaded = _LOCAL
    for operation in dis.get_instructions(code):
        kind, name = operation.opname, operation.argval
        if kind == "EXTENDED_ARG":
            continue
        if kind in _ATTRIBUTES:
            loaded = _attribute(loaded, name)
            continue
        is_outer = kind == "STORE_DEREF" and name in code.co_freevars
        if is_outer or kind.startswith(_WRITES) or not is_formula(loaded, depth + 1):
            return False
        loaded = module.get(name, _UNSEEN) if kind == "LOAD_GLOBAL" else _LOCAL
        if kind.startswith(_LOADS):
            *earlier, last = name if isinstance(name, tuple) else (name,)
            if not is_formula([known.get(other, _LOCAL) for other in earlier], depth):
                return False
            loaded = known.get(last, _LOCAL)
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return all(_reads_only(nested, known, module, depth) for nested in inner)
