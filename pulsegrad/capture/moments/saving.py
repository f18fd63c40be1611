"""Saves one object, and adds to an ``ExitStack`` how to put it back if it has changed."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor, nn

from pulsegrad._private import pytorch
from pulsegrad.capture.tensors.nested import is_plain

_ABSENT = object()


def _same(now: Iterable[Any], then: Iterable[Any]) -> bool:
    listed, earlier = list(now), list(then)
    return len(listed) == len(earlier) and all(map(operator.is_, listed, earlier))


def save_items(undo: ExitStack, items: Any) -> list[Any]:
    """Of a list, set or deque. Returns them."""
    saved = list(items)

    @undo.callback
    def restore() -> None:
        if not _same(items, saved):
            items.clear()
            (items.update if isinstance(items, set) else items.extend)(saved)

    return saved


def save_entries(undo: ExitStack, table: dict[Any, Any], keys: Iterable[Any]) -> list[Any]:
    """Those of a dict's entries that have these keys. Returns their values."""
    saved = {key: table[key] for key in keys if key in table}
    undo.callback(_restore_entries, table, saved)
    return list(saved.values())


def _restore_entries(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key, value in saved.items():
        if dict.get(table, key, _ABSENT) is not value:  # A subclass may load on reading.
            table[key] = value


def _keys(table: dict[Any, Any]) -> list[Any]:
    """In their order, read without running a subclass's code."""
    base: Any = OrderedDict if isinstance(table, OrderedDict) else dict
    return list(base.__iter__(table))


def save_table(undo: ExitStack, table: dict[Any, Any]) -> list[Any]:
    """A whole dict, with the order of its keys. Returns its values."""
    saved = {key: dict.get(table, key) for key in _keys(table)}
    undo.callback(_restore_table, table, saved)
    return list(saved.values())


def _restore_table(table: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in dict.keys(table) - saved.keys():
        del table[key]
    if not _same(_keys(table), saved):
        table.clear()
    _restore_entries(table, saved)


def save_attribute(undo: ExitStack, owner: Any, name: str) -> Any:
    """One that need not exist yet. Returns its value."""
    saved = getattr(owner, name, _ABSENT)

    @undo.callback
    def restore() -> None:
        if getattr(owner, name, _ABSENT) is saved:
            return
        if saved is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, saved)

    return saved


def save_array(undo: ExitStack, array: np.ndarray) -> None:
    """Its elements."""
    saved = array.copy()

    @undo.callback
    def restore() -> None:
        if array.tobytes() != saved.tobytes():
            array[...] = saved


def _place(tensor: Tensor) -> tuple[object, ...]:
    return pytorch.memory_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def save_tensor(undo: ExitStack, tensor: Tensor) -> list[Any]:
    """What can be changed with no operator, as by ``tensor.data = ...``.

    Returns its attributes and hooks.
    """
    try:
        if nn.parameter.is_lazy(tensor) or not is_plain(data := tensor.data):
            return []
        is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
    except RuntimeError:  # One that is left over from vmap, or a stale view of a weight.
        return []
    grad = tensor.grad if is_leaf else None
    hooks = [dict(table or {}) for table in pytorch.tensor_hook_tables(tensor)]

    @undo.callback
    def restore() -> None:
        if _place(tensor) != _place(data):
            tensor.data = data
        if is_leaf and tensor.is_leaf and tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        if grad is not None and tensor.grad is not grad:
            tensor.grad = grad
        for table, saved in zip(pytorch.tensor_hook_tables(tensor), hooks, strict=True):
            if table is not None:
                _restore_table(table, saved)

    return [*save_table(undo, vars(tensor)), *(hook for table in hooks for hook in table.values())]
