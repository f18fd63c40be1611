"""What an autograd node tells of its forward call, beyond the tensors that it saved."""

from __future__ import annotations

import re
from typing import Any

import torch

from pulsegrad._private.saved_tensors import saved_names

_FRAME = re.compile(r'\s*File "(.*)", line (\d+), in ')
_setting_names: dict[type, tuple[str, ...]] = {}


def _signed(value: Any) -> Any:
    """Autograd hands negative integers back as unsigned ones."""
    if isinstance(value, tuple):
        return tuple(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


def settings(node: Any) -> dict[str, Any]:
    """The plain values that a node saved, such as ``dim`` or ``exponent``."""
    kind = type(node)
    if kind not in _setting_names:
        names = [name.removeprefix("_saved_") for name in dir(node) if name.startswith("_saved_")]
        _setting_names[kind] = tuple(name for name in names if name not in saved_names(node))
    try:
        found = {name: _signed(getattr(node, f"_saved_{name}")) for name in _setting_names[kind]}
        if kind.__name__ == "IndexBackward0" and _has_no_hooks(node._raw_saved_indices):
            found["indices"] = node._saved_indices
    except RuntimeError:  # Freed, or changed in place: backward itself will say so.
        return {}
    return found


def _has_no_hooks(saved: Any) -> bool:
    """Reading a tensor that a hook has packed, as checkpointing does, would run that hook."""
    return all(getattr(item, "unpack_hook", True) is None for item in saved)


def function_name(operation: str) -> str:
    """An operation as torch's functions are spelt: "log_softmax" for "LogSoftmax"."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", operation).lower()


def forward_stack(node: Any) -> list[tuple[str, int]]:
    """The paths and lines that made a node under anomaly mode, innermost first."""
    frames = (_FRAME.match(text) for text in node.metadata.get("traceback_", ()))
    return [(frame[1], int(frame[2])) for frame in frames if frame][::-1]


def record_stacks(on: bool) -> None:
    """Have each new node remember its stack, with none of anomaly mode's checks, or end that."""
    torch.set_anomaly_enabled(on, not on)
