"""Built-in targets, which need no download and no extra."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from torchmedic.worker.load.hubs import Target
from torchmedic.workloads.heights import long_tailed_heights


def _conv_norm(before: int, after: int, size: int, stride: int = 1) -> nn.Sequential:
    norm = nn.BatchNorm2d(after)
    # Default statistics are 0 and 1, with which a fold that dropped them would look right.
    for tensor, low, high in [(norm.running_mean, -0.2, 0.2), (norm.running_var, 0.5, 1.5)]:
        assert tensor is not None
        tensor.uniform_(low, high)
    nn.init.uniform_(norm.weight, 0.8, 1.6)
    nn.init.uniform_(norm.bias, -0.2, 0.2)
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), norm)


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.first = _conv_norm(before, after, 3, stride)
        self.second = _conv_norm(after, after, 3)
        self.shortcut = nn.Identity() if stride == 1 else _conv_norm(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def _trunk(width: int, depths: Sequence[int]) -> nn.Sequential:
    """A ResNet of basic blocks, up to its last residual stage."""
    model = nn.Sequential()
    model.stem = nn.Sequential(*_conv_norm(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    for stage, depth in enumerate(depths):
        after = width * 2**stage
        first = Residual(after // 2, after, 2) if stage else Residual(after, after, 1)
        rest = [Residual(after, after, 1) for _ in range(depth - 1)]
        model.add_module(f"layer{stage + 1}", nn.Sequential(first, *rest))
    return model


def _demo() -> Target:
    model = _trunk(32, [1, 1, 1, 1])
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))
    remark = "demo is a small ResNet with seeded random weights."
    return Target(model.eval(), inputs=["1x3x160x160"], remark=remark)


def _resnet34_trunk() -> Target:
    return Target(
        _trunk(64, [3, 4, 6, 3]).eval(),
        inputs=["1x3x200..7680x320"],
        log=[[(1, 3, height, 320)] for height in long_tailed_heights()],
        remark="resnet34-trunk has seeded random weights.",
    )


BUILT_IN: dict[str, Callable[[], Target]] = {"demo": _demo, "resnet34-trunk": _resnet34_trunk}
