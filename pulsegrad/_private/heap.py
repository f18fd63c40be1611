"""Looks through the garbage collector's list of objects without disturbing other threads."""

from __future__ import annotations

import gc
from itertools import chain, compress, repeat, starmap
from typing import Any


def instances(*bases: type) -> list[Any]:
    """All live objects of these classes, by type alone: ``isinstance`` would wake lazy proxies.

    The list holds the tuples that other threads are still filling, and such a thread gets a
    ``SystemError`` if it runs meanwhile. So the list is filled, sifted and emptied within one call
    that runs no Python code.
    """
    heap: list[Any] = []
    fill = map(heap.extend, starmap(gc.get_objects, [()]))
    sift = compress(heap, map(issubclass, map(type, heap), repeat(bases)))
    empty = map(list.clear, [heap])
    return list(chain(filter(None, fill), sift, filter(None, empty)))
