"""Small trainings, and ways to run scripts and `pug` for real."""

import atexit
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from click.testing import CliRunner
from torch import nn

import pulsegrad as pug
from pulsegrad.cli import pug as commands
from pulsegrad.config.settings import store_dir
from pulsegrad.store.listing import list_runs
from pulsegrad.store.reader import StoredRun
from tests import warm

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
DEVICES = ["cpu", "standin"] + ["cuda"] * (torch.cuda.device_count() > 0)
STACK_LIBRARIES = Path(sys.prefix, "stacks")
"""DeepSpeed and Keras are kept off the path: Accelerate would import DeepSpeed in every test."""


def use_stack_libraries():
    if str(STACK_LIBRARIES) not in sys.path:
        sys.path.append(str(STACK_LIBRARIES))


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))


def batch(size=16):
    x = torch.randn(size, 8)
    return x, x[:, :3].argmax(1)


def loss_of(model, size=16, device="cpu"):
    x, y = (tensor.to(device) for tensor in batch(size))
    return nn.functional.cross_entropy(model(x), y)


def train(steps=30, model=None, nan_at=None, each=lambda step: None, optimizer=None, device="cpu"):
    model = model or mlp()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(1, steps + 1):
        (loss_of(model, device=device) * (torch.nan if step == nan_at else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        each(step)
    return model


def recorded(steps=30, seed=0, model=None, nan_at=None, **settings):
    torch.manual_seed(seed)
    with pug.init(**settings) as session:
        train(steps, model, nan_at)
    return pug.load(session.run.id)


def stored_runs():
    """Oldest first."""
    return [StoredRun(entry.folder) for entry in reversed(list_runs(store_dir()))]


def warnings_of(run):
    return [finding.kind for finding in run.findings if finding.severity != "info"]


def cli(*arguments, code=0, **options):
    result = CliRunner().invoke(
        commands, [str(word) for word in arguments], catch_exceptions=False, **options
    )
    assert result.exit_code == code, result.output
    return result


def cli_json(*arguments):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(cli(*arguments, "--json").stdout, parse_constant=refuse)


if "LOCAL_RANK" in os.environ:
    # A gloo thread that frees its last tensor while Python shuts down aborts the rank.
    atexit.register(time.sleep, 0.3)

PRELUDE = "import os, sys, time, torch\nimport pulsegrad as pug\nfrom tests.helpers import *\n"


def script(code, name="script.py"):
    Path(name).write_text(PRELUDE + textwrap.dedent(code))
    return name


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(ROOT)} | extra


def execute(*command, code=0, timeout=300, **variables):
    done = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=environment(**variables),
    )
    assert code is None or done.returncode == code, (
        f"{done.returncode}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    )
    return done


_READ_AT_START = ("MALLOC_", "OMP_", "PYTHON", "TORCH_", "TORCHDYNAMO_")
_interpreters = {}


def warm_python(options, servers=1, modules=()):
    """A `python` that has torch loaded. There is one for each choice of start-up variables."""
    variables = environment(**{name: value for name, value in options.items() if name.isupper()})
    key = frozenset(item for item in variables.items() if item[0].startswith(_READ_AT_START))
    key |= set(modules)
    if key not in _interpreters:
        _interpreters[key] = warm.Interpreter(variables, modules)
    _interpreters[key].start(servers)
    return _interpreters[key].path


def warm_execute(*arguments, **options):
    """Runs `python` with these arguments, and with torch loaded."""
    return execute(warm_python(options), *arguments, **options)


def fine_tune(*arguments, **options):
    """The same, with Hugging Face's libraries loaded too."""
    modules = "peft", "transformers.trainer", "transformers.models.gpt2.modeling_gpt2"
    return execute(warm_python(options, modules=modules), *arguments, **options)


def python(source, cold=False, **options):
    """Runs a script. With `cold`, it imports torch itself: for tests of the order of imports."""
    return execute(sys.executable if cold else warm_python(options), script(source), **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, cold=False, **options):
    """The real launcher. Unless `cold`, it and its ranks start with torch loaded."""
    launch = ("--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port())
    if cold:
        return execute(BIN / "torchrun", *launch, *arguments, **options)
    command = warm_python(options, servers=2)
    launcher = (command, "-m", "torch.distributed.run")
    return execute(*launcher, *launch, *arguments, PYTHON_EXEC=str(command), **options)


def eventually(check, seconds=60):
    """Poll until it gives something true. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (answer := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return answer


def on_another_thread(work, *arguments):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work, *arguments).result()
