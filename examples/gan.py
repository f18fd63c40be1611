"""A GAN on handwritten digits. Each network gets its own run: see `pug ls`."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as wrong

import pulsegrad as pug

torch.manual_seed(0)
images = torch.tensor(load_digits().data).float() / 8 - 1
generator = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 64), nn.Tanh())
discriminator = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
generate = torch.optim.Adam(generator.parameters(), 5e-4, betas=(0.5, 0.999))
discriminate = torch.optim.Adam(discriminator.parameters(), 5e-4, betas=(0.5, 0.999))

# pug.init() alone would find both. watch() gives them their names.
pug.watch(generator, generate, name="generator")
pug.watch(discriminator, discriminate, name="discriminator")

yes, no = torch.ones(64, 1), torch.zeros(64, 1)
for _ in range(1000):
    real, fake = images[torch.randint(len(images), (64,))], generator(torch.randn(64, 16))
    discriminate.zero_grad()
    (wrong(discriminator(real), yes) + wrong(discriminator(fake.detach()), no)).backward()
    discriminate.step()
    generate.zero_grad()
    wrong(discriminator(fake), yes).backward()
    generate.step()
