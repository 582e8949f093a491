"""The benchmark's models, and their requests. Each model takes tensors and gives one tensor."""

import random
import runpy
from importlib.resources import files
from pathlib import Path

import torch
import torchvision
import transformers
from torch import Tensor, nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
_PHOTOS = [
    ("sklearn", "datasets/images/china.jpg"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
]
_sentences = runpy.run_path(str(Path(__file__).parents[1] / "everyday/texts.py"))["sentences"]

Requests = list[tuple[Tensor, ...]]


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

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.down):
            x = block(self.pool(x) if level else x)
            skips.append(x)
        skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([skips.pop(), grow(x)], dim=1))
        return self.head(x)


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[0]


def trunk() -> nn.Module:
    return nn.Sequential(*list(torchvision.models.resnet34().children())[:-2])


def resnet50() -> nn.Module:
    import timm

    return timm.create_model("resnet50.a1_in1k", pretrained=True)


def encoder(name: str) -> nn.Module:
    return FirstOutput(transformers.AutoModel.from_pretrained(name, add_pooling_layer=False))


def classifier() -> nn.Module:
    return FirstOutput(transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT))


def vit() -> nn.Module:
    return FirstOutput(transformers.AutoModelForImageClassification.from_pretrained(VIT))


def narrow(family: str) -> nn.Module:
    """Twelve layers of width 32, whose cost is nearly all Python."""
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=12, vocab_size=100, **sizes
    )
    return FirstOutput(transformers.AutoModel.from_config(config))


def images(shapes: list[tuple[int, int]]) -> Requests:
    return [(torch.randn(1, 3, *shape),) for shape in shapes]


def tall_images() -> Requests:
    from torchmedic.workloads.heights import long_tailed_heights

    return images([(height, 320) for height in long_tailed_heights(50)])


def mixed_images() -> Requests:
    draw = random.Random(0).randrange
    return images([(draw(96, 385, 8), draw(128, 449, 8)) for _ in range(20)])


def crops(count: int = 24) -> Requests:
    from PIL import Image
    from torchvision import transforms

    crop = transforms.RandomResizedCrop(224, scale=(0.35, 1))
    photos = [Image.open(files(package) / path).convert("RGB") for package, path in _PHOTOS]
    cropped = [transforms.ToTensor()(crop(photos[n % len(photos)])) for n in range(count)]
    return [(2 * each[None] - 1,) for each in cropped]


def _tokenized(model: str, batches: list[list[str]], **options: object) -> Requests:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoded = [tokenizer(each, return_tensors="pt", truncation=True, **options) for each in batches]
    return [(each["input_ids"], each["attention_mask"]) for each in encoded]


def passages(model: str, tokens: int, count: int = 24) -> Requests:
    texts = _sentences(max(16, tokens // 8) * count)
    return _tokenized(model, [[" ".join(texts[n::count])] for n in range(count)], max_length=tokens)


def padded_batches(count: int = 6, size: int = 16) -> Requests:
    texts = _sentences(count * size)
    return _tokenized(DISTILBERT, [texts[n::count] for n in range(count)], padding=True)


def few_tokens() -> Requests:
    return [(torch.randint(100, (1, n)), torch.ones(1, n, dtype=torch.int64)) for n in range(4, 13)]
