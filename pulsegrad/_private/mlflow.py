"""Every private name of the MLflow client that we rely on."""

from __future__ import annotations

import sys
from typing import Any


def _fluent(name: str) -> Any:
    return getattr(sys.modules.get("mlflow.tracking.fluent"), name, None)


def run_of_any_thread() -> Any:
    """The latest active run. The public function sees this thread's alone."""
    find = _fluent("_get_latest_active_run")
    return find() if find else None


def experiment_id() -> str | None:
    """The experiment that ``start_run()`` would use."""
    find = _fluent("_get_experiment_id")
    return find() if find else None
