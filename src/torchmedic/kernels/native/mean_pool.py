"""Global average pooling of channels-last images. torch's own takes six operators for it."""

import functools
from typing import Any

from torch import Tensor, nn

from torchmedic.kernels.native import library
from torchmedic.kernels.native.chain import Chain
from torchmedic.kernels.native.library import CKernel, CLayer
from torchmedic.kernels.native.tensors import is_channels_last_image


def is_global(output_size: Any) -> bool:
    sizes = output_size if isinstance(output_size, tuple | list) else (output_size, output_size)
    return len(sizes) == 2 and all(type(size) is int and size == 1 for size in sizes)


@functools.lru_cache(maxsize=256)
def chain(channels: int) -> Chain:
    return Chain([CLayer(CKernel.MEAN_POOL, None, None, channels, channels, channels)])


def mean_pool(pool: nn.AdaptiveAvgPool2d, x: Tensor) -> Tensor | None:
    """What `pool` gives for `x`, or None to leave that to torch."""
    # A pickled model may have come to a machine that lacks the library.
    if is_global(pool.output_size) and is_channels_last_image(x) and library.is_available():
        return chain(x.shape[1]).run(x)
    return None
