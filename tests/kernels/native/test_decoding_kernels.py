"""The kernels for language models, against float64, in each build."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from native_builds import WEIGHT_FLOATS
from test_native_arithmetic import draw, each_build, exactly  # noqa: F401
from torchmedic.kernels.native.half_linear import Bfloat16Weights, Float16Weights, HalfLinear
from torchmedic.kernels.native.rms_norm import RmsNorm

from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.operation import Operation
from torchmedic.kernels.registry import select

KINDS = [Bfloat16Weights, Float16Weights]


def make(kind, operation):
    assert kind.supports(operation)
    kernel = kind(operation)
    WEIGHT_FLOATS[kernel.packed.data_ptr()] = math.ceil(kernel.packed.numel() / 2)
    return kernel


@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes_match_float64(kind):
    rng = random.Random(kind.name)
    torch.manual_seed(0)
    for _ in range(80):
        operation, x = draw(NativeLinear, rng)
        operation.weight.copy_(operation.weight.to(kind.dtype))
        residual = torch.randn(exactly(operation, x).shape) if rng.random() < 0.5 else None
        kernel = make(kind, operation)
        torch.set_num_threads(rng.choice([1, 2, 3]))
        output = kernel.run(x, residual)
        torch.set_num_threads(1)
        case = f"{operation.weight.shape} {operation.activation} {x.shape}"
        assert (output - exactly(operation, x, residual)).abs().max() < 1e-5, case
        assert torch.equal(kernel.weight(), operation.weight)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_or_an_infinity_stays_in_its_row_and_column(kind):
    weight, x = torch.ones(7, 21), torch.ones(3, 21)
    weight[2, 20], x[1, 0] = math.inf, math.nan
    output = make(kind, Operation(weight)).run(x)
    torch.testing.assert_close(output, F.linear(x, weight), equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_one_weight_that_needs_more_bits_keeps_the_layer_in_float32(kind):
    weight = torch.randn(700, 200).to(kind.dtype).float()
    assert select(Operation(weight), ["native"]) is kind
    assert select(Operation(weight, input_shape=[1, 128, 200]), ["native"]) is NativeLinear
    weight[-1, -1] = 1 + 2**-20
    assert select(Operation(weight), ["native"]) is NativeLinear


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 5, 40])
def test_a_16_bit_layer_is_rounded_once_and_its_weight_not_copied(dtype, rows):
    torch.manual_seed(0)
    operation = Operation(torch.randn(33, 70).to(dtype), torch.randn(33).to(dtype))
    kernel, x = make(HalfLinear, operation), torch.randn(rows, 70).to(dtype)
    output, exact = kernel.run(x), exactly(operation, x)
    assert output.dtype == dtype
    assert ((output - exact).abs() <= 0.51 * torch.finfo(dtype).eps * exact.abs() + 1e-5).all()
    assert kernel.weight().data_ptr() == operation.weight.data_ptr()
    assert kernel.run(x.float()) is None


def test_rms_norm_matches_float64_also_with_nan():
    rng = random.Random(0)
    for _ in range(40):
        epsilon = rng.choice([1e-12, 1e-5, 0.1])
        x = torch.randn(rng.choice([1, 90]), 3, rng.choice([1, 7, 16, 33, 576]))
        x[0, 0, -1], x[0, 1, 0] = math.nan, math.inf
        torch.set_num_threads(rng.choice([1, 3]))
        output = RmsNorm(epsilon).run(x)
        expected = x.double() * (x.double().pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
        torch.testing.assert_close(output.double(), expected, atol=2e-6, rtol=0, equal_nan=True)
