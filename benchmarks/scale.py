"""Memory, store size and answer times on long, wide and many runs: python -m benchmarks.scale [PART ...]"""

import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import patch

import psutil
import torch
from torch import nn

import pulsegrad as pug
from benchmarks import workloads

PUG = Path(sys.executable).with_name("pug")


def seconds(*command):
    """The best of three."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return min(times)


def describe(label, store):
    size = sum(path.stat().st_size for path in Path(store).glob("runs/*/*")) / 1e6
    page = (
        len(
            subprocess.run(
                [PUG, "report", "--dir", store, "-o", "-"], check=True, capture_output=True
            ).stdout
        )
        / 1e6
    )
    print(
        f"{label}: store {size:.1f} MB, summary {seconds(PUG, 'summary', '--dir', store):.2f} s, "
        f"report {page:.2f} MB"
    )


def long(folder):
    for steps in (10_000, 100_000):
        _, step = workloads.training(workloads.mlp)
        began = time.process_time()
        with pug.init(dir=f"{folder}/{steps}"):
            for done in range(1, steps + 1):
                step()
                if done == 10_000:
                    early = psutil.Process().memory_info().rss
            grown = (psutil.Process().memory_info().rss - early) / 1e6
        describe(
            f"{steps:,} steps in {time.process_time() - began:.1f} s, {grown:+.1f} MB since step "
            "10,000",
            f"{folder}/{steps}",
        )


class Block(nn.Sequential):
    def forward(self, x):
        return x + 0.05 * super().forward(x)


def wide(folder):
    for modules in (200, 2000):
        blocks = [
            Block(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(modules // 4)
        ]
        model = nn.Sequential(*blocks)
        _, step = workloads.training(
            lambda _, model=model: (model, lambda: model(torch.randn(32, 16)).square().mean())
        )
        began = time.process_time()
        with pug.init(dir=f"{folder}/{modules}"):
            for _ in range(300):
                step()
        describe(
            f"{modules:,} modules, 300 steps in {time.process_time() - began:.1f} s",
            f"{folder}/{modules}",
        )


def many(folder):
    _, step = workloads.training(workloads.mlp)
    with pug.init(dir=folder) as session:
        for _ in range(50):
            step()
    for copy in range(1, 1000):
        shutil.copytree(session.run.dir, f"{session.run.dir}{copy}")
        if copy in (99, 999):
            print(f"{copy + 1:,} runs: ls {seconds(PUG, 'ls', '--dir', folder):.2f} s")


def _peak(folder, watched):
    _, step = workloads.training(workloads.distilgpt2)
    with pug.init(dir=folder, disabled=not watched):
        for _ in range(6):
            step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def memory(folder):
    """How the heap fragments varies from run to run, unless large blocks are kept out of it."""
    for label, repeats, settings in (
        ("default allocator", 5, {}),
        ("large blocks mapped", 1, {"MALLOC_MMAP_THRESHOLD_": "131072"}),
    ):
        context = multiprocessing.get_context("spawn")
        with (
            patch.dict(os.environ, settings),
            ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
        ):
            bare, watched = (
                sorted(round(pool.submit(_peak, folder, on).result()) for _ in range(repeats))
                for on in (False, True)
            )
        print(
            f"distilgpt2, {label}: peak MB {bare} bare, {watched} watched "
            f"(medians {median(watched) / median(bare) - 1:+.1%})"
        )


def start(folder):
    timed = "import time; t = time.perf_counter(); import pulsegrad; print(1000 * (time.perf_counter() - t))"
    took = min(float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(3))
    print(f"import pulsegrad {took:.1f} ms, pug --help {1000 * seconds(PUG, '--help'):.0f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, memory, many, wide, long)}
    if set(sys.argv[1:]) - parts.keys():
        sys.exit(f"{__doc__}\nParts: {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
