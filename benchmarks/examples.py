"""The per-example trackers on a million examples: python -m benchmarks.examples

If traintools is installed, its trackers of the same names are timed too, on 100,000.
"""

import importlib.util
import time
import tracemalloc

import torch

from pulsegrad import diagnostics

BATCH, CLASSES = 1024, 10


def feed(tracker, examples, named=False):
    """Two epochs. Returns the mean microseconds of an update."""
    logits, labels, spent, updates = (
        torch.randn(BATCH, CLASSES),
        torch.randint(CLASSES, (BATCH,)),
        0.0,
        0,
    )
    for _ in range(2):
        for ids in torch.randperm(examples).split(BATCH)[:-1]:
            ids = [f"example-{number}" for number in ids.tolist()] if named else ids
            began = time.perf_counter()
            tracker.update(ids, logits, labels, step=updates)
            spent, updates = spent + time.perf_counter() - began, updates + 1
    return 1e6 * spent / updates


def peak(make, named):
    tracemalloc.start()
    feed(make(), 1_000_000, named)
    size = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return size


if __name__ == "__main__":
    torch.set_num_threads(1)
    other = (
        importlib.import_module("traintools") if importlib.util.find_spec("traintools") else None
    )
    print(
        "| Tracker | Peak MB, integer ids | Peak MB, string ids | Update | traintools "
        "|\n|---|---|---|---|---|"
    )
    for name in ("AUMTracker", "EL2NTracker", "ExampleDynamicsTracker"):
        make = getattr(diagnostics, name)
        ours = feed(make(), 1_000_000)
        theirs = feed(getattr(other, name)(), 100_000) if other else None
        compared = f"{theirs:,.0f} µs ({theirs / ours:.0f} times)" if theirs else "not installed"
        print(
            f"| `{name}` | {peak(make, False):.0f} | {peak(make, True):.0f} | {ours:.0f} µs | "
            f"{compared} |",
            flush=True,
        )
