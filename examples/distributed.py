"""One script for all ranks, and one run with global gradient norms.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py [--fsdp]

With --hang, rank 1 stops at step 30 and a watchdog thread aborts rank 0, as NCCL's does. Both
ranks leave a profiler trace, and `pug summary` names the one that fell behind.
"""

import argparse
import ctypes
import threading
import time

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import pulsegrad as pug

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--hang", action="store_true")
options = parser.parse_args()

pug.init(profile=options.hang)

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
if options.fsdp:
    model = fully_shard(
        model, mesh=distributed.init_device_mesh("cpu", (distributed.get_world_size(),))
    )
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
digits = load_digits()
images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)


def wait_for_data_that_never_comes():
    time.sleep(600)


torch.manual_seed(rank)
for step in range(1, 201):
    if options.hang and step == 30:
        if rank == 1:
            wait_for_data_that_never_comes()
        threading.Timer(3, ctypes.CDLL(None).abort).start()
    rows = torch.randint(len(images), (32,))
    nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
    optimizer.step()
    optimizer.zero_grad()
distributed.destroy_process_group()
