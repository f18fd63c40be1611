import pytest

from pulsegrad.capture.step.fast.path import FastPath


@pytest.fixture
def routine_steps(monkeypatch):
    """The counts of the steps whose forward pass the fast path has taken."""
    counts, take_loss = [], FastPath.take_loss

    def noting(path, *call):
        counts.append(path.recorder.count + 1)
        return take_loss(path, *call)

    monkeypatch.setattr(FastPath, "take_loss", noting)
    return counts
