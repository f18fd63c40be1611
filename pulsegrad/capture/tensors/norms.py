"""L2 norms of many tensors: accurate, batched, and with no wait on an accelerator."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulsegrad._private.pytorch import foreach_norm
from pulsegrad._private.saved_tensors import is_freed

Ids = tuple[int, ...]
Route = tuple[Any, ...]
Values = list[float] | Tensor
"""Numbers for tensors on the CPU; otherwise one tensor that is still on the device."""

_LARGE = 1 << 17
"""A CPU kernel sums in float32, which is good to about 1e-5 up to this many elements."""
_AT_ONCE = 96
"""On the CPU, so few results reuse each other's memory and set off no garbage collection."""
ALIKE, SMALL, _STACK = 8, 1 << 13, 1 << 16
"""So many small tensors of one shape are quicker to read in stacks of so many elements."""
_ROW = 4096
_CHUNK = 1 << 18
FEW = 64
"""Up to this many tensors are read in their own order."""
TINY = 1e-15
"""Below this, squares may have underflowed in float32."""
_PLAIN = (Tensor, torch.nn.Parameter)
_WIDE = (torch.float32, torch.float64)
_HALF = (torch.float16, torch.bfloat16)


class NormGroup(NamedTuple):
    """One norm for each of the parameters with these ids."""

    ids: Ids
    values: Values


def on_host(tensor: Tensor) -> bool:
    """Whether a value can be read without waiting for a device."""
    return tensor.is_cpu


def is_distributed(tensor: Tensor) -> bool:
    """Whether this is a DTensor, on which ordinary maths may start a collective."""
    return type(tensor) not in _PLAIN and hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """The elements that this rank holds, as a plain, dense and real tensor."""
    tensor = tensor.detach()
    if is_distributed(tensor):
        tensor = tensor.to_local()
    if tensor.layout is not torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    if is_freed(tensor):
        tensor = tensor.new_empty(0)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    result: Tensor = tensor
    return result


def _flat(tensor: Tensor) -> Tensor:
    """In memory order, so that channels-last and transposed tensors are not copied."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _exact(tensor: Tensor) -> float:
    """In float64, a chunk at a time. For the rare norm that float32 cannot hold."""
    if not tensor.any():
        return 0.0
    chunks = _flat(tensor).split(_CHUNK)
    return math.hypot(*(torch.linalg.vector_norm(chunk.double()).item() for chunk in chunks))


def _large(tensor: Tensor) -> float:
    """Norms of short rows, combined in float64."""
    flat = _flat(tensor)
    if flat.dtype not in _WIDE:
        return math.hypot(*(_large(chunk.float()) for chunk in flat.split(_CHUNK)))
    whole = len(flat) - len(flat) % _ROW
    rows = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1)
    total: float = torch.linalg.vector_norm(rows, dtype=torch.float64).item()
    if whole == len(flat):
        return total
    return math.hypot(total, torch.linalg.vector_norm(flat[whole:]).item())


def stacks(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Small tensors of one shape as rows, a few at a time. That is cheaper than a call for each."""
    if not (size := tensors[0].numel()):
        raise RuntimeError("their shapes have changed")
    most = max(1, _STACK // size)
    for start in range(0, len(tensors), most):  # This raises too, for shapes that differ.
        yield torch.stack(some := list(tensors[start : start + most])).reshape(len(some), -1)


def _route(tensor: Tensor) -> Route:
    """Tensors with equal routes are reduced together."""
    if type(tensor) not in _PLAIN or tensor.dtype not in _WIDE + _HALF:
        return ("odd", tensor.device, tensor.dtype)
    if not on_host(tensor):
        return ("device", tensor.device, tensor.dtype)
    return (
        ("large",) if tensor.numel() > _LARGE else ("half",) if tensor.dtype in _HALF else ("wide",)
    )


def _reduce(route: str, tensors: list[Tensor]) -> Values:
    if route == "odd":
        tensors = [local(tensor) for tensor in tensors]
        tensors = [t if t.dtype in _WIDE + _HALF else t.float() for t in tensors]
        route = "large" if on_host(tensors[0]) else "device"
    if route == "wide" and tensors[0].dtype in _HALF:  # The gradients of float32 master weights.
        route = "half"
    if route == "device":
        wider = {"dtype": torch.float32} if tensors[0].dtype in _HALF else {}
        return torch.stack(list(foreach_norm(tensors, 2, **wider)))
    if route == "large":
        values = [_large(tensor) for tensor in tensors]
    elif route == "alike":
        wide = (rows.float() if rows.dtype in _HALF else rows for rows in stacks(tensors))
        values = torch.cat([torch.linalg.vector_norm(rows, dim=1) for rows in wide]).tolist()
    else:
        values = []
        for start in range(0, len(tensors), _AT_ONCE):
            some = tensors[start : start + _AT_ONCE]
            values += map(
                Tensor.item, foreach_norm(some if route == "wide" else [t.float() for t in some])
            )
    if min(values) > TINY and sum(values) < math.inf:
        return values
    return [
        _exact(tensor) if value <= TINY or value == math.inf else value
        for value, tensor in zip(values, tensors, strict=True)
    ]


def _set_apart_alike(routes: dict[Route, dict[int, int]], parameters: Sequence[Tensor]) -> None:
    for route in (("wide",), ("half",)):
        shapes: dict[Route, list[int]] = {}
        for key, place in routes.get(route, {}).items():
            if (tensor := parameters[place]).dim() and 0 < tensor.numel() <= SMALL:
                shapes.setdefault(("alike", tensor.shape, tensor.dtype), []).append(key)
        for shape, keys in shapes.items():
            if len(keys) >= ALIKE:
                routes[shape] = {key: routes[route].pop(key) for key in keys}


class NormPlan:
    """How to read one list of parameters. It holds none of them."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.ids = frozenset(map(id, parameters))
        self.look = _look(parameters)
        routes: dict[Route, dict[int, int]] = {}
        for place, parameter in enumerate(parameters):
            if not torch.nn.parameter.is_lazy(parameter):
                routes.setdefault(_route(parameter), {})[id(parameter)] = place
            else:
                self.look = None
        if len(parameters) > FEW:
            _set_apart_alike(routes, parameters)
        self._groups = [
            (route[0], tuple(members), tuple(members.values())) for route, members in routes.items()
        ]
        self.is_simple = [*routes] == [("wide",)]
        """Whether one ``foreach_norm`` reads them all accurately."""

    def read(self, tensors: Sequence[Tensor | None]) -> list[NormGroup]:
        """Norms of one tensor for each parameter, such as its gradient. None is left out."""
        parts = []
        for route, ids, places in self._groups:
            present = [tensor for place in places if (tensor := tensors[place]) is not None]
            if len(present) < len(ids):
                pairs = zip(ids, places, strict=True)
                ids = tuple([key for key, place in pairs if tensors[place] is not None])
            if present:
                try:
                    parts.append(NormGroup(ids, _reduce(route, present)))
                except RuntimeError:  # Some are sparse. Looking first would cost every other model.
                    parts.append(NormGroup(ids, _reduce("odd", present)))
        return parts


def _look(parameters: Sequence[Tensor]) -> object:
    """Changes when a model is cast or moved."""
    return (parameters[0].dtype, parameters[0].device) if parameters else ()


class NormPlans:
    """A bounded cache of plans."""

    def __init__(self) -> None:
        self._known: dict[bytes, NormPlan] = {}

    def get(self, parameters: Sequence[Tensor]) -> NormPlan:
        """The plan for exactly these parameters."""
        key = struct.pack(f"{len(parameters)}P", *map(id, parameters))
        plan = self._known.get(key)
        if plan is None or plan.look != _look(parameters):
            if len(self._known) > 4096:
                self._known.clear()
            plan = self._known[key] = NormPlan(parameters)
        return plan

    def clear(self) -> None:
        """Forget all, since ids may have passed to new tensors."""
        self._known.clear()


def norms(tensors: Sequence[Tensor]) -> list[float]:
    """The norm of each tensor's local elements, now. This one does wait for a device."""
    found: dict[int, float] = {}
    with torch.no_grad():
        for ids, values in NormPlan(tensors).read(tensors):
            found.update(
                zip(ids, values if isinstance(values, list) else values.tolist(), strict=True)
            )
    return [found[id(tensor)] for tensor in tensors]


def scalar(tensor: Tensor) -> float | Tensor:
    """A one-element tensor's present value: a number if that is free, else a copy on the device."""
    if type(tensor) not in _PLAIN:
        tensor = local(tensor)
    if tensor.is_cpu:
        return float(tensor.item())
    return (tensor.detach().reshape(()) if tensor.dim() else tensor.detach()).clone()
