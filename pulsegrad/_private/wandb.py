"""Every private name of the W&B client that we rely on."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

_NETRC_FINDERS = (
    ("wandb.sdk.lib.wbauth.wbnetrc", "_get_netrc_file_path"),
    ("wandb.sdk.lib.apikey", "get_netrc_file_path"),
)


def before_finish(run: Any, callback: Callable[[int | None], None]) -> bool:
    """Have ``run.finish()`` call back with its exit code, while logging still works.

    False if this client cannot.
    """

    def hook() -> None:
        callback(sys._getframe(1).f_locals.get("exit_code"))

    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(hook, TeardownStage.EARLY))
    except (ImportError, AttributeError):
        return False
    return True


def netrc_path() -> str:
    """The file in which the client keeps its login. On Windows that is ``~/_netrc``."""
    for module, name in _NETRC_FINDERS:
        with suppress(ImportError, AttributeError):
            return str(getattr(import_module(module), name)())
    return os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")


def is_finished(run: Any) -> bool:
    """Reading ``run.step`` after this would block for 30 seconds."""
    return bool(getattr(run, "_is_finished", False))


def open_runs() -> list[Any]:
    """The unfinished runs, oldest first. One made with ``reinit="create_new"`` is not in ``wandb.run``."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    return list(getattr(setup, "_active_runs", ()))


@contextmanager
def unlisted(setup: Any, run_id: str) -> Iterator[None]:
    """Keep a run that starts meanwhile from being handed to the user's next ``wandb.init()``."""
    if (add := getattr(setup, "add_active_run", None)) is None:
        yield
        return
    setup.add_active_run = lambda run: None if run.id == run_id else add(run)
    try:
        yield
    finally:
        del setup.add_active_run


def tables_ask_server() -> bool:
    """Older clients ask the server about each table, unless the user's runs are offline."""
    module: Any = sys.modules.get("wandb.sdk.data_types.base_types.wb_value")
    names = ("_server_accepts_client_ids", "_is_maybe_offline")
    return all(hasattr(module, name) for name in names) and not module._is_maybe_offline()
