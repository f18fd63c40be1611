"""Keeps an extra forward pass from touching anything that it did not make itself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pulsegrad._private import pytorch

_COLLECTIVES = ("c10d", "_c10d_functional", "_dtensor", "symm_mem")
_BATCH_NORMS = {"aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm"}


class Refused(BaseException):
    """The pass was about to leave a trace. A model's ``except Exception`` must not swallow this."""


class _Effects(NamedTuple):
    writes: tuple[tuple[int, str], ...]
    """The place and name of each argument that an operator writes to."""
    makes_new: bool
    """Whether its results have memory of their own."""
    communicates: bool
    is_batch_norm: bool


@lru_cache(maxsize=4096)
def effects_of(operator: Any) -> _Effects:
    """What an ATen operator does besides computing its result."""
    schema = pytorch.schema_of(operator)
    writes = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    aliases = any(result.alias_info is not None for result in schema.returns)
    makes_new = not aliases or schema.name == "aten::lift_fresh"  # That is torch.tensor().
    communicates = schema.name.startswith(_COLLECTIVES)
    return _Effects(writes, makes_new, communicates, schema.name in _BATCH_NORMS)


def written_openly(effects: _Effects, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator writes to, by its schema."""
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in effects.writes]


def written_quietly(effects: _Effects, args: Any) -> list[Tensor]:
    """The running statistics that batch norm updates, of which its schema says nothing."""
    is_training = effects.is_batch_norm and args[5]
    return list(_tensors(args[3:5])) if is_training else []


def _tensors(value: Any) -> Iterator[Tensor]:
    for item in value if isinstance(value, list | tuple) else (value,):
        if isinstance(item, Tensor):
            yield item


class Fence(pytorch.DispatchMode):  # type: ignore[misc]
    """Raises ``Refused`` before a write to an older tensor, a collective or a backward pass.

    Generators that operators are given get their state back at the end.
    """

    def __init__(self, own: Iterable[Tensor]) -> None:
        """``own`` are copies that were made for this pass."""
        super().__init__()
        self._own = set(map(pytorch.memory_id, own))
        self._generators: list[tuple[torch.Generator, Tensor]] = []

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for generator, state in reversed(self._generators):
            generator.set_state(state)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, effects = kwargs or {}, effects_of(operator)
        if effects.communicates:
            raise Refused("its forward pass communicates with other ranks")
        if pytorch.is_inside_backward():
            raise Refused("its forward pass runs a backward pass")
        for written in (*written_openly(effects, args, kwargs), *written_quietly(effects, args)):
            if not self._own.issuperset(map(pytorch.memory_id, _tensors(written))):
                raise Refused("its forward pass writes to a weight, or to a tensor that it keeps")
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Generator):
                self._generators.append((argument, argument.get_state()))
        result = operator(*args, **kwargs)
        if effects.makes_new:
            self._own.update(map(pytorch.memory_id, _tensors(result)))
        return result
