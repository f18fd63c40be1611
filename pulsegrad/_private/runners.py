"""The private names by which we know a sweep's trial, a pool's task and a notebook's cell.

These runners catch whatever the user's function raises, so no exit handler hears of it. Each
entry says how to recognise the runner on the stack, and how to be told that its trial has ended.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from pulsegrad._util.patching import swap

Ended = Callable[[BaseException | None], None]
_Locals = Mapping[str, Any]


def is_retrying(frame: FrameType | None) -> bool:
    """Whether it is Accelerate's, which trains again with a smaller batch when memory runs out."""
    return frame is not None and frame.f_globals.get("__name__") == "accelerate.utils.memory"


@dataclass(frozen=True)
class Runner:
    """A runner that is in the middle of a trial."""

    name: str
    hook: tuple[Any, str]
    """A function, as owner and name, that the runner calls on this thread after each trial."""
    error: Callable[[_Locals], BaseException | None]
    """What the trial raised, from the runner's variables at that moment."""
    functions: tuple[str, ...]
    """The names that the runner's function goes by."""
    config: Callable[[], Mapping[str, Any]] = field(default=dict)
    """The trial's hyperparameters."""
    is_only_trial: bool = False
    """True if the process ends with the trial, as under Hydra without ``--multirun``."""

    def listen(self, undo: ExitStack, ended: Ended) -> None:
        """Have ``ended`` called after each trial of this runner, on the trial's thread."""
        original, read_error, functions = getattr(*self.hook), self.error, self.functions

        def call(*args: Any, **kwargs: Any) -> Any:
            frame = next((f for f in _frames() if f.f_code.co_name in functions), None)
            if frame is not None:
                ended(read_error(_variables(frame)))
            return original(*args, **kwargs)

        swap(undo, *self.hook, call)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame := frame and frame.f_back:
        yield frame


def _variables(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that is read, and with it a task's results."""
    snapshot = frame.f_locals
    found = dict(snapshot)
    if type(snapshot) is dict:
        snapshot.clear()
    return found


def _optuna(module: Any, found: _Locals) -> Runner | None:
    trial = found.get("trial")
    return trial and Runner(
        "optuna",
        (module, "_tell_with_warning"),
        lambda now: now.get("func_err"),
        ("_run_trial",),
        lambda: {**trial.params, "trial": trial.number},
    )


def _hydra_error(now: _Locals) -> BaseException | None:
    job = now["ret"]
    return job._return_value if job.status.name == "FAILED" else None


def _hydra(module: Any, found: _Locals) -> Runner | None:
    config = found.get("task_cfg")
    if config is None:
        return None
    return Runner(
        "hydra",
        (module, "_flush_loggers"),
        _hydra_error,
        ("run_job", "_run_job"),
        # Resolving would run the user's own functions, which may draw random numbers.
        lambda: module.OmegaConf.to_container(config, resolve=False),
        is_only_trial=found.get("job_subdir_key") is None,
    )


def _task_error(now: _Locals) -> BaseException | None:
    """Executors report from their ``except`` block. Pools and joblib wrap the error as a result."""
    result = now["result"][1] if now.get("result") else now.get("r")
    is_wrapped = type(result).__name__.endswith("ExceptionWithTraceback")
    return getattr(result, "exc", None) if is_wrapped else now.get("e")


def _pool(module: Any, found: _Locals) -> Runner | None:
    """Its process may be terminated as soon as the result is out, so we come before that."""
    pipe = getattr(found.get("outqueue") or found.get("result_queue"), "_writer", None)
    if pipe is None or not (found.get("task") or found.get("call_item")):
        return None  # A pool of threads, or a worker's initializer.
    return Runner("pool", (pipe, "send_bytes"), _task_error, ("worker", "_process_worker"))


def _pytest(module: Any, found: _Locals) -> Runner:
    return Runner(
        "pytest",
        (module, "_update_current_test_var"),
        lambda now: getattr(sys, "last_value", None),
        ("pytest_runtest_teardown",),
    )


_RUNNERS: dict[tuple[str, str], Callable[[Any, _Locals], Runner | None]] = {
    ("optuna.study._optimize", "_run_trial"): _optuna,
    ("hydra.core.utils", "run_job"): _hydra,
    ("hydra.core.utils", "_run_job"): _hydra,
    ("multiprocessing.pool", "worker"): _pool,
    ("concurrent.futures.process", "_process_worker"): _pool,
    ("joblib.externals.loky.process_executor", "_process_worker"): _pool,
    ("loky.process_executor", "_process_worker"): _pool,
    ("_pytest.runner", "pytest_runtest_call"): _pytest,
}


def innermost_runner() -> Runner | None:
    """The runner whose trial this thread is in. One whose private names have changed is missed."""
    for frame in _frames():
        module = frame.f_globals.get("__name__", "")
        if recognise := _RUNNERS.get((module, frame.f_code.co_name)):
            runner = recognise(sys.modules[module], _variables(frame))
            if runner and hasattr(*runner.hook):
                return runner
    return None


def after_each_cell(undo: ExitStack, ended: Ended) -> bool:
    """Have ``ended`` called after each cell of IPython or Jupyter. False outside them."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return False

    def call(result: Any) -> None:
        ended(getattr(result, "error_in_exec", None))

    @undo.callback
    def unregister() -> None:
        with suppress(ValueError):
            shell.events.unregister("post_run_cell", call)

    shell.events.register("post_run_cell", call)
    return True
