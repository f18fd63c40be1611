"""One run's model with its optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Sequence, Set
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pulsegrad._private.saved_tensors import is_freed
from pulsegrad._util.distributed import in_group
from pulsegrad._util.globs import selector
from pulsegrad.capture.attribution import frameworks
from pulsegrad.capture.attribution.model_index import ModelIndex
from pulsegrad.capture.attribution.model_search import parameters_of
from pulsegrad.capture.attribution.optimizer_view import OptimizerView, real_optimizer
from pulsegrad.capture.attribution.optimizers import TrackedOptimizer
from pulsegrad.capture.attribution.sharding import Sharding
from pulsegrad.capture.attribution.step_numbers import StepNumbers
from pulsegrad.config.settings import Settings


class TrainedModel:
    """Knows what is being trained, and by what. It holds the model and the optimizers weakly."""

    index: ModelIndex
    reach: Set[int]
    """The ids of the parameters by which a loss is known to be this run's."""
    gathered: Set[int] = frozenset()
    """Those of the tensors that a loss reaches in their place, if the model is sharded."""
    in_graphs: Set[int]
    """Both together."""

    def __init__(self, roots: Sequence[nn.Module], settings: Settings) -> None:
        self.optimizers: dict[int, TrackedOptimizer] = {}
        """By ``id(optimizer)``."""
        self.expected: Set[int] = frozenset()
        """The ids of the optimizers that are expected to take part in a step."""
        self.numbering = StepNumbers(settings.step)
        self.sharding = Sharding()
        self.shares_optimizer = False
        """Whether one of its optimizers also trains another run's model."""
        self.has_rival = False
        """Whether another model is trained in turn with this one, as in a GAN."""
        self._roots = [weakref.ref(root) for root in roots]
        self._outer: list[weakref.ref[nn.Module]] = []
        self._wanted: Callable[[str], bool] = selector(settings.include, settings.exclude)
        self._narrowed = False
        self.refresh(force=True)

    @property
    def roots(self) -> list[nn.Module]:
        """The outermost modules that are still alive. Most runs have one."""
        return [root for reference in self._roots if (root := reference()) is not None]

    @property
    def outer(self) -> list[nn.Module]:
        """The wrappers around a model that the user named without them."""
        return [module for reference in self._outer if (module := reference()) is not None]

    @property
    def hides_gradients(self) -> bool:
        """Whether gradients reach the update by a way of the framework's or the loop's own."""
        views = (item for item in self.live_optimizers() if isinstance(item, OptimizerView))
        return bool(self.sharding.unsupported) or any(view.hides_gradients for view in views)

    @property
    def steps_itself(self) -> bool:
        """Whether a framework's method, or the loop, applies the update."""
        optimizers = map(real_optimizer, self.live_optimizers())
        return any(isinstance(item, OptimizerView) for item in optimizers)

    @property
    def hides_weights(self) -> bool:
        """Whether the model's parameters are not its whole weights."""
        return bool(self.sharding.unsupported) or self.index.is_partitioned

    @property
    def is_between_shapes(self) -> bool:
        """Whether its weights cannot be read in this step. See ``OptimizerView.blind``."""
        return any(getattr(item, "is_blind", False) for item in self.live_optimizers())

    def wrap_in(self, outer: Sequence[nn.Module]) -> None:
        """These modules hold the model."""
        self._outer = [weakref.ref(module) for module in outer if module not in self.roots]

    def note_rival(self) -> None:
        """Another model has stepped between two of this one's steps."""
        self.has_rival = True

    def share_optimizer(self, shared: bool) -> None:
        """Say whether its newest optimizer also trains another run's model."""
        self.shares_optimizer = shared

    def narrow(self, wanted: Callable[[str], bool]) -> None:
        """Leave some of the model's modules to another run. ``refresh`` must follow."""
        earlier, self._narrowed = self._wanted, True
        self._wanted = lambda name: earlier(name) and wanted(name)

    def refresh(self, force: bool = False) -> bool:
        """Index the model again if it has changed. True if there is a new index."""
        if not force and self.index.current_signature() == self.index.signature:
            return False
        if not (roots := self.roots):
            return False
        self.index = ModelIndex(roots, self.live_optimizers(), self._wanted, self.outer)
        self.reach = self.index.owners.keys() if self._narrowed else self.index.ids
        self.find_gathered()
        return True

    def find_gathered(self) -> None:
        """They exist only once the model has run."""
        modules = (module for root in self.roots for module in root.modules()) if in_group() else ()
        self.gathered = {id(p) for m in modules for p in frameworks.gathered_parameters(m)}
        self.in_graphs = {*self.reach, *self.gathered} if self.gathered else self.reach

    def track(self, optimizer: Optimizer, scheduler: Any = None) -> TrackedOptimizer:
        """Know this optimizer from now on."""
        tracked = self.optimizers.get(id(optimizer))
        if tracked is None or tracked.optimizer() is not optimizer:
            tracked = self.optimizers[id(optimizer)] = TrackedOptimizer(optimizer, scheduler)
        return tracked

    def expect(self, optimizers: Iterable[int]) -> None:
        """Set the optimizers that make up a step."""
        self.expected = frozenset(optimizers)

    def forget(self, key: int) -> TrackedOptimizer | None:
        """Drop the optimizer with this id, if it is known."""
        return self.optimizers.pop(key, None)

    def live_optimizers(self) -> list[Optimizer]:
        """Its optimizers that are still alive, whether or not they have stepped."""
        found = (tracked.optimizer() for tracked in self.optimizers.values())
        return [optimizer for optimizer in found if optimizer is not None]

    def optimized_ids(self, stepped: bool = False) -> set[int]:
        """The ids of the parameters of its optimizers, even gone ones, or of those that stepped."""
        wanted = (tracked for tracked in self.optimizers.values() if tracked.met or not stepped)
        return {key for tracked in wanted for key in tracked.ids}

    def parameters(self, among: Container[int] | None = None) -> list[Tensor]:
        """Those of all optimizers that have stepped, or of the ones with these ids."""
        found: dict[int, Tensor] = {}
        for key, tracked in self.optimizers.items():
            optimizer = tracked.optimizer()
            if optimizer is not None and tracked.met and (among is None or key in among):
                found.update((id(p), p) for p in self.share_of(optimizer))
        return list(found.values())

    def share_of(self, optimizer: Optimizer) -> list[Tensor]:
        """An optimizer's parameters, as far as they are this run's."""
        found = parameters_of(optimizer)
        if self.sharding.may_free_weights:
            # An optimizer that was built while FSDP had gathered the weights holds those copies.
            found = [p for p in found if not is_freed(p)]
        return [p for p in found if id(p) in self.reach] if self.shares_optimizer else found

    def is_training(self) -> bool:
        """Whether the model as a whole is in training mode."""
        return getattr(self._roots[0](), "training", True)

    def modes(self) -> tuple[bool, object]:
        """The mode of the model, and of its last layer that has modes. Either may be flipped."""
        last = self.index.last_with_modes
        mode = getattr(self._roots[0](), "training", True)
        return mode, last and getattr(last(), "training", None)
