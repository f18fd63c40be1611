"""What rank 0 receives and spends in a large job: python -m benchmarks.ranks [RANKS ...]

The ranks are simulated: each has PulseGrad's real channel, thread and store connection, and hands it
made-up sums of squares for a fully sharded model. The store is a real TCPStore on 127.0.0.1. It has a
process of its own, as under torchrun, and so do rank 0 and all the other ranks together.
"""

import argparse
import multiprocessing
import socket
import time
from types import SimpleNamespace

import numpy as np
from torch.distributed import TCPStore

from pulsegrad.capture.attribution.sharding import Sharding
from pulsegrad.capture.distributed import channel, merge, tree, witnesses
from pulsegrad.capture.distributed.channel import RankChannel
from pulsegrad.capture.measure.replicas import Census
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.capture.windows.totals import Batch
from pulsegrad.records import ModelInfo, ModuleInfo

HOST = "127.0.0.1"
PERIOD = 0.6
"""Seconds between a rank's looks at its messages, as in the worker."""


class Rank:
    """Rank r's gradients have the sum of squares r + 1 in each module, and so have its weights."""

    def __init__(self, store, rank, ranks, modules, split=True):
        sharding = Sharding()
        sharding.rank, sharding.ranks, sharding.split = rank, ranks, split
        sharding.contributors = set(range(1, ranks)) if split else set()
        self.rank, self.modules, self.problems = rank, modules, []
        self.drift = 0.0
        """What this rank's weights are off by, in an unsplit model."""
        names = range(modules) if rank == 0 else ()
        self.model = ModelInfo("Net", tuple(ModuleInfo(str(n), "Linear") for n in names))
        self.channel = RankChannel(store, "job", rank, ranks, False, self.problems.append)
        role = merge.Follower if rank else merge.Leader
        self.role, self._split = role(self.channel, sharding, self._note), split

    def _note(self, note):
        if self.rank == 0:
            self.problems.append(note.text)

    def _census(self, step):
        owners = np.repeat(np.arange(self.modules), 2)  # A weight and a bias.
        random = np.random.default_rng(self.rank if self._split else 0)
        elements, gradients = random.normal(size=(2, len(owners), 8))
        squares = np.full(len(owners), (self.rank + 1) / 2)
        own = range(len(owners)), [None] * len(owners)
        return Census(step, owners, squares, elements + self.drift, gradients, *own)

    def batch(self, step, census=False):
        """One step. The first also has the census from before the update."""
        numbers = StepValues(step, {})
        numbers.censuses = [self._census(s) for s in [-1] * (step == 1) + [step] * census]
        about = SimpleNamespace(info=self.model), None, [step], [0.0], [False]
        squares = np.append(np.full(self.modules, self.rank + 1.0), 0)[None]
        places, known = np.arange(self.modules), np.ones(1, dtype=bool)
        return Batch(*about, [numbers.scalars], {0: numbers}, places, squares, squares > 0, known)


def _configure(flat):
    # The simulated ranks share a few cores, so they must not give up on each other.
    merge.DEADLINE = tree._PATIENCE = 3600
    if flat:
        tree.FAN_IN = witnesses.FIXED = 1 << 20


def _serve(pipe):
    with socket.create_server((HOST, 0), backlog=2048) as listener:
        port = listener.getsockname()[1]
        store = TCPStore(HOST, port, None, True, master_listen_fd=listener.detach())
        pipe.send(store.port)
        while pipe.recv():
            pipe.send(time.process_time())


def _follow(pipe, port, ranks, modules, flat):
    _configure(flat)
    channel._POLL_SECONDS = 0.5  # Hundreds of threads share this process's one interpreter lock.
    store = TCPStore(HOST, port)
    others = [Rank(store, rank, ranks, modules) for rank in range(1, ranks)]
    while order := pipe.recv():
        for rank in others:
            rank.role.merge([rank.batch(*order)], None)
        while waiting := [rank for rank in others if rank.role.waiting]:
            time.sleep(PERIOD)
            for rank in waiting:
                rank.role.merge([], None)
        pipe.send(sum(rank.channel.bytes_received for rank in others))
    for rank in others:
        rank.channel.close(time.monotonic() + 10)


def measure(ranks, modules, steps, flat):
    """For a routine step and for one with a comparison: bytes and CPU seconds, of rank 0 and the store."""
    _configure(flat)
    context = multiprocessing.get_context("fork")
    (server, theirs), (followers, others) = context.Pipe(), context.Pipe()
    processes = [context.Process(target=_serve, args=(theirs,), daemon=True)]
    processes[0].start()
    port = server.recv()
    arguments = others, port, ranks, modules, flat
    processes.append(context.Process(target=_follow, args=arguments, daemon=True))
    processes[1].start()
    leader = Rank(TCPStore(HOST, port), 0, ranks, modules)

    def take(step, census):
        """The running totals after one step."""
        followers.send((step, census))
        relayed = followers.recv()
        done = leader.role.merge([leader.batch(step, census)], None)
        while leader.role.waiting:
            time.sleep(PERIOD)
            done += leader.role.merge([], None)
            leader.role.comparisons(leader.model)
        assert (done[0].squares[0, :-1] == ranks * (ranks + 1) / 2).all(), "the sum is wrong"
        assert not leader.problems, leader.problems
        server.send(True)
        own = leader.channel.bytes_received
        return np.array([own, time.process_time(), own + relayed, server.recv()])

    start = take(1, True)
    middle = [take(step, False) for step in range(2, steps + 2)][-1]
    end = [take(step, True) for step in range(steps + 2, steps + 5)][-1]
    leader.channel.close(time.monotonic() + 10)
    for pipe, process in zip((followers, server), reversed(processes), strict=True):
        pipe.send(None)
        process.join()
    return (middle - start) / steps, (end - middle) / 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[16, 64, 256])
    parser.add_argument("--modules", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--flat", action="store_true", help="every rank sends all to rank 0")
    options = parser.parse_args()
    print("| Ranks | Step | Rank 0 receives | Rank 0's CPU | Through the store | The store's CPU |")
    print("|---|---|---|---|---|---|")
    for ranks in options.ranks:
        found = measure(ranks, options.modules, options.steps, options.flat)
        for kind, (own, cpu, total, store) in zip(("routine", "comparison"), found, strict=True):
            cells = f"{own / 1e6:.2f} MB | {1000 * cpu:.0f} ms | {total / 1e6:.1f} MB"
            print(f"| {ranks} | {kind} | {cells} | {1000 * store:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
