"""A model's names and parameters, held weakly so that a finished model can be collected."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import nn

from pulsegrad.records import ROOT, ModelInfo, ModuleInfo

_WRAPPER_ATTRIBUTES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_FACTOR = re.compile(r"(?:^|\.)lora_?(?:embedding_)?(?:a|b|up|down)(?:\.|$)", re.IGNORECASE)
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
        children = dict(module.named_children())
        inner = {"module"} if isinstance(module, _PARALLEL) else _WRAPPER_ATTRIBUTES
        if inner.isdisjoint(children):
            yield name or ROOT, module
        for key, child in children.items():
            yield from visit(name if key in inner else f"{name}.{key}" if name else key, child)

    return visit("", model)


def _role(module: nn.Module) -> str:
    for cls in type(module).__mro__:
        for role, pattern in _ROLES:
            if re.search(pattern, cls.__name__):
                return role
    return ""


def _adapted_layer(name: str, parameter_names: Iterable[str]) -> str | None:
    if match := _FACTOR.search(name):
        return name[: match.start()] or ROOT
    return name if any(_FACTOR.search(key) for key in parameter_names) else None


class Layout:
    """A snapshot of a model's structure. It is replaced when the parameters change.

    Modules that the user left out have no place in it, though their gradients still count
    towards the overall norm.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        wanted: Callable[[str], bool] = lambda name: True,
    ) -> None:
        self.model = weakref.ref(model)
        self.optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self.names: dict[int, str] = {}
        """Module names, by ``id(module)``."""
        self.owners: dict[int, str] = {}
        """The name of each parameter's first owner, by ``id(parameter)``."""
        self.left_out: set[int] = set()
        """The ids of the model's other parameters."""
        self._modules: dict[str, weakref.ref[nn.Module]] = {}
        infos = []
        for name, module in named_modules(model):
            own = dict(module.named_parameters(recurse=False))
            if not wanted(name):
                self.left_out.update(map(id, own.values()))
                continue
            fresh = [p for p in own.values() if id(p) not in self.owners]
            self.owners.update((id(p), name) for p in fresh)
            self.names[id(module)] = name
            self._modules[name] = weakref.ref(module)
            ready = [p for p in fresh if not nn.parameter.is_lazy(p)]
            trainable = [p for p in ready if p.requires_grad]
            infos.append(
                ModuleInfo(
                    name=name,
                    type=type(module).__name__,
                    parameters=sum(p.numel() for p in ready),
                    trainable=sum(p.numel() for p in trainable),
                    dtype=str((trainable or ready)[0].dtype).removeprefix("torch.")
                    if ready
                    else "",
                    role=_role(module),
                    adapter=_adapted_layer(name, own) if ready else None,
                )
            )
        self.left_out.difference_update(self.owners)
        self.info = ModelInfo(
            type=next((info.type for info in infos if info.name == ROOT), type(model).__name__),
            modules=tuple(infos),
            optimizers=tuple(dict.fromkeys(type(item).__name__ for item in optimizers)),
        )

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """The modules that are still alive, in order."""
        for name, reference in self._modules.items():
            if (module := reference()) is not None:
                yield name, module
