"""torch's global hooks around ``Optimizer.step``."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import optimizer as optimizers

from pulsegrad._private import pytorch
from pulsegrad.capture.intercept.listener import Listener


class OptimizerHooks:
    """There is one pair for the process, which may outlive a session."""

    listener: Listener | None = None
    handles: tuple[Any, ...] = ()

    @classmethod
    def point_at(cls, listener: Listener) -> None:
        """Report to this listener."""
        cls.listener = listener
        cls.handles = cls.handles or (
            optimizers.register_optimizer_step_pre_hook(_before),
            optimizers.register_optimizer_step_post_hook(_after),
        )

    @classmethod
    def release(cls, listener: Listener) -> None:
        """Stop reporting to it."""
        if cls.listener is not listener:
            return
        cls.listener = None
        # Removing a hook while torch runs through them would raise into training.
        if not listener.in_step and not pytorch.step_depth():
            for handle in cls.handles:
                handle.remove()
            cls.handles = ()


def _enter(optimizer: Any, args: Any, kwargs: Any) -> Any:
    listener = OptimizerHooks.listener
    return listener.enter_step(optimizer, args, kwargs) if listener else None


def _leave() -> None:
    if listener := OptimizerHooks.listener:
        listener.leave_step()


# Keeping the compiler out takes microseconds, so that is done only where it is at work.
_enter_uncompiled, _leave_uncompiled = pytorch.uncompiled(_enter), pytorch.uncompiled(_leave)


def _before(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling() or pytorch.frame_compiler():
        return _enter_uncompiled(optimizer, args, kwargs)
    listener = OptimizerHooks.listener
    return listener.enter_step(optimizer, args, kwargs) if listener else None


def _after(optimizer: Any, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling() or pytorch.frame_compiler():
        _leave_uncompiled()
    elif listener := OptimizerHooks.listener:
        listener.leave_step()


pytorch.skip_code(_before.__code__)
pytorch.skip_code(_after.__code__)
