"""Each C kernel against float64, on seeded random shapes, in each build."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from native_builds import WEIGHT_FLOATS, build_names, open_build
from torchmedic.kernels.native.attention import attend
from torchmedic.kernels.native.chain import Chain, can_chain
from torchmedic.kernels.native.layer_norm import LayerNorm

from torchmedic.kernels.eager import TorchKernel
from torchmedic.kernels.native import library, max_pool, mean_pool
from torchmedic.kernels.native.conv import NativeConv, NativeStem
from torchmedic.kernels.native.depthwise import NativeDepthwise
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.transposed import transposed_conv
from torchmedic.kernels.native.winograd import Winograd2, Winograd4, Winograd4Lean
from torchmedic.kernels.operation import Activation, Geometry, Operation

WINOGRADS = [Winograd2, Winograd4, Winograd4Lean]
KINDS = [NativeLinear, NativeConv, NativeStem, NativeDepthwise, *WINOGRADS]
ACTIVATIONS = [
    Activation(),
    Activation("relu"),
    Activation("hardtanh", (-0.5, 6.0)),
    Activation("leaky_relu", (0.2,)),
    Activation("swish"),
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
    max_pool.chain.cache_clear()
    mean_pool.chain.cache_clear()
    torch.set_num_threads(threads)


def make(kind, operation):
    assert kind.supports(operation)
    kernel = kind(operation)
    WEIGHT_FLOATS[kernel.packed.data_ptr()] = kernel.packed.numel()
    return kernel


def exactly(operation, x, residual=None):
    bias = None if operation.bias is None else operation.bias.double()
    wide = Operation(operation.weight.double(), bias, operation.geometry, operation.activation)
    return TorchKernel(wide).run(x.double(), None if residual is None else residual.double())


def operation_of(weight_shape, geometry, activation, bias=True):
    """Its outputs are of order 1."""
    weight = torch.randn(weight_shape) / math.sqrt(math.prod(weight_shape[1:]))
    return Operation(weight, torch.randn(len(weight)) if bias else None, geometry, activation)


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
        output = kernel.run(x, residual, may_overwrite_residual=rng.random() < 0.5)
        torch.set_num_threads(1)

        case = f"{operation.weight.shape} {operation.geometry} {operation.activation} {x.shape}"
        tolerance = 4e-5 if kind in (Winograd4, Winograd4Lean) else 1e-5
        assert output.shape == expected.shape, case
        assert (output - expected).abs().max() < tolerance, case
        torch.testing.assert_close(kernel.weight(), operation.weight, atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_reaches_every_output_that_it_does_in_torch_and_no_other_sample(kind):
    rng = random.Random(1)
    for activation in ACTIVATIONS:
        operation, x = draw(kind, rng, activation)
        x = torch.cat([x, x]).contiguous() if operation.geometry else torch.stack([x, x])
        x[0].view(-1)[rng.randrange(x[0].numel())] = math.nan
        expected = exactly(operation, x).isnan()
        found = make(kind, operation).run(x).isnan()
        assert found[expected].all() and not found[1:].any()
        if kind not in WINOGRADS:
            assert torch.equal(found, expected)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_are_right_from_tiny_to_huge(activation):
    sizes = torch.cat([torch.logspace(-20, 30, 400), torch.linspace(0, 100, 2001)])
    x = torch.cat([sizes, -sizes])[:, None]
    operation = Operation(torch.ones(1, 1), activation=activation)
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
        output = max_pool.max_pool(pool, x)
        torch.set_num_threads(1)
        torch.testing.assert_close(output, pool(x), atol=0, rtol=0, equal_nan=True)


def run_on_some_threads(rng, kernel, x):
    for weight in kernel.weights:
        WEIGHT_FLOATS[weight.data_ptr()] = weight.numel()
    torch.set_num_threads(rng.choice([1, 2, 3]))
    output = kernel.run(x)
    torch.set_num_threads(1)
    return output


def test_global_pooling_matches_float64():
    rng = random.Random(6)
    for _ in range(DRAWS):
        size = rng.choice([1, 7, 40]), rng.choice([1, 7, 33])
        x = torch.randn(rng.randint(1, 3), rng.choice(CHANNELS), *size) + 5
        output = run_on_some_threads(rng, mean_pool.chain(x.shape[1]), x)
        expected = F.adaptive_avg_pool2d(x.double(), 1)
        torch.testing.assert_close(output.double(), expected, atol=0, rtol=1e-6)


def test_transposed_convs_match_float64():
    rng = random.Random(7)
    for _ in range(DRAWS):
        inputs, outputs = rng.choice(CHANNELS), rng.choice(CHANNELS)
        window = rng.randint(1, 3), rng.randint(1, 4)
        weight, bias = torch.randn(inputs, outputs, *window) / inputs**0.5, torch.randn(outputs)
        x = torch.randn(rng.randint(1, 3), inputs, rng.randint(1, 5), rng.randint(1, 15))
        output = run_on_some_threads(rng, transposed_conv(weight, bias), x)
        expected = F.conv_transpose2d(x.double(), weight.double(), bias.double(), window)
        torch.testing.assert_close(output.double(), expected, atol=1e-5, rtol=0)


def test_layer_norm_matches_float64_also_far_from_zero_and_with_nan():
    rng = random.Random(8)
    for _ in range(DRAWS):
        channels, epsilon = rng.choice([*CHANNELS, 1100]), rng.choice([1e-12, 1e-5, 0.1])
        gain, bias = torch.randn(2, channels)
        x = torch.randn(rng.choice([1, 90]), 3, channels) + rng.choice([0, 1000])
        x[0, 0, -1], x[0, 1, 0] = math.nan, math.inf
        output = run_on_some_threads(rng, LayerNorm(gain, bias, epsilon), x)
        expected = F.layer_norm(x.double(), [channels], gain.double(), bias.double(), epsilon)
        torch.testing.assert_close(output.double(), expected, atol=1e-5, rtol=0, equal_nan=True)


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
                layers.append(max_pool.describe(max_pool.windows_of(pool), channels))
                expected = pool(expected)
                continue
            operation, kind = draw_stage(rng, channels)
            kernels.append(make(kind, operation))
            layers.append(kernels[-1].describe(operation.activation))
            if stage == stages - 1:
                shape = TorchKernel(operation).run(expected.float()).shape
                residual = torch.randn(shape).contiguous(memory_format=torch.channels_last)
            expected = exactly(operation, expected, residual)

        assert can_chain(layers)
        torch.set_num_threads(rng.choice([1, 3]))
        output = Chain(layers).run(x, residual, may_overwrite_residual=True)
        torch.set_num_threads(1)
        assert output.shape == expected.shape
        assert (output - expected).abs().max() < 1e-4


def draw_mask(rng, batch, heads, queries, keys):
    shape = rng.choice([(batch, 1, 1, keys), (batch, heads, queries, keys), (queries, keys)])
    allowed = torch.rand(shape) < 0.7
    hidden = torch.where(allowed, 0.0, -math.inf)
    return rng.choice([None, allowed, hidden, hidden + torch.randn(shape)])


def test_attention_matches_float64_and_has_torchs_layout():
    rng = random.Random(5)
    torch.manual_seed(0)
    for _ in range(DRAWS):
        batch, heads, depth = rng.randint(1, 3), rng.randint(1, 4), rng.choice(CHANNELS[1:])
        queries, keys = rng.choice(CHANNELS[3:]), rng.choice(CHANNELS)
        query = torch.randn(batch, queries, heads, depth).transpose(1, 2)
        query = rng.choice([query, query.contiguous()])
        key, value = torch.randn(batch, keys, 2, heads, depth).permute(2, 0, 3, 1, 4)
        mask, scale = draw_mask(rng, batch, heads, queries, keys), rng.choice([None, 0.2])
        if keys == 1:
            mask = None

        torch.set_num_threads(rng.choice([1, 3]))
        output = attend(query, key, value, mask, scale=scale)
        torch.set_num_threads(1)

        wide = [x.double() for x in (query, key, value)]
        wide_mask = mask.double() if mask is not None and mask.is_floating_point() else mask
        expected = F.scaled_dot_product_attention(*wide, wide_mask, scale=scale)
        assert (output - expected).abs().max() < 2e-5
        assert output.transpose(1, 2).is_contiguous() == expected.transpose(1, 2).is_contiguous()


def test_causal_and_grouped_attention_match_float64():
    rng = random.Random(9)
    torch.manual_seed(0)
    for _ in range(DRAWS):
        batch, key_heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 3)
        queries, depth = rng.choice(CHANNELS[3:]), rng.choice(CHANNELS[1:])
        keys = rng.choice([queries, rng.choice(CHANNELS)])
        query = torch.randn(batch, key_heads * group, queries, depth)
        key, value = torch.randn(2, batch, key_heads, keys, depth)
        options = {"is_causal": rng.random() < 0.7, "enable_gqa": True}

        torch.set_num_threads(rng.choice([1, 3]))
        output = attend(query, key, value, **options)
        torch.set_num_threads(1)

        wide = [x.double() for x in (query, key, value)]
        assert (output - F.scaled_dot_product_attention(*wide, **options)).abs().max() < 2e-5
        assert group == 1 or attend(query, key, value) is None


def test_attention_treats_masked_rows_and_nan_as_torch_does():
    query, key, value = torch.randn(3, 2, 1, 20, 8)
    mask = torch.zeros(20, 20)
    mask[1], mask[2] = -math.inf, torch.finfo(torch.float32).min
    query[0, 0, 3, 0] = key[1, 0, 5, 0] = math.nan
    expected = F.scaled_dot_product_attention(query, key, value, mask)
    output = attend(query, key, value, mask)
    torch.testing.assert_close(output[0], expected[0], equal_nan=True)
    assert output[1].isnan().all()
