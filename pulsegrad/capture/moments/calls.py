"""Calls of a model, and of the modules inside it."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pulsegrad._private import pytorch
from pulsegrad.capture.tensors.devices import kind_of
from pulsegrad.capture.tensors.nested import holds, map_if_possible, named_tensors
from pulsegrad.records import ModuleInfo

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@cache
def device_random_state(device: torch.device) -> Callable[[], Tensor] | None:
    """A function that reads the state of an accelerator's default generator, if it has one."""
    if device.type in ("cpu", "meta"):
        return None
    read = getattr(torch.get_device_module(device.type), "get_rng_state", None)
    return partial(read, device) if read else None


class RandomState(NamedTuple):
    """The state of torch's default generators. Reading it does not wait for a device."""

    cpu: Tensor
    device: torch.device
    accelerator: Tensor | None
    """That of ``device``, unless it is the CPU."""

    @classmethod
    def now(cls, device: torch.device) -> RandomState:
        """The present state."""
        cpu = torch.default_generator.get_state()
        read = device_random_state(device)
        return cls(cpu, device, read() if read else None)

    def has_advanced(self) -> bool:
        """Whether random numbers have been drawn on the model's device since."""
        now = RandomState.now(self.device)
        if self.accelerator is not None and now.accelerator is not None:
            # Layer drop, for one, draws on the host in any mode.
            return not torch.equal(self.accelerator, now.accelerator)
        return not torch.equal(self.cpu, now.cpu)

    def restore(self) -> None:
        """Put the generators back in this state."""
        torch.set_rng_state(self.cpu)
        if self.accelerator is not None:
            torch.get_device_module(self.device.type).set_rng_state(self.accelerator, self.device)


@lru_cache(maxsize=256)
def _positional_names(cls: type[nn.Module]) -> tuple[str, ...]:
    try:
        parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    except (TypeError, ValueError, AttributeError):  # TorchScript's classes have no signature.
        return ()
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def is_computed(tensor: Tensor) -> bool:
    """Whether an argument of a call came out of an autograd graph, even if the call is cut loose."""
    return tensor.requires_grad and (tensor.grad_fn is not None or hasattr(tensor, "had_graph"))


def _has_graph(tensor: Tensor) -> bool:
    return tensor.requires_grad and not tensor.is_leaf


def _as_leaf(tensor: Tensor) -> Tensor:
    if not _has_graph(tensor):
        return tensor
    leaf = tensor.detach().requires_grad_()
    vars(leaf)["had_graph"] = True
    return leaf


def has_graph(args: Iterable[object], kwargs: Mapping[str, object]) -> bool:
    """Whether an argument of a call holds an autograd graph."""
    return any(holds(_has_graph, value) for value in (*args, *kwargs.values()))


def _changed(
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    test: Callable[[Tensor], bool],
    change: Callable[[Tensor], Tensor],
) -> _Arguments:
    """With ``change`` applied within each argument that holds a tensor which passes the test."""

    def changed(value: Any) -> Any:
        return map_if_possible(change, value) if holds(test, value) else value

    return tuple(map(changed, args)), {name: changed(value) for name, value in kwargs.items()}


def detached_arguments(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> _Arguments:
    """The same arguments of a call, with none that needs a gradient."""
    return _changed(args, kwargs, attrgetter("requires_grad"), Tensor.detach)


class ModelCall(NamedTuple):
    """A call from the training loop into the model, with all that it takes to make it again.

    The module is the whole model, or a part that the loop calls by itself.
    """

    reference: weakref.ref[nn.Module]
    """To the module, so that a call that is kept does not keep the model alive."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    random_state: RandomState
    """From just before the call. Its ``device`` is the model's."""
    autocast: torch.dtype | None
    """The dtype of the autocast region around the call, if any."""
    compiled: bool

    @property
    def module(self) -> nn.Module:
        """Without the wrappers of compile or DDP. It is alive at every moment of its step."""
        return cast(nn.Module, self.reference())

    @property
    def is_dry_run(self) -> bool:
        """Whether the model is on the meta device, where nothing is computed."""
        return kind_of(self.random_state.device) == "meta"

    def cut_loose(self) -> ModelCall:
        """The same call, fit to be kept: no backward pass may come to free its arguments' graphs."""
        if not has_graph(self.args, self.kwargs):
            return self
        with pytorch.hidden_from_modes():
            args, kwargs = _changed(self.args, self.kwargs, _has_graph, _as_leaf)
        return self._replace(args=args, kwargs=kwargs)

    def detached(self) -> ModelCall:
        """The same call, with no argument that needs a gradient."""
        args, kwargs = detached_arguments(self.args, self.kwargs)
        return self._replace(args=args, kwargs=kwargs)

    def arguments(self) -> dict[str, Any]:
        """All arguments, by their names in ``forward``, or by their place where it has none."""
        cls: type = type(self.module)
        names = _positional_names(cls)
        placed = {names[i] if i < len(names) else str(i): a for i, a in enumerate(self.args)}
        return {**placed, **self.kwargs}

    def tensors(self) -> dict[str, Tensor]:
        """The tensors among the arguments, by paths such as "input_ids" or "batch.labels"."""
        return {
            path: tensor
            for name, value in self.arguments().items()
            for path, tensor in named_tensors(value, name)
        }

    def first_tensor(self) -> Tensor | None:
        """The first of those."""
        return next(iter(self.tensors().values()), None)


class ModuleCall(NamedTuple):
    """A finished training call of one module, as the hooks of a sampled step see it."""

    name: str
    info: ModuleInfo
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    output: Any
    tensor: Tensor | None
    """The output's main floating-point tensor, detached."""
