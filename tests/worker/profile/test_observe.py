"""Profiling real models, in this process."""

import copy
import pickle
import time
from collections import deque

import pytest
import torch
import torch.nn.functional as F
from profiled import Calls, hold, line_of, profile
from torch import nn
from torch.nn.utils import prune

from torchmedic.kernels.onednn.operators import supports
from torchmedic.records.run import Variant
from torchmedic.runtime.denormals import flush_denormals
from torchmedic.runtime.model import runtime_of
from torchmedic.runtime.tuning import Tuning, tune
from torchmedic.worker.call import Call
from torchmedic.worker.measure import serving
from torchmedic.worker.profile import onednn_log, rates, reach, subnormals
from torchmedic.worker.profile import sparse_weights as sparsity
from torchmedic.worker.settling import operator_of, time_nodes, versions_for

needs_onednn = pytest.mark.skipif(not supports(torch.float32), reason="no oneDNN")


def by_name(seen):
    return {layer.module: layer for layer in seen.layers}


def work(layer):
    return round(layer.gflops * layer.seconds * 1e9)


@pytest.mark.parametrize(
    ("layer", "shape", "flops"),
    [
        (nn.Conv2d(4, 8, 3), (2, 4, 10, 10), 2 * 2 * 64 * 8 * 36),
        (nn.Conv2d(4, 8, 3, groups=2, padding="same"), (1, 4, 8, 8), 2 * 64 * 8 * 18),
        (nn.Conv1d(4, 8, 3), (4, 12), 2 * 10 * 8 * 12),
        (nn.ConvTranspose2d(4, 8, 2, 2), (1, 4, 5, 5), 2 * 25 * 4 * 32),
        (nn.Linear(16, 4), (2, 3, 16), 2 * 6 * 64),
        (nn.LSTM(8, 4), (5, 1, 8), 2 * 5 * 16 * 12),
        (nn.LSTM(8, 4).requires_grad_(False), (5, 1, 8), 2 * 5 * 16 * 12),
        (nn.GRUCell(8, 4), (3, 8), 2 * 3 * 12 * 12),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (1, 5, 8), 2 * 5 * 512 + 4 * 200),
        (Calls(lambda x: torch.einsum("...id,...jd->...ij", x, x)), (2, 6, 8), 2 * 72 * 8),
        (Calls(lambda x: F.scaled_dot_product_attention(x, x, x)), (1, 2, 6, 8), 4 * 2 * 36 * 8),
    ],
)
def test_a_layers_arithmetic_is_counted_and_its_kernel_named(layer, shape, flops):
    seen = profile(nn.Sequential(layer).eval(), torch.randn(shape))
    assert work(by_name(seen)["0"]) == flops
    assert by_name(seen)["0"].kernel.startswith(("oneDNN ", "torch "))
    assert sum(row.share for row in seen.layers) == pytest.approx(1)


@needs_onednn
@pytest.mark.parametrize("layout", ["channels_last", "blocked"])
def test_fused_layers_keep_their_names_and_their_arithmetic(layout, monkeypatch):
    def copies_take_longest(model, call):
        nodes, _ = time_nodes(model, call)
        seconds = {node: 1.0 if operator_of(node) in ("onednn", layout) else 2.0 for node in nodes}
        return seconds, sum(seconds.values())

    monkeypatch.setattr(reach, "time_nodes", copies_take_longest)
    model = nn.Sequential(nn.Conv2d(16, 16, 3, groups=2), nn.BatchNorm2d(16), nn.ReLU()).eval()
    knobs = {"layout": layout, "fuse": "on", "prepack": "on"}
    layers = by_name(profile(model, torch.randn(1, 16, 10, 10), knobs=knobs))
    assert "1" not in layers and layers["0"].type == "Conv2d"
    assert work(layers["0"]) == 2 * 64 * 16 * 72
    assert layers["0"].kernel == {"channels_last": "onednn", "blocked": "blocked"}[layout]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_padded_batch_in_torchs_encoder_counts_its_real_tokens():
    encoder = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1
    ).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    seen = profile(encoder, {"src": torch.randn(2, 5, 8), "src_key_padding_mask": padding})
    assert work(by_name(seen)["layers.0"]) == 2 * 8 * 512 + 4 * 8 * (25 + 9)


def test_an_operator_that_runs_others_counts_as_one():
    def branch(x):
        return torch.ops.higher_order.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    assert "cond" in [
        row.operator for row in profile(Calls(branch).eval(), torch.ones(3)).operators
    ]


@pytest.mark.parametrize("latency", [0.0, 0.5], ids=["quick", "slow"])
def test_times_add_up_to_the_request_however_often_it_was_called(clock, latency):
    def wait(seconds):
        return Calls(lambda x: setattr(clock, "now", clock.now + seconds) or x + 1)

    seen = profile(nn.Sequential(wait(0.1), wait(0.4)).eval(), torch.ones(2), latency=latency)
    assert seen.seconds == pytest.approx(0.5, rel=1e-3)
    assert by_name(seen)["1"].seconds == pytest.approx(0.4, rel=1e-3)
    assert sum(row.seconds for row in seen.operators) == pytest.approx(seen.seconds)
    assert seen.operators[0].operator == "python"


@pytest.mark.parametrize(("python", "kernel"), [(0.001, "torch add"), (0.1, "")])
def test_a_module_whose_time_is_all_python_has_no_kernel(clock, python, kernel):
    model = Calls(lambda x: setattr(clock, "now", clock.now + python) or x + 1)
    assert by_name(profile(model.eval(), torch.ones(2)))[""].kernel == kernel


def test_a_slow_model_is_called_twice(clock):
    calls, cache = [], []

    def slow(x):
        calls.append(x.shape)
        if not cache:
            cache.append(x * 2)
        clock.now += 5
        return x + 1

    model = nn.Sequential(nn.Conv1d(4, 4, 3), Calls(slow))
    assert profile(model, shapes=["2x4x20..30"], latency=5, seconds=3).training
    assert len(calls) == 2


def test_each_operator_has_its_own_row_with_its_line():
    def head(x):
        scores = F.interpolate(x, scale_factor=2.0)
        return scores.argmax(1) + scores.argmax(1)

    seen = profile(nn.Sequential(nn.Conv2d(2, 3, 1), Calls(head)).eval(), torch.randn(1, 2, 4, 4))
    rows = {row.operator: row for row in seen.operators}
    assert rows["upsample_nearest2d"].line.endswith(line_of(head, 1))
    assert rows["argmax"].line.endswith(line_of(head, 2))
    assert (rows["argmax"].calls, rows["argmax"].module) == (2, "1")
    assert rows["argmax"].bytes == 2 * (4 * 3 * 64 + 8 * 64)
    assert (rows["conv2d"].line, rows["conv2d"].kind) == ("", "product")


def test_the_machines_rates_are_in_their_units():
    assert 0.01 < rates.peak_gflops(0.01) < 1e6
    assert rates.contention(0.01) >= 1
    assert 1e7 < rates.bandwidth() < 1e13
    assert 0 <= rates.seconds_per_fault() < 1e-2


def test_a_conv_without_onednn_is_seen_to_fall_back():
    model = nn.Sequential(nn.Conv2d(4, 4, 3)).double().eval()
    assert by_name(profile(model, torch.randn(1, 4, 8, 8).double()))["0"].fallback


def test_subnormal_weights_and_activations_are_counted_by_module():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), Calls(lambda x: x * 0 + 1e-40)).eval()
    model[1].weight.data.fill_(1e-40)
    layers = by_name(profile(model, torch.randn(2, 8)))
    assert [layers[name].subnormal_weights for name in "012"] == [0, 64, 0]
    assert [layers[name].subnormal_outputs for name in "012"] == [0, 0, 16]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_subnormals_are_counted_even_while_they_are_flushed(dtype):
    tiny = torch.finfo(dtype).tiny
    values = torch.tensor([0.0, -0.0, tiny, tiny / 2, -tiny / 4, torch.nan], dtype=torch.float64)
    values = values.to(dtype)
    with flush_denormals():
        assert subnormals.count_subnormals([values]) == (2, 6)


def test_the_peak_of_activations_is_exact_and_views_are_free():
    model = nn.Sequential(nn.Linear(10, 1000), nn.Flatten(0), nn.ReLU(), nn.Linear(1000, 1)).eval()
    seen = profile(model, torch.randn(1, 10))
    assert (seen.activation_bytes, seen.activation_module) == (4 * 2010, "2")
    assert seen.weight_bytes == 4 * (11_000 + 1001)
    assert (seen.kept, seen.training, seen.churn, seen.sparse) == (None, None, None, [])


class Keeper(nn.Module):
    def __init__(self, history):
        super().__init__()
        self.history = history

    def forward(self, x):
        self.history.append(x * 2)
        return x + 1


def test_a_growing_attribute_is_a_leak_and_a_bounded_one_is_not():
    kept = profile(nn.Sequential(Keeper([])).eval(), torch.randn(256)).kept
    assert (kept.module, kept.attribute, kept.per_request) == ("0", "history", 1024)
    assert profile(nn.Sequential(Keeper(deque(maxlen=2))).eval(), torch.randn(256)).kept is None


def test_a_slow_models_leak_is_found_too():
    assert profile(Keeper([]).eval(), torch.randn(256), latency=5).kept.per_request == 1024


def test_a_buffer_that_is_concatenated_is_named():
    model = Calls(lambda x: setattr(model, "state", torch.cat([model.state, x])) or x + 1).eval()
    model.register_buffer("state", torch.zeros(0))
    kept = profile(model, torch.randn(64)).kept
    assert (kept.attribute, kept.per_request) == ("state", 256)


@pytest.mark.filterwarnings("ignore")
def test_a_scripted_model_is_profiled_as_one_module():
    seen = profile(torch.jit.script(nn.Sequential(nn.Linear(8, 4)).eval()), torch.randn(2, 8))
    assert (seen.weight_bytes, [work(layer) for layer in seen.layers]) == (4 * 36, [2 * 2 * 32])


def test_a_leak_through_a_hook_is_laid_to_the_module_that_made_the_tensor():
    model, outputs = nn.Sequential(nn.Linear(4, 64), nn.ReLU()).eval(), []
    model[0].register_forward_hook(lambda module, args, output: outputs.append(output))
    kept = profile(model, torch.randn(1, 4)).kept
    assert (kept.module, kept.attribute, kept.per_request) == ("0", "", 256)


@pytest.mark.parametrize(
    ("between", "drops"),
    [
        (lambda x: x.contiguous(), ["1"]),
        (lambda x: x.unflatten(1, (2, 4)).transpose(1, 2).contiguous().flatten(1, 2), ["1"]),
        (lambda x: x * x.mean((2, 3), keepdim=True), []),
        (lambda x: x.permute(0, 2, 3, 1).softmax(-1).permute(0, 3, 1, 2), []),
    ],
)
def test_the_module_that_drops_channels_last_is_named(between, drops):
    model = nn.Sequential(nn.Conv2d(8, 8, 3), Calls(between), nn.ReLU(), nn.Conv2d(8, 8, 3))
    model = model.eval().to(memory_format=torch.channels_last)
    assert list(profile(model, torch.randn(1, 8, 12, 12)).drops) == drops


@needs_onednn
def test_new_shapes_are_seen_to_build_kernels():
    model = nn.Sequential(nn.Conv1d(13, 16, 3)).eval()
    assert profile(model, shapes=["2x13x2000..3000"]).churn.kernels >= 1
    assert profile(nn.Sequential(nn.ReLU()).eval(), shapes=["2x20..30"]).churn.kernels == 0


def test_training_mode_names_what_it_changes_and_what_autograd_would_save():
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.0), nn.Dropout(), nn.Tanh())
    training = profile(model, torch.randn(4, 8)).training
    assert (training.changed, training.saved_bytes) == (["2"], 4 * 4 * (8 + 32))


def test_onednns_log_is_read_in_its_old_and_new_forms():
    text = (
        "onednn_verbose,v1,info,cpu,isa:Intel AVX2\n"
        "onednn_verbose,exec,cpu,convolution,ref:any,forward,src,,alg,mb1,2.5\n"
        "the model prints, too\n"
        "onednn_verbose,v1,primitive,create:cache_miss,cpu,reorder,jit:uni,undef,src,,,8x8,0.5\n"
    )
    assert onednn_log.parse(text) == [
        ("exec", "convolution", "ref:any", 0.0025),
        ("create:cache_miss", "reorder", "jit:uni", 0.0005),
    ]


class Product(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("weight", weight)

    def forward(self, x):
        return self.weight @ x


def half_zeros(*shape):
    return torch.randn(shape) * (torch.arange(shape[-1]) % 2)


def pruned_linear():
    return nn.Sequential(prune.l1_unstructured(nn.Linear(32, 16), "weight", 0.75)).eval()


def test_sparse_and_pruned_weights_are_timed_in_each_format(monkeypatch):
    monkeypatch.setattr(sparsity, "_MOST_ELEMENTS", 8 * 32)
    (coo,) = profile(Product(half_zeros(16, 32).to_sparse()).eval(), torch.randn(32, 5)).sparse
    assert (coo.format, coo.density, coo.rows, coo.columns) == ("coo", 0.5, 8, 5)
    assert coo.bytes == {"asis": 20 * 128, "dense": 4 * 256, "csr": 8 * 128 + 4 * 9}
    (dense,) = profile(pruned_linear(), torch.randn(3, 32)).sparse
    assert (dense.module, dense.density, dense.columns) == ("0", 0.25, 3)


def test_the_break_even_density_is_where_csr_meets_dense():
    curve = [(0.01, 1.0), (0.1, 2.0), (0.3, 6.0)]
    assert sparsity.break_even(curve, dense=4.0) == pytest.approx(0.2)
    assert sparsity.break_even(curve, dense=0.5) is None


@pytest.mark.parametrize("form", ["dense", "csr"])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: Product(half_zeros(16, 32).to_sparse()), (32, 5)),
        (lambda: Product(half_zeros(16, 32).to_sparse_csr()), (32, 5)),
        (pruned_linear, (2, 3, 32)),
        (pruned_linear, (32,)),
    ],
)
def test_the_weights_knob_keeps_the_answer_and_leaves_the_model_alone(build, shape, form):
    model, x = build(), torch.randn(shape)
    before = {name: (t.layout, t.to_dense().clone()) for name, t in model.state_dict().items()}
    tuned = tune(model, Tuning(Variant({"weights": form})))
    layouts = [m.weight.layout for m in tuned.modules() if hasattr(m, "weight")]
    graphs = versions_for(tuned, Call((x,), {}))
    kernels = [layer.kernel.name for graph in graphs for layer in graph.lowered.layers]
    assert (layouts == [torch.sparse_csr] or kernels == ["csr"]) == (form == "csr")
    for twin in (tuned, copy.deepcopy(tuned), pickle.loads(pickle.dumps(tuned))):
        torch.testing.assert_close(twin(x), model(x))
    for name, tensor in model.state_dict().items():
        assert tensor.layout == before[name][0] and torch.equal(tensor.to_dense(), before[name][1])


def test_the_weights_knob_says_so_where_it_has_nothing_to_convert():
    tuned = tune(nn.Linear(4, 4), Tuning(Variant({"weights": "csr"})))
    assert "no sparse or pruned weight" in runtime_of(tuned).skipped["weights"]


def test_workers_that_share_a_queue_serve_each_request_once():
    first, second = serving._tickets("queue", 10, 3), serving._tickets("queue", 10, 3)
    assert [next(first), next(second), *first, *second] == [10, 11, 12]
    state = hold(nn.ReLU(), shapes=["1..9"])
    assert len(serving.window(state, time.monotonic(), 0, "other", 0, 7).latency) == 7
