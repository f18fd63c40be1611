"""Keeps our weak references out of the way of ``torch.utils.swap_tensors``.

``model.to()`` swaps the contents of sharded parameters, and refuses any that has a weak reference.
Ours do no harm there, since a swap keeps the object that they point to.
"""

from __future__ import annotations

import weakref
from types import SimpleNamespace
from typing import Any

import torch.utils

from pulsegrad._util.tensor_ref import TensorRef


def _others_references(tensor: object) -> list[Any]:
    return [found for found in weakref.getweakrefs(tensor) if not isinstance(found, TensorRef)]


def overlook_our_references() -> None:
    """This is never undone, because a run that has ended may still hold some."""
    names = vars(weakref) | {"getweakrefs": _others_references}
    vars(torch.utils)["weakref"] = SimpleNamespace(**names)
