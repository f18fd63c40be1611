"""Score PulseGrad on rebuilt public reports: python -m benchmarks.public [SCRIPT ...]

Each script runs unchanged under `pug run`, once with its fault and once without.
"""

import argparse
import os
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.helpers import execute, stored_runs, torchrun, warm_python

SCRIPTS = Path(__file__).parent / "scripts"
CAUSES = {
    "adapter_acts_like_base": {"weights_not_loaded"},
    "book_example_barely_learns": {"repeated_batches", "one_batch_per_epoch"},
    "chat_model_rambles": set(),
    "convnet_accuracy_stuck": {"no_activation"},
    "decoder_repeats_one_token": {"label_shift"},
    "detector_stuck_at_chance": {"conflicting_labels"},
    "language_model_skips_words": {"label_shift"},
    "loss_dips_at_each_restart": {"data_replayed"},
    "loss_drops_too_fast": {"unshuffled", "one_class_batches"},
    "loss_shifts_after_validation": {"eval_mode"},
    "multilabel_predicts_nothing": {"update_ratio"},
    "preference_loss_flat": {"constant_loss"},
    "resumed_in_stages": {"scheduler_out_of_step"},
    "sft_repeats_until_limit": {"end_token_masked"},
    "slower_in_lightning": {"scheduler_out_of_step"},
    "two_rank_retriever": {"same_data_on_ranks"},
    "two_rank_undertrained": {"gradients_not_reduced", "replica_divergence"},
    "vae_samples_all_alike": {"posterior_collapse"},
    "validation_score_mismatch": {"dropout_in_eval"},
    "worse_one_at_a_time": {"batch_leak"},
}
"""The kinds that name each script's cause, model-labelled. Empty where no kind does."""


def headlines(name, variant, deep):
    """The kinds of the warnings that no other finding explains."""
    script = SCRIPTS / f"{name}.py"
    command = "-m", "pulsegrad", "run", script, variant
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ.update(PULSEGRAD_DIR=f"{folder}/store", PULSEGRAD_DEEP_CHECKS=str(deep))
        if "Ranks: 2" in script.read_text():
            torchrun(2, *command, timeout=900)
        else:
            execute(warm_python({}), *command, timeout=900)
        findings = [finding for run in stored_runs() for finding in run.findings]
    return {f.kind for f in findings if f.severity != "info" and f.caused_by is None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCRIPT", help=", ".join(CAUSES))
    parser.add_argument("--check", action="store_true", help="turn on checks with extra passes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CAUSES):
        parser.error(f"no script is called {', '.join(sorted(unknown))}")
    os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", HF_HUB_OFFLINE="1")
    names, named, noticed, false = options.names or list(CAUSES), 0, 0, 0
    print("| Script | Named | Warnings with the fault | Without it |\n|---|---|---|---|")
    for name in names:
        faulty, fixed = (headlines(name, variant, options.check) for variant in ("faulty", "fixed"))
        hit = bool(faulty & CAUSES[name])
        named, noticed, false = named + hit, noticed + bool(faulty), false + bool(fixed)
        cells = name, "yes" if hit else "no", ", ".join(sorted(faulty)), ", ".join(sorted(fixed))
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nOf {len(names)}: {named} named, {noticed} warned of, {false} fixed twins warned of.")


if __name__ == "__main__":
    main()
