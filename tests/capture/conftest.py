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


@pytest.fixture
def routine_updates(monkeypatch):
    """The counts of the steps whose update it has taken too. Any step is quick enough for it."""
    counts, take_step = [], FastPath.take_step

    def noting(path, *call):
        if is_taken := take_step(path, *call):
            counts.append(path.recorder.count)
        return is_taken

    monkeypatch.setattr(FastPath, "take_step", noting)
    monkeypatch.setattr("pulsegrad.capture.step.recorder._SLOW", 3600)
    return counts
