"""Records the healthy runs that ``pulsegrad.testing`` ships: python -m scripts.record_healthy"""

import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import pulsegrad as pug
from benchmarks.detection.trial import record
from pulsegrad.store.writer import RunWriter

CASES = (
    "mlp_adam",
    "one_cycle",
    "embedding_table",
    "warm_up_from_zero",
    "scaler_finds_its_range",
    "negative_loss",
    "reinforce_with_baseline",
)


def main():
    target = Path(pug.__file__).parent / "testing" / "healthy.zip"
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in CASES:
            (window,), _ = record(name, seed=0, width=64)
            run = pug.Run(
                id=name,
                name=name,
                status=pug.Status.COMPLETED,
                steps=len(window),
                model=window.model,
            )
            with closing(RunWriter(Path(folder, name))) as writer:
                writer.write(run, [window])
            archive.write(Path(folder, name, "run.sqlite"), f"{name}/run.sqlite")


if __name__ == "__main__":
    main()
