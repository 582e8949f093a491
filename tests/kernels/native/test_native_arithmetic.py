"""Each C kernel against float64, on seeded random shapes, in each build."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from native_builds import build_names, open_build
from native_calls import Activated, exactly, make, run_layers

from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.native import library
from torchmedic.kernels.native.conv import NativeConv, NativeStem
from torchmedic.kernels.native.depthwise import NativeDepthwise
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.transposed import TransposedConv
from torchmedic.kernels.native.winograd import Winograd2, Winograd4, Winograd4Lean
from torchmedic.kernels.operation import Activation, Geometry, Operation

WINOGRADS = [Winograd2, Winograd4, Winograd4Lean]
KINDS = [NativeLinear, NativeConv, NativeStem, NativeDepthwise, *WINOGRADS]
ACTIVATIONS = [
    Activation(),
    Activation("relu"),
    Activation("hardtanh", (-0.5, 6.0)),
    Activation("leaky_relu", (0.2,)),
    Activation("silu"),
    Activation("gelu", algorithm="none"),
    Activation("gelu", algorithm="tanh"),
    Activation("hardswish"),
    Activation("hardsigmoid"),
    Activation("sigmoid"),
    Activation("tanh"),
]
# Around the vector and panel widths of every instruction set.
CHANNELS = [1, 2, 3, 4, 7, 8, 15, 16, 17, 24, 32, 33, 48, 63, 64, 65, 80, 130]
DRAWS = 60


@pytest.fixture(scope="module", params=build_names(), autouse=True)
def each_build(request, tmp_path_factory):
    threads = torch.get_num_threads()
    folder = tmp_path_factory.mktemp("build")
    with open_build(request.param, folder) as loaded, pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "load", lambda: loaded)
        yield
    torch.set_num_threads(threads)


def operation_of(weight_shape, geometry, activation, bias=True):
    """Its outputs are of order 1."""
    weight = torch.randn(weight_shape) / math.sqrt(math.prod(weight_shape[1:]))
    bias = torch.randn(len(weight)) if bias else None
    return Activated(weight, bias, geometry, activation=activation)


def draw_conv(kind, rng):
    """A weight's shape and a geometry, which `kind` may or may not support."""

    def pair(*values):
        return rng.choice(values), rng.choice(values)

    inputs, outputs = rng.choice(CHANNELS), rng.choice(CHANNELS)
    if kind in WINOGRADS:
        return (outputs, inputs, 3, 3), Geometry(pair(0, 1, 1, 1, 2, 7), (1, 1), (1, 1), 1)
    groups = rng.choice([1, 1, 2, 3])
    if kind is NativeDepthwise:
        groups = inputs
        inputs = outputs = rng.choice([1, 1, 1, 2, 4, 8, 16])
    geometry = Geometry(pair(0, 0, 1, 2, 3, 9), pair(1, 1, 2, 2, 3), pair(1, 1, 1, 2), groups)
    return (outputs * groups, inputs, *pair(1, 1, 2, 3, 3, 5, 7)), geometry


def draw(kind, rng, activation=None):
    """An operation for `kind`, and an input."""
    activation, bias = activation or rng.choice(ACTIVATIONS), rng.random() < 0.7
    if kind is NativeLinear:
        inputs = rng.choice([*CHANNELS, 513, 513, 1100, 1100])
        rows = rng.choice([(), (1,), (2, 3), (rng.randint(1, 14),), (3, 37)])
        operation = operation_of((rng.choice(CHANNELS), inputs), None, activation, bias)
        return operation, torch.randn(*rows, inputs)

    while not kind.supports(operation := operation_of(*draw_conv(kind, rng), activation, bias)):
        pass
    padding, _, dilation, _ = operation.geometry
    size = [
        max(1, dilation[axis] * (taps - 1) + 1 - 2 * padding[axis])
        + rng.choice([0, 1, 2, 5, 11, 22])
        for axis, taps in enumerate(operation.weight.shape[2:])
    ]
    x = torch.randn(rng.choice([1, 1, 2, 3]), operation.in_channels, *size)
    return operation, x if rng.random() < 0.5 else x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("kind", KINDS)
def test_random_shapes_match_float64(kind):
    rng = random.Random(kind.__name__)
    torch.manual_seed(0)
    for _ in range(DRAWS):
        operation, x = draw(kind, rng)
        residual = None
        if rng.random() < 0.6:
            residual = torch.randn(exactly(operation, x).shape)
            if operation.geometry and rng.random() < 0.8:
                residual = residual.contiguous(memory_format=torch.channels_last)
        expected = exactly(operation, x, residual)
        kernel = make(kind, operation)

        torch.set_num_threads(rng.choice([1, 2, 3]))
        output = kernel.run(x, residual, in_place=rng.random() < 0.5)
        torch.set_num_threads(1)

        case = f"{operation.weight.shape} {operation.geometry} {operation.activation} {x.shape}"
        tolerance = 4e-5 if kind in (Winograd4, Winograd4Lean) else 1e-5
        assert output.shape == expected.shape, case
        assert (output - expected).abs().max() < tolerance, case


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_reaches_just_the_outputs_that_it_does_in_torch(kind):
    rng = random.Random(1)
    for activation in ACTIVATIONS:
        operation, x = draw(kind, rng, activation)
        x = torch.cat([x, x]).contiguous() if operation.geometry else torch.stack([x, x])
        x[0].view(-1)[rng.randrange(x[0].numel())] = math.nan
        found = make(kind, operation).run(x).isnan()
        assert torch.equal(found, exactly(operation, x).isnan())


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_right_from_tiny_to_huge(activation):
    sizes = torch.cat([torch.logspace(-20, 30, 400), torch.linspace(0, 100, 2001)])
    x = torch.cat([sizes, -sizes])[:, None]
    operation = Activated(torch.ones(1, 1), activation=activation)
    output, expected = make(NativeLinear, operation).run(x), exactly(operation, x)
    allowed = 4e-7 * (expected.abs() + x.abs().clamp(max=1))
    assert ((output - expected).abs() <= allowed).all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_thread_count_does_not_change_a_bit(kind):
    rng = random.Random(2)
    for _ in range(5):
        operation, x = draw(kind, rng)
        kernel, outputs = make(kind, operation), []
        for threads in (3, 1):
            torch.set_num_threads(threads)
            outputs.append(kernel.run(x))
        assert torch.equal(*outputs)


@pytest.mark.parametrize("kind", WINOGRADS)
@pytest.mark.parametrize("odd", [0.0, 1e5, -1e30, 3e38, math.inf, math.nan])
def test_winograd_keeps_zeros_exact_and_odd_pixels_to_their_windows(kind, odd):
    rng = random.Random(6)
    for _ in range(8):
        inputs, outputs, padding = rng.choice(CHANNELS[3:]), rng.choice(CHANNELS), rng.randrange(3)
        geometry = Geometry((padding, padding), (1, 1), (1, 1), 1)
        operation = operation_of((outputs, inputs, 3, 3), geometry, Activation(), bias=False)
        x = torch.randn(2, inputs, rng.randint(7, 20), rng.randint(7, 20))
        top, left = rng.randrange(4), rng.randrange(4)
        x[0, :, top : top + rng.randint(3, 6), left : left + rng.randint(3, 6)] = odd
        torch.set_num_threads(rng.choice([1, 3]))
        output, expected = make(kind, operation).run(x), exactly(operation, x)
        torch.set_num_threads(1)

        # What a plain conv may lose to rounding follows from its own window alone.
        size = exactly(Operation(operation.weight.abs(), None, geometry), x.abs())
        is_held = size < 1e37
        assert ((output - expected).abs() <= 1e-4 * size)[is_held].all()
        assert output[expected.isnan()].isnan().all()


def describe_pool(pool, channels):
    settings = (
        torch.nn.modules.utils._pair(s) for s in (pool.kernel_size, pool.stride, pool.padding)
    )
    windows = (library.CWindow(*axis, 1) for axis in zip(*settings, strict=True))
    return library.CLayer(library.CKernel.MAX_POOL, None, None, *[channels] * 3, *windows)


def draw_pool(rng):
    size = rng.randint(1, 4), rng.randint(1, 4)
    stride = rng.randint(1, 3), rng.randint(1, 3)
    return torch.nn.MaxPool2d(size, stride, [rng.randint(0, taps // 2) for taps in size])


def test_max_pooling_is_exact_also_with_nan_and_infinity():
    rng = random.Random(3)
    for _ in range(DRAWS):
        pool = draw_pool(rng)
        x = torch.randn(
            rng.randint(1, 3), rng.randint(4, 40), rng.randint(4, 9), rng.choice(CHANNELS[1:])
        )
        for odd in (math.nan, math.inf, -math.inf):
            x[torch.rand(x.shape) < 0.02] = odd
        x = x.permute(0, 3, 1, 2)
        torch.set_num_threads(rng.choice([1, 3]))
        output = run_layers([describe_pool(pool, x.shape[1])], x)
        torch.set_num_threads(1)
        torch.testing.assert_close(output, pool(x), atol=0, rtol=0, equal_nan=True)


def test_transposed_convs_match_float64():
    rng = random.Random(7)
    for _ in range(DRAWS):
        inputs, outputs = rng.choice(CHANNELS), rng.choice(CHANNELS)
        window = rng.randint(1, 3), rng.randint(1, 4)
        weight, bias = torch.randn(inputs, outputs, *window) / inputs**0.5, torch.randn(outputs)
        x = torch.randn(rng.randint(1, 3), inputs, rng.randint(1, 5), rng.randint(1, 15))
        operation = Operation(weight.transpose(0, 1), bias, Geometry((0, 0), window, (1, 1), 1))
        torch.set_num_threads(rng.choice([1, 2, 3]))
        output = make(TransposedConv, operation).run(x)
        torch.set_num_threads(1)
        expected = F.conv_transpose2d(x.double(), weight.double(), bias.double(), window)
        torch.testing.assert_close(output.double(), expected, atol=1e-5, rtol=0)


def draw_stage(rng, channels):
    """An operation on so many channels, and the kind of kernel for it."""
    taps = rng.choice([1, 3, 3, 5])
    groups = rng.choice([1, channels]) if taps < 5 or channels <= 4 else channels
    outputs = channels if groups > 1 else rng.choice([8, 24, 33])
    stride, dilation = rng.choice([1, 1, 1, 2, 3]), rng.choice([1, 1, 1, 2])
    geometry = Geometry((rng.randrange(taps), taps // 2), (stride, 1), (dilation, 1), groups)
    shape = (outputs, channels // groups, taps, taps)
    operation = operation_of(shape, geometry, rng.choice(ACTIVATIONS))
    return operation, rng.choice([kind for kind in KINDS if kind.supports(operation)])


def test_a_chain_matches_its_layers_one_after_another():
    rng = random.Random(4)
    torch.manual_seed(0)
    for _ in range(25):
        # The larger images are cut into bands.
        size = rng.choice([(90, 7), (131, 100), (400, 30)])
        x = torch.randn(rng.choice([1, 2]), rng.choice([3, 8]), *size)
        expected, kernels, layers, residual = x, [], [], None
        stages = rng.choice([2, 3])
        for stage in range(stages):
            channels = expected.shape[1]
            if stage and rng.random() < 0.25:
                pool = torch.nn.MaxPool2d(3, (2, 1), 1)
                layers.append(describe_pool(pool, channels))
                expected = pool(expected)
                continue
            operation, kind = draw_stage(rng, channels)
            kernels.append(make(kind, operation))
            layers.append(kernels[-1].describe(operation.activation))
            if stage == stages - 1:
                shape = TorchKernel(operation).run(expected.float()).shape
                residual = torch.randn(shape).contiguous(memory_format=torch.channels_last)
            expected = exactly(operation, expected, residual)

        torch.set_num_threads(rng.choice([1, 3]))
        output = run_layers(layers, x, residual, in_place=True)
        torch.set_num_threads(1)
        assert output.shape == expected.shape
        assert (output - expected).abs().max() < 1e-4
