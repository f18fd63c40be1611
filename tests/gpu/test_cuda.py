"""What only a real GPU can show. `make test-gpu` runs these; without a GPU they skip."""

import copy
import gc
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.tensors import norms

LOOP = """
import torch, pulsegrad as pug
from torch import nn

def fit(steps, device="cuda"):
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.ReLU()).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(8, device=device)
    def step(tokens=tokens):
        model(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for _ in range(steps):
        step()
    return step
"""


def in_a_new_process(code):
    """A fresh interpreter, since these tests are about the state of a process's CUDA contexts."""
    root = str(Path(__file__).parents[2])
    return subprocess.run(
        [sys.executable, "-c", LOOP + textwrap.dedent(code)],
        capture_output=True,
        text=True,
        timeout=90,
        env=os.environ | {"PYTHONPATH": root},
    )


def network():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Linear(16, 64), layer, nn.Linear(64, 4)).cuda()


def fit(model, steps, forward=None):
    """Returns the true losses and gradient norms, still on the device."""
    torch.manual_seed(1)
    optimizer, truth = torch.optim.AdamW(model.parameters(), fused=True), []
    for _ in range(steps):
        x = torch.randn(8, 32, 16, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.mse_loss((forward or model)(x).float(), x[..., :4])
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        truth.append(torch.stack([loss.detach(), norm]))
    return torch.stack(truth)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_norms_match_float64(dtype):
    tensor = torch.randn(50_000_000, device="cuda").to(dtype)
    assert norms.norms([tensor]) == pytest.approx([tensor.double().norm().item()], rel=1e-5)


def test_training_never_waits_and_its_numbers_are_true():
    model = network()
    fit(model, 1)
    with pug.init(sample_every=3):
        torch.cuda.set_sync_debug_mode("error")
        try:
            truth = fit(model, 30)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    run = pug.load()
    for stat, values in zip(("loss", "grad_norm"), truth.T.tolist(), strict=True):
        np.testing.assert_allclose(run.series(stat).values, values, rtol=1e-4)


@pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])
def test_weights_and_random_state_are_unchanged(mode):
    start, ends = network(), []
    for disabled in (True, False):
        torch.compiler.reset()
        model = copy.deepcopy(start)
        exact = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)  # The others use atomics.
        with pug.init(disabled=disabled, sample_every=2), exact:
            fit(model, 8, mode and torch.compile(model, mode=mode))
        ends.append([*model.parameters(), torch.cuda.get_rng_state()])
    assert all(map(torch.equal, *ends))
    assert "2" in pug.load().table("act_std").modules


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_no_context_is_opened_on_gpu_0():
    done = in_a_new_process("""
        torch.cuda.set_device(1)
        with pug.init():
            fit(20, "cuda:1")
        print(torch._C._cuda_hasPrimaryContext(0))
    """)
    assert done.stdout.split() == ["False"], done.stderr


def test_a_stuck_device_does_not_keep_a_run_from_ending():
    done = in_a_new_process("""
        import os
        session = pug.init(sample_every=1000)
        step = fit(10)
        session.flush()
        torch.cuda._sleep(10**12)  # Clock cycles: several minutes.
        step()
        session.close()
        os._exit(0)
    """)
    assert done.returncode == 0, done.stderr
    run = pug.load().run
    assert (run.status, run.steps) == ("completed", 10)
    assert any("the device does not answer" in note.text for note in run.notes)


def test_a_device_side_assert_is_not_called_our_failure():
    done = in_a_new_process("""
        session = pug.init()
        step = fit(20)
        step(torch.full((8,), 99, device="cuda"))
        torch.cuda.synchronize()
    """)
    assert done.returncode != 0
    assert "switched off" not in done.stderr
    run = pug.load().run
    assert run.status == "crashed"
    assert run.steps >= 20


class GroupedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(64, 32 * 128), nn.Linear(64, 4 * 128)

    def forward(self, x):
        query, key = (f(x).unflatten(2, (-1, 128)).transpose(1, 2) for f in (self.query, self.key))
        return F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)


def test_a_sampled_step_adds_little_to_peak_memory():
    model, peaks = GroupedAttention().cuda().bfloat16(), []
    x = torch.randn(2, 8192, 64, device="cuda", dtype=torch.bfloat16)
    for disabled in (True, False):
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        with pug.init(disabled=disabled, sample_every=1):
            for _ in range(3):
                model(x).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
    assert "attn_logit_max" in pug.load().module_stats()
    assert peaks[1] - peaks[0] < 32 << 20


@pytest.mark.parametrize(
    "kernel", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"]
)
def test_attention_logits_are_read_from_each_kernel(kernel):
    class Attention(nn.Linear):
        def forward(self, x):
            self.heads = heads = super().forward(x).unflatten(2, (2, 64)).transpose(1, 2)
            return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)

    model = nn.Sequential(Attention(8, 128)).cuda().bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    x = torch.randn(2, 16, 8, device="cuda", dtype=torch.bfloat16)
    chosen = nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, kernel))
    with pug.init(sample_every=1), chosen:
        for _ in range(3):
            model(x).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    heads = model[0].heads.detach().double()
    largest = (heads @ heads.mT).abs().max().item() / 8
    assert pug.load().table("attn_logit_max").values[-1, 0] == pytest.approx(largest, rel=1e-2)


def test_numbers_are_true_on_a_stream_of_the_users():
    model, stream = network(), torch.cuda.Stream()
    model[0].weight.register_hook(lambda _: torch.cuda._sleep(10**8))
    torch.cuda.synchronize()
    with pug.init(sample_every=3), torch.cuda.stream(stream):
        truth = fit(model, 30)
    torch.cuda.synchronize()
    np.testing.assert_allclose(pug.load().series("grad_norm").values, truth[:, 1].cpu(), rtol=1e-4)


def test_a_whole_step_can_be_captured_as_a_graph():
    ends = []
    for disabled in (True, False):
        torch.manual_seed(0)
        model, x = nn.Linear(8, 8).cuda(), torch.randn(4, 8, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), capturable=True)

        def step(model=model, x=x, optimizer=optimizer):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with pug.init(disabled=disabled):
            with torch.cuda.stream(stream):
                for _ in range(3):
                    step()
            with torch.cuda.graph(graph):
                step()
                time.sleep(1)  # The worker wakes meanwhile.
            for _ in range(5):
                graph.replay()
        ends.append(model.weight)
    assert torch.equal(*ends)
    assert "cuda graph" in {note.subject for note in pug.load().run.notes}


def test_running_out_of_memory_leaves_a_summary():
    done = in_a_new_process("""
        pug.init()
        fit(5)
        torch.empty(1 << 40, device="cuda")
    """)
    assert "OutOfMemoryError" in done.stderr
    run = pug.load()
    assert run.run.status == "crashed"
    assert "CUDA memory summary" in Path(run.run.artifacts["memory"]).read_text()


def test_an_abort_leaves_its_trace():
    done = in_a_new_process("""
        import ctypes
        pug.init(profile=True)
        fit(20)
        ctypes.CDLL(None).abort()
    """)
    assert done.returncode == -signal.SIGABRT, done.stderr
    run = pug.load()
    assert run.run.status == "aborted"
    assert "aten::embedding" in Path(run.run.artifacts["trace"]).read_text()
