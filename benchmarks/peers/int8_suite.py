"""The models of the int8 benchmark, and their real inputs.

Each model has one set of requests for the doctor and for calibration, and a held-out set from
other reviews, questions or photos. Each request comes with the name of its source.

The texts are two of NLTK's corpora: `python -m nltk.downloader movie_reviews qc`. The reviews were
collected by Bo Pang and Lillian Lee, and the questions by Xin Li and Dan Roth. The photos come
with scikit-image, scikit-learn and Matplotlib.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import torch
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESNET50 = "resnet50.a1_in1k"
PASSAGE_TOKENS, NEW_TOKENS = 128, 32
# Those that show a thing or a person, by name. They go to the two sets in turn.
PHOTOS = [
    ("skimage", "data/astronaut.png"),
    ("skimage", "data/camera.png"),
    ("skimage", "data/chelsea.png"),
    ("sklearn", "datasets/images/china.jpg"),
    ("skimage", "data/coffee.png"),
    ("skimage", "data/coins.png"),
    ("sklearn", "datasets/images/flower.jpg"),
    ("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
    ("skimage", "data/motorcycle_left.png"),
    ("skimage", "data/rocket.jpg"),
]

# Each request's source, and its keyword arguments.
Requests = list[tuple[str, dict[str, torch.Tensor]]]


class SentenceEmbedder(nn.Module):
    """The mean of the real tokens, as the model's card has it."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        return (tokens * mask).sum(1) / mask.sum(1)


def minilm() -> nn.Module:
    from transformers import AutoModel

    return SentenceEmbedder(AutoModel.from_pretrained(MINILM, add_pooling_layer=False)).eval()


def distilbert() -> nn.Module:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT).eval()


def smollm2() -> nn.Module:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.generation_config.update(
        do_sample=False, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
    )
    return model.eval()


def resnet50() -> nn.Module:
    import timm

    return timm.create_model(RESNET50, pretrained=True).eval()


def _share(items: list, held_out: bool, count: int) -> list:
    """The two sets never have an item in common."""
    return random.Random(0).sample(items[held_out::2], count)


def _tokenized(model: str, texts: dict[str, str], **options) -> Requests:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    options |= {"return_tensors": "pt", "return_token_type_ids": False}
    return [(source, dict(tokenizer(text, **options))) for source, text in texts.items()]


def _reviews(held_out: bool, count: int) -> dict[str, str]:
    from nltk.corpus import movie_reviews

    names = _share(sorted(movie_reviews.fileids()), held_out, count)
    return {name: movie_reviews.raw(name) for name in names}


def passages(held_out: bool) -> Requests:
    """The start of each review."""
    reviews = _reviews(held_out, 500 if held_out else 200)
    return _tokenized(MINILM, reviews, truncation=True, max_length=PASSAGE_TOKENS)


def sentences(held_out: bool) -> Requests:
    """One sentence of each review. The corpus has one a line."""
    draws = random.Random(0)
    texts = {
        name: draws.choice([line for line in review.splitlines() if len(line.split()) > 4])
        for name, review in _reviews(held_out, 600).items()
    }
    return _tokenized(DISTILBERT, texts, truncation=True)


def questions(held_out: bool) -> Requests:
    """Each as a chat with the model's own template."""
    from nltk.corpus import qc
    from transformers import AutoTokenizer

    template = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template
    asked = _share([text for _, text in qc.tuples("test.txt")], held_out, 20)
    chats = {text: [{"role": "user", "content": text}] for text in asked}
    options = {"tokenize": False, "add_generation_prompt": True}
    return _tokenized(SMOLLM2, {text: template(chat, **options) for text, chat in chats.items()})


def crops(held_out: bool) -> Requests:
    from PIL import Image
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    from torchvision import transforms

    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(224, scale=(0.35, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
        ]
    )
    torch.manual_seed(0)
    photos = {path: files(package) / path for package, path in PHOTOS[held_out::2]}
    images = {name: Image.open(path).convert("RGB") for name, path in photos.items()}
    rounds = range(100 if held_out else 60)
    return [(name, {"x": crop(image)[None]}) for _ in rounds for name, image in images.items()]


@dataclass(frozen=True)
class Task:
    title: str
    model: Callable[[], nn.Module]
    requests: Callable[[bool], Requests]
    metric: str
    min_score: float
    call: str = "forward"

    @property
    def name(self) -> str:
        return self.model.__name__


TASKS = [
    Task("MiniLM-L6", minilm, passages, "cosine", 0.997),
    Task("DistilBERT SST-2", distilbert, sentences, "agreement", 0.99),
    Task("SmolLM2-135M `generate`", smollm2, questions, "tokens", 0.95, call="generate"),
    Task("ResNet-50", resnet50, crops, "agreement", 0.98),
]
