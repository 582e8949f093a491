"""Fine-tunes a ResNet-18 for a few steps on made-up images. It knows nothing of torchmedic.

    python finetune.py --steps 30 --save checkpoint.pt

Without --weights, a state dict of torchvision's, it starts from random weights.
"""

import argparse
import statistics
import sys
import time

import torch
import torchvision
from torch import nn

CLASSES = 4

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--size", type=int, default=128, help="the side of an image")
parser.add_argument("--weights")
parser.add_argument("--save", help="write the model's and the optimizer's state to this file")
options = parser.parse_args()


def batch():
    """Each class has its own brightness."""
    labels = torch.randint(CLASSES, (options.batch,))
    noise = torch.randn(options.batch, 3, options.size, options.size)
    return noise + labels.view(-1, 1, 1, 1), labels


@torch.no_grad()
def evaluate():
    images, labels = batch()
    loss = criterion(model.eval()(images), labels)
    model.train()
    return loss.item()


torch.manual_seed(0)
model = torchvision.models.resnet18()
if options.weights:
    model.load_state_dict(torch.load(options.weights))
model.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(model.fc.in_features, CLASSES))
model.conv1.requires_grad_(False)
criterion = nn.CrossEntropyLoss()
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.SGD(trained, lr=1e-4, momentum=0.9)

print(f"before: loss {evaluate():.3f}")
seconds = []
for step in range(options.steps):
    start = time.perf_counter()
    images, labels = batch()
    optimizer.zero_grad()
    loss = criterion(model(images), labels)
    loss.backward()
    optimizer.step()
    seconds.append(time.perf_counter() - start)
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
print(f"after: loss {evaluate():.3f}")
print(f"{1000 * statistics.median(seconds):.1f} ms a step", file=sys.stderr)
if options.save:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, options.save)
