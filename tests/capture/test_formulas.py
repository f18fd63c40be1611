"""A user's schedule is asked about later steps only if that can change nothing."""

import math
import random
from argparse import Namespace
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import pulsegrad as pug
from pulsegrad._private.formulas import is_formula
from tests.helpers import mlp, train


@dataclass
class Decay:
    factor: float = 1.0

    def advance(self, step=0):
        self.factor *= 0.99
        return self.factor

    def at(self, step):
        return self.factor * 0.99**step

    @property
    def following(self):
        return self.advance()


def stateful():
    decay, seen = Decay(), []
    args = Namespace(rng=random.Random(0), decay=decay, rate=torch.tensor(0.5))

    def through_an_alias(step):
        same = seen
        same.extend([step])
        return 0.99 ** len(seen)

    return {
        "method": lambda step: decay.advance(),
        "bound method": decay.advance,
        "property": lambda step: decay.following,
        "inside a config": lambda step: args.decay.advance(),
        "comprehension": lambda step: sum([decay.advance() for _ in range(2)]),
        "argument": partial(lambda step, state: state.advance(), state=decay),
        "default": lambda step, state=decay: state.advance(),
        "list": through_an_alias,
        "generator": lambda step: args.rng.uniform(0.5, 1),
        "global generator": lambda step: np.random.rand(),
        "tensor": lambda step: float(args.rate),
    }


@pytest.mark.parametrize("name", stateful())
def test_a_schedule_with_state_gives_the_same_rates_when_watched(name):
    def rates(disabled):
        np.random.seed(0)
        model, found = mlp(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with pug.init(disabled=disabled):
            scheduler = LambdaLR(optimizer, stateful()[name])

            def after(step):
                scheduler.step()
                found.extend(scheduler.get_last_lr())

            train(8, model, each=after, optimizer=optimizer)
        return found

    assert not is_formula(stateful()[name])
    assert rates(disabled=False) == rates(disabled=True)


def test_formulas_over_plain_values_are_known():
    args, decay, model = Namespace(warm_up=10, steps=[5, 9]), Decay(), mlp()
    model.warm_up, table = 10, {"floor": 0.1}
    assert is_formula(lambda step: min(1.0, step / args.warm_up) * math.cos(step) * np.exp(-step))
    assert is_formula(lambda step: 0.1 ** sum(step > edge for edge in args.steps))
    assert is_formula(lambda step: max(table.get("floor", 0), step / model.warm_up))
    assert is_formula(decay.at)
    assert is_formula(partial(lambda step, config: step / config.warm_up, config=args))
