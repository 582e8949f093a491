import math
from dataclasses import replace

import pytest
import torch

from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.operation import Activation, Geometry, Operation
from torchmedic.kernels.registry import candidates, select

FAMILIES = ("native", "onednn")
SAME = Geometry((1, 1), (1, 1), (1, 1), 1)


def layer(kind, input_shape=None):
    torch.manual_seed(0)
    if kind == "linear":
        weight, geometry, x = torch.randn(24, 20), None, torch.randn(2, 5, 20)
    else:
        weight, geometry, x = torch.randn(24, 20, 3, 3), SAME, torch.randn(2, 20, 9, 7)
    return Operation(weight, torch.randn(24), geometry, Activation("relu"), input_shape), x


@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize("prepack", [True, False])
def test_every_candidate_computes_the_same_and_gives_its_weight_back(kind, prepack):
    operation, x = layer(kind)
    shape = TorchKernel(operation).run(x).shape
    residuals = [None, torch.randn(shape), torch.randn(shape[-1]), 2.0]
    for candidate in candidates(operation, FAMILIES):
        kernel = candidate(operation, prepack)
        for residual in residuals:
            expected = TorchKernel(operation).run(x, residual)
            torch.testing.assert_close(kernel.run(x, residual), expected, atol=2e-3, rtol=1e-4)
        torch.testing.assert_close(kernel.weight(), operation.weight)


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_inputs_that_do_not_fit_are_left_to_torch(kind):
    operation, x = layer(kind)
    narrow = x[..., :3] if kind == "linear" else x[:, :3]
    for candidate in set(candidates(operation, FAMILIES)) - {TorchKernel}:
        kernel = candidate(operation)
        for odd in (x.double(), x[:0], narrow, x.to("meta"), x.to_sparse()):
            assert kernel.run(odd) is None, candidate


def test_a_kernel_outside_the_allowed_families_is_not_taken():
    operation, _ = layer("linear")
    assert select(operation, (), "onednn") is TorchKernel
    assert select(operation, FAMILIES, "torch") is TorchKernel


@pytest.mark.parametrize("kind", ["linear", "conv"])
@pytest.mark.parametrize("name", ["relu", "hardsigmoid", "hardswish", "swish", "sigmoid", "tanh"])
def test_a_kernel_that_says_it_keeps_nan_does(kind, name):
    operation, x = layer(kind)
    operation = replace(operation, activation=Activation(name))
    for candidate in candidates(operation, FAMILIES):
        kernel = candidate(operation)
        if kernel.keeps_nan:
            assert kernel.run(torch.full_like(x, math.nan)).isnan().all(), candidate
