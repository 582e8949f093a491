"""What the benchmark compares, and what it aims at."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import models
import torchvision
from torch import nn

EAGER, OURS, OTHER_CHECKOUT = "eager", "torchmedic", "other checkout"
ONNX_RUNTIME, OPENVINO, NCNN, COMPILE = "ONNX Runtime", "OpenVINO", "ncnn", "torch.compile"
# pnnx leaves operators in a transformer's graph that ncnn does not have.
_RUNTIMES = ONNX_RUNTIME, OPENVINO
_FOR_CONVS = *_RUNTIMES, NCNN


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    model: Callable[[], nn.Module]
    requests: Callable[[], models.Requests]
    # The speed that is aimed at, as a multiple of the fastest peer's, or else of eager's.
    aim: float | None
    peers: tuple[str, ...] = _RUNTIMES
    # Whether each request has a new shape, and so is served only once.
    once: bool = False
    precision: str = "float32"
    is_encoder: bool = False

    @property
    def key(self) -> str:
        return self.name if self.precision == "float32" else f"{self.name}-{self.precision}"


_ENCODER = partial(Work, is_encoder=True)


def _encoder(name: str, title: str, model: str, tokens: int, aim: float) -> Work:
    requests = partial(models.passages, model, tokens)
    title = f"{title}, {tokens} tokens"
    return _ENCODER(name, title, partial(models.encoder, model), requests, aim)


def _narrow(family: str, title: str) -> Work:
    title = f"{title} of width 32, 4 to 12 tokens"
    return Work(f"narrow-{family}", title, partial(models.narrow, family), models.few_tokens, 4, ())


_FLOAT32 = [
    _encoder("minilm", "MiniLM-L6", models.MINILM, 128, 1.0),
    _encoder("minilm-query", "MiniLM-L6", models.MINILM, 10, 1.3),
    _encoder("minilm-long", "MiniLM-L6", models.MINILM, 512, 1.0),
    _encoder("bert", "BERT-base", models.BERT, 128, 1.0),
    _ENCODER(
        "classifier", "DistilBERT, padded batches", models.classifier, models.padded_batches, 1.3
    ),
    _ENCODER("vit", "ViT-base", models.vit, models.crops, 1.0),
    Work("resnet50", "ResNet-50", models.resnet50, models.crops, 1.15, _FOR_CONVS),
    Work(
        "mobilenet", "MobileNetV2", torchvision.models.mobilenet_v2, models.crops, 1.1, _FOR_CONVS
    ),
    Work("trunk", "ResNet-34 trunk", models.trunk, models.tall_images, 1.35, _FOR_CONVS, once=True),
    Work("unet", "U-Net", models.UNet, models.mixed_images, 1.2, _FOR_CONVS, once=True),
    _narrow("bert", "BERT"),
    _narrow("llama", "Llama"),
]
_INT8_AIMS = {"minilm": 1.15, "minilm-query": 1.3, "bert": 1.15, "classifier": 1.6, "vit": 1.15}
_INT8 = [
    replace(work, precision="int8", aim=_INT8_AIMS.get(work.name), peers=_RUNTIMES)
    for work in _FLOAT32
    if work.name in (*_INT8_AIMS, "resnet50")
]
WORKS = {work.key: work for work in (*_FLOAT32, *_INT8)}
