"""Max pooling of channels-last images. torch's own also finds the indices, which takes longer."""

import functools
from typing import Any

from torch import Tensor, nn

from torchmedic.kernels.native import library
from torchmedic.kernels.native.chain import Chain
from torchmedic.kernels.native.library import MAX_SETTING, CKernel, CLayer, CWindow
from torchmedic.kernels.native.tensors import is_channels_last_image

Windows = tuple[tuple[int, int, int], ...]


def _pair(setting: Any) -> tuple[int, ...] | None:
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting, setting)
    valid = len(values) == 2 and all(type(v) is int and 0 <= v <= MAX_SETTING for v in values)
    return values if valid else None


def windows_of(pool: nn.MaxPool2d) -> Windows | None:
    """The size, stride and padding along each axis; None for a pool that is left to torch."""
    sizes, strides, paddings = _pair(pool.kernel_size), _pair(pool.stride), _pair(pool.padding)
    if pool.ceil_mode or pool.return_indices or _pair(pool.dilation) != (1, 1):
        return None
    if not (sizes and strides and paddings) or 0 in (*sizes, *strides):
        return None
    windows = tuple(zip(sizes, strides, paddings, strict=True))
    return windows if all(2 * padding <= size for size, _, padding in windows) else None


def describe(windows: Windows, channels: int) -> CLayer:
    y, x = (CWindow(*window, 1) for window in windows)
    return CLayer(CKernel.MAX_POOL, None, None, channels, channels, channels, y, x)


@functools.lru_cache(maxsize=256)
def chain(windows: Windows, channels: int) -> Chain:
    return Chain([describe(windows, channels)])


def max_pool(pool: nn.MaxPool2d, x: Tensor) -> Tensor | None:
    """What `pool` gives for `x`, or None to leave that to torch."""
    windows = windows_of(pool) if is_channels_last_image(x) else None
    # A pickled model may have come to a machine that lacks the library.
    if windows is None or not library.is_available():
        return None
    return chain(windows, x.shape[1]).run(x)
