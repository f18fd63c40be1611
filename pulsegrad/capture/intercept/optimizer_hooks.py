"""torch's global hooks around ``Optimizer.step``."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import optimizer as optimizers

from pulsegrad._private import pytorch
from pulsegrad._private.pytorch import frame_compiler
from pulsegrad.capture.intercept.on_update import OnUpdate


class OptimizerHooks:
    """There is one pair for the process, which may outlive a session."""

    listener: OnUpdate | None = None
    handles: tuple[Any, ...] = ()

    @classmethod
    def listen(cls, undo: ExitStack, listener: OnUpdate) -> None:
        """Report to this listener until ``undo`` closes."""
        cls.listener = listener
        undo.callback(cls._release, listener)
        cls.handles = cls.handles or (
            optimizers.register_optimizer_step_pre_hook(_before),
            optimizers.register_optimizer_step_post_hook(_after),
        )

    @classmethod
    def _release(cls, listener: OnUpdate) -> None:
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
    return listener.enter(optimizer, args, kwargs) if listener else None


def _leave() -> None:
    if listener := OptimizerHooks.listener:
        listener.leave()


# Keeping the compiler out takes microseconds, so that is done only where it is at work.
_enter_uncompiled, _leave_uncompiled = pytorch.uncompiled(_enter), pytorch.uncompiled(_leave)


def _before(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if is_dynamo_compiling() or frame_compiler():
        return _enter_uncompiled(optimizer, args, kwargs)
    listener = OptimizerHooks.listener
    return listener.enter(optimizer, args, kwargs) if listener else None


def _after(optimizer: Any, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling() or frame_compiler():
        _leave_uncompiled()
    elif listener := OptimizerHooks.listener:
        listener.leave()


pytorch.skip_code(_before.__code__)
pytorch.skip_code(_after.__code__)
