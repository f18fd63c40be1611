"""Expert load and router entropy. torch is imported on use, since ``pug`` loads plugins without it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import pulsegrad as pug

if TYPE_CHECKING:
    from torch import Tensor, nn

_TOP_K = ("top_k", "topk", "num_experts_per_tok", "k")


def _is_router(name: str, module: nn.Module, parent: nn.Module) -> bool:
    """A child named like a router, beside one named like experts."""
    if name not in ("router", "gate", "gating"):
        return False
    return "Router" in type(module).__name__ or any(
        "expert" in key for key, _ in parent.named_children()
    )


@dataclass
class RouterProbe(pug.Probe):
    """``routers`` are globs for routers that are not recognised; ``top_k`` is for those that do not say."""

    routers: Sequence[str] = ()
    top_k: int | None = None
    name = "moe_router"

    def __post_init__(self) -> None:
        self._children: dict[int, tuple[bool, int | None]] = {}
        self._top_k: dict[str, int] = {}

    def watches(self, name: str, module: nn.Module) -> bool:
        # Parents come before their children.
        own = next((k for key in _TOP_K if isinstance(k := getattr(module, key, None), int)), None)
        recognised, inherited = self._children.pop(id(module), (False, None))
        for key, child in module.named_children():
            self._children[id(child)] = _is_router(key, child, module), own
        wanted = recognised or any(fnmatchcase(name, glob) for glob in self.routers)
        if wanted:
            self._top_k[name] = self.top_k or own or inherited or 1
        return wanted

    def forward(self, site: pug.Site) -> dict[str, Any] | None:
        import torch

        outputs = site.output if isinstance(site.output, tuple | list) else [site.output]
        tensors = [item for item in outputs if isinstance(item, torch.Tensor) and item.dim() > 1]
        scores = max(
            (t for t in tensors if t.is_floating_point()), key=lambda t: t.shape[-1], default=None
        )
        top_k = self._top_k[site.name]
        if scores is None or scores.shape[-1] <= top_k or not scores.numel():
            return None
        scores = scores.flatten(0, -2).float()
        tokens, experts = scores.shape
        # The router's own choice is the truth, if it gives one: it may add a bias or noise.
        given = (t for t in tensors if t.dtype is torch.int64 and t.shape[-1] == top_k)
        chosen: Tensor = next(given, scores.topk(top_k).indices).flatten()
        load = scores.new_zeros(experts).index_add_(0, chosen, scores.new_ones(len(chosen))) / len(
            chosen
        )
        already = (scores.min() >= 0) & ((scores.sum(-1) - 1).abs().max() < 1e-2)
        chances = torch.where(already, scores, scores.softmax(-1))
        even = top_k / experts
        return {
            "expert_load_max": load.max(),
            "expert_concentration": (load.topk(top_k).values.sum() - even) / (1 - even),
            "experts_idle_frac": (load == 0).float().mean(),
            "router_entropy": torch.special.entr(chances).sum(-1).mean() / math.log(experts),
            "routed_tokens": tokens,
        }
