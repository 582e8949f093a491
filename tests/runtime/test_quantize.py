"""Whole models under the knob quantize."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from nets import FAST, apply, layers, residual_net, skipped, tuned
from torch import nn

import torchmedic
from torchmedic.core.errors import TorchmedicError
from torchmedic.kernels.native import library

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
NATIVE = FAST | {"kernels": "native"}
INT8 = {"quantize": "int8"}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def mlp():
    block = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256))
    return nn.Sequential(block, nn.LayerNorm(256), nn.Linear(256, 64)).eval()


def error(model, fast, x):
    expected = model(x)
    return float((fast(x) - expected).norm() / expected.norm())


def kernel_names(fast, x):
    fast(x)
    return {name: layer.kernel.name for name, layer in layers(fast).items()}


def precisions(fast):
    return {name: layer.precision for name, layer in layers(fast).items() if layer.precision}


@pytest.mark.parametrize("precision", ["int8", "int8-weights", "bfloat16"])
@pytest.mark.parametrize("others", [{}, NATIVE], ids=str)
def test_a_conv_net_keeps_its_answers_nearly_and_its_stem_in_float32(precision, others):
    model, x = residual_net(32), torch.randn(2, 3, 32, 32)
    fast = tuned(model, others | {"quantize": precision})
    assert 1e-5 < error(model, fast, x) < 0.02
    assert set(precisions(fast).values()) == {precision}
    assert "0" not in precisions(fast)


def test_a_1d_conv_with_reflected_padding_is_quantised_and_a_grouped_conv_is_not():
    convs = nn.Conv1d(16, 24, 5, padding=2, padding_mode="reflect"), nn.Conv1d(24, 24, 3, groups=2)
    model = nn.Sequential(*convs).eval()
    fast = tuned(model, INT8)
    assert error(model, fast, torch.randn(2, 16, 50)) < 0.02
    assert precisions(fast) == {"0": "int8"}


def test_the_nearest_precision_in_the_recipe_wins():
    hints = {"0": {"precision": "bfloat16"}, "0.2": {"precision": "float32"}}
    fast = apply(mlp(), INT8 | {"kernels": "native"}, hints)
    names = kernel_names(fast, torch.randn(5, 256))
    assert (names["0.0"], names["2"]) == ("bfloat16", "int8") and names["0.2"].startswith("native")


def test_under_int4_a_vocabularys_head_keeps_8_bits():
    fast = tuned(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2048)).eval(), {"quantize": "int4"})
    fast(torch.randn(1, 64))
    assert precisions(fast) == {"0": "int4", "1": "int8-weights"}


def test_a_precision_means_nothing_without_the_knob():
    model = mlp()
    fast = apply(model, {"kernels": "native"}, {"2": {"precision": "int8"}})
    assert error(model, fast, torch.randn(5, 256)) < 1e-5


def test_an_unknown_precision_is_an_error():
    with pytest.raises(TorchmedicError, match=r'precision in .* must be "int4" or'):
        apply(mlp(), INT8, {"2": {"precision": "int2"}})


def test_a_copy_gives_the_same_bits_and_outlives_the_original():
    model, x = mlp(), torch.randn(3, 256)
    fast = tuned(model, INT8)
    before = fast(x)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), before)
    assert torch.equal(copy.deepcopy(fast)(x), before)

    del model
    gc.collect()
    assert torch.equal(fast(x), before)


def test_a_tied_head_is_quantised_and_its_embedding_is_not():
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)).eval()
    model[1].weight = model[0].weight
    fast, ids = tuned(model, INT8), torch.arange(50)
    assert kernel_names(fast, ids) == {"1": "int8"}
    assert torch.equal(fast[0](ids), model[0](ids))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_gets_its_feed_forward_layers_quantised_and_keeps_its_zeros_for_padding():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 9, 32)
    fast = tuned(model, INT8)
    assert 1e-4 < error(model, fast, x) < 0.02

    padding = torch.arange(9) >= torch.tensor([[9], [5]])
    expected = model(x, src_key_padding_mask=padding)
    assert not expected[padding].any()
    for _ in range(2):
        torch.testing.assert_close(fast(x, src_key_padding_mask=padding), expected)


def test_a_layer_with_a_weight_that_is_not_finite_stays_in_float32():
    model = mlp()
    model[2].weight[3, 0] = math.inf
    fast = tuned(model, INT8)
    assert fast(torch.randn(256)).isinf().nonzero().tolist() == [[3]]
    assert list(precisions(fast)) == ["0.0", "0.2"]


def test_invalid_inputs_get_torchs_error():
    fast = tuned(mlp(), INT8)
    fast(torch.randn(2, 256))
    for x in (torch.randn(2, 255), torch.randn(2, 256).double()):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            fast(x)
    assert fast(torch.empty(0, 256)).shape == (0, 64)


def test_the_knob_says_why_it_has_no_effect():
    assert "not in float32" in skipped(mlp().double(), INT8)


def with_table():
    model = nn.Sequential(nn.Embedding(5000, 64, padding_idx=0), nn.Linear(64, 5000)).eval()
    model[0].weight[7] *= 1000
    return model, {"0": {"precision": "int8"}, "1": {"precision": "float32"}}


def test_a_table_that_the_recipe_names_takes_a_quarter_of_the_memory():
    (model, hints), ids = with_table(), torch.tensor([[0, 7, 4999, 12]])
    fast, table = apply(model, INT8, hints), weakref.ref(model[0].weight)
    errors = (fast[0](ids) - model[0](ids)).abs()
    assert errors.any() and (errors <= model[0](ids).abs().amax(-1, keepdim=True) / 250).all()
    assert error(model, fast, ids) < 0.01 and torchmedic.stats(fast).whole == 1
    torch.testing.assert_close(fast[0].weight[ids], pickle.loads(pickle.dumps(fast))[0](ids))
    assert sum(each.nbytes for each in fast[0].buffers()) == 5000 * (64 + 4)
    with pytest.raises(RuntimeError, match="save the original"):
        fast.state_dict()
    del model
    gc.collect()
    assert table() is None


def test_no_other_table_is_converted():
    model, hints = with_table()
    for fast in (
        apply(model, INT8, {"": {"precision": "int8"}}),
        apply(model, {"kernels": "native"}, hints),
        apply(copy.deepcopy(model), INT8, hints, inplace=True),
    ):
        assert torch.equal(fast[0].weight, model[0].weight)
    model[1].weight = model[0].weight
    with pytest.raises(TorchmedicError, match="cannot be in int8"):
        apply(model, INT8, hints)
