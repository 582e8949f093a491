"""Applies the fullest exact recipe to many architectures, and compares each with its original.

    python benchmarks/architectures.py [PART_OF_A_NAME ...]

Weights and statistics are random, since with the defaults a wrong fold would look right. `fast` is
the share of the arithmetic in convs, matrix products and attention that left torch's own kernels.
The exit status is 1 if any model is wrong, raises, or gives an output that shows nothing.
"""

import copy
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_flop_count
from torchmedic.runtime.groups import FusedGroup

import torchmedic
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.runtime.switches import fastpath_off
from torchmedic.runtime.tuning import plan_of

RECIPE = """format = 2
[knobs]
parametrizations = "fold"
fuse = "on"
prepack = "on"
layout = "channels_last"
kernels = "native"
"""
# Relative to an output's largest value. Beyond it, float64 decides whether it is only rounding.
ROUNDING = 1e-4
# How much further from float64 than the original a tuned model may be. Winograd rounds more.
MAX_ERROR_RATIO = 20

CLASSIFIERS = """alexnet convnext_tiny densenet121 efficientnet_b0 googlenet mnasnet0_5 mobilenet_v2
mobilenet_v3_small regnet_x_400mf regnet_y_400mf resnet18 resnet50 resnext50_32x4d
shufflenet_v2_x0_5 squeezenet1_1 swin_t"""
SEGMENTERS = "deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large"
DETECTORS = (
    "fasterrcnn_mobilenet_v3_large_320_fpn retinanet_resnet50_fpn ssdlite320_mobilenet_v3_large"
)
TIMM = """convmixer_1024_20_ks9_p14 convnextv2_atto cs3darknet_focus_s dla46_c dpn48b ecaresnet26t
edgenext_xx_small efficientvit_b0 ese_vovnet19b_slim_dw fastvit_t8 ghostnet_050 hardcorenas_a
hgnetv2_b0 hrnet_w18_small lcnet_035 mixnet_s mobilenetv4_conv_small_050 mobileone_s0 mobilevit_xxs
poolformer_s12 pvt_v2_b0 repvit_m0_9 resnest14d rexnet_100 skresnet18 starnet_s050 test_byobnet
test_nfnet test_vit tf_efficientnet_lite0 tinynet_e xcit_nano_12_p16_224"""

ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER |= {"intermediate_size": 128, "vocab_size": 100, "pad_token_id": 0}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
BOTH = {"d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 100}
BOTH |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4, "pad_token_id": 0}
BOTH |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
IMAGE = {"image_size": 64, "patch_size": 16}
# By transformers' name for the kind of model: what it takes, and a small configuration.
TRANSFORMERS = {
    "albert": ("text", ENCODER),
    "bert": ("text", ENCODER),
    "deberta-v2": ("text", ENCODER),
    "distilbert": ("text", {"dim": 64, "n_layers": 2, "n_heads": 4, "vocab_size": 100}),
    "mpnet": ("text", ENCODER),
    "roberta": ("text", ENCODER),
    "gpt2": ("text", {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 100}),
    "llama": ("text", DECODER),
    "qwen2": ("text", DECODER),
    "bart": ("two texts", BOTH),
    "t5": ("two texts", {"d_model": 64, "d_ff": 128, "num_layers": 1, "vocab_size": 100}),
    "whisper": ("spectrogram", BOTH | {"max_source_positions": 32}),
    "wav2vec2": ("waveform", ENCODER | {"conv_dim": (32,) * 7}),
    "clip_vision_model": ("image", ENCODER | IMAGE),
    "dinov2": ("image", ENCODER | IMAGE),
    "vit": ("image", ENCODER | IMAGE),
    "resnet": ("image", {"hidden_sizes": [32, 64, 128, 256], "depths": [1, 1, 1, 1]}),
    "segformer": ("image", {"depths": [1, 1, 1, 1]}),
}


def images(size=64):
    return (torch.randn(2, 3, size, size),), {}


def text():
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    return {"input_ids": torch.randint(3, 100, (2, 12)) * mask, "attention_mask": mask}


def decoder_ids():
    return {"decoder_input_ids": torch.randint(3, 100, (2, 5))}


INPUTS = {
    "text": lambda: ((), text()),
    "two texts": lambda: ((), text() | decoder_ids()),
    "spectrogram": lambda: ((torch.randn(2, 80, 64),), decoder_ids()),
    "waveform": lambda: ((torch.randn(2, 4000),), {}),
    "image": images,
}


def from_transformers(kind, settings):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))


def architectures():
    """By name: a function that builds the model, and one that draws a call's arguments."""
    vision = partial(torchvision.models.get_model, weights=None, num_classes=10)
    found = {f"torchvision:{n}": (partial(vision, n), images) for n in CLASSIFIERS.split()}
    for name in SEGMENTERS.split():
        found[f"torchvision:{name}"] = partial(vision, name, weights_backbone=None), images
    # With no threshold there are detections to compare, and with few of them there are no ties.
    detecting = {"score_thresh": 0.0, "detections_per_img": 3}
    detecting |= {"box_score_thresh": 0.0, "box_detections_per_img": 3, "weights_backbone": None}
    for name in DETECTORS.split():
        # SSD has one fixed size.
        sizes = {} if name.startswith("ssd") else {"min_size": 96, "max_size": 96}
        build = partial(vision, name, **detecting, **sizes)
        found[f"torchvision:{name}"] = build, partial(images, 96)
    for name in TIMM.split():
        size = 160 if name == "test_vit" else 64
        build = partial(timm.create_model, name, num_classes=10)
        found[f"timm:{name}"] = build, partial(images, size)
    for kind, (takes, settings) in TRANSFORMERS.items():
        found[f"hf:{kind}"] = partial(from_transformers, kind, settings), INPUTS[takes]
    return found


def run(model, call):
    args, kwargs = copy.deepcopy(call)
    return [tensor for tensor in tensors(model(*args, **kwargs)) if tensor.numel()]


def randomise(model, call):
    """Random scales and biases, and statistics near those of the activations that result."""
    for name, weight in model.named_parameters():
        if weight.squeeze().dim() <= 1:
            is_bias = "bias" in name or "beta" in name
            weight.normal_(0, 0.1) if is_bias else weight.uniform_(0.3, 0.8)
        elif not weight.any():
            weight.normal_(0, 0.02)

    def set_statistics(norm, args):
        channels = args[0].transpose(0, 1).flatten(1)
        spread = channels.std().clamp(min=1e-3)
        norm.running_mean.copy_(channels.mean(1) + 0.1 * spread * torch.randn(len(channels)))
        norm.running_var.copy_(spread**2 * (0.75 + torch.rand(len(channels))))

    norms = [m for m in model.modules() if getattr(m, "running_mean", None) is not None]
    handles = [norm.register_forward_pre_hook(set_statistics) for norm in norms]
    run(model, call)
    for handle in handles:
        handle.remove()


def distance(outputs, references):
    if [t.shape for t in outputs] != [t.shape for t in references]:
        return float("inf")
    gaps = [
        (ours.double() - theirs.double()).abs().max() / theirs.double().abs().max().clamp(min=1e-30)
        for ours, theirs in zip(outputs, references, strict=True)
    ]
    return torch.stack(gaps).max().nan_to_num(float("inf")).item()


class TorchArithmetic(TorchDispatchMode):
    """Counts what torch's own operators compute. A kernel of oneDNN's or ours passes unseen."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output, operator = func(*args, **(kwargs or {})), func.overloadpacket
        if operator in flop_registry:
            self.flops += flop_registry[operator](*args, **(kwargs or {}), out_val=output)
        elif operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            query, _, value = (tensor.shape for tensor in args[:3])
            keys = (*query[:2], *value[2:])
            self.flops += sdpa_flop_count(query, keys, keys)
        return output


def torch_flops(model, call):
    # torch's fused attention layer would hide its products.
    with fastpath_off(), TorchArithmetic() as counter:
        run(model, call)
    return counter.flops


def try_one(build, draw, recipe):
    """The verdict, and the figures behind it."""
    torch.manual_seed(0)
    model, call = build().eval(), draw()
    randomise(model, draw())
    expected = run(model, call)
    fast = torchmedic.apply(model, recipe)
    got = run(fast, call)
    error, verdict = distance(got, expected), "ok"
    if error > ROUNDING:
        doubled = map_tensors(lambda t: t.double() if t.is_floating_point() else t, call)
        exact = run(copy.deepcopy(model).double(), doubled)
        if not distance(got, exact) <= min(MAX_ERROR_RATIO * distance(expected, exact), 0.01):
            verdict = "WRONG"
    # An output that hardly follows the input would agree whatever the early layers computed.
    if verdict == "ok" and distance(run(model, draw()), expected) < 100 * max(error, 1e-7):
        verdict = "SHOWS NOTHING"
    share = 1 - torch_flops(fast, call) / torch_flops(model, call)
    groups = {o.name for part, o in plan_of(fast).origins.items() if isinstance(part, FusedGroup)}
    return verdict, f"error {error:7.1e}  fast {share:4.0%}  fused layers {len(groups):3}"


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    verdicts = []
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        recipe = Path(folder, "recipe.toml")
        recipe.write_text(RECIPE)
        for name, (build, draw) in architectures().items():
            if wanted and not any(part in name for part in wanted):
                continue
            try:
                verdict, figures = try_one(build, draw, recipe)
            except Exception as error:
                verdict, figures = "RAISED", f"{error!r:.200}"
            print(f"{name:52} {figures}  {verdict}", flush=True)
            verdicts.append(verdict)
    print(f"{verdicts.count('ok')} of {len(verdicts)} are right")
    return 0 if set(verdicts) == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
