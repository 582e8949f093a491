"""Models by name from torchvision, timm and Hugging Face, each with inputs that suit it."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.worker.failures import summarise
from torchmedic.worker.load.hf_inputs import HuggingFaceInputs
from torchmedic.worker.load.preprocessing import Preprocessor, for_images

# Any other attention or experts kernel is on the hub, or falls back to one that is.
_BUILT_IN_KERNELS = (None, "eager", "sdpa", "flex_attention", "grouped_mm", "batched_mm")


@dataclass
class Target:
    """A model with default inputs: real `examples`, or `inputs` and `log` as in a workload."""

    model: nn.Module
    examples: Any = None
    inputs: Sequence[str] = ()
    log: Sequence[Sequence[Sequence[int]]] = ()
    remark: str | None = None
    preprocessor: Preprocessor | None = None

    def add_remark(self, text: str) -> None:
        self.remark = f"{self.remark} {text}" if self.remark else text


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise TorchmedicError(
            f"this target needs {name}, which does not import: {summarise(error)}",
            f"install torchmedic with its extra [{extra}], or: pip install {name}",
        ) from None


@contextmanager
def _fetching(target: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TorchmedicError(
            f"cannot load {target!r}: {summarise(error)}",
            "check the name and the network, and sign in to the hub if the model is private",
        ) from error


def _torchvision(name: str, pretrained: bool) -> Target:
    zoo = _library("torchvision", "vision").models
    if name.lower() not in zoo.list_models():
        raise unknown("torchvision model", name, zoo.list_models())
    takes = inspect.signature(zoo.get_model_builder(name)).parameters
    options = {"weights_backbone": None} if "weights_backbone" in takes else {}
    model = zoo.get_model(name, weights=None, **options)
    target = Target(model, remark=f"torchvision:{name} has seeded random weights.")
    transform = _torchvision_transform(zoo.get_model_weights(name), model)
    crop = getattr(transform, "crop_size", None) or [224]
    size, family = f"{crop[0]}x{crop[-1]}", type(model).__module__
    if ".optical_flow." in family:
        target.inputs = [f"1x3x{size}"] * 2
    elif ".video." in family:
        target.inputs = [f"1x3x16x{size}"]
    else:
        is_detector = ".detection." in family
        target.inputs = ["[3x480x640]" if is_detector else f"1x3x{size}"]
        if transform:
            target.preprocessor = for_images(lambda: transform, as_list=is_detector)
    return target


def _torchvision_transform(published: Any, model: nn.Module) -> Any:
    """That of the default weights, unless the model is built for another image size."""
    choices = [published.DEFAULT, *published] if len(published) else []
    transforms = [weights.transforms() for weights in choices]
    side = getattr(model, "image_size", None)
    return next((t for t in transforms if side is None or t.crop_size == [side]), None)


def _timm(name: str, pretrained: bool) -> Target:
    timm = _library("timm", "vision")
    if ":" not in name and not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    with _fetching(f"timm:{name}"):
        model = timm.create_model(name, pretrained=pretrained)
    size = model.pretrained_cfg.get("input_size", (3, 224, 224))

    def transform() -> Any:
        return timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    return Target(
        model,
        inputs=["x".join(map(str, (1, *size)))],
        preprocessor=for_images(transform, channels=size[0]),
    )


def _hugging_face(name: str, pretrained: bool) -> Target:
    _forbid_hub_kernels()
    transformers = _library("transformers", "hf")
    with _fetching(f"hf:{name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        dropped = _drop_foreign_kernels(config, transformers.PretrainedConfig)
        saved_as = (config.architectures or ["AutoModel"])[0]
        model = getattr(transformers, saved_as, transformers.AutoModel).from_pretrained(
            name, config=config, trust_remote_code=False
        )
    inputs = HuggingFaceInputs(transformers, name, model)
    target = Target(
        model,
        inputs=inputs.default_inputs(),
        preprocessor=inputs.preprocessing,
        remark=f"hf:{name} was loaded as {type(model).__name__}; the recipe fits that class.",
    )
    if dropped:
        names = ", ".join(sorted(dropped))
        target.add_remark(f"Its config asks for {names}; transformers' own kernels ran instead.")
    return target


def _refuse_hub_kernel(name: object = "", *args: Any, **kwargs: Any) -> NoReturn:
    # Where transformers has a kernel of its own, it answers this kind of error by using that.
    raise FileNotFoundError(f"{name} is code on the hub, which torchmedic never runs")


def _forbid_hub_kernels() -> None:
    """transformers fetches and runs code through `kernels.get_kernel`, if that is installed.

    A config can lead there in many ways, so the function is replaced in each module that holds it.
    """
    os.environ["USE_HUB_KERNELS"] = "NO"
    try:
        get_kernel = importlib.import_module("kernels").get_kernel
    except (ImportError, AttributeError):
        return
    for name, module in list(sys.modules.items()):
        if module and name.partition(".")[0] in ("kernels", "transformers"):
            for attribute, value in list(vars(module).items()):
                if value is get_kernel:
                    setattr(module, attribute, _refuse_hub_kernel)


def _drop_foreign_kernels(config: Any, config_class: type) -> set[str]:
    """Put the default in place of each kernel that transformers lacks, and give their names."""
    dropped = set()
    for part in list(vars(config).values()):
        if isinstance(part, config_class):
            dropped |= _drop_foreign_kernels(part, config_class)
    for attribute in ("_attn_implementation_internal", "_experts_implementation_internal"):
        asked = getattr(config, attribute, None)
        if asked not in _BUILT_IN_KERNELS:
            dropped.add(str(asked))
            setattr(config, attribute, None)
    return dropped


# Each takes a name, and whether pretrained weights are of any use.
LOADERS: dict[str, Callable[[str, bool], Target]] = {
    "torchvision": _torchvision,
    "timm": _timm,
    "hf": _hugging_face,
}
