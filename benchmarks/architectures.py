"""Optimizes many architectures, and compares each with its original on calls of other shapes.

    python benchmarks/architectures.py [PART_OF_A_NAME ...]

Weights and statistics are random, since with the defaults a wrong fold would look right. Only a
model's first call is checked by torchmedic, so a graph that is wrong on later ones shows here.

A model counts as one graph if its first trace serves the whole `forward` of those later calls, and
our kernels do 90% of the arithmetic in its convs, matrix products and attention.
The exit status is 1 if any model is wrong, raises, or gives an output that shows nothing.
"""

import copy
import sys
import warnings
from functools import partial

import timm
import torch
import torchvision
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import conv_flop_count, flop_registry, sdpa_flop_count

import torchmedic
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.graph.options import Options
from torchmedic.graph.trace.objects import Flat
from torchmedic.runtime.context import Policy
from torchmedic.runtime.model import Runtime
from torchmedic.runtime.switches import fastpath_off

MIN_NATIVE_SHARE = 0.9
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


# The functions that draw a call take its batch size, and whether its other sizes are larger.
def images(batch, larger, size=64):
    return (torch.randn(batch, 3, size + 32 * larger, size),), {}


def text(batch, larger):
    tokens = 12 + 7 * larger
    mask = (torch.arange(tokens) < tokens - 4 * torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(3, 100, mask.shape) * mask, "attention_mask": mask}


def decoder_ids(batch, larger):
    return {"decoder_input_ids": torch.randint(3, 100, (batch, 5 + 3 * larger))}


INPUTS = {
    "text": lambda *sizes: ((), text(*sizes)),
    "two texts": lambda *sizes: ((), text(*sizes) | decoder_ids(*sizes)),
    "spectrogram": lambda batch, larger: (
        (torch.randn(batch, 80, 64),),
        decoder_ids(batch, larger),
    ),
    "waveform": lambda batch, larger: ((torch.randn(batch, 4000 + 1500 * larger),), {}),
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
        found[f"torchvision:{name}"] = build, partial(images, size=96)
    for name in TIMM.split():
        size = 160 if name == "test_vit" else 64
        build = partial(timm.create_model, name, num_classes=10)
        found[f"timm:{name}"] = build, partial(images, size=size)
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
    """Counts what torch and oneDNN compute. A kernel of ours passes unseen."""

    flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output, operator = func(*args, **(kwargs or {})), func.overloadpacket
        if operator in flop_registry:
            self.flops += flop_registry[operator](*args, **(kwargs or {}), out_val=output)
        elif operator is torch.ops.mkldnn._convolution_pointwise:
            self.flops += conv_flop_count(args[0].shape, args[1].shape, output.shape)
        elif operator is torch.ops.mkldnn._linear_pointwise:
            self.flops += 2 * output.numel() * args[0].shape[-1]
        elif operator is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:
            query, _, value = (tensor.shape for tensor in args[:3])
            keys = (*query[:2], *value[2:])
            self.flops += sdpa_flop_count(query, keys, keys)
        return output


def share_in_our_kernels(model, graph, call):
    # torch's fused attention layer would hide its products.
    with fastpath_off(), TorchArithmetic() as plain:
        run(model, call)
    with TorchArithmetic() as left:
        assert graph.run(Flat(call).leaves) is not None
    return 1 - left.flops / plain.flops


def left_to_torch(runtime):
    """The functions that the graphs call in torch, apart from views of their outputs."""
    versions = [version for graphs in runtime.all_graphs() for version in graphs.versions]
    stages = [stage for version in versions for stage in version.lowered.program.stages]
    nodes = [node for stage in stages for _, node in stage.actions if node.op == "torch"]
    return sorted({node.name for node in nodes if not (node.pinned and node.is_view)})


def why_not_one_graph(runtime, model, call):
    graphs = runtime.root_site.graphs
    if refusals := {kind.refusal for kind in graphs.kinds.values()} - {None}:
        return "; ".join(sorted(refusals))
    if graphs.attempts > 1:
        return "it was traced again for another shape"
    if torchmedic.stats(runtime.root).whole < 2:
        return "a call ran its Python"
    share = share_in_our_kernels(model, graphs.versions[0], call)
    return f"our kernels do {share:.0%} of its arithmetic" if share < MIN_NATIVE_SHARE else None


def try_one(build, draw):
    """The verdict, the figures behind it, and why the model is not one graph."""
    torch.manual_seed(0)
    model = build().eval()
    randomise(model, draw(2, False))
    fast = copy.deepcopy(model)
    runtime = Runtime(fast, Options(), Policy(rechecks=False))
    runtime.adopt(replacing=True)
    first = run(fast, draw(2, False))
    try:
        expected = run(model, call := draw(3, True))
    except (AssertionError, RuntimeError, ValueError):  # It takes only one size.
        expected = run(model, call := draw(3, False))
    got = run(fast, call)
    error, verdict = distance(got, expected), "ok"
    if error > ROUNDING:
        doubled = map_tensors(lambda t: t.double() if t.is_floating_point() else t, call)
        exact = run(copy.deepcopy(model).double(), doubled)
        if not distance(got, exact) <= min(MAX_ERROR_RATIO * distance(expected, exact), 0.01):
            verdict = "WRONG"
    # An output that hardly follows the input would agree whatever the early layers computed.
    if verdict == "ok" and distance(run(model, draw(2, False)), first) < 100 * max(error, 1e-7):
        verdict = "SHOWS NOTHING"
    if runtime.context.fault or runtime.context.has_mismatched:
        verdict = f"FELL BACK {runtime.context.fault or 'after a mismatch'}"
    reason = why_not_one_graph(runtime, model, call)
    in_torch = ", ".join(left_to_torch(runtime)) or "nothing"
    return verdict, f"error {error:7.1e}  {reason or 'one graph'}; in torch: {in_torch}", reason


def main(wanted):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    verdicts, whole = {}, []
    for name, (build, draw) in architectures().items():
        if wanted and not any(part in name for part in wanted):
            continue
        try:
            with torch.no_grad():
                verdicts[name], figures, reason = try_one(build, draw)
        except Exception as error:
            verdicts[name], figures, reason = "RAISED", f"{error!r:.200}", "it raised"
        print(f"{name:52} {verdicts[name]}  {figures}", flush=True)
        if reason is None:
            whole.append(name)
    print(f"{[*verdicts.values()].count('ok')} of {len(verdicts)} are right")
    found, tried = (sum(name.startswith("hf:") for name in names) for names in (whole, verdicts))
    print(f"{len(whole)} run as one graph, among them {found} of the {tried} from transformers")
    return 0 if set(verdicts.values()) == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
