"""Whole models under the knob quantize."""

import copy
import gc
import math
import pickle

import pytest
import torch
from nets import FAST, apply, residual_net, skipped, tuned
from torch import nn
from torchmedic.runtime.precision import precisions, set_precision, weight_bytes

from torchmedic.core.errors import TorchmedicError
from torchmedic.kernels.native import library
from torchmedic.runtime.tuning import plan_of

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
NATIVE = FAST | {"kernels": "native"}
INT8 = {"quantize": "int8"}


@pytest.fixture(autouse=True)
def inference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp():
    block = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256))
    return nn.Sequential(block, nn.LayerNorm(256), nn.Linear(256, 64)).eval()


def error(model, fast, x):
    expected = model(x)
    return float((fast(x) - expected).norm() / expected.norm())


def kernel_names(fast):
    return {layer.name: layer.kernel.name for layer in plan_of(fast).packed_layers()}


@pytest.mark.parametrize("precision", ["int8", "int8-weights", "bfloat16"])
@pytest.mark.parametrize("others", [{}, NATIVE], ids=str)
def test_a_conv_net_keeps_its_answers_nearly_and_its_stem_in_float32(precision, others):
    model, x = residual_net(32), torch.randn(2, 3, 32, 32)
    fast = tuned(model, others | {"quantize": precision})
    assert 1e-5 < error(model, fast, x) < 0.02
    assert set(precisions(plan_of(fast)).values()) == {precision}
    assert "0" not in precisions(plan_of(fast))


def test_a_1d_conv_with_reflected_padding_is_quantised_and_a_grouped_conv_is_not():
    convs = nn.Conv1d(16, 24, 5, padding=2, padding_mode="reflect"), nn.Conv1d(24, 24, 3, groups=2)
    model = nn.Sequential(*convs).eval()
    fast = tuned(model, INT8)
    assert kernel_names(fast) == {"0": "int8"}
    assert error(model, fast, torch.randn(2, 16, 50)) < 0.02


def test_the_nearest_precision_in_the_recipe_wins():
    layers = {"0": {"precision": "bfloat16"}, "0.2": {"precision": "float32"}}
    fast = apply(mlp(), INT8 | {"kernels": "native"}, layers)
    assert kernel_names(fast) == {"0.0": "bfloat16", "0.2": "native", "2": "int8"}


def test_a_precision_means_nothing_without_the_knob():
    model = mlp()
    fast = apply(model, {"kernels": "native"}, {"2": {"precision": "int8"}})
    assert error(model, fast, torch.randn(5, 256)) < 1e-5


def test_an_unknown_precision_is_an_error():
    with pytest.raises(TorchmedicError, match=r'precision in .* must be "int4" or'):
        apply(mlp(), INT8, {"2": {"precision": "int2"}})


@pytest.mark.parametrize("precision", ["int8-weights", "bfloat16", "float32"])
def test_switching_a_layer_gives_what_the_recipe_would(precision):
    model, x = residual_net(32), torch.randn(1, 3, 32, 32)
    fast = tuned(model, NATIVE | INT8)
    before, name = fast(x), next(iter(precisions(plan_of(fast))))
    set_precision(plan_of(fast), name, precision)
    assert torch.equal(fast(x), tuned(model, NATIVE | INT8, {name: {"precision": precision}})(x))
    assert not torch.equal(fast(x), before)
    set_precision(plan_of(fast), name, "int8")
    assert torch.equal(fast(x), before)


def test_the_float_weights_go_with_the_original_and_are_then_never_saved():
    model, x = mlp(), torch.randn(3, 256)
    float_bytes = sum(weight.nbytes for weight in model.parameters())
    fast = tuned(model, INT8)
    before = fast(x)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), before)
    assert torch.equal(copy.deepcopy(fast)(x), before)
    assert weight_bytes(plan_of(fast)) < 0.3 * float_bytes

    del model
    gc.collect()
    assert torch.equal(fast(x), before)
    with pytest.raises(RuntimeError, match="no longer has its weights"):
        fast.state_dict()


def test_a_tied_head_is_quantised_and_its_embedding_is_not():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)).eval()
    model[1].weight = model[0].weight
    fast, ids = tuned(model, INT8), torch.arange(50)
    assert kernel_names(fast) == {"1": "int8"}
    assert torch.equal(fast[0](ids), model[0](ids))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_gets_its_feed_forward_layers_quantised_and_keeps_its_zeros_for_padding():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 32)
    fast = tuned(model, INT8)
    assert len(kernel_names(fast)) == 4 and 1e-4 < error(model, fast, x) < 0.02

    padding = torch.arange(9) >= torch.tensor([[9], [5]])
    expected = model(x, src_key_padding_mask=padding)
    assert not expected[padding].any()
    torch.testing.assert_close(fast(x, src_key_padding_mask=padding), expected)


def test_a_layer_with_a_weight_that_is_not_finite_stays_in_float32():
    model = mlp()
    model[2].weight[3, 0] = math.inf
    fast = tuned(model, INT8)
    assert list(precisions(plan_of(fast))) == ["0.0", "0.2"]
    assert fast(torch.randn(256)).isinf().nonzero().tolist() == [[3]]


def test_invalid_inputs_get_torchs_error():
    fast = tuned(mlp(), INT8)
    for x in (torch.randn(2, 255), torch.randn(2, 256).double()):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            fast(x)
    assert fast(torch.empty(0, 256)).shape == (0, 64)


def test_the_knob_says_why_it_has_no_effect():
    assert "no float32 linear layer" in skipped(mlp().bfloat16(), INT8)
    with pytest.warns(UserWarning, match="keeps every layer in float32"):
        apply(mlp(), INT8, {"": {"precision": "float32"}})
