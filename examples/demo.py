"""Trains a classifier of handwritten digits in which one branch is cut off at step 150.

The loss goes on falling, so nothing looks wrong. Run `pug summary` afterwards.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

import pulsegrad as pug

pug.init(name="demo")  # The one added line.


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.pixels = nn.Sequential(nn.Linear(64, 256), nn.ReLU())
        self.shapes = nn.Sequential(
            nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 256)
        )
        self.head = nn.Linear(256, 10)

    def forward(self, images, cut):
        shapes = self.shapes(images.view(-1, 1, 8, 8))
        return self.head(self.pixels(images) + (shapes.detach() if cut else shapes))


torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for step in range(1, 1001):
    rows = torch.randint(len(images), (256,))
    loss = nn.functional.cross_entropy(model(images[rows], cut=step >= 150), labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
