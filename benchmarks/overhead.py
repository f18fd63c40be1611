"""CPU time over the bare loop's, background threads included: python -m benchmarks.overhead

A tool and the bare loop each train in a process of their own, and take turns on one core in short
blocks so that noise cancels. A block is charged all that its process does until its next block. The
first 10 steps are warm-up. A tracker's column is over a loop that logs its loss to that tracker
without PulseGrad. With --device cuda, wall time is measured instead.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from statistics import fmean, median

import torch

import pulsegrad as pug
from benchmarks.workloads import WORKLOADS, training

TARGETS = {"transformer": 1.05, "lora": 1.03, "deep": 1.06, "mlp": 1.20, "distilgpt2": 1.03}
TRACKERS = ("wandb", "mlflow", "tensorboard")
SINK_ALLOWANCE = 0.02


def _their_logging(tracker):
    if tracker == "wandb":
        import wandb

        wandb.init(mode="offline")
        return lambda step, loss: wandb.log({"loss": loss})
    if tracker == "mlflow":
        import mlflow

        mlflow.set_tracking_uri("sqlite:///mlflow.db")
        mlflow.start_run()
        return lambda step, loss: mlflow.log_metric("loss", loss, step)
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter()
    return lambda step, loss: writer.add_scalar("loss", loss, step)


def _serve(pipe, workload, tool, device, folder):
    if device == "cpu" and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.chdir(tempfile.mkdtemp(dir=folder))
    os.environ.update(
        WANDB_SILENT="true", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true"
    )
    tracker = tool.removeprefix("bare+")
    log = _their_logging(tracker) if tracker in TRACKERS else None

    def read_once():
        torch._foreach_norm([p.grad for p in parameters if p.grad is not None])

    model, step = training(WORKLOADS[workload], device, *[read_once] * (tool == "floor"))
    parameters = [p for p in model.parameters() if p.requires_grad]
    watched = tool in ("pulsegrad", "profile", *TRACKERS)
    sinks = [tool] * (tool in TRACKERS)
    session = pug.init(
        dir="store",
        sinks=sinks,
        profile=tool == "profile",
        disabled=not watched,
        discover_plugins=False,
    )
    clock, done, began, busy = time.process_time, 0, None, 0.0
    while True:
        steps = pipe.recv()
        if done <= 10:  # Connecting to a tracker is start-up, and is paid once.
            session.flush(60)
        pipe.send(None if began is None else busy if device != "cpu" else clock() - began)
        if not steps:
            return session.close()
        began, wall = clock(), time.perf_counter()
        for done in range(done + 1, done + steps + 1):  # noqa: B020
            loss = step()
            if log and done % 10 == 0:
                log(done, loss.item())
        if done <= 10:
            session.flush(60)
        if device != "cpu":
            torch.cuda.synchronize()
        pipe.send(busy := time.perf_counter() - wall)


def measure(workload, measured, device, seconds, block_seconds):
    """Seconds for each block of the bare loop and of the tool, and the steps in a block."""
    tools = [f"bare+{measured}" if measured in TRACKERS else "bare", measured]
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    times = {tool: [] for tool in tools}

    def turn(tool, steps):
        pipes[tool].send(steps)
        times[tool].append(pipes[tool].recv())
        return steps and pipes[tool].recv()

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for tool in tools:
            pipes[tool], theirs = context.Pipe()
            processes.append(
                context.Process(
                    target=_serve, args=(theirs, workload, tool, device, folder), daemon=True
                )
            )
            processes[-1].start()
            theirs.close()
        for tool in tools:
            turn(tool, 5)
        step_seconds = min(turn(tool, 5) for tool in tools) / 5
        steps = max(1, round(block_seconds / step_seconds))
        rounds = max(2, round(seconds / steps / step_seconds))
        for number in range(rounds + 1):
            for tool in tools[:: -1 if number % 2 else 1]:
                turn(tool, steps * (number < rounds))
        for process in processes:
            process.join()
    return *(times[tool][3:] for tool in tools), steps


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument(
        "--tools",
        nargs="+",
        default=["floor", "pulsegrad"],
        choices=["floor", "pulsegrad", "profile", *TRACKERS],
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=30, help="of training, for each process")
    parser.add_argument("--block-seconds", type=float, default=0.1)
    parser.add_argument("--repeats", type=int, default=1, help="pairs of processes, averaged")
    options = parser.parse_args()
    print(
        f"| Workload | Steps | Bare step | {' | '.join(options.tools)} | Target "
        f"|\n|{'---|' * (len(options.tools) + 4)}"
    )
    held = True
    for workload in options.workloads:
        ratios = {}
        for tool in options.tools:
            found = []
            for _ in range(options.repeats):
                bare, ours, steps = measure(
                    workload, tool, options.device, options.seconds, options.block_seconds
                )
                middle = median(a / b for a, b in zip(ours, bare, strict=True))
                found.append((middle, sum(ours) / sum(bare)))
                print(workload, tool, *(f"{ratio:.3f}" for ratio in found[-1]), file=sys.stderr)
            ratios[tool] = tuple(map(fmean, zip(*found, strict=True)))
        limits = {"pulsegrad": TARGETS[workload]}
        limits |= dict.fromkeys(
            TRACKERS, max(ratios.get("pulsegrad", [TARGETS[workload]])) + SINK_ALLOWANCE
        )
        held &= all(max(ratios[tool]) <= limit for tool, limit in limits.items() if tool in ratios)
        cells = " | ".join(f"{middle:.3f} / {total:.3f}" for middle, total in ratios.values())
        bare_ms = 1000 * median(bare) / steps
        print(
            f"| {workload} | {steps * len(bare)} | {bare_ms:.3g} ms | {cells} | "
            f"{TARGETS[workload]:.2f} |",
            flush=True,
        )
    print(
        "\nEach cell is the median over blocks / the total.",
        "The targets hold." if held else "A target is missed.",
    )
    sys.exit(not held)


if __name__ == "__main__":
    main()
