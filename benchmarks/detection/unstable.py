"""Trainings with one fault each, in their weights, activations, loss or pace."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.detection import loops, tasks
from benchmarks.detection.case import case
from benchmarks.detection.loops import adam, sgd, train
from benchmarks.detection.planting import at, batches, set_rate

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


@case("MLP", "second_moment_swamped", "*", onset=150)
def fill_value_freezes_weights():
    def fill(x, y):
        return torch.cat([torch.full_like(x[:4], 1e12), x[4:]]), y

    train(tasks.mlp(), 300, batch=batches(150, 150, fill))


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


@case("MLP", "loss_divergence")
def loss_negated():
    task = tasks.mlp(depth=3)
    task.loss = lambda out, y: -F.cross_entropy(out, y)
    train(task)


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
