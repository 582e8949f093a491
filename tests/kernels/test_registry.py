import math

import pytest
import torch
from torch import nn

import torchmedic
from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.native.linear import Bfloat16Weights, DenseLinear, Float16Weights
from torchmedic.kernels.operation import Geometry, Operation
from torchmedic.kernels.registry import all_kernels, select
from torchmedic.records.run import Variant
from torchmedic.runtime.model import runtime_of
from torchmedic.runtime.tuning import Tuning, tune

FAMILIES = ("native", "onednn")
KNOBS = {"kernels": "native", "prepack": "on", "fuse": "on", "layout": "channels_last"}


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, residual):
        return torch.relu(self.layer(x) + residual)


def layers():
    """Between them, they suit each kernel."""
    for layer in nn.Linear(20, 24), nn.Linear(20, 24).half(), nn.Linear(20, 24).bfloat16():
        yield layer.float(), None, torch.randn(2, 5, 20)
    for inputs, groups in (20, 1), (3, 1), (24, 24):
        layer = nn.Conv2d(inputs, 24, 3, padding=1, groups=groups)
        yield layer, Geometry((1, 1), (1, 1), (1, 1), groups), torch.randn(2, inputs, 9, 7)


@pytest.mark.parametrize("name", sorted({kind.name for kind in all_kernels()}))
@torch.no_grad()
def test_each_kernel_that_a_recipe_names_is_used_and_matches_float64(name):
    kinds = [kind for kind in all_kernels() if kind.name == name]
    if kinds[0].family not in (*FAMILIES, "torch"):
        pytest.skip("a knob of its own brings it along")
    tried = 0
    for layer, geometry, x in layers():
        operation = Operation(layer.weight.detach(), None, geometry, x.shape)
        if select(operation, FAMILIES, name, lean=False).name != name:
            continue
        tried += 1
        model, residual = Residual(layer).eval(), torch.randn_like(layer(x))
        variant = Variant(knobs=KNOBS, layers={"layer": {"kernel": name}})
        tuned = tune(model, Tuning(variant))
        tuned(x, residual)
        [version] = runtime_of(tuned).root_site.graphs.versions
        assert [each.kernel.name for each in version.lowered.layers] == [name]
        assert torchmedic.stats(tuned).whole == 1

        x[0, 1, 2] = math.nan
        [output] = version.run([x, residual])
        wide = Operation(layer.weight.double(), layer.bias.double(), geometry)
        expected = torch.relu(TorchKernel(wide).run(x.double()) + residual)
        torch.testing.assert_close(output.double(), expected, atol=2e-5, rtol=0, equal_nan=True)
    if not tried:
        pytest.skip("this machine does not have it")


def test_a_kernel_outside_the_allowed_families_is_not_taken():
    operation = Operation(torch.randn(24, 20))
    assert select(operation, (), "onednn", lean=False) is TorchKernel
    assert select(operation, FAMILIES, "torch", lean=False) is TorchKernel


@pytest.mark.parametrize("kind", [Bfloat16Weights, Float16Weights])
def test_one_weight_that_needs_more_bits_keeps_the_layer_in_float32(kind):
    def chosen(input_shape=None):
        return select(Operation(weight, input_shape=input_shape), ["native"], None, lean=False)

    weight = torch.randn(700, 200).to(kind.dtype).float()
    assert chosen() is kind
    assert chosen([1, 128, 200]) is DenseLinear
    weight[-1, -1] = 1 + 2**-20
    assert chosen() is DenseLinear
