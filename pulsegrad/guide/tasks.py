"""Answers to "how do I ...?" that are a command or an argument, and not a kind of finding."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    """Something that users want done, and what does it."""

    name: str
    type: str
    """command, or setting for an argument of ``init``."""
    meaning: str
    code: str
    asked_as: tuple[str, ...]


TASKS = (
    Task(
        "pug check",
        "command",
        "Runs your script for a few dozen steps with every check on, and prints a checklist.",
        "pug check train.py ARGS",
        (
            "test a training script before a long or expensive job",
            "dry run, preflight or sanity check before renting gpus",
            "a linter for training loops",
            "is my training set up correctly, is there a bug in my loop",
            "loss goes down but the model is bad",
            "low loss but the output is poor",
            "the model is worse after fine-tuning",
        ),
    ),
    Task(
        "pug incident",
        "command",
        "Shows a bad step's line of code, and its rows of data with their losses and text.",
        "pug incident",
        (
            "which examples caused the spike",
            "which example or batch caused the nan",
            "what was in the batch at that step",
            "see, read or inspect the batch behind a bad step",
            "which line of code or operation made the nan",
            "reproduce a nan or a spike from the saved batch",
            "is it the data or faulty hardware",
        ),
    ),
    Task(
        "pug compare",
        "command",
        "Sets runs side by side: the settings that differ, the metrics and the verdicts.",
        "pug compare --sort val_loss",
        (
            "which run of a sweep is best",
            "find the best run",
            "a leaderboard of experiments by a metric",
            "which hyperparameters won",
            "a table of runs with their settings and results",
            "overlay the curves of several runs",
        ),
    ),
    Task(
        "pug diff",
        "command",
        "Shows how two runs were set up differently, and the step at which they part.",
        "pug diff A B",
        (
            "what changed between two runs",
            "it converged yesterday and not today, with the same code",
            "one run is worse than another with the same config",
            "cannot reproduce an earlier run, not deterministic",
            "the same seed gives different results",
        ),
    ),
    Task(
        "pug report",
        "command",
        "Writes a run as one HTML page that needs no network.",
        "pug report -o report.html",
        ("share or send a run to a colleague or the team", "charts or a dashboard of a run"),
    ),
    Task(
        "pug findings",
        "command",
        "Lists a run's findings. With --fail-on, it exits with 1 if the run is unhealthy.",
        "pug findings --fail-on warning",
        ("fail ci or a pipeline on a bad run", "a gate with an exit code"),
    ),
    Task(
        "pug summary",
        "command",
        "Shows a run's verdict and findings, and how it ended if it crashed or was killed.",
        "pug summary",
        (
            "is my run healthy",
            "which layer is broken",
            "why did my job crash, was it killed, segfault",
            "process died with no traceback",
        ),
    ),
    Task(
        "skip",
        "setting",
        "Leaves out the update of a bad step, so that training goes on with clean weights.",
        'pug.init(skip=["non_finite", "loss_spike"])',
        (
            "skip or ignore a batch with a nan or a spike and continue",
            "drop or throw away a bad step automatically",
            "survive or recover from bad batches",
        ),
    ),
    Task(
        "stop_on",
        "setting",
        "Stops training with an error at a finding, before a damaging update.",
        'pug.init(stop_on="critical")',
        ("abort or halt training automatically on a nan", "kill a broken run to save compute"),
    ),
    Task(
        "on_finding",
        "setting",
        "Calls your function between steps at each finding, where it may save a checkpoint.",
        "pug.init(on_finding=lambda finding: print(finding.title))",
        ("callback when a problem is found", "notify, ping or alert me by slack or email"),
    ),
)
