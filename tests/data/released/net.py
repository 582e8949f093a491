"""The model and the program for which the releases wrote the files beside this one."""

import torch
from torch import nn


def build():
    torch.manual_seed(0)
    layers = []
    for before in (3, 64, 64):
        layers += [nn.Conv2d(before, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    head = nn.MaxPool2d(2), nn.Dropout(), nn.Flatten(2), nn.Linear(1024, 4)
    return nn.Sequential(*layers, *head).eval(), torch.randn(1, 3, 64, 64)


if __name__ == "__main__":
    model, images = build()
    with torch.no_grad():
        print(f"{sum(model(images + step).abs().sum().item() for step in range(5)):.4g}")
