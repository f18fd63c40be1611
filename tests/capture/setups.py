"""Ordinary ways to train. Each tells ``truth`` its losses and gradients, and returns its models."""

from collections import defaultdict
from contextlib import contextmanager, suppress
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from tests import helpers

STEPS = 18
SETUPS = {}
CHOSEN = {"device": torch.device("cpu")}


@contextmanager
def on(device):
    """Set-ups train on this device. Unlike under torch's default device, PulseGrad has to follow."""
    with mock.patch.dict(CHOSEN, device=device):
        yield


def placed(thing):
    return thing.to(CHOSEN["device"], non_blocking=True)


def mlp():
    return placed(helpers.mlp())


def batch(size=16):
    return tuple(map(placed, helpers.batch(size)))


def loss_of(model, size=16):
    x, y = batch(size)
    return F.cross_entropy(model(x), y)


class Truth:
    def __init__(self):
        self.runs = defaultdict(list)

    def add(self, loss, source, scale=1.0, run=0):
        grads = source if isinstance(source, list) else [p.grad for p in source.parameters()]
        squares = sum(grad.to_dense().double().square().sum() for grad in grads if grad is not None)
        self.runs[run].append((loss.item(), squares.sqrt().item() / scale))


def setup(function):
    SETUPS[function.__name__] = function
    return function


def add(name, function):
    SETUPS[name] = function


def plain(
    truth, model=None, optimizer=None, loss=loss_of, before_step=None, after_step=None, run=0
):
    model = placed(model) if model else mlp()
    optimizer = (optimizer or torch.optim.AdamW)(model.parameters())
    for step in range(STEPS):
        (value := loss(model)).backward()
        truth.add(value, model, run=run)
        if before_step:
            before_step(model)
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(model, optimizer, step)
    return [model]


def by(make, **options):
    return lambda parameters: make(parameters, **options)


# Loops

add("plain", plain)
add(
    "clip_by_norm",
    lambda t: plain(t, before_step=lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.01)),
)
add(
    "clip_by_value",
    lambda t: plain(t, before_step=lambda m: nn.utils.clip_grad_value_(m.parameters(), 1e-3)),
)
add(
    "clip_one_layer",
    lambda t: plain(t, before_step=lambda m: nn.utils.clip_grad_norm_(m[0].parameters(), 0.01)),
)
add(
    "clip_each_layer",
    lambda t: plain(
        t, before_step=lambda m: [nn.utils.clip_grad_norm_(p, 0.01) for p in m.parameters()]
    ),
)
add("short_batches", lambda t: plain(t, loss=lambda m: loss_of(m, int(torch.randint(1, 17, ())))))


@setup
def accumulation(truth):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, foreach=True)
    for step in range(STEPS):
        losses = [loss_of(model) / 4 for _ in range(2 if step == 5 else 4)]
        for loss in losses:
            loss.backward()
        truth.add(sum(losses), model)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return [model]


@setup
def going_on_after_running_out_of_memory(truth):
    """A pass fails: with its gradients cleared, with some left, or amid accumulation."""

    def fail(gradient):
        raise torch.OutOfMemoryError

    def run_out_of_memory():
        x, y = batch()
        with model[0].weight.register_hook(fail), suppress(torch.OutOfMemoryError):
            F.cross_entropy(model(x), y).backward()

    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(76):
        if step in (0, 5, 20, 55, 60):
            run_out_of_memory()
        if step in (0, 5, 55):
            optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        if step in (10, 70):
            run_out_of_memory()
        truth.add(loss, model)
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@setup
def autograd_backward(truth):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        losses = [loss_of(model), loss_of(model)]
        with CHOSEN["device"]:
            torch.autograd.backward(losses)
        truth.add(sum(losses), model)
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@setup
def validation_and_saliency_between_steps(truth):
    def look(model, optimizer, step):
        model.eval()
        with torch.inference_mode():
            loss_of(model)
        (100 * loss_of(model)).backward()
        optimizer.zero_grad()
        model.train()

    return plain(truth, nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout(0.1)), after_step=look)


@setup
def plain_steps_with_surprises(truth):
    """Small steps take a short way, which each of these must leave."""
    model, other = mlp(), mlp()
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 0.05), batch(64)
    for step in range(1, 80):
        shares = {25: (0.5, 0.5), 40: (1, 1)}.get(step, (1,))
        losses = [share * F.cross_entropy(model(x), y) for share in shares]
        for loss in losses:
            if step == 40:
                optimizer.zero_grad(set_to_none=False)
            loss.backward()
        if step == 45:
            (0 * loss_of(other)).backward()
        if step == 70:
            model[0].bias.grad = None
        truth.add(losses[-1] if step == 40 else sum(losses), model)
        if step == 65:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
    return [model]


@setup
def folds(truth):
    return [plain(truth, run=fold)[0] for fold in range(3)]


@setup
def folds_that_reinitialise_one_model(truth):
    model = mlp()
    for fold in range(2):
        model.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
        plain(truth, model, run=fold)
    return [model]


# Precision


def autocast(dtype):
    def loss(model):
        with torch.autocast(CHOSEN["device"].type, dtype):
            return loss_of(model)

    return loss


def cast(dtype):
    def loss(model):
        x, y = batch()
        return F.cross_entropy(model(x.to(dtype)), y)

    return loss


add("bf16_autocast", lambda t: plain(t, loss=autocast(torch.bfloat16)))
add("fp16_autocast", lambda t: plain(t, loss=autocast(torch.float16)))
add(
    "pure_bf16",
    lambda t: plain(t, mlp().bfloat16(), by(torch.optim.AdamW, lr=0.02), cast(torch.bfloat16)),
)
add("float64", lambda t: plain(t, mlp().double(), loss=cast(torch.float64)))


def scaled(truth, fused, clip):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(CHOSEN["device"].type, init_scale=2.0**21, growth_interval=3)
    for _ in range(STEPS):
        losses = [autocast(torch.float16)(model) / 2 for _ in range(2)]
        for loss in losses:
            scaler.scale(loss).backward()
        truth.add(sum(losses), model, scale=scaler.get_scale())
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [model]


for fused in (False, True):
    for clip in (False, True):
        add(
            f"scaler{'_fused' * fused}{'_clipped' * clip}",
            lambda t, f=fused, c=clip: scaled(t, f, c),
        )

# Optimizers


def with_closure(truth, make):
    model = mlp()
    optimizer = make(model.parameters())
    for _ in range(STEPS):
        (x, y), calls = batch(64), []

        def closure(x=x, y=y, calls=calls):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(x), y)).backward()
            if not calls:
                truth.add(loss, model)
            calls.append(loss)
            if make is torch.optim.AdamW:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            return loss

        optimizer.step(closure=closure) if make is torch.optim.AdamW else optimizer.step(closure)
    return [model]


add("closure", lambda t: with_closure(t, torch.optim.AdamW))
add("lbfgs", lambda t: with_closure(t, by(torch.optim.LBFGS, lr=0.05, max_iter=3)))


class Sam(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.SGD(self.param_groups, 0.1)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def shift(self, sign):
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(
                self.state[parameter].setdefault("way", 0.05 * parameter.grad), alpha=sign
            )


@setup
def sam(truth):
    model = mlp()
    optimizer = Sam(model.parameters())
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.shift(1)
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        truth.add(loss, model)
        optimizer.shift(-1)
        optimizer.base.step()
        optimizer.state.clear()
        optimizer.zero_grad()
    return [model]


class Subclass(torch.optim.AdamW):
    def step(self, closure=None):
        torch.optim.AdamW(
            [torch.zeros(1)]
        )  # Once the parent has an instance, its step has hooks too.
        return super().step(closure)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.AdamW(parameters)
        super().__init__(self.inner.param_groups, self.inner.defaults)

    def step(self, closure=None):
        return self.inner.step(closure)


add("subclass", lambda t: plain(t, optimizer=Subclass))
add("wrapper", lambda t: plain(t, optimizer=Wrapper))
add(
    "tensor_learning_rate",
    lambda t: plain(t, optimizer=by(torch.optim.AdamW, lr=torch.tensor(1e-3))),
)
add("adafactor", lambda t: plain(t, optimizer=torch.optim.Adafactor))


def two_optimizers(truth, split, clip=False):
    model = mlp()
    optimizers = split(model)
    for _ in range(STEPS):
        (loss := loss_of(model)).backward()
        truth.add(loss, model)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return [model]


def muon_and_adam(model):
    return [
        torch.optim.Muon([model[0].weight, model[2].weight]),
        torch.optim.AdamW([model[0].bias, model[2].bias]),
    ]


add("muon_and_adam", lambda t: two_optimizers(t, muon_and_adam, clip=True))
add(
    "optimizer_per_layer",
    lambda t: two_optimizers(t, lambda m: [torch.optim.Adam(m[i].parameters()) for i in (0, 2)]),
)


@setup
def optimizer_in_backward(truth):
    model, seen = mlp(), []
    optimizers = {parameter: torch.optim.AdamW([parameter]) for parameter in model.parameters()}

    def step(parameter):
        seen.append(parameter.grad.clone())
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(STEPS):
        (loss := loss_of(model)).backward()
        truth.add(loss, seen)
        seen.clear()
    return [model]


@setup
def group_added_mid_run(truth):
    model = mlp()
    model[0].requires_grad_(False)

    def thaw(model, optimizer, step):
        if step == 6:
            optimizer.add_param_group(
                {"params": model[0].requires_grad_().parameters(), "lr": 1e-4}
            )

    return plain(truth, model, lambda _: torch.optim.AdamW(model[2].parameters()), after_step=thaw)
