"""The autograd nodes that made a call's arguments, for as long as the loop keeps the call's graph.

They lead to the loop's code between two calls, as in ``head(features(x).log())``. Holding them
would keep a dropped graph alive, with its activations and the old shapes of resized weights.
So the graph of the call's output holds them, and we hold only a weak reference.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Mapping

from pulsegrad._private import pytorch
from pulsegrad.capture.incidents.loss_code import Key, key_of
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.nested import named_tensors

MOST_CALLS = 16
"""So many of the latest calls before a backward pass are kept."""


class _Nodes(list[graph.Node]):
    """A list that can be referred to weakly."""


class Origins:
    """Those of one call, which made the nodes with the numbers ``made``."""

    def __init__(
        self, args: Iterable[object], kwargs: Mapping[str, object], output: object, made: range
    ) -> None:
        arguments = *args, *kwargs.values()
        tensors = [t for value in arguments for _, t in named_tensors(value) if t.requires_grad]
        self.keys: list[Key] = [key for tensor in tensors if (key := key_of(tensor))]
        """Where those arguments are in the graph."""
        # What a call has made is none of the loop's code. A recurrent model may detach such a state.
        calls = [made, *(earlier._made for earlier in _thread.held)]
        found = (tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)
        nodes = _Nodes(node for node in found if not any(_is_in(node, call) for call in calls))
        self._made: range = made
        self._nodes = weakref.ref(nodes)
        _thread.held.append(self)
        release_origins(but=MOST_CALLS)
        for _, tensor in named_tensors(output) if nodes else ():
            # An older node might be one of these, and would then hold itself.
            if tensor.grad_fn is not None and _is_in(tensor.grad_fn, made):
                tensor.grad_fn.metadata["pulsegrad"] = nodes  # type: ignore[index]

    def nodes(self) -> list[graph.Node]:
        """None are left once the output's graph is gone."""
        return list(self._nodes() or ())

    def release(self) -> None:
        """They are no longer needed."""
        if nodes := self._nodes():
            nodes.clear()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.held: deque[Origins] = deque()


_thread = _Thread()


def release_origins(but: int = 0) -> None:
    """All but the latest few. Each graph may hold the one before it, and the chain must end."""
    while len(_thread.held) > but:
        _thread.held.popleft().release()


def _is_in(node: graph.Node, numbers: range) -> bool:
    return pytorch.node_number(node) in numbers
