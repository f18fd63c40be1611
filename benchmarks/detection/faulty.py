"""Trainings with one fault each, made in the training code."""

import os
import socket

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as schedules

import pulsegrad as pug
from benchmarks.detection import loops, tasks
from benchmarks.detection.case import case
from benchmarks.detection.loops import adam, sgd, train


def at(when, act):
    """A ``before`` that acts once."""
    return lambda step, optimizer: act(optimizer) if step == when else None


def batches(first, last, alter):
    return lambda step, x, y: alter(x, y) if first <= step <= last else (x, y)


def set_rate(lr):
    return lambda optimizer: optimizer.param_groups[0].update(lr=lr)


class Apply(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def spliced(place, **shape):
    """An MLP with a function in the middle, which at first does nothing."""
    task = tasks.mlp(**shape)
    task.model.insert(place, middle := Apply())
    return task, lambda function: lambda _: setattr(middle, "function", function)


# Numerics


@case("MLP", "non_finite", onset=137)
def nan_in_a_batch():
    train(tasks.mlp(), batch=batches(137, 137, lambda x, y: (x / x.std(0), y)))


@case("MLP", "non_finite", "3", onset=141)
def log_of_a_negative():
    task, use = spliced(3)
    train(task, before=at(141, use(torch.log)))


@case("LSTM", "non_finite", onset=90)
def every_label_ignored():
    train(tasks.lstm(), 200, batch=batches(90, 90, lambda x, y: (x, torch.full_like(y, -100))))


@case("transformer", "non_finite", "blocks.1.attn", onset=67)
def query_with_no_keys():
    task = tasks.transformer(fused=False)
    task.loss = lambda logits, y: tasks.next_token(logits[:, 1:], y[:, 1:])
    padding = torch.arange(32) == 0
    train(task, 200, before=at(67, lambda _: setattr(task.model.blocks[1].attn, "mask", padding)))


@case("MLP", "non_finite", "2|3|4", onset=111)
def square_root_at_zero():
    task, use = spliced(3)
    train(task, before=at(111, use(lambda x: (x * (x > 0)).sqrt())))


@case("MLP", "non_finite")
def adam_on_fp16_weights():
    task = tasks.mlp()
    task.model, task.x = task.model.half(), task.x.half()
    train(task, 200)


@case("CNN", "non_finite", "1|2", onset=120)
def overflow_poisons_batch_norm():
    train(
        tasks.cnn(),
        200,
        dtype=torch.float16,
        scale=1024,
        batch=batches(120, 120, lambda x, y: (x * 6e4, y)),
    )


@case("MLP", "grad_underflow", "*")
def fp16_without_a_scaler():
    task = tasks.mlp()
    task.loss = lambda out, y: F.cross_entropy(out, y) / 20_000
    train(task, 200, adam(eps=1e-15), dtype=torch.float16)


@case("transformer", "updates_lost", "*norm*")
def pure_bf16_norm_gains():
    task = tasks.transformer()
    for module in task.model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
    task.model.bfloat16()
    train(task, 200)


@case("MLP", "loss_scale_collapse", "2|3", onset=100)
def loss_scale_halves_forever():
    task, use = spliced(3)
    train(
        task,
        200,
        dtype=torch.float16,
        scale=65536,
        before=at(100, use(lambda x: (x * (x > 0)).sqrt())),
    )


@case("transformer", "adam_epsilon")
def eps_far_too_large():
    train(tasks.transformer(), 200, adam(eps=0.1))


# Gradients


@case("CNN", "grad_explosion", "*", onset=150)
def one_huge_step_hidden_by_clipping():
    task = tasks.cnn()
    weight = {"now": 1}
    task.loss = lambda out, y: weight["now"] * F.cross_entropy(out, y)
    train(task, clip=1.0, before=lambda step, _: weight.update(now=3000 if step == 150 else 1))


@case("transformer", "grad_explosion", "blocks.0.mlp.0", onset=123)
def one_layer_explodes():
    task, factor = tasks.transformer(), {"now": 1}
    task.model.blocks[0].mlp[0].weight.register_hook(lambda grad: grad * factor["now"])
    train(task, 200, clip=1.0, before=lambda step, _: factor.update(now=1000 if step == 123 else 1))


@case("regression", "grad_explosion", "*", onset=200)
def targets_in_the_wrong_unit():
    train(tasks.regression(), batch=batches(200, 200, lambda x, y: (x, 1000 * y)), clip=1.0)


@case("MLP", "grad_vanishing", "0|2")
def deep_sigmoid_stack():
    train(tasks.mlp(depth=10, act=nn.Sigmoid), 200, sgd())


@case("MLP", "grad_vanishing", onset=100)
def gate_anneals_the_gradient_away():
    task, use = spliced(5)

    def anneal(step, optimizer):
        use(lambda x: x.detach() + (x - x.detach()) * 0.85 ** max(0, step - 100))(optimizer)

    train(task, before=anneal)


@case("MLP", "dead_module", "0|2")
def detached_features():
    task, use = spliced(4, depth=3)
    train(task, 200, before=at(1, use(torch.detach)))


@case("transformer", "dead_module", "blocks.1.mlp.*", onset=120)
def branch_multiplied_by_zero():
    task = tasks.transformer()
    train(task, before=at(120, lambda _: task.model.blocks[1].mlp.append(Apply(lambda x: 0 * x))))


@case("MLP", "dead_module", "experts.*", onset=100)
def router_abandons_experts():
    task = tasks.experts(balance=0.5)
    train(task, 800, before=at(100, lambda _: task.model.router.bias.data[:1].add_(30)))


@case("GAN", "dead_module", "*")
def generator_detached():
    loops.gan(200, fake=torch.detach)


@case("policy gradient", "dead_module", "*")
def reward_is_constant():
    loops.group_relative(200, reward=lambda guesses, y: torch.ones_like(guesses))


@case("LoRA", "dead_adapter", "*.layer.3.attention.self.value")
def both_factors_zero():
    task = tasks.lora()
    for name, parameter in task.model.named_parameters():
        if "layer.3.attention.self.value.lora_A" in name:
            nn.init.zeros_(parameter)
    train(task, 200)


@case("LoRA", "dead_adapter", "*.attention.self.*")
def reentrant_checkpointing_skips_adapters():
    train(tasks.lora(checkpointing=True), 200)


@case("MLP", "clipping")
def clipping_before_unscaling():
    train(tasks.mlp(), 200, sgd(), dtype=torch.float16, scale=4096, clip=1.0, unscale=False)


@case("LSTM", "clipping")
def clipping_crushes_every_step():
    train(tasks.lstm(), 200, sgd(0.5), clip=1e-4)


# Wiring


@case("LoRA", "not_optimized", "*.lora_*")
def optimizer_built_before_adapters():
    task = tasks.lora()
    train(
        task, 200, adam()([p for name, p in task.model.named_parameters() if "classifier" in name])
    )


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(64, 64), nn.Linear(64, 64)]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


@case("MLP", "not_optimized", "0")
def layers_in_a_plain_list():
    train(tasks.digits(nn.Sequential(Listed(), nn.Linear(64, 10))), 200)


@case("CNN", "stale_grads", onset=2)
def never_zeroed():
    train(tasks.cnn(), 200, zero=False)


@case("transformer", "lr_zero", onset=100)
def scheduler_stepped_per_process():
    def hasty(optimizer):
        scheduler = schedules.LinearLR(optimizer, 1.0, 0.0, 400)
        scheduler.step = lambda step=scheduler.step: [step() for _ in range(4)]
        return scheduler

    train(tasks.transformer(), 400, adam(), hasty)


@case("policy gradient", "lr_zero")
def rate_set_to_zero():
    loops.policy_gradient(lr=0.0)


@case("CNN", "eval_mode", onset=101)
def validation_leaves_eval_mode():
    train(tasks.cnn(), validate=100, back_to_train=False)


@case("MLP", "stale_autocast", onset=2)
def autocast_around_the_whole_loop():
    with torch.autocast("cpu", torch.bfloat16):
        train(tasks.mlp(), 200)


@case("LSTM", "optimizer_reset", onset=151)
def moments_dropped_on_load():
    train(tasks.lstm(), before=at(151, lambda o: o.load_state_dict(o.state_dict() | {"state": {}})))


@case("MLP", "double_softmax", "4|5")
def softmax_before_cross_entropy():
    task = tasks.mlp()
    task.model.append(nn.Softmax(-1))
    train(task)


@case("regression", "loss_broadcast")
def shapes_broadcast():
    task = tasks.regression()
    task.y = task.y[:, 0]
    train(task)


def _rank(rank, port, width):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    tasks.SIZE["width"] = width
    with pug.init(console=False):
        task = tasks.mlp()
        task.model = nn.parallel.DistributedDataParallel(task.model).module
        train(task, 200)
    torch.distributed.destroy_process_group()


@case("MLP", "replica_divergence", "*")
def forward_bypasses_ddp():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(_rank, (port, tasks.SIZE["width"]), 2)


# Weights


@case("MLP", "update_ratio")
def rate_far_too_high():
    train(tasks.mlp(), 200, adam(0.5))


@case("CNN", "update_ratio")
def rate_far_too_low():
    train(tasks.cnn(), 200, adam(1e-8))


@case("transformer", "update_ratio", "blocks.1.mlp.0")
def one_layer_at_a_wild_rate():
    task = tasks.transformer()
    wild = {*task.model.blocks[1].mlp[0].parameters()}
    rest = [p for p in task.model.parameters() if p not in wild]
    train(
        task,
        200,
        adam(3e-4)(
            [{"params": rest}, {"params": [*task.model.blocks[1].mlp[0].parameters()], "lr": 0.3}]
        ),
    )


@case("CNN", "weight_drift", "1|4", gradual=True)
def weight_decay_with_the_wrong_sign():
    task = tasks.cnn()
    train(task, 500, before=lambda *_: [task.model[i].weight.data.mul_(1.02) for i in (1, 4)])


@case("MLP", "weight_drift", "*")
def weight_decay_far_too_strong():
    train(tasks.mlp(), 300, sgd(0.05, weight_decay=0.5))


@case("MLP", "stale_second_moment", "*", onset=400)
def gradients_return_after_a_lull():
    task, weight = tasks.mlp(), {"now": 1e-3}
    task.loss = lambda out, y: weight["now"] * F.cross_entropy(out, y)
    train(task, 500, before=at(400, lambda _: weight.update(now=1)))


# Activations


@case("MLP", "dead_units", "2|3")
def relu_dead_at_birth():
    task = tasks.mlp()
    nn.init.constant_(task.model[2].bias, -5)
    train(task, 200)


@case("CNN", "dead_units", "5|6", onset=100)
def relu_killed_mid_run():
    task = tasks.cnn()
    train(task, 400, before=at(100, lambda _: task.model[5].bias.data[1:].fill_(-20)))


@case("MLP", "saturation", "0|1")
def unnormalised_inputs_into_tanh():
    task = tasks.mlp(act=nn.Tanh)
    task.x = task.x * 255
    train(task, 200)


@case("MLP", "activation_collapse", "*")
def siamese_without_stop_gradient():
    task = tasks.digits(tasks.stack(64, 16))
    task.loss = lambda out, _: -F.cosine_similarity(out[::2], out[1::2]).mean()
    train(
        task, 400, adam(3e-3), batch=lambda _, x, y: (F.dropout(x.repeat_interleave(2, 0), 0.3), y)
    )


@case("transformer", "activation_growth", "blocks.1.mlp.2")
def output_near_the_fp16_limit():
    task = tasks.transformer()
    task.model.blocks[1].mlp[2].bias.data[0] = 50_000
    train(task, 200, dtype=torch.float16, scale=1024)


@case("transformer", "activation_growth", "blocks.0.mlp.*", gradual=True)
def residual_branch_keeps_growing():
    task = tasks.transformer()
    train(task, 500, before=lambda *_: task.model.blocks[0].mlp[2].weight.data.mul_(1.03))


def _growing_logits(fused, **options):
    task = tasks.transformer(fused=fused)
    attention = task.model.blocks[0].attn
    train(
        task,
        500,
        before=lambda *_: [x.weight.data.mul_(1.012) for x in (attention.q, attention.k)],
        **options,
    )


@case("transformer", "attention_logit_growth", "blocks.0.attn", gradual=True)
def fused_attention_logits_grow():
    _growing_logits(fused=True)


@case("transformer", "attention_logit_growth", "blocks.0.attn", gradual=True)
def attention_scores_overflow_fp16():
    _growing_logits(fused=False, dtype=torch.float16, scale=1024)


# Loss and pace


@case("MLP", "loss_spike", onset=400)
def burst_of_wrong_labels():
    train(tasks.mlp(), 500, batch=batches(400, 402, lambda x, y: (x, y.roll(1))))


@case("transformer", "loss_spike", onset=250)
def corrupt_text():
    train(
        tasks.transformer(), batch=batches(250, 250, lambda x, y: (x, torch.randint_like(y, 128)))
    )


@case("LSTM", "loss_divergence", onset=150)
def loss_changes_sign():
    task = tasks.lstm()
    train(task, 400, adam(3e-3), before=at(150, lambda o: o.param_groups[0].update(maximize=True)))


@case("MLP", "loss_divergence", onset=200)
def rate_jumps_mid_run():
    train(tasks.mlp(), 400, sgd(), before=at(200, set_rate(3.0)))


@case("MLP", "loss_plateau")
def labels_shuffled_apart():
    train(tasks.mlp(), batch=lambda _, x, y: (x, y[torch.randperm(len(y))]))


@case("regression", "overfitting")
def memorising_a_small_set():
    task = tasks.regression()
    task.x, task.y = task.x[:96], task.y[:96]
    train(task, 1500, adam(3e-3), validate=50)


@case("MLP", "throughput_drop", onset=200)
def data_loading_slows():
    def reread(x, y):
        for _ in range(2):
            tasks.datasets.load_digits()
        return x, y

    train(tasks.mlp(), 400, batch=batches(200, 400, reread))


# No exact check exists for these two, so they stand outside the score.


@case("MLP", "router_gradient", scored=False)
def router_weight_renormalised_to_one():
    train(tasks.experts(balance=0.5, renormalise=True), 400)


@case("GAN", "discriminator_wins", scored=False)
def real_images_are_easy_to_tell():
    loops.gan(600, real=lambda x: x + 3)
