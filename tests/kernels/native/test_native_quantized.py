"""The int8 and bfloat16 kernels against exact arithmetic on their own numbers, in each build."""

import math
import random

import pytest
import torch
from native_builds import Runner, build_names, open_build
from test_native_arithmetic import ACTIVATIONS, CHANNELS, exactly, make, operation_of

from torchmedic.kernels.native import build, library
from torchmedic.kernels.native.quantized import CONV_KERNELS, LINEAR_KERNELS, MAX_DEPTH
from torchmedic.kernels.operation import Geometry, Operation, add_and_activate

KINDS = [*LINEAR_KERNELS.values(), *CONV_KERNELS.values()]
INTEGER_KINDS = [kind for kind in KINDS if kind.input_steps]
DRAWS = 30


@pytest.fixture(scope="module", params=build_names())
def loaded(request, tmp_path_factory):
    threads = torch.get_num_threads()
    with open_build(request.param, tmp_path_factory.mktemp("build")) as opened:
        yield opened
    torch.set_num_threads(threads)


@pytest.fixture(params=["dot", "widened"], autouse=True)
def each_build(request, loaded, monkeypatch):
    """Each build runs with the dot product instructions, where the CPU has them, and without."""
    monkeypatch.setattr(library, "load", lambda: loaded)
    if request.param == "widened":
        monkeypatch.setattr(library, "has_dot_instruction", lambda *_: False)
    elif isinstance(loaded, Runner) and loaded.instructions == build.NEON:
        monkeypatch.setattr(library, "has_dot_instruction", lambda _, dtype: dtype is torch.int8)
    elif not library.has_dot_instruction(loaded.instructions, torch.int8):
        pytest.skip("there is no such instruction here")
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
        output = kernel.run(x, residual, may_overwrite_residual=rng.random() < 0.5)
        torch.set_num_threads(1)

        case = f"{operation.weight.shape} {operation.geometry} {operation.activation} {x.shape}"
        assert output.shape == expected.shape, case
        assert (output - expected).abs().max() < 1e-5, case
        assert (output - unrounded).square().mean().sqrt() < 0.02, case
        step = operation.weight.abs().max() / 127
        assert (kernel.weight() - operation.weight).abs().max() < 2 * step, case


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


@pytest.mark.parametrize("kind", LINEAR_KERNELS.values())
def test_rows_from_zero_to_huge_keep_their_precision(kind):
    operation = operation_of((20, 40), None, ACTIVATIONS[0], bias=False)
    operation.weight[3] = operation.weight[:, 5] = 0
    x = torch.randn(60, 40) * torch.logspace(-25, 36, 60)[:, None]
    x[0] = 0
    output, expected = make(kind, operation).run(x), exactly(operation, x)
    assert ((output - expected).abs() <= 0.05 * expected.abs().amax(1, keepdim=True)).all()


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
