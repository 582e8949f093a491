"""Real architectures, with random scales and statistics, used as their libraries use them."""

import pytest
import torch
from nets import FAST, assert_same, assert_served, layers, left_to_torch, randomised, tuned
from torch import nn

import torchmedic

torchvision = pytest.importorskip("torchvision")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")

LINEAR = {"fuse": "on", "prepack": "on"}
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
SMALL |= {"num_hidden_layers": 2, "vocab_size": 30}
TORCHS_OWN = {"conv2d", "linear", "batch_norm"}


def with_random_scales(model):
    """Biases start at zero and layer scales near it, which would hide a wrong layer."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            nn.init.uniform_(weight, *((-0.3, 0.3) if "bias" in name else (0.5, 1.5)))
        else:
            nn.init.normal_(weight, 0, weight[0].numel() ** -0.5)
    return randomised(model)


@pytest.mark.parametrize(
    "name",
    [
        "torchvision:resnet18",
        "torchvision:mobilenet_v3_small",
        "torchvision:shufflenet_v2_x0_5",
        "timm:test_resnet",
        "timm:test_efficientnet",
        "timm:test_convnext",
        "timm:test_byobnet",
    ],
)
def test_a_vision_model_is_right_and_wholly_on_fast_kernels(name):
    library, _, name = name.partition(":")
    build = timm.create_model if library == "timm" else torchvision.models.get_model
    model, x = with_random_scales(build(name, num_classes=5)), torch.randn(2, 3, 40, 48)
    fast = tuned(model, FAST)
    assert type(fast) is type(model)
    assert_served(model, fast, x)
    assert not left_to_torch(fast) & TORCHS_OWN
    if library == "timm":
        assert_same(model.forward_features, fast.forward_features, x)


def test_bert_is_one_graph_and_still_gives_hidden_states():
    model = with_random_scales(transformers.BertModel(transformers.BertConfig(**SMALL)))
    fast, ids = tuned(model, LINEAR), torch.randint(30, (2, 7))
    assert_served(model, fast, ids, (torch.arange(7) < 5).long().expand(2, -1))
    ours, theirs = (m(ids, output_hidden_states=True).hidden_states for m in (fast, model))
    torch.testing.assert_close(ours, theirs)
    assert not left_to_torch(fast) & {"linear", "gelu"}


def llama():
    return with_random_scales(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)))


@pytest.mark.parametrize("knobs", [LINEAR, {"dtype": "float32"}], ids=str)
def test_generate_runs_on_the_tuned_layers(knobs):
    model, prompt = llama(), {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 4}
    if "dtype" in knobs:
        model.bfloat16()
    fast = tuned(model, knobs)
    output = fast.generate(**prompt, min_new_tokens=4)
    assert torch.equal(output, model.float().generate(**prompt, min_new_tokens=4))
    assert torchmedic.stats(fast).fast == 4


def test_whispers_encoder_can_be_called_directly():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 30}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": 0}
    config = transformers.WhisperConfig(**sizes, max_source_positions=8, num_mel_bins=4)
    model, x = with_random_scales(transformers.WhisperModel(config)), torch.randn(2, 4, 16)
    fast = tuned(model, {"prepack": "on", "layout": "channels_last"})
    with torch.no_grad():
        torch.testing.assert_close(fast.encoder(x)[0], model.encoder(x)[0])
    assert "encoder.conv1" in layers(fast)


def test_a_pipeline_takes_the_tuned_model():
    image = pytest.importorskip("PIL.Image").effect_noise((32, 32), 60).convert("RGB")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = with_random_scales(transformers.ResNetForImageClassification(config))
    fast, processor = tuned(model, FAST), transformers.ViTImageProcessor(do_resize=False)
    scores = [
        transformers.pipeline("image-classification", m, image_processor=processor)(image)[0]
        for m in (model, fast)
    ]
    assert scores[1]["score"] == pytest.approx(scores[0]["score"], rel=1e-4)
    assert torchmedic.stats(fast).fast == 1
    assert "batch_norm" not in left_to_torch(fast)
