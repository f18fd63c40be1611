"""The one kind of weak reference by which PulseGrad may hold a parameter or a gradient."""

import weakref
from typing import TypeVar

T = TypeVar("T")


class TensorRef(weakref.ref[T]):
    """A plain weak reference would make ``model.to()`` raise: see ``_private/swapping.py``."""

    __slots__ = ()
