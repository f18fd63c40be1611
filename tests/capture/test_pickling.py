"""What is pickled while capture is on does not depend on it."""

import pickle
import subprocess
import sys
from contextlib import closing
from textwrap import dedent
from types import FunctionType

import pytest
import torch
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.incidents.cuts import LoopDetaches
from tests.helpers import train


@pytest.mark.slow
@pytest.mark.parametrize("pickler", ["cloudpickle", "dill"])
def test_a_model_that_is_saved_with_its_class_loads_without_us(pickler, device):
    class Net(nn.Module):
        def __init__(self):
            nn.Module.__init__(self)
            self.layer = nn.Linear(8, 3)

        def forward(self, x):
            return self.layer(x)

    # As in a script. Dill would otherwise store this file's globals, which hold pulsegrad.
    for name in ("__init__", "forward"):
        setattr(Net, name, FunctionType(vars(Net)[name].__code__, {"nn": nn}))
    with pug.init():
        model = train(3, Net().to(device), device=device)
        assert "__call__" in vars(Net)
        torch.save(model.cpu(), "model.pt", pickle_module=pytest.importorskip(pickler))
    serving = """
    import sys, torch
    sys.modules["pulsegrad"] = None
    model = torch.load("model.pt", weights_only=False)
    print(torch.compile(lambda x: model(x), backend="eager")(torch.ones(8)).tolist())
    """
    printed = subprocess.check_output([sys.executable, "-c", dedent(serving)], text=True)
    assert printed.strip() == str(model(torch.ones(8)).tolist())


def test_torch_save_can_be_sent_to_a_worker():
    with pug.init():
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save


def test_a_method_of_tensors_can_be_pickled_while_it_is_listened_to():
    with closing(LoopDetaches(frozenset())):
        assert pickle.loads(pickle.dumps(torch.Tensor.detach)) is torch.Tensor.detach
