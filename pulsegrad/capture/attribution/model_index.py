"""A model's names and parameters, held weakly so that a finished model can be collected."""

from __future__ import annotations

import copy
import re
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice

import torch
from torch import nn

from pulsegrad._private.pytorch import children, own_parameters
from pulsegrad.capture.attribution import frameworks
from pulsegrad.capture.attribution.modes import has_modes
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.records import ROOT, ModelInfo, ModuleInfo

_FACTOR = re.compile(r"(?:^|\.)lora_?(?:embedding_)?(?:a|b|up|down)(?:\.|$)", re.IGNORECASE)
_ADAPTER = re.compile(r"lora|lowrank|adapter", re.IGNORECASE)
_ROLES = (
    ("batch_norm", "BatchNorm"),
    ("norm", "Norm"),
    ("dropout", "Dropout"),
    ("attention", "Attention"),
    ("embedding", "Embedding"),
    ("linear", "Linear|^Conv1D$"),
    ("conv", "^(Lazy)?Conv(Transpose)?[123]d$"),
    ("recurrent", "^(RNN|LSTM|GRU)"),
    ("activation", "ReLU|ELU|SiLU|Mish|Tanh|Sigmoid|Softplus|Softmax|Hard(swish|tanh)|Activation"),
)


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like the method, without wrappers: the same names under compile, DDP and checkpointing."""
    seen: set[int] = set()

    def visit(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if id(module) in seen:
            return
        seen.add(id(module))
        children = frameworks.children(module)
        inner = frameworks.wrapped_child(module) if children else None
        if inner not in children:
            yield name or ROOT, module
        for key, child in children.items():
            yield from visit(name if key == inner else f"{name}.{key}" if name else key, child)

    return visit("", model)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers, such as those of compile and DDP."""
    return next(named_modules(model))[1]


@lru_cache(maxsize=1024)
def _role(classes: tuple[type, ...]) -> str:
    for cls in (cls for cls in classes if not cls.__name__.endswith("Mixin")):
        for role, pattern in _ROLES:
            if re.search(pattern, cls.__name__):
                return role
    return ""


def _adapted_layer(name: str, parameter_names: Iterable[str]) -> str | None:
    if match := _FACTOR.search(name):
        return name[: match.start()] or ROOT
    return name if any(_FACTOR.search(key) for key in parameter_names) else None


def _holder(name: str, adapters: set[str]) -> str | None:
    """The hand-written adapter that a module is, or is a factor of."""
    parent, _, own = name.rpartition(".")
    if name in adapters:
        return name
    return parent if parent in adapters and not own.startswith(("base", "linear", "orig")) else None


def _parts_of_one(roots: Sequence[nn.Module]) -> dict[str, nn.Module]:
    """The modules of pipeline stages, which are one model each with other layers left out.

    Empty if some name has weights in two of them.
    """
    found: dict[str, nn.Module] = {}
    for root in roots:
        for name, module in named_modules(root):
            if name in found and own_parameters(module):
                return {}
            found.setdefault(name, module)
    return found


def class_name(module: nn.Module) -> str:
    """That of the user's own class, which ``fully_shard`` replaces with a subclass."""
    cls = type(module)
    is_replaced = cls.__bases__[0].__name__ == "FSDPModule" and cls.__name__.startswith("FSDP")
    return cls.__bases__[-1].__name__ if is_replaced else cls.__name__


def _prefixed(roots: Sequence[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Several modules that one optimizer trains are told apart by their class names."""
    types = [type(root).__name__ for root in roots]
    if len(set(types)) == 1 and (parts := _parts_of_one(roots)):
        yield from parts.items()
        return
    for place, root in enumerate(roots):
        number = types[: place + 1].count(types[place]) if types.count(types[place]) > 1 else ""
        for name, module in named_modules(root):
            prefix = f"{types[place]}{number}"
            yield prefix if name == ROOT else f"{prefix}.{name}", module


class _Holdings:
    """Which module each parameter belongs to, and its whole size, whatever a framework has done."""

    def __init__(self, roots: Sequence[nn.Module], modules: Iterable[nn.Module]) -> None:
        everything = {id(module): module for module in modules}
        everything |= {id(module): module for root in roots for module in root.modules()}
        self._declared: dict[int, list[tuple[torch.Tensor, int]]] = {}
        self.moved: set[int] = set()
        """The ids of the parameters that a framework has spoken for."""
        self.is_partitioned = False
        for module in everything.values():
            for owner, parameter, size in frameworks.whole_parameters(module):
                self._declared.setdefault(id(owner), []).append((parameter, size))
                self.moved.add(id(parameter))
                self.is_partitioned |= parameter.numel() != size

    def of(
        self, module: nn.Module, registered: Iterable[torch.Tensor], owned: Container[int]
    ) -> list[tuple[torch.Tensor, int]]:
        """A module's parameters with their sizes, but for those that are ``owned`` already."""
        plain = [p for p in registered if id(p) not in self.moved and id(p) not in owned]
        sized = [(p, 0 if nn.parameter.is_lazy(p) else p.numel()) for p in plain]
        # A flat parameter belongs to several modules. A tied one has its own size in each.
        declared = self._declared.get(id(module), ())
        return sized + [(p, size) for p, size in declared if id(p) not in owned or p.dim() == 1]


class ModelIndex:
    """A snapshot of a model's structure. It is replaced when the parameters change.

    Modules that the user left out have no place in it, though their gradients still count
    towards the overall norm.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        optimizers: Sequence[torch.optim.Optimizer] = (),
        wanted: Callable[[str], bool] = lambda name: True,
        outer: Sequence[nn.Module] = (),
    ) -> None:
        self.names: dict[int, str] = {}
        """Module names, by ``id(module)``."""
        self.owners: dict[int, str] = {}
        """The name of each parameter's first owner, by ``id(parameter)``."""
        self.ids: set[int] = set()
        """The ids of all the model's parameters, those left out included."""
        self.all_modules: set[int] = set()
        """The ids of all its modules, those left out included."""
        self.scripted = False
        """Whether TorchScript runs some of the trainable modules, where hooks see nothing."""
        self._modules: dict[str, weakref.ref[nn.Module]] = {}
        infos = []
        adapters: set[str] = set()
        named = list(named_modules(roots[0]) if len(roots) == 1 else _prefixed(roots))
        holdings = _Holdings([*roots, *outer], (module for _, module in named))
        self.ids |= holdings.moved
        self.is_partitioned = holdings.is_partitioned
        """Whether the model's parameters are flattened or cut up in place, as by FSDP1 and ZeRO 3."""
        self.all_modules |= {id(root) for root in roots if not frameworks.wrapped_child(root)}
        for name, module in named:
            if _ADAPTER.search(type(module).__name__) and len([*islice(module.modules(), 9)]) < 9:
                adapters.add(name)
            own = dict(module.named_parameters(recurse=False))
            self.ids.update(map(id, own.values()))
            self.all_modules.add(id(module))
            if not wanted(name) or id(module) in self.names:
                continue
            held = holdings.of(module, own.values(), self.owners)
            fresh = [p for p, _ in held]
            self.owners.update((id(p), name) for p in fresh)
            self.names[id(module)] = name
            self._modules[name] = weakref.ref(module)
            ready = [p for p in fresh if not nn.parameter.is_lazy(p)]
            trainable = [p for p in ready if p.requires_grad]
            self.scripted |= bool(trainable) and isinstance(module, torch.jit.ScriptModule)
            dtype = str((trainable or ready)[0].dtype).removeprefix("torch.") if ready else ""
            infos.append(
                ModuleInfo(
                    name=name,
                    type=class_name(module),
                    parameters=sum(size for _, size in held),
                    trainable=sum(size for p, size in held if p.requires_grad),
                    dtype=dtype,
                    role=_role(type(module).__mro__),
                    adapter=(_adapted_layer(name, own) or _holder(name, adapters))
                    if ready
                    else None,
                )
            )
        for optimizer in optimizers:
            if isinstance(optimizer, OptimizerView):
                self._add_stand_ins(optimizer)
        joined = " + ".join(map(class_name, roots))
        self.info = ModelInfo(
            type=next((info.type for info in infos if info.name == ROOT), joined),
            modules=tuple(infos),
            optimizers=tuple(dict.fromkeys(type(item).__name__ for item in optimizers)),
        )
        self.order = {info.name: place for place, info in enumerate(infos)}
        self.signature = self.current_signature()
        self.mode_dependent = [
            name for name, module in self.modules() if has_modes(self.info.by_name[name], module)
        ]
        """The modules that compute something else in eval mode."""
        self.last_with_modes = (
            self._modules[self.mode_dependent[-1]] if self.mode_dependent else None
        )

    def _add_stand_ins(self, view: OptimizerView) -> None:
        is_mine = False
        for key, (parameter, owner) in view.stands_for.items():
            if parameter in self.ids or owner in self.all_modules:
                is_mine = True
                self.ids |= {key, parameter}
                name = self.owners.get(parameter) if owner is None else self.names.get(owner)
                if name is not None:
                    self.owners[key] = name
                    self.owners.setdefault(parameter, name)
        if is_mine:
            self.ids |= view.holders

    def as_part_of(self, modules: Iterable[ModuleInfo]) -> ModelIndex:
        """A copy that lists these modules, of which the others are on other ranks."""
        whole = copy.copy(self)
        whole.info = replace(self.info, modules=tuple(modules))
        whole.order = {info.name: place for place, info in enumerate(whole.info.modules)}
        return whole

    def module(self, name: str) -> nn.Module | None:
        """A module, if it is still alive."""
        return self._modules[name]()

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """The modules that are still alive, in order."""
        for name, reference in self._modules.items():
            if (module := reference()) is not None:
                yield name, module

    def with_role(self, *roles: str) -> list[str]:
        """The names of the modules of these roles."""
        return [info.name for info in self.info.modules if info.role in roles]

    def current_signature(self) -> list[object]:
        """Differs from ``signature`` once a part is added, replaced, frozen, thawed or cast."""
        marks: list[object] = []
        for _, module in self.modules():
            marks += map(id, children(module))
            marks += [(id(p), p.requires_grad, p.dtype, type(p)) for p in own_parameters(module)]
        return marks
