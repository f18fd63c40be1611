"""Every private torch name that capture relies on. Each is looked for, and has a fallback."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import reduce, wraps
from importlib import import_module
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from pulsegrad._private.python import stack_of
from pulsegrad._util.patching import swap

missing: dict[str, str] = {}
"""For each name that this torch lacks, what is lost with it."""


def _find(module: str, path: str, loss: str, fallback: Any) -> Any:
    try:
        return reduce(getattr, path.split("."), import_module(module))
    except (ImportError, AttributeError):
        if loss:
            missing[f"{module}.{path}"] = loss
        return fallback


def _each_norm(tensors: Sequence[Tensor], order: int = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


foreach_norm: Callable[..., Sequence[Tensor]] = _find(
    "torch", "_foreach_norm", "norms are not batched", _each_norm
)
graph_task: Callable[[], int] = _find(
    "torch", "_C._current_graph_task_id", "checkpointed passes may count twice", lambda: -1
)
is_tracing: Callable[[], bool] = _find(
    "torch", "_C._is_tracing", "each step costs a little more", vars(torch.jit)["is_tracing"]
)
"""Whether ``torch.jit.trace`` is at work."""
sequence_number: Callable[[], int] = _find(
    "torch.autograd", "_get_sequence_nr", "operations are not placed in modules", lambda: 0
)
is_transformed: Callable[[Tensor], bool] = _find(
    "torch",
    "_C._functorch.is_functorch_wrapped_tensor",
    "vmap may switch activations off",
    lambda tensor: False,
)
is_transforming: Callable[[], bool] = _find(
    "torch", "_C._are_functorch_transforms_active", "vmap may switch checks off", lambda: False
)
"""Whether this thread is inside ``vmap``, ``grad`` or another of ``torch.func``."""
is_autocasting: Callable[[], bool] = _find(
    "torch", "_C._is_any_autocast_enabled", "each step costs a little more", lambda: True
)
set_grad_enabled: Callable[[bool], object] = _find(
    "torch", "_C._set_grad_enabled", "each step costs a little more", torch.set_grad_enabled
)
_dispatch_depth: Callable[[], int] = _find(
    "torch", "_C._len_torch_dispatch_stack", "sampling is slower", lambda: 1
)
_without_modes: Any = _find(
    "torch.utils._python_dispatch", "_disable_current_modes", "activations are not observed", None
)
_NOTHING = nullcontext()
CAN_HIDE = _without_modes is not None
HOOK_CHECK = "_has_any_global_hook"
"""A compiled wrapper calls it first of all, and warns if there is such a hook."""
GROUP_SETTER = "_update_default_pg"
if torch.distributed.is_available():
    _find(
        "torch.distributed.distributed_c10d", GROUP_SETTER, "a job's last norms may be lost", None
    )
_compiled: Any = _find(
    "torch._dynamo.convert_frame", "input_codes", "compiled models are not recognised", None
)
frame_compiler: Callable[[], object] = _find(
    "torch._C._dynamo.eval_frame",
    "get_eval_frame_callback",
    "",  # torch 2.5 lacks it, which costs microseconds.
    lambda: True,
)
"""Something if this thread is inside a compiled function, where each new frame may be compiled."""
skip_code: Callable[[CodeType], None] = _find(
    "torch._dynamo.eval_frame",
    "skip_code",
    "a compiled step may get one more graph",
    lambda _: None,
)
"""Keeps a function from being compiled by itself. Its caller's graph may still take it in."""
_TRACED = ("FakeTensor", "FunctionalTensor")
CompiledModule: Any = _find(
    "torch._dynamo.eval_frame", "OptimizedModule", "a compiled model's batches are not seen", None
)
_compile_callbacks: Any = _find(
    "torch._dynamo.callback", "callback_handler", "the first step's batch is not seen", None
)
LoaderIterator: Any = _find(
    "torch.utils.data.dataloader", "_BaseDataLoaderIter", "data set rows are not known", None
)
running_node: Callable[[], Any] = _find(
    "torch", "_C._current_autograd_node", "a NaN in backward gets no line", lambda: None
)
DispatchMode: Any = _find(
    "torch.utils._python_dispatch", "TorchDispatchMode", "a NaN gets no line", object
)
uncompiled: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
outside_compiler = uncompiled(lambda work, *arguments: work(*arguments))
"""Calls our own code where torch.compile will not trace it."""


def not_compiled(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper that is not compiled by itself. What torch calls within it is, as it would be."""
    skip_code(wrapper.__code__)
    return wraps(original)(wrapper)


def before_compiling(undo: ExitStack, callback: Callable[[], None]) -> bool:
    """Have torch.compile call this before it traces anything. False if that cannot be done.

    A registered callback would not do: ``torch.compiler.reset()`` drops those.
    """
    if (original := getattr(_compile_callbacks, "run_start_callbacks", None)) is None:
        return False

    def run_start_callbacks(*args: Any) -> Any:
        callback()
        return original(*args)

    swap(undo, _compile_callbacks, "run_start_callbacks", run_start_callbacks)
    return True


compiled_call: Callable[[torch.nn.Module], object] = attrgetter("_compiled_call_impl")
"""Something if ``module.compile()`` has been called."""


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether a call of the module runs compiled code."""
    wrapper = CompiledModule is not None and isinstance(module, CompiledModule)
    return wrapper or compiled_call(module) is not None


def running_eagerly() -> AbstractContextManager[Any]:
    """Inside, compiled functions run as plain Python, and nothing is compiled."""
    if hasattr(torch.compiler, "set_stance"):
        stance: AbstractContextManager[Any] = torch.compiler.set_stance("force_eager")
        return stance
    # torch 2.5: every compiled function switches the compiler on through this one.
    frames: Any = import_module("torch._dynamo.eval_frame")
    undo, switch = ExitStack(), frames._maybe_set_eval_frame
    swap(undo, frames, "_maybe_set_eval_frame", lambda callback: switch(None))
    return undo


def hidden_from_modes() -> AbstractContextManager[Any]:
    """Selective checkpointing replays operators by index, so it must not see ours."""
    return _without_modes() if _dispatch_depth() else _NOTHING


def is_real(tensor: Tensor) -> bool:
    """False on the meta device, and for what compilers and function transforms trace with."""
    traced = type(tensor) is not Tensor and type(tensor).__name__ in _TRACED
    return not (traced or tensor.is_meta or is_transformed(tensor))


def compiled_forward() -> bool:
    """Whether torch.compile has traced anything besides an optimizer's step."""
    for reference in _compiled.seen if _compiled else ():
        code = reference()
        if code is None or "optim" in code.co_filename.replace("\\", "/").split("/")[-2:-1]:
            continue
        if "step" not in code.co_names or "backward" in code.co_names:
            return True
    return False


def version(tensor: Tensor) -> int:
    """A number that rises with each write in place."""
    return int(getattr(tensor, "_version", 0))


known_version: Callable[[Tensor], int] = attrgetter("_version")
"""The same but quicker, for a tensor that was not made in inference mode."""


def memory_id(tensor: Tensor) -> int:
    """Equal for tensors that share their memory, for as long as one of them lives."""
    if tensor.layout is not torch.strided:
        return int(tensor._cdata)
    return int(tensor.untyped_storage()._cdata)


def schema_of(operator: Any) -> Any:
    """The arguments and results of an operator that a dispatch mode is given."""
    return operator._schema


def scale_of(scaler: Any) -> Tensor | None:
    """A GradScaler's scale, where it lives. The public getter waits for the device."""
    scale: Tensor | None = getattr(scaler, "_scale", None)
    return scale


def node_number(node: Any) -> int:
    """The place of an autograd node in the order of the forward pass."""
    return int(node._sequence_nr())


_saved_names: dict[type, tuple[str, ...]] = {}


class _SavedHooks:
    """Before torch 2.8 a saved tensor does not tell whether reading it would run a hook."""

    hidden = not hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
    used = False
    """There, whether such a hook has been in use. From then on, no saved tensor is read."""


def watch_saved_hooks(undo: ExitStack, first_use: Callable[[], None]) -> None:
    """On such a torch, call back when checkpointing or offloading first hides saved tensors."""
    if not _SavedHooks.hidden:
        return
    context = torch.autograd.graph.saved_tensors_hooks
    original, _SavedHooks.used = context.__enter__, False

    def enter(self: Any) -> None:
        original(self)
        if not _SavedHooks.used and self.unpack_hook is not unpack_kept:
            _SavedHooks.used = True
            first_use()

    skip_code(enter.__code__)
    swap(undo, context, "__enter__", enter)


def unpack_kept(tensor: Tensor | None) -> Tensor:
    """The unpack hook of our own passes, which keep only some tensors. ``saved`` may run it."""
    if tensor is None:
        raise RuntimeError("this pass keeps no tensors for backward")
    return tensor


def saved(node: Any, name: str) -> Tensor | None:
    """A tensor that a node saved for backward, unless reading it would run a hook (recompute)."""
    raw = getattr(node, f"_raw_saved_{name}", None)
    hook = getattr(raw, "unpack_hook", None)
    if raw is None or _SavedHooks.used or hook not in (None, unpack_kept):
        return None
    try:
        value = getattr(node, f"_saved_{name}", None)  # A custom function has only the raw one.
    except RuntimeError:  # Freed, or changed in place: backward itself will say so.
        return None
    return value if isinstance(value, Tensor) and not is_freed(value) else None


def is_freed(tensor: Tensor) -> bool:
    """Whether FSDP has freed the memory of a weight that it gathered. Reading it would crash."""
    try:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
        return is_plain and not tensor.untyped_storage().size() and tensor.numel() > 0
    except RuntimeError:  # It is sparse, or being transformed.
        return False


def saved_names(node: Any) -> tuple[str, ...]:
    """The names that ``saved`` may be asked for."""
    if type(node) not in _saved_names:
        names = [name for name in dir(node) if name.startswith("_raw_saved_")]
        _saved_names[type(node)] = tuple(name.removeprefix("_raw_saved_") for name in names)
    return _saved_names[type(node)]


def all_saved(node: Any) -> Iterator[tuple[str, Tensor]]:
    """Each readable saved tensor, with its name."""
    for name in saved_names(node):
        if (tensor := saved(node, name)) is not None:
            yield name, tensor


def saved_setting(node: Any, name: str) -> Any:
    """A plain value that a node saved, such as an attention's scale; None if it has none."""
    return getattr(node, f"_saved_{name}", None)


def children(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Direct children, read without running the module's code. It may be half built."""
    return [child for child in _table(module, "_modules").values() if child is not None]


def own_parameters(module: torch.nn.Module) -> list[Tensor]:
    """Direct parameters, read in the same way."""
    return [value for value in _table(module, "_parameters").values() if value is not None]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    """The hooks that run before and after the module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def buffer_table(module: torch.nn.Module) -> Any:
    """The module's own buffers by name. Assigning to it runs none of the module's code."""
    return module._buffers


def clones(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of many tensors, made with few kernels."""
    copies = [torch.empty_like(tensor, requires_grad=False) for tensor in tensors]
    copy_all(copies, tensors)
    return copies


def copy_all(targets: list[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, with few kernels."""
    with torch.no_grad():
        if targets:
            torch._foreach_copy_(targets, list(sources))


def _table(module: torch.nn.Module, name: str) -> Any:
    return object.__getattribute__(module, "__dict__").get(name) or {}


def step_depth() -> int:
    """How many calls of ``Optimizer.step`` are on this thread's stack."""
    frame: Any = sys._getframe()
    depth = 0
    while frame := frame.f_back:
        code = frame.f_code
        depth += "wrapper" in code.co_name and code.co_filename == _OPTIMIZER_FILE
    return depth


_OPTIMIZER_FILE = sys.modules[torch.optim.Optimizer.__module__].__file__


def training_stack() -> list[FrameType]:
    """This thread's frames, innermost first, then those of the thread that it does backward for.

    Backward on a device runs on a thread of autograd's, and so does an optimizer stepped in it.
    """
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if graph_task() == -1 or _is_in_backward(frames):
        return frames
    others = (stack_of(thread.ident) for thread in threading.enumerate() if thread.ident)
    callers = list(filter(_is_in_backward, others))
    return frames + callers[0] if len(callers) == 1 else frames


def _is_in_backward(frames: Sequence[FrameType]) -> bool:
    return any(frame.f_code.co_name == "_engine_run_backward" for frame in frames)


def stepping_optimizer(optimizer: Any) -> Any:
    """The optimizer that hooks will hear of. A wrapper that skipped ``__init__`` fires none."""
    while "_optimizer_step_pre_hooks" not in vars(optimizer):
        inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "base_optimizer", None)
        if inner is None or inner is optimizer:
            break
        optimizer = inner
    return optimizer


def forget_forward_hook(handle: Any) -> None:
    """Remove a global forward hook. torch leaves an entry, by which it would go on warning."""
    handle.remove()
    getattr(torch.nn.modules.module, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)


def _inner_function(name: str) -> Any:
    """The closure cell through which even an earlier import of a clipping function calls it."""
    function = getattr(torch.nn.utils, name, None)
    names = function.__code__.co_freevars if function else ()
    if function and "func" in names:
        return function.__closure__[names.index("func")]
    missing[f"the closure of {name}"] = "gradients may be read after clipping"
    return None


CLIPS_IN_ONE = not hasattr(torch.nn.utils, "clip_grads_with_norm_")
"""torch 2.5 takes the norm and clips in one function."""
NORM_CLIPPING = _inner_function("clip_grad_norm_" if CLIPS_IN_ONE else "clip_grads_with_norm_")
VALUE_CLIPPING = _inner_function("clip_grad_value_")


def loader_dataset(iterator: Any) -> Any:
    """The data set of a ``DataLoader``'s iterator."""
    return getattr(iterator, "_dataset", None)


def loader_workers(iterator: Any) -> int:
    """How many worker processes it has."""
    return int(getattr(iterator, "_num_workers", 0))


def loader_sampler(iterator: Any) -> Any:
    """Its sampler of single indices, inside any samplers of batches."""
    sampler = getattr(iterator, "_index_sampler", None)
    for _ in range(3):
        inner = getattr(sampler, "__dict__", {})
        sampler = inner.get("batch_sampler", inner.get("sampler", sampler))
    return sampler


def loader_claimed_rows(iterator: Any) -> int | None:
    """The length of its iterable data set, if the script has asked for that."""
    return getattr(iterator, "_IterableDataset_len_called", None)


def loader_next_task(iterator: Any) -> int | None:
    """The number under which its workers get the next indices. None without workers."""
    return getattr(iterator, "_send_idx", None)


def loader_tasks(iterator: Any) -> Any:
    """The numbers of the batches that were sent to its workers and not handed out yet."""
    return getattr(iterator, "_task_info", ())


def default_store() -> Any:
    """The key-value store of the default process group, or None."""
    getter = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return getter() if getter else None


def parameter_table(module: torch.nn.Module) -> dict[str, Tensor]:
    """The module's own parameters by name, read without running its code."""
    return {name: p for name, p in _table(module, "_parameters").items() if p is not None}


def unsaved_buffers(module: torch.nn.Module) -> set[str]:
    """The names of the module's own buffers that no state dict holds."""
    return set(_table(module, "_non_persistent_buffers_set"))


def saved_by_function(node: Any) -> list[Tensor]:
    """What a custom function, such as a compiled graph, saved. Empty if reading would run a hook."""
    try:
        raw = getattr(node, "_raw_saved_tensors", ())
        if not raw or any(getattr(item, "unpack_hook", True) is not None for item in raw):
            return []
        return [tensor for tensor in node.saved_tensors if tensor is not None]
    except RuntimeError:
        return []
