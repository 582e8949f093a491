"""Each rule of graph/decompose against torch, on other calls than the traced one.

A case is a function and a word for each argument, such as `f:ab3`. Before the colon is what the
tensor holds. After it, each letter is a size that varies from call to call, and each digit one that
does not. Some calls get a size that does not fit, which must be declined if torch raises on it.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from lowered_calls import Lowered, chosen_library  # noqa: F401

from torchmedic.graph.decompose.builder import RULES
from torchmedic.kernels.native import library

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
FLOATS = [torch.float32] * 4 + [torch.bfloat16, torch.float16]
INTEGERS = [torch.int64, torch.int64, torch.int32, torch.uint8]
KINDS = {
    "any": [*FLOATS, *INTEGERS, torch.bool],
    "number": [*FLOATS, *INTEGERS],
    # All the `f` of one case have the same type.
    "f": FLOATS,
    "f32": [torch.float32],
    "bits": [*INTEGERS, torch.bool],
    "long": [torch.int64],
    "bool": [torch.bool],
    # These are small, and now and then negative or out of range.
    "index": [torch.int64, torch.int32],
    "index64": [torch.int64],
}
SIZES = [2, 2, 3, 3, 4, 4, 5, 6, 8, 17]
LATER_SIZES = [*SIZES, 1, 1, 1, 0, 35]
ODD_FLOATS = [0.0, -0.0, 1.0, 0.1, math.nan, math.inf, -math.inf]
TRACES, CALLS = 4, 20


def with_any_strides(rng, tensor):
    way = rng.choice(["plain", "plain", "permuted", "channels_last", "sliced", "expanded"])
    dims = list(range(tensor.dim()))
    if way == "plain" or not dims or not tensor.numel():
        return tensor
    dim = rng.choice(dims)
    if way == "expanded":
        return tensor.narrow(dim, 0, 1).expand(tensor.shape)
    if way == "sliced":
        return tensor.repeat_interleave(2, dim)[(slice(None),) * dim + (slice(1, None, 2),)]
    order = rng.sample(dims, len(dims)) if way == "permuted" else [0, *dims[2:], *dims[1:2]]
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


def draw_values(rng, kind, dtype, shape, is_odd):
    if kind.startswith("index"):
        values = torch.randint(2, shape, dtype=dtype)
        odd = [rng.choice([-1, -2, 2, 4, -40, 40])]
    elif dtype is torch.bool:
        return torch.rand(shape) < rng.choice([0.1, 0.6, 0.95])
    elif dtype.is_floating_point:
        values, odd = (torch.randn(shape) * 2).to(dtype), rng.sample(ODD_FLOATS, 2)
    else:
        values = torch.randint(0 if dtype is torch.uint8 else -6, 7, shape, dtype=dtype)
        odd = [torch.iinfo(dtype).max, torch.iinfo(dtype).min] if kind in ("bits", "long") else []
    for number in odd if is_odd else ():
        values[torch.rand(shape) < 0.1] = number
    return values


def draw_call(rng, words, dtypes, is_first):
    sizes = {letter: rng.choice(SIZES if is_first else LATER_SIZES) for letter in "abcde"}
    misfit = rng.randrange(len(words)) if not is_first and rng.random() < 0.3 else None
    is_odd, args = not is_first and rng.random() < 0.4, []
    for place, (word, dtype) in enumerate(zip(words, dtypes, strict=True)):
        kind, _, letters = word.partition(":")
        if kind == "int":
            args.append(rng.randint(1, 3) if is_first or rng.random() < 0.5 else rng.randint(-7, 7))
        elif kind == "float":
            args.append(rng.choice(ODD_FLOATS) if is_odd else rng.uniform(-2, 2))
        else:
            shape = [sizes.get(each) if each in sizes else int(each) for each in letters]
            if place == misfit and shape:
                shape[rng.randrange(len(shape))] = rng.choice([1, 1, *LATER_SIZES])
            args.append(with_any_strides(rng, draw_values(rng, kind, dtype, shape, is_odd)))
    return args


def trace_some_call(rng, function, words):
    for _ in range(200):
        shared = rng.choice(FLOATS)
        kinds = [word.partition(":")[0] for word in words]
        dtypes = [shared if kind == "f" else rng.choice(KINDS.get(kind, [None])) for kind in kinds]
        args = draw_call(rng, words, dtypes, is_first=True)
        try:
            function(*args)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        return Lowered(function, args), dtypes, args
    raise AssertionError("torch takes no call of this case")


def copied(function):
    """An output that is a view would be made in torch."""

    def call(*args):
        result = function(*args)
        return result.clone() if torch.is_tensor(result) else [each.clone() for each in result]

    return call


def method(name, *settings, **keywords):
    return lambda x, *others: getattr(x, name)(*others, *settings, **keywords)


def in_place(name, *settings):
    return lambda x, *others: getattr(x.clone(), name)(*others, *settings)


def functional(name, *settings, **keywords):
    function = getattr(F, name, None) or getattr(torch, name)
    return lambda *args: function(*args, *settings, **keywords)


def layer(module):
    """With random weights and statistics."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "var" in name else tensor.normal_(0, 0.5)
    return module.eval()


COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
BINARY = ["add", "sub", "mul", "div", "true_divide", "minimum", "maximum", "min", "max"]
ACTIVATIONS = ["relu", "relu6", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid", "hardtanh"]
UNARY = ["abs", "neg", "sqrt", "rsqrt", "exp", "sin", "cos", "square", "reciprocal"]
CASTS = ["float", "half", "bfloat16", "bool", "contiguous", "detach", "cpu"]
TABLE, MATRIX, BIAS = torch.randn(5, 19), torch.randn(5, 7), torch.randn(7)
nn = torch.nn

ARITHMETIC = {
    **{name: (method(name), "any:abc any:bc") for name in BINARY},
    **{name: (method(name), "number:a1c number:b1") for name in COMPARISONS},
    **{f"{name} tenth": (method(name, 0.1), "any:ab") for name in COMPARISONS},
    **{f"{name} int": (method(name), "bits:ab int") for name in ("add", "mul", "lt", "eq")},
    **{f"{name} float": (method(name), "any:ab float") for name in ("add", "mul", "div")},
    **{f"{name}_": (in_place(f"{name}_"), "f:ab f:ab") for name in ("add", "sub", "mul", "div")},
    **{name: (method(name), "bits:ab bits:b") for name in ("bitwise_and", "bitwise_or")},
    **{name: (method(name), "any:ab any:b") for name in ("logical_and", "logical_or")},
    **{name: (method(name), "number:abc") for name in UNARY},
    **{name: (functional(name), "f:abc") for name in (*ACTIVATIONS, "leaky_relu")},
    # At the infinities, the executor gives the limits where torch may give NaN.
    "gelu": (lambda x: F.gelu(x.clamp(-1e4, 1e4)), "f:abc"),
    **{f"pow {power}": (method("pow", power), "number:ab") for power in (2, 3, 2.0, 0.5, -0.5)},
    "wrapping": (lambda x, y: (x * y + x - y).abs(), "bits:ab bits:ab"),
    "with a 0-d tensor": (lambda x, y: x * y + y, "any:ab any:"),
    "only 0-d tensors": (lambda x, y: x * y + y, "any: any:"),
    "reflected": (lambda x: (1 - x, 3 / x, torch.rsub(x, 2.5)), "number:ab"),
    "floor_divide": (lambda x, y: x // y, "long:ab index:b"),
    "floor_divide int": (lambda x, n: x.div(n, rounding_mode="floor"), "long:ab int"),
    "addcmul": (torch.addcmul, "f:ab f:b f:a1"),
    "addcmul_": (in_place("addcmul_"), "f:ab f:ab f:ab"),
    "bitwise_not": (lambda x: ~x, "bool:ab"),
    "logical_not": (torch.logical_not, "any:ab"),
    "where": (torch.where, "bool:a1c any:bc any:c"),
    "where numbers": (lambda x, n: torch.where(x, n, -math.inf), "bool:ab float"),
    "masked_fill": (method("masked_fill", 3), "any:abc bool:a1c"),
    "masked_fill_": (in_place("masked_fill_", -math.inf), "f:abc bool:abc"),
    "filled and compared": (lambda x, mask: x.masked_fill(mask, 0.1) == 0.1, "f:ab bool:ab"),
    "clamp": (method("clamp", -1, 2), "number:ab"),
    "clamp crossed": (method("clip", 2, -1), "f:ab"),
    "clamp above": (method("clamp", max=0.5), "number:ab"),
    "clamp_min": (method("clamp_min"), "f:ab float"),
    "clamp tensors": (torch.clamp, "f:ab f:b f:a1"),
    "hardtanh defaults": (lambda x: torch._C._nn.hardtanh(x), "f:ab"),
    "relu in place": (lambda x: F.relu(x + 1, inplace=True), "f:ab"),
    "gelu tanh": (functional("gelu", approximate="tanh"), "f:ab"),
    "silu written out": (lambda x: x * x.sigmoid(), "number:ab"),
    "rms written out": (
        lambda x: BIAS * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
        "f32:ab7",
    ),
    **{
        f"{name} {dim} {keeps}": (method(name, dim, keeps), f"{kind}:abcd")
        for name, kind in (("sum", "any"), ("mean", "f"), ("amax", "f"), ("amax", "long"))
        for dim, keeps in ((-1, False), (1, True), ((0, -2), False), ((2, 3), True))
    },
    **{f"{name} of all": (method(name), "f:abc") for name in ("sum", "mean", "max", "all", "any")},
    **{name: (method(name, -2), "bool:abc") for name in ("all", "any")},
    "sum with a type": (method("sum", 1, dtype=torch.float32), "any:ab"),
    "adaptive_avg_pool1d": (functional("adaptive_avg_pool1d", 1), "f:abc"),
    "adaptive_avg_pool2d": (functional("adaptive_avg_pool2d", (1, 1)), "f:abcd"),
    "normalize": (functional("normalize", dim=-2), "f32:abc"),
    "vector_norm": (lambda x: torch.linalg.vector_norm(x, 2, (0, -1)), "f:abc"),
    **{f"cumsum {dim}": (method("cumsum", dim), "bits:abc") for dim in (0, -1)},
    **{f"softmax {dim}": (functional("softmax", dim), "f:abc") for dim in (0, 1, -1)},
    "item": (lambda x, y: x * y.item(), "f:ab number:1"),
    "item returned": (lambda x: x.item(), "number:11"),
    "is_nonzero": (lambda x, y: x + 1 if y else x - 1, "f:ab any:1"),
    "plain numbers": (lambda x, y: x * int(y) + float(y.float()) + range(9)[y], "f:a index:"),
    "sizes": (
        lambda x, n: ((x.size(0) - 5) // n, (len(x) - 5) % n, math.floor(x.numel() / n)),
        "any:3b int",
    ),
}

VIEWS = {
    **{name: (method(name), "any:ab") for name in CASTS},
    **{name: (method(name), "bits:ab") for name in ("long", "int", "byte")},
    "truncated": (lambda x: x.clamp(-9, 9).masked_fill(x != x, 0).long(), "f:ab"),
    "rounding on purpose": (lambda x: (x - x.bfloat16().float()) * 256, "f32:ab"),
    "to": (lambda x, y: (x.to(y), x.type(y.dtype), x.type_as(y)), "any:ab f:c"),
    "as_tensor": (lambda x: torch.as_tensor(x, dtype=torch.float32), "any:ab"),
    "dropout": (
        lambda x: F.alpha_dropout(F.dropout2d(F.dropout(x, 0.5, False), 0.5, False)),
        "f:abcd",
    ),
    "view": (lambda x: x.contiguous().view(-1, 2, x.size(-1)), "any:a4c"),
    "reshape": (lambda x, n: x.reshape(n, -1), "any:ab6 int"),
    "reshape as": (lambda x, y: (x.reshape_as(y), x.contiguous().view_as(y)), "any:abc any:cab"),
    "flatten": (lambda x: (x.flatten(), x.flatten(1, -2), x.flatten(-2)), "any:abcd"),
    "unflatten": (lambda x: x.unflatten(-2, (2, -1)), "any:abc"),
    "permute": (lambda x: (x.permute(2, -3, 1), x.movedim(0, -1), x.mT), "any:abc"),
    "transpose": (lambda x: (x.transpose(0, -1), x.swapaxes(1, 0), x.swapdims(1, 1)), "any:abc"),
    "t": (lambda x: (x.t(), x.T), "any:ab"),
    "unsqueeze": (lambda x: (x.unsqueeze(-1), x.unsqueeze(1), x.clone().unsqueeze_(0)), "any:ab"),
    "squeeze": (lambda x, n: (x[:n].squeeze(), x.squeeze(0), x.squeeze((-2, 2))), "any:a1c int"),
    "expand": (lambda x, n: x.expand(n, -1, n, x.size(2)), "any:a1c int"),
    "expand_as": (lambda x, y: (x.expand_as(y), x.broadcast_to(y.shape)), "any:1c any:abc"),
    "repeat": (lambda x, n: x.repeat(2, n, 1), "any:ab int"),
    "repeat a single": (lambda x, n: x.repeat(n), "any:1 int"),
    "repeat_interleave": (lambda x, n: x.repeat_interleave(n, dim=-2), "any:abc int"),
    "select": (lambda x, n: (x.select(-2, n), x[n], x[..., -n]), "any:abc int"),
    "narrow": (lambda x, m, n: x.narrow(-1, m, n), "any:a6 int int"),
    "slice": (lambda x, m, n: (x[m:n], x[:, -m:, None], x[..., :n:m]), "any:abc int int"),
    "split": (lambda x, n: x.split(n, -1), "any:a4 int"),
    "split in sizes": (lambda x, n: x.split([n, x.size(1) - n], 1), "any:abc int"),
    "split_with_sizes": (lambda x, n: x.split_with_sizes([1, n]), "any:3b int"),
    "chunk": (method("chunk", 2, -1), "any:ab"),
    "unbind": (method("unbind", -2), "any:a3c"),
    "index": (lambda x, i: (x[i], x[:, i], x[..., i, None], x[0, :, i]), "any:abc index:de"),
    "two indices": (lambda x, i, j: (x[i, j], x[1:, i, j]), "any:abc index:d1 index:de"),
    "embedding": (lambda i: F.embedding(i, TABLE, padding_idx=0), "index:ab"),
    "embedding of an input": (F.embedding, "index:ab f:cd"),
    "index_select": (lambda x, i: (x.index_select(0, i), x.index_select(-1, i)), "any:abc index:d"),
    "gather": (lambda x, i: x.gather(-2, i), "any:abc index64:adc"),
    "cat": (lambda x, y: torch.cat([x, y, x], -2), "any:abc any:adc"),
    "cat of one dimension": (lambda x, y: torch.concat((x, y)), "any:a any:b"),
    "cat with nothing": (lambda x, y: torch.concatenate([y, x], axis=1), "any:ab any:0"),
    "stack": (lambda x, y: (torch.stack([x, y], -1), torch.stack([y, x])), "any:ab any:ab"),
    "roll": (lambda x, n: x.roll((n, -2), (0, -1)), "any:abc int"),
    "pad": (lambda x, n: F.pad(x, (n, 0, 0, 0, 1, 2), value=3), "any:abc int"),
    "constant_pad_nd": (lambda x, n: torch.constant_pad_nd(x, (0, n)), "any:a int"),
    "upsample": (functional("interpolate", scale_factor=(2, 3)), "f:abcd"),
    "upsample to a size": (lambda x: F.interpolate(x, [2 * n for n in x.shape[2:]]), "f:abcd"),
    "full": (lambda x, n, v: torch.full((len(x), n), v), "any:3 int float"),
    "zeros": (lambda x, n: (torch.zeros(n, 2), torch.ones(x.shape, dtype=x.dtype)), "any:ab int"),
    "new": (lambda x, n: (x.new_zeros(n), x.new_ones(n, 2), x.new_full((n,), 2.5)), "any:a int"),
    "like": (lambda x: (torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 7)), "any:ab"),
    "tensor": (lambda n, v: (torch.tensor(n), torch.scalar_tensor(v)), "int float"),
    "arange": (lambda m, n: (torch.arange(n), torch.arange(m, 5, n)), "int int"),
    "arange with a type": (lambda x: torch.arange(1, x.size(0), dtype=x.dtype), "number:a"),
    "tril": (lambda x, n: (x.tril(), x.tril(n)), "any:abc int"),
    "triu": (lambda x, n: (torch.triu(x, diagonal=n), x.clone().triu_(-1)), "any:ab int"),
}

LAYERS = {
    "linear": (layer(nn.Linear(5, 19)), "f32:ab5"),
    "linear of a vector": (layer(nn.Linear(5, 3, bias=False)), "f32:5"),
    "linear of inputs": (F.linear, "f:abc f:dc f:d"),
    "linear and residual": (lambda x, y: (F.linear(x, MATRIX.T, BIAS) + y).relu(), "f32:a5 any:a7"),
    "residual and linear": (lambda x, y: y.clone().add_(x @ MATRIX), "f32:a5 f32:a7"),
    "matmul": (torch.matmul, "f:a1bc f:ecd"),
    "matmul by a matrix": (torch.matmul, "f:abc f:cd"),
    "matmul of a matrix": (torch.matmul, "f:bc f:acd"),
    "matmul of a vector": (torch.matmul, "f:c f:cd"),
    "mm": (torch.mm, "f:ab f:bc"),
    "bmm": (torch.bmm, "f:abc f:acd"),
    "addmm": (lambda x: torch.addmm(BIAS, x, MATRIX), "f32:a5"),
    "baddbmm": (method("baddbmm", beta=0.5, alpha=0.25), "f:a1d f:abc f:acd"),
    "baddbmm without its input": (method("baddbmm", beta=0), "f:abd f:abc f:acd"),
    **{
        f"einsum {equation}": (lambda x, y, text=equation: torch.einsum(text, x, y), words)
        for equation, words in {
            "bhqd,bhkd->bhqk": "f:abcd f:abed",
            "bqhd, khd -> hbkq": "f:abcd f:ecd",
            "i,j->ij": "f:a f:b",
            "ij,ji->": "f32:ab f32:ba",
        }.items()
    },
    "conv1d": (layer(nn.Conv1d(3, 5, 3, stride=2, padding=1)), "f32:a3c"),
    "conv2d": (layer(nn.Conv2d(6, 4, (3, 2), dilation=(1, 2), padding="same")), "f32:a6cd"),
    "conv2d unpadded": (layer(nn.Conv2d(4, 4, 3, groups=4)), "f32:a4cd"),
    "conv_transpose2d": (layer(nn.ConvTranspose2d(3, 5, 2, 2)), "f32:a3cd"),
    "max_pool2d": (functional("max_pool2d", (3, 2), 2, (1, 0)), "f:a3cd"),
    **{
        f"{name} {settings}": (functional(name, *settings, ceil_mode=True), "f:abcd")
        for name in ("max_pool2d", "avg_pool2d")
        for settings in ((2,), (3, 2), ((3, 2), (2, 3), 1))
    },
    "avg_pool2d": (functional("avg_pool2d", 3, 2, 1), "f:abcd"),
    "avg_pool2d of pixels": (functional("avg_pool2d", 3, 1, 1, count_include_pad=False), "f:abcd"),
    "batch_norm": (layer(nn.BatchNorm2d(3)), "f32:a3cd"),
    "batch_norm of rows": (layer(nn.BatchNorm1d(3, affine=False)), "f32:a3"),
    "conv and batch_norm": (
        layer(nn.Sequential(nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.ReLU(inplace=True))),
        "f32:a3cd",
    ),
    "group_norm": (layer(nn.GroupNorm(2, 6, eps=0.1)), "f32:a6cd"),
    "group_norm bare": (functional("group_norm", 2, eps=0.1), "f:a4c"),
    "layer_norm": (layer(nn.LayerNorm(7)), "f32:ab7"),
    "layer_norm bare": (functional("layer_norm", (7,), eps=0.1), "f:a7"),
    "layer_norm of inputs": (lambda x, w, n: F.layer_norm(x, (n,), w, w, 0.1), "f:a3 f:3 int"),
    "rms_norm": (layer(nn.RMSNorm(7)), "f32:ab7"),
}
CASES = {
    **ARITHMETIC,
    **{name: (copied(function), words) for name, (function, words) in VIEWS.items()},
    **LAYERS,
}


@pytest.mark.parametrize("name", CASES)
def test_a_rule_gives_what_torch_gives_or_declines(name):
    function, words = CASES[name]
    rng, words, answered = random.Random(name), words.split(), 0
    for _ in range(TRACES):
        lowered, dtypes, args = trace_some_call(rng, function, words)
        assert not lowered.left_to_torch, dtypes
        assert lowered.check(*args), "the traced call was declined"
        for _ in range(CALLS):
            answered += lowered.check(*draw_call(rng, words, dtypes, is_first=False))
    assert answered >= TRACES, "it serves hardly any call but the traced one"


def test_each_rule_has_a_case():
    names = set()
    for name, (function, words) in CASES.items():
        lowered, _, _ = trace_some_call(random.Random(name), function, words.split())
        names |= {node.name for node in lowered.trace.graph.nodes}
    # test_operators_at_size.py has these.
    assert RULES.keys() - names == {"conv3d", "scaled_dot_product_attention"}


# Each of these looks like a call that a rule takes, and means something else.
NEAR_MISSES = {
    "alpha": (lambda x: torch.add(x, x, alpha=2), "f:ab"),
    "truncating division": (method("div", rounding_mode="trunc"), "long:ab index:b"),
    "floor of floats": (lambda x, y: x // y, "f32:ab f32:b"),
    "where as a method": (method("where"), "f:ab bool:ab f:b"),
    "logic into floats": (in_place("logical_and_"), "f:ab any:ab"),
    "comparison into integers": (in_place("lt_", 0.5), "long:ab"),
    "clamp_ tensors": (in_place("clamp_"), "f:ab f:ab f:ab"),
    "beyond a narrow type": (lambda x: (x == 2**32 + 1, x < -1, x > 257), "bits:ab"),
    "narrowed 0-d tensor": (lambda x, y: (x < y, x.maximum(y)), "bits:ab long:"),
    "narrowed size": (lambda x, n: (x < n * 100, x.new_full((2,), n * 50)), "bits:ab int"),
    "beyond 64 bits": (lambda x: (x + 2**63, x[: 2**64].clone()), "f32:ab"),
    "other norms": (lambda x: (x.norm(1, 0), x.norm()), "f:ab"),
    "no dimensions": (lambda x: (x.sum(()), x.roll(1, ()), x.amax()), "f32:ab"),
    "0-d": (lambda x: (x.sum(0), x.flatten().clone(), x.cumsum(0), x.softmax(0)), "f32:"),
    "empty": (lambda x: (x.roll(1, 0), x.sum(0), x.repeat(2, 1), x.softmax(0)), "f32:0b"),
    "view as a type": (lambda x: x.contiguous().view(torch.int32) + 1, "f32:ab"),
    "mask as index": (lambda x, mask: (x[mask], x[True].clone()), "any:ab bool:a"),
    "indices apart": (lambda x, i: x[i, :, i], "any:abc index:d"),
    "cropping pad": (lambda x: (F.pad(x, (-1, 1)), F.pad(x, (1, 1), "reflect")), "f32:abc"),
    "uneven upsampling": (functional("interpolate", scale_factor=(1.5, 2)), "f32:abcd"),
    "upsampling that torch rounds": (functional("interpolate", scale_factor=41), "f32:11cd"),
    "falling arange": (lambda n: torch.arange(n, -3, -2), "int"),
    "einsum with a diagonal": (lambda x, y: torch.einsum("ii,ij->j", x, y), "f32:aa f32:ab"),
    "einsum with a sum": (lambda x, y: torch.einsum("ij,jk->k", x, y), "f32:ab f32:bc"),
    "einsum that broadcasts": (lambda x, y: torch.einsum("ij,jk->ik", x, y), "f32:a1 f32:bc"),
    "own divisor": (functional("avg_pool2d", 2, divisor_override=3), "f32:abcd"),
    "two normalised dimensions": (functional("layer_norm", (2, 3)), "f32:a23"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_call_that_no_rule_is_for_is_still_right(name):
    function, words = NEAR_MISSES[name]
    rng, words = random.Random(name), words.split()
    for _ in range(TRACES):
        lowered, dtypes, args = trace_some_call(rng, function, words)
        assert lowered.check(*args), "the traced call was declined"
        for _ in range(CALLS):
            lowered.check(*draw_call(rng, words, dtypes, is_first=False))
