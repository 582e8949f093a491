"""Labels made-up photos with a small residual network: predict.py [COUNT] [SIZE].

It needs no download, and knows nothing of torchmedic. Its weights are random, so its labels mean
nothing, but it computes as a trained network does.

    torchmedic run -- python examples/predict.py
"""

import sys
import time
from collections import Counter

import torch
from torch import nn

LABELS = ["beach", "city", "desert", "field", "forest", "lake", "mountain", "road"]


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)

    def forward(self, x):
        y = torch.relu(self.norm1(self.conv1(x)))
        return torch.relu(x + self.norm2(self.conv2(y)))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        layers, channels = [], 3
        for width in (32, 64, 128, 256):
            layers += [nn.Conv2d(channels, width, 3, stride=2, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(width), nn.ReLU(), Block(width), Block(width)]
            channels = width
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(channels, len(LABELS))

    def forward(self, photos):
        return self.head(self.features(photos).mean((2, 3)))


def made_up_photo(size):
    """Smooth patches of colour."""
    return nn.functional.interpolate(torch.randn(1, 3, 2, 2), size, mode="bilinear")


def load_model():
    """Stands in for loading a checkpoint."""
    model = Classifier()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.running_mean, std=0.02)
        elif isinstance(layer, Block):
            nn.init.constant_(layer.norm2.weight, 0.1)
    return model.eval()


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 400
    size = int(sys.argv[2]) if sys.argv[2:] else 224
    torch.manual_seed(0)
    model = load_model()
    start, labels = time.perf_counter(), Counter()
    with torch.inference_mode():
        for _ in range(count):
            labels[LABELS[model(made_up_photo(size)).argmax()]] += 1
    for label, number in sorted(labels.items()):
        print(f"{label:10}{number:5}")
    print(f"{count} photos in {time.perf_counter() - start:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
