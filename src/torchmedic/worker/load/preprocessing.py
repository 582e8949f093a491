"""How a hub's model turns a batch of decoded samples into the arguments of a call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from torchmedic.core.errors import TorchmedicError

Kind = Literal["images", "audio", "text"]


@dataclass(frozen=True)
class Preprocessing:
    # Gives a tuple of arguments or a dict of keyword arguments. Its second argument holds the
    # numbers of tokens that `--input` allows a text, if it says.
    encode: Callable[[Sequence[Any], range | None], tuple[Any, ...] | dict[str, Any]]
    channels: int = 3
    sampling_rate: int = 16000
    # What the report should say about the arguments that the samples do not give.
    remark: str = ""


# Gives the preprocessing for a kind of sample and an entry method. None, if the model does not take
# that kind.
Preprocessor = Callable[[Kind, str], Preprocessing | None]


def for_images(
    make_transform: Callable[[], Callable[[Any], Tensor]], channels: int = 3, as_list: bool = False
) -> Preprocessor:
    """For a model whose one argument is a stack of images or, as for a detector, a list."""

    def preprocessor(kind: Kind, method: str) -> Preprocessing | None:
        if kind != "images":
            return None
        transform = make_transform()

        def encode(images: Sequence[Any], lengths: range | None) -> tuple[Any, ...]:
            tensors = [transform(image) for image in images]
            if as_list:
                return (tensors,)
            if len({tensor.shape for tensor in tensors}) > 1:
                raise TorchmedicError(
                    "this model's preprocessing keeps each image's proportions, so these images "
                    "cannot share a batch",
                    "leave out --input, for one image a request",
                )
            return (torch.stack(tensors),)

        return Preprocessing(encode, channels)

    return preprocessor
