"""The quantised kernels against exact arithmetic on their own numbers, with each microkernel."""

import math
import random

import pytest
import torch
from native_builds import build_names, open_build
from native_calls import add_and_activate, exactly, make
from test_native_arithmetic import ACTIVATIONS, CHANNELS, operation_of

from torchmedic.kernels.native import build, library
from torchmedic.kernels.native.quantized import CONV_KERNELS, LINEAR_KERNELS, MAX_DEPTH
from torchmedic.kernels.operation import Geometry, Operation

KINDS = list(dict.fromkeys([*LINEAR_KERNELS.values(), *CONV_KERNELS.values()]))
INTEGER_KINDS = [kind for kind in KINDS if kind.weight_dtype is torch.int8]
INT4, INT8 = LINEAR_KERNELS["int4"], LINEAR_KERNELS["int8"]
DRAWS = 30


def dequantized(kernel):
    rounded = kernel.rounded_weight()
    return (rounded.scaled(torch.float32) * rounded.balance).movedim(-1, 1)


@pytest.fixture(scope="module", params=build_names())
def loaded(request, tmp_path_factory):
    threads = torch.get_num_threads()
    with open_build(request.param, tmp_path_factory.mktemp("build")) as opened:
        yield opened
    torch.set_num_threads(threads)


@pytest.fixture(params=range(3), ids=["fastest", "second", "third"], autouse=True)
def each_build(request, loaded, monkeypatch):
    """Each build runs with each microkernel that it has for the test's kind, on this CPU."""
    monkeypatch.setattr(library, "load", lambda: loaded)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    kind = request.node.callspec.params.get("kind", INT8)
    for _ in range(request.param):
        faster, _ = library.microkernel_for(kind.code)
        rest = [each for each in build.MICROKERNELS if each != faster]
        monkeypatch.setattr(build, "MICROKERNELS", rest)
        if not library.microkernel_for(kind.code):
            pytest.skip("there is no further microkernel here")
    torch.manual_seed(0)


def draw(kind, rng, activation=None):
    """An operation whose input channels differ in size, and an input of at least two samples."""

    def pair(*values):
        return rng.choice(values), rng.choice(values)

    activation, bias = activation or rng.choice(ACTIVATIONS), rng.random() < 0.7
    inputs, outputs = rng.choice(CHANNELS), rng.choice(CHANNELS)
    if kind in LINEAR_KERNELS.values():
        inputs = rng.choice([inputs, inputs, 513, 1100])
        operation = operation_of((outputs, inputs), None, activation, bias)
        x = torch.randn(*rng.choice([(2,), (2, 3), (rng.randint(2, 30),), (2, 270)]), inputs)
    else:
        taps, padding = pair(1, 2, 3, 3, 5), pair(0, 0, 1, 2, 6)
        if rng.random() < 0.3:
            taps, padding = (1, 1), (0, 0)
        geometry = Geometry(padding, pair(1, 1, 2, 3), pair(1, 1, 2), 1)
        operation = operation_of((outputs, inputs, *taps), geometry, activation, bias)
        # The larger images are cut into bands of lines, and into pieces of a line.
        extra = rng.choice([pair(0, 1, 2, 5, 11)] * 6 + [(45, 30), (1, 1100)])
        size = [
            max(1, geometry.dilation[axis] * (taps[axis] - 1) + 1 - 2 * padding[axis]) + extra[axis]
            for axis in range(2)
        ]
        x = torch.randn(rng.choice([2, 3]), inputs, *size)
    operation.weight.movedim(1, -1).mul_(torch.rand(inputs) + 0.1)
    return operation, rng.choice([x, x, x.relu(), -x.abs()])


def fewest_steps(kernel):
    """From zero to the largest weight. Four such weights may have to share 124 steps."""
    if kernel.name == "int4":
        return 8
    return 31 if kernel.name == "int8" and kernel.microkernel.sums_in_16_bits else 127


@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes_match_exact_arithmetic_and_are_near_float64(kind):
    rng = random.Random(kind.__name__)
    for _ in range(DRAWS):
        operation, x = draw(kind, rng)
        x = x[: rng.choice([1, 3, 1000])]
        kernel, residual = make(kind, operation), None
        if rng.random() < 0.6:
            residual = torch.randn(exactly(operation, x).shape)
            if operation.geometry and rng.random() < 0.8:
                residual = residual.contiguous(memory_format=torch.channels_last)
        expected = add_and_activate(kernel.exact_product(x), residual, operation.activation)
        unrounded = exactly(operation, x, residual)

        torch.set_num_threads(rng.choice([1, 2, 3]))
        output = kernel.run(x, residual, in_place=rng.random() < 0.5)
        torch.set_num_threads(1)

        case = f"{operation.weight.shape} {operation.geometry} {operation.activation} {x.shape}"
        assert output.shape == expected.shape, case
        assert (output - expected).abs().max() < 1e-5, case
        assert (output - unrounded).square().mean().sqrt() < (0.12 if kind is INT4 else 0.02), case
        step = operation.weight.abs().max() / fewest_steps(kernel)
        assert (dequantized(kernel) - operation.weight).abs().max() < 2 * step, case


@pytest.mark.parametrize("kind", KINDS)
def test_neither_batch_mates_nor_threads_change_a_bit(kind):
    rng = random.Random(1)
    for _ in range(6):
        operation, x = draw(kind, rng)
        kernel = make(kind, operation)
        torch.set_num_threads(1)
        alone = kernel.run(x[-1:])
        x[0] *= 1e4
        torch.set_num_threads(3)
        assert torch.equal(kernel.run(x)[-1:], alone)
        torch.set_num_threads(1)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_infinity_reach_the_output_of_their_sample_and_no_other(kind):
    rng = random.Random(2)
    for activation in ACTIVATIONS:
        operation, x = draw(kind, rng, activation)
        odd = rng.choice([math.nan, -math.nan, math.inf, -math.inf])
        x[0].view(-1)[rng.randrange(x[0].numel())] = odd
        output = make(kind, operation).run(x)
        assert not output[~exactly(operation, x).isfinite()].isfinite().any()
        assert output[1:].isfinite().all()


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_the_largest_integers_neither_saturate_nor_overflow(kind):
    weight = torch.ones(2, MAX_DEPTH)
    weight[1] = -1
    # The largest integer everywhere, and then the largest zero.
    x = torch.stack([torch.ones(MAX_DEPTH), -torch.ones(MAX_DEPTH)])
    geometry = None
    if kind in CONV_KERNELS.values():
        weight, x = weight.view(2, -1, 2, 2), x.view(2, -1, 2, 2)
        geometry = Geometry((0, 0), (1, 1), (1, 1), 1)
    output = make(kind, Operation(weight, None, geometry)).run(x).view(2, 2)
    torch.testing.assert_close(output, torch.tensor([[1.0, -1], [-1, 1]]) * MAX_DEPTH)
    assert not kind.supports(Operation(torch.cat([weight, weight], dim=1), None, geometry))


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_no_pattern_of_large_weights_saturates_on_the_largest_inputs(kind):
    # Each output channel has its own share of zeros and of negative weights.
    shape = (256, 72) if kind in LINEAR_KERNELS.values() else (256, 12, 3, 2)
    shares = torch.rand(2, 256, *[1] * (len(shape) - 1))
    weight = (1 - 0.05 * torch.rand(shape)) * (torch.rand(shape) < shares[0])
    weight *= torch.where(torch.rand(shape) < shares[1], -1, 1)
    geometry = Geometry((0, 0), (1, 1), (1, 1), 1) if len(shape) == 4 else None
    kernel = make(kind, Operation(weight, None, geometry))
    x = (1 / kernel.rounded_weight().balance).view(-1, *[1] * (len(shape) - 2)).expand(shape[1:])
    x = torch.stack([x, -x]) / 72
    assert (kernel.run(x) - kernel.exact_product(x)).abs().max() < 1e-5


@pytest.mark.parametrize("kind", LINEAR_KERNELS.values())
def test_each_count_of_rows_gives_the_bits_of_single_rows(kind):
    kernel = make(kind, operation_of((150, 200), None, ACTIVATIONS[0]))
    x = torch.randn(14, 200)
    alone = torch.cat([kernel.run(row[None]) for row in x])
    for count in range(2, len(x) + 1):
        assert torch.equal(kernel.run(x[:count]), alone[:count])


@pytest.mark.parametrize("kind", LINEAR_KERNELS.values())
def test_a_layer_that_is_packed_in_parts_keeps_its_channels_in_order(kind):
    operation, x = operation_of((331, 1100), None, ACTIVATIONS[0]), torch.randn(2, 1100)
    kernel = make(kind, operation)
    step = operation.weight.abs().max() / fewest_steps(kernel)
    assert (dequantized(kernel) - operation.weight).abs().max() < 2 * step
    assert (kernel.run(x) - kernel.exact_product(x)).abs().max() < 1e-5


def test_int8_keeps_at_least_7_bits_of_normal_weights():
    operation = operation_of((64, 384), None, ACTIVATIONS[0])
    values = make(INT8, operation).rounded_weight().values
    assert values.abs().amax(1).float().mean() >= 63


@pytest.mark.parametrize("kind", [INT4])
def test_in_int4_an_outlier_harms_only_its_group(kind):
    operation = operation_of((64, 256), None, ACTIVATIONS[0])
    operation.weight[:, :32] = 0
    kernel, x = make(kind, operation), torch.randn(8, 256)
    expected = kernel.run(x)
    x[:, 0] = 1e6
    assert torch.equal(kernel.run(x), expected)
    # 4.5 bits a weight, and a few words for each channel.
    assert kernel.packed.nbytes == 64 * 256 * 4.5 / 8 + 4 * (256 + 2 * 64)


@pytest.mark.parametrize("kind", LINEAR_KERNELS.values())
def test_rows_from_zero_to_huge_keep_their_precision(kind):
    operation = operation_of((20, 40), None, ACTIVATIONS[0], bias=False)
    operation.weight[3] = operation.weight[:, 5] = 0
    x = torch.randn(60, 40) * torch.logspace(-25, 36, 60)[:, None]
    x[0] = 0
    output, expected = make(kind, operation).run(x), exactly(operation, x)
    allowed = 0.25 if kind is INT4 else 0.05
    assert ((output - expected).abs() <= allowed * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("taps", [1, 3])
def test_the_rounding_errors_of_a_convs_weights_cancel(taps):
    operation = operation_of(
        (20, 200, taps, taps), Geometry((0, 0), (1, 1), (1, 1), 1), ACTIVATIONS[0]
    )
    values, scales, balance = make(CONV_KERNELS["int8"], operation).rounded_weight()
    errors = operation.weight.movedim(1, -1) / balance / scales.view(-1, 1, 1, 1) - values
    assert errors.sum(3 if taps == 1 else (1, 2)).abs().max() < 0.501
    assert errors.abs().max() < 1 and errors.std() < 0.33


def test_an_outlier_harms_int8_and_not_int8_weights():
    operation = operation_of((64, 256), None, ACTIVATIONS[0])
    operation.weight[:, 0] = 0
    x = torch.randn(8, 256)
    x[:, 0] = 30_000

    def error(name):
        output = make(LINEAR_KERNELS[name], operation).run(x)
        return (output - exactly(operation, x)).square().mean().sqrt()

    assert error("int8-weights") < 0.015 and error("int8") > 0.1
