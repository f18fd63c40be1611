"""Records as strict JSON, and back. Non-finite numbers become "NaN", "Infinity", "-Infinity"."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from pulsegrad.records import Finding, Run

SCHEMA_VERSION = 1
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


def jsonable(value: Any) -> Any:
    """Dataclasses, paths, arrays and the like as what ``json`` accepts."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [item.name for item in dataclasses.fields(value) if not item.name.startswith("_")]
        return {name: jsonable(getattr(value, name)) for name in names}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    return [jsonable(item) for item in value]


def dumps(value: Any) -> str:
    """Compact, strict and ASCII."""
    return json.dumps(jsonable(value), allow_nan=False)


def document(**content: Any) -> str:
    """A versioned JSON document, as the command line prints it."""
    body = jsonable({"schema_version": SCHEMA_VERSION, **content})
    return json.dumps(body, allow_nan=False, indent=2)


def run_json(run: Run) -> dict[str, Any]:
    """A run, without the lists of its modules, checks and earlier findings."""
    long = ("model", "looked_for", "earlier_findings")
    fields = {key: value for key, value in vars(run).items() if key not in long}
    return dict(jsonable(fields | {"model": run.model.type, "optimizers": run.model.optimizers}))


def finding_from(data: Mapping[str, Any]) -> Finding:
    """The inverse of ``jsonable``. Fields that a later version added are ignored."""
    known = {item.name for item in dataclasses.fields(Finding)}
    return Finding(**{key: value for key, value in data.items() if key in known})
