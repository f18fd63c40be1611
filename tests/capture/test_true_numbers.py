"""Every set-up runs with and without PulseGrad, against an independent float64 computation."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import pulsegrad as pug
from tests.capture.model_setups import SETUPS
from tests.capture.setups import Truth
from tests.helpers import stored_runs, warnings_of


def outcome(name):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    truth = Truth()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        models = SETUPS[name](truth)
    state = [tensor.clone() for model in models for tensor in model.state_dict().values()]
    state += [torch.get_rng_state(), torch.tensor([random.random(), np.random.rand()])]
    graphs = counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())
    return truth, state, graphs, {str(item.message) for item in said}


@pytest.mark.parametrize("sample_every", [None, 1])
@pytest.mark.parametrize("name", SETUPS)
def test_training_is_unchanged_and_its_numbers_are_true(name, sample_every):
    truth, state, graphs, said = outcome(name)
    with pug.init(sample_every=sample_every):
        _, watched_state, watched_graphs, watched_said = outcome(name)

    assert all(torch.equal(a, b) for a, b in zip(state, watched_state, strict=True))
    assert watched_said <= said
    if name in ("compiled_optimizer", "compiled_step"):  # torch breaks the graph there itself.
        assert watched_graphs[0] <= graphs[0]
    else:
        assert watched_graphs == graphs
    runs = stored_runs()
    assert len(runs) == len(truth.runs)
    tolerance = 2e-3 if "16" in name or "scaler" in name else 1e-4
    for index, run in enumerate(runs):
        losses, norms = np.array(truth.runs[index]).T
        applied = np.isfinite(norms)
        assert (run.run.status, run.run.steps) == ("completed", len(losses))
        assert run.series("loss").steps.tolist() == list(range(1, len(losses) + 1))
        np.testing.assert_allclose(run.series("loss").values, losses, rtol=tolerance)
        np.testing.assert_allclose(run.series("grad_norm").values, norms[applied], rtol=tolerance)
        if "scaler" in name:
            assert not applied.all()
            assert (run.series("skipped").values == ~applied).all()
        assert warnings_of(run) == []
        assert [note for note in run.run.notes if note.topic == "failure"] == []
