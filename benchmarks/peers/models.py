"""The benchmark's models that no library provides as a target."""

import torch
from torch import nn


def _two_convs(before: int, after: int) -> nn.Sequential:
    layers = []
    for inputs in (before, after):
        conv = nn.Conv2d(inputs, after, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256), classes: int = 2) -> None:
        super().__init__()
        self.pool = nn.MaxPool2d(2)
        self.down = nn.ModuleList(map(_two_convs, (3, *widths[:-1]), widths))
        steps = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(wide, narrow, 2, 2) for wide, narrow in steps)
        self.up = nn.ModuleList(_two_convs(2 * narrow, narrow) for _, narrow in steps)
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, x):
        skips = []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skips.append(x)
        skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], dim=1))
        return self.head(x)


def unet() -> nn.Module:
    return UNet().eval()


def smollm2() -> nn.Module:
    """In float32, where its `hf:` target would keep the checkpoint's bfloat16."""
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
