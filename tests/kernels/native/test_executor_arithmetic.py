"""The executor's operators that have vector code, against float64, in each build."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from native_calls import add_and_activate, operate
from test_native_arithmetic import ACTIVATIONS, CHANNELS, DRAWS, each_build  # noqa: F401

from torchmedic.kernels.native import library
from torchmedic.kernels.native.executor import FLOATS, FUNCTIONS, REDUCTIONS


def on_some_threads(rng, name, *operands):
    torch.set_num_threads(rng.choice([1, 2, 3]))
    output = operate(name, *operands)
    torch.set_num_threads(1)
    return output


def assert_near(output, expected, atol, rtol=0, case=""):
    torch.testing.assert_close(
        output.double(), expected, atol=atol, rtol=rtol, equal_nan=True, msg=lambda m: f"{case} {m}"
    )


def draw_matrix(rng, *shape, transposed=False):
    """Its rows, or its columns, are consecutive, and may have gaps between them."""
    *outer, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    matrix = torch.randn(*outer, rows, columns + rng.choice([0, 0, 3]))[..., :columns]
    return matrix.mT if transposed else matrix


# Around the limits between the methods, and beyond one block.
@pytest.mark.parametrize("row_counts", [range(1, 5), range(5, 28), [28, 33, 64, 65, 130, 530]])
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
def test_products_of_random_shapes_match_float64(row_counts, transposed, dtype):
    rng = random.Random(f"{row_counts} {transposed} {dtype}")
    for _ in range(12):
        rows, columns = rng.choice(row_counts), rng.choice(CHANNELS)
        depth = rng.choice(CHANNELS if rng.random() < 0.7 else [769, 1100, 1600])
        outer = rng.choice([((), ())] * 4 + [((2,), (2,)), ((2, 1), (3,)), ((), (2,))])
        left = draw_matrix(rng, *outer[0], rows, depth, transposed=rng.random() < 0.2)
        right = draw_matrix(rng, *outer[1], depth, columns, transposed=transposed)
        right = right.div_(depth**0.5).to(dtype)
        product = left.double() @ right.double()
        bias = rng.choice([None, torch.randn(columns), torch.randn(columns).to(dtype)])
        residual = rng.choice([None, torch.randn(product.shape)])
        activation = rng.choice(ACTIVATIONS)
        output = on_some_threads(rng, "matmul", left, right, bias, residual, activation)
        expected = add_and_activate(
            product if bias is None else product + bias, residual, activation
        )
        assert_near(output, expected, 1e-5, case=f"{left.shape} {right.shape} {activation}")


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_or_an_infinity_stays_in_its_row_and_column(rows, transposed, dtype):
    left, right = torch.ones(rows, 21), torch.ones(7, 21).T if transposed else torch.ones(21, 7)
    right[20, 2], right[0, 4], left[1, 0] = math.inf, -math.inf, math.nan
    output = operate("matmul", left, right.to(dtype), None, None, None)
    assert_near(output, left.double() @ right.double(), 0)


def test_layer_norm_matches_float64_also_far_from_zero_and_with_nan():
    rng = random.Random(8)
    for _ in range(DRAWS):
        channels, epsilon = rng.choice([*CHANNELS, 1100]), rng.choice([1e-12, 1e-5, 0.1])
        gain, bias = torch.randn(2, channels)
        x = torch.randn(rng.choice([1, 90]), 3, channels) + rng.choice([0, 1000])
        x[0, 0, -1], x[0, 1, 0] = math.nan, math.inf
        output = on_some_threads(rng, "norm", x, gain, bias, epsilon, True)
        expected = F.layer_norm(x.double(), [channels], gain.double(), bias.double(), epsilon)
        assert_near(output, expected, 1e-5)


def test_rms_norm_matches_float64_also_with_nan():
    rng = random.Random(0)
    for _ in range(DRAWS):
        epsilon = rng.choice([1e-12, 1e-5, 0.1])
        x = torch.randn(rng.choice([1, 90]), 3, rng.choice([1, 7, 16, 33, 576]))
        x[0, 0, -1], x[0, 1, 0] = math.nan, math.inf
        output = on_some_threads(rng, "norm", x, None, None, epsilon, False)
        expected = x.double() * (x.double().pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
        assert_near(output, expected, 2e-6)


def test_softmax_matches_float64_also_with_nan_and_infinity():
    rng = random.Random(1)
    for _ in range(DRAWS):
        x = torch.randn(rng.choice([5, 400]), rng.choice(CHANNELS)) * rng.choice([1, 30])
        x[0, -1], x[1, 0], x[2, 0], x[3] = math.nan, math.inf, -math.inf, -math.inf
        assert_near(on_some_threads(rng, "softmax", x), x.double().softmax(-1), 1e-30, 2e-5)


@pytest.mark.parametrize("name", ["sum", "mean", "amax"])
def test_reductions_of_random_shapes_match_float64(name):
    rng = random.Random(6)
    for _ in range(DRAWS // 2):
        size = rng.choice([1, 7, 40]), rng.choice([1, 7, 33])
        x = torch.randn(rng.randint(1, 3), rng.choice([*CHANNELS, 300]), *size) + 5
        x = rng.choice([x, x.contiguous(memory_format=torch.channels_last)])
        dims = rng.choice([(2, 3), (1,), (3,), (0, 2), (0, 1, 2, 3)])
        bits = sum(1 << dim for dim in dims)
        output = on_some_threads(rng, "reduce", REDUCTIONS.index(name), x, bits, True)
        assert_near(output, getattr(x.double(), name)(dims, keepdim=True), 0, 1e-6)


@pytest.mark.parametrize("name", ["sub", "mul", "div", "minimum", "maximum", "eq", "lt", "le"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_any_two_numbers_give_torchs_bits(name, dtype):
    numbers = [0, 1e-40, 6e-8, 0.3, 1, 3, 65504, 3e38, math.inf, math.nan]
    x = torch.tensor(numbers + [-each for each in numbers]).to(dtype)
    expected = getattr(torch, name)(x[:, None], x)
    head = FUNCTIONS.index(name), torch.float32, expected.dtype, None, -1
    assert_near(operate("elementwise", *head, x[:, None], x), expected.double(), 0)


def test_copies_of_random_shapes_into_another_order_are_exact():
    rng = random.Random(2)
    for _ in range(DRAWS):
        x = torch.randn(rng.choice([1, 3, 20]), rng.choice(CHANNELS), rng.choice(CHANNELS))
        order, dtype = rng.sample(range(3), 3), rng.choice([torch.float32, *FLOATS])
        output = on_some_threads(rng, "arrange", x, dtype, *order)
        assert torch.equal(output, x.to(dtype)) and output.permute(order).is_contiguous()


def test_pools_of_random_shapes_match_float64():
    rng = random.Random(3)
    for _ in range(DRAWS):
        x = torch.randn(2, rng.choice(CHANNELS), rng.randint(4, 40), rng.randint(4, 9))
        x[0, 0, 1, 1] = math.nan
        sizes, strides = ([rng.randint(1, 4) for _ in range(2)] for _ in range(2))
        settings = sizes, strides, [rng.randint(0, size // 2) for size in sizes]
        is_average, counts_padding, ceil_mode = flags = [rng.random() < 0.5 for _ in range(3)]
        windows = [each for axis in zip(*settings, strict=True) for each in axis]
        if is_average:
            expected = F.avg_pool2d(x.double(), *settings, ceil_mode, counts_padding)
        else:
            expected = F.max_pool2d(x.double(), *settings, ceil_mode=ceil_mode)
        assert_near(on_some_threads(rng, "pool", x, *flags, *windows), expected, 1e-6)


def draw_mask(rng, batch, heads, queries, keys):
    shape = rng.choice([(batch, 1, 1, keys), (batch, heads, queries, keys), (queries, keys)])
    allowed = torch.rand(shape) < 0.7
    if rng.random() < 0.5:  # As with padding on either side, or a sliding window.
        allowed[..., : rng.randrange(keys)] = allowed[..., rng.randint(keys // 2, keys) :] = False
    hidden = torch.where(allowed, 0.0, -math.inf)
    return rng.choice([hidden, hidden + torch.randn(shape)])


def bfloat16_microkernels():
    found = [
        library.load().find_microkernel(f"tm_{name}_bfloat16") for name in ("fma", "vdpbf16ps")
    ]
    assert found[0]
    return filter(None, found)


@pytest.mark.parametrize("query_counts", [range(1, 6), CHANNELS[4:]])
@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_of_random_shapes_matches_float64(query_counts, dtype):
    rng = random.Random(f"{query_counts} {dtype}")
    for _ in range(DRAWS // 2):
        batch, key_heads, group = rng.randint(1, 2), rng.randint(1, 3), rng.randint(1, 3)
        queries, depth = rng.choice(query_counts), rng.choice(CHANNELS)
        heads, keys = key_heads * group, rng.choice([queries, rng.choice(CHANNELS)])
        query = torch.randn(batch, queries, heads, depth).transpose(1, 2)
        query = rng.choice([query, query.contiguous()])
        both = torch.randn(batch, keys, 2, key_heads, depth).to(dtype)
        key, value = both.permute(2, 0, 3, 1, 4)
        mask, scale = rng.choice([None, draw_mask(rng, batch, heads, queries, keys)]), depth**-0.5
        is_causal = mask is None and rng.random() < 0.7

        operands = query, key, value, mask, scale, is_causal
        output = on_some_threads(rng, "attention", *operands, True, None)

        wide = [each if each is None else each.double() for each in (query, key, value, mask)]
        expected = F.scaled_dot_product_attention(*wide, is_causal=is_causal, enable_gqa=True)
        assert_near(output, expected, 2e-5, case=f"{query.shape} {key.shape} {is_causal}")
        if group > 1 and key_heads > 1:
            assert operate("attention", *operands, False, None) is None

        # With operands in bfloat16, only the softmax's weights are rounded, by 2^-8 at most.
        rounded = [each.bfloat16().to(each.dtype) for each in operands[:3]]
        wide[:3] = [each.double() for each in rounded]
        expected = F.scaled_dot_product_attention(*wide, is_causal=is_causal, enable_gqa=True)
        wide[2] = wide[2].abs()
        size = F.scaled_dot_product_attention(*wide, is_causal=is_causal, enable_gqa=True)
        for microkernel in bfloat16_microkernels():
            output = on_some_threads(rng, "attention", *rounded, *operands[3:], True, microkernel)
            assert ((output - expected).abs() <= 2e-5 + (2**-8 + 4e-4) * size).all()


@pytest.mark.parametrize("queries", [4, 20])
def test_attention_treats_masked_rows_and_nan_as_torch_does(queries):
    query, (key, value) = torch.randn(2, 1, queries, 8), torch.randn(2, 2, 1, 20, 8)
    mask = torch.zeros(queries, 20)
    mask[1], mask[2] = -math.inf, torch.finfo(torch.float32).min
    query[0, 0, 3, 0] = key[1, 0, 5, 0] = math.nan
    expected = F.scaled_dot_product_attention(query, key, value, mask)
    output = operate("attention", query, key, value, mask, 8**-0.5, False, False, None)
    torch.testing.assert_close(output[0], expected[0], equal_nan=True)
    assert output[1].isnan().all()
    for microkernel in bfloat16_microkernels():
        narrow = operate("attention", query, key, value, mask, 8**-0.5, False, False, microkernel)
        torch.testing.assert_close(narrow, output, atol=0.03, rtol=0, equal_nan=True)
        assert not narrow[0, 0, 1].any()
