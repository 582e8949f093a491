"""train.py STEPS: a small conv net, in which the cost of each call shows."""

import sys

import torch
from torch import nn

torch.manual_seed(0)
layers = []
for before, after in [(3, 16), (16, 32), (32, 64)]:
    layers += [nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()]
model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
optimizer, criterion = torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss()
for step in range(int(sys.argv[1])):
    optimizer.zero_grad()
    loss = criterion(model(torch.randn(16, 3, 32, 32)), torch.randint(10, (16,)))
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(step, loss.item().hex())
