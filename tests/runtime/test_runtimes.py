import gc
import itertools
import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nets import skipped, tuned
from torch import nn

import torchmedic
from torchmedic.calls.trees import tensors
from torchmedic.records.run import Variant
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.runtimes.builders import export_onnx
from torchmedic.runtime.runtimes.engines import OpenVino
from torchmedic.runtime.tuning import Tuning, tune
from torchmedic.workloads.shapes import parse_input

Pair = namedtuple("Pair", "scores extras")
INPUTS = ["1x3x4..40x8:float32", "gain=1:float32"]
each_onnx_runtime = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
pytestmark = pytest.mark.filterwarnings("ignore:torchmedic")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x, gain=None):
        maps = self.conv(x).relu() * (1 if gain is None else gain)
        return Pair(maps.mean((2, 3)), {"maps": maps, "version": 2})


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale, self.log = function, 1.0, []
        self.linear, self.table = nn.Linear(4, 4), nn.Embedding(10, 4)
        self.eval()

    def forward(self, x, **options):
        return self.function(self, x, **options)


def assert_same(model, fast, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(tensors(fast(*inputs)), tensors(model(*inputs)))


def counts(fast):
    stats = torchmedic.stats(fast)
    return stats.fast, stats.fallback


@each_onnx_runtime
def test_a_runtime_is_a_drop_in_for_every_verified_shape(runtime):
    model, gain = Net().eval(), torch.tensor([1.5])
    fast = tuned(model, {"runtime": runtime}, inputs=INPUTS)
    images = [torch.randn(1, 3, height, 8) for height in (4, 17, 40, 17)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda x: fast(x, gain=gain), images))
    for x, output in zip(images, outputs, strict=True):
        assert type(output) is Pair
        assert output.extras["version"] == 2
        torch.testing.assert_close(output, model(x, gain))
    assert_same(model, fast, images[0], gain)
    copy = pickle.loads(pickle.dumps(fast))
    assert_same(model, copy, images[1], gain)
    with pytest.warns(UserWarning, match="outside") as caught:
        assert_same(model, fast, torch.randn(2, 3, 5, 5))
    assert len([w for w in caught if "torchmedic" in str(w.message)]) == 1
    assert counts(fast) == (5, 1) and counts(copy) == (1, 0)
    assert sys.modules.get("openvino_telemetry") is None


def test_inductor_runs_compiled_code_and_says_when_it_does_not():
    model = nn.Sequential(nn.Linear(4, 3), nn.Softsign()).eval()
    fast = tuned(model, {"runtime": "inductor"}, inputs=["2..9x4:float32"])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(model, fast, torch.randn(7, 4))
        with torch.inference_mode():
            assert_same(model, fast, torch.randn(3, 4))
        assert_same(model, fast, torch.randn(5, 4))
    assert counts(fast) == (3, 0)
    with torch.compiler.set_stance("force_eager"):
        assert_same(model, fast, torch.randn(5, 4))
    assert counts(fast) == (3, 1)


BRANCHES = [
    lambda self, x: self.linear(x) if x.sum() > 0 else x,
    lambda self, x: self.linear(x) if x.shape[0] < 3 else x,
    lambda self, x: self.linear(x) * len(x),
    lambda self, x: self.linear(x) * x.max().item(),
    lambda self, x: self.linear(x) / float(x.size(0)),
    lambda self, x: sum(self.linear(row) for row in x),
    lambda self, x: sum(part.sum(0) for part in self.linear(x).split(2)),
    lambda self, x: self.linear(x) * torch.tensor([x.shape[0]]),
    lambda self, x: self.linear(x) if torch.equal(x, x.abs()) else x,
    lambda self, x: self.linear(x) if 1 in x else x,
    lambda self, x: self.linear(x) * float(x.numpy().sum()),
]


@each_onnx_runtime
@pytest.mark.parametrize("function", BRANCHES)
def test_what_the_export_froze_sends_other_calls_to_eager(runtime, function):
    model = Calls(function)
    fast = tuned(model, {"runtime": runtime}, inputs=["1..6x4:float32"])
    assert_same(model, fast, torch.ones(2, 4))
    assert counts(fast) == (1, 0)
    with pytest.warns(UserWarning, match="ran on plain torch") as caught:
        for _ in range(2):
            assert_same(model, fast, -torch.rand(5, 4))
    assert len(caught) == 1 and counts(fast) == (1, 2)
    assert_same(model, fast, torch.ones(2, 4))


@each_onnx_runtime
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("bad", [-3, 10, 2**32 + 1])
def test_an_id_out_of_range_raises_as_in_torch(runtime, offset, bad):
    model = Calls(lambda self, ids: self.table(ids + offset if offset else ids))
    fast = tuned(model, {"runtime": runtime}, inputs=["3:int64"])
    assert_same(model, fast, torch.tensor([0, 8, 2]))
    with pytest.raises(IndexError):
        fast(torch.tensor([0, bad, 2]))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, ids: self.table(ids % 10),
        lambda self, ids: self.table(ids * 40_503 % 7),
        lambda self, ids: self.table((ids.float() * 4096).long() % 9),
    ],
)
def test_openvino_never_narrows_an_integer(function):
    model = Calls(function)
    fast = tuned(model, {"runtime": "openvino"}, inputs=["3:int64"])
    for largest in (5, 2**23 + 3, 2**30 + 3, 2**40 + 7):
        assert_same(model, fast, torch.tensor([1, largest, 3]))
    assert counts(fast)[0] >= 1 and counts(fast)[1] >= 2


def with_options(self, x, return_dict=False, double=False, **ignored):
    output = self.linear(x) * self.scale * (2 if double else 1)
    return {"output": output} if return_dict else (output,)


def test_harmless_keywords_and_attributes_stay_on_the_runtime_and_others_do_not():
    model, x = Calls(with_options), torch.randn(2, 4)
    fast = tuned(model, {"runtime": "onnxruntime"}, inputs=["2x4:float32"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchmedic")
        torch.testing.assert_close(fast(x, return_dict=True, mask=None), model(x, return_dict=True))
        fast.label = "mine"
        torch.testing.assert_close(fast(x), model(x))
    assert counts(fast) == (2, 0)
    torch.testing.assert_close(fast(x, double=True), model(x, double=True))
    model.scale = fast.scale = 3.0
    torch.testing.assert_close(fast(x), model(x))
    assert counts(fast) == (2, 2)


def test_a_transformers_model_is_served_under_the_keywords_of_its_callers():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=30, num_hidden_layers=1, **sizes)
    model = transformers.BertModel(config).eval()
    inputs = ["input_ids=1..4x2..16:int64", "attention_mask=1..4x2..16:int64"]
    fast = tuned(model, {"runtime": "onnxruntime"}, inputs=inputs)
    for batch, length in [(3, 9), (1, 16)]:
        given = {"input_ids": torch.randint(30, (batch, length)), "return_dict": True}
        given["attention_mask"] = (torch.arange(length) < 5).long().expand(batch, -1)
        torch.testing.assert_close(fast(**given).to_tuple(), model(**given).to_tuple())
    assert counts(fast) == (2, 0)


SETTINGS = {"gain": 1.0}


def test_changed_globals_weights_and_later_hooks_are_honoured(monkeypatch):
    model, x = Calls(lambda self, x: self.linear(x) * SETTINGS["gain"]), torch.randn(2, 4)
    fast = tune(model, Tuning(Variant({"runtime": "onnxruntime"}), ["2x4:float32"]), inplace=True)

    def expected():
        return (x @ model.linear.weight.T + model.linear.bias) * SETTINGS["gain"]

    with model.linear.register_forward_hook(lambda module, args, output: -output):
        torch.testing.assert_close(fast(x), -expected())
    torch.testing.assert_close(fast(x), expected())
    with monkeypatch.context() as patch:
        patch.setitem(SETTINGS, "gain", 5.0)
        torch.testing.assert_close(fast(x), expected())
    model.linear.weight.data.mul_(2)
    torch.testing.assert_close(fast(x), expected())
    assert counts(fast) == (1, 3)


def test_a_nan_and_autocast_go_to_eager():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
    fast = tuned(model, {"runtime": "openvino"}, inputs=["2x4:float32"])
    assert fast(torch.full((2, 4), torch.nan)).isnan().all()
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(torch.ones(2, 4)).dtype == torch.bfloat16
    assert counts(fast) == (0, 2)


def test_padding_keeps_the_zeros_of_torchs_encoder():
    model = Calls(lambda self, ids: self.encoder(self.table(ids), src_key_padding_mask=ids == 0))
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    fast = tuned(model.eval(), {"runtime": "onnxruntime"}, inputs=["2x3:int64"])
    assert_same(model, fast, torch.tensor([[1, 2, 3], [4, 5, 6]]))
    assert_same(model, fast, torch.tensor([[1, 2, 3], [4, 0, 0]]))
    assert counts(fast) == (1, 1)


COUNTER = itertools.count()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: self.log.append(1) or self.linear(x), "changes its state"),
        (lambda self, x: self.linear(x.mul_(2)), "changes its state or its inputs"),
        (lambda self, x: self.linear(x) + torch.randn(4), "random numbers"),
        (lambda self, x: self.linear(x) * random.random(), "calls Random.random"),
        (lambda self, x: print("called") or self.linear(x), "calls print"),
        (lambda self, x: self.linear(x) * next(COUNTER), "whose state cannot be seen"),
        (lambda self, x: (self.linear(x), x.shape[0]), "returns sizes"),
    ],
)
def test_a_model_that_is_no_pure_function_stays_eager(function, reason):
    model = Calls(function)
    assert reason in skipped(model, {"runtime": "onnxruntime"}, ["1..3x4:float32"])
    assert model.log == []


def test_unequal_sizes_that_the_recipe_ties_go_to_eager():
    model = nn.Sequential(nn.Conv2d(1, 1, 1)).eval()
    fast = tune(
        model, Tuning(Variant({"runtime": "onnxruntime"}), ["1x1x2..9x2..9"], [[[0, 2], [0, 3]]])
    )
    assert_same(model, fast, torch.randn(1, 1, 4, 4))
    with pytest.warns(UserWarning, match="with tied sizes"):
        assert_same(model, fast, torch.randn(1, 1, 4, 5))
    assert counts(fast) == (1, 1)


def test_an_openvino_call_does_not_wait_for_another():
    example = (torch.ones(2, 4),)
    specs = [parse_input("2x4")]
    engine = OpenVino(export_onnx(nn.Linear(4, 4), specs, example))
    first, started, finish = engine._idle.get(), threading.Event(), threading.Event()

    class Slow:
        def wait(self):
            started.set()
            assert finish.wait(60)
            first.wait()

        def __getattr__(self, name):
            return getattr(first, name)

    engine._idle.put(Slow())
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(engine, example)
        started.wait()
        quick = engine(example)
        assert not slow.done()
        finish.set()
        torch.testing.assert_close(slow.result(), quick)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@each_onnx_runtime
def test_a_forked_child_gets_the_answer(runtime):
    model, x = nn.Sequential(nn.Linear(256, 256)).eval(), torch.randn(256, 256)
    end_threads_before_fork()
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fast = tuned(model, {"runtime": runtime}, inputs=["256x256:float32"])
        expected = fast(x)
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                os._exit(0 if torch.allclose(fast(x), expected, atol=1e-5) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        torch.set_num_threads(threads)


def test_a_runtime_refuses_what_it_cannot_build():
    assert "needs the shapes" in skipped(Net(), {"runtime": "openvino"})
    knobs = {"runtime": "openvino", "prepack": "on"}
    assert "brings its own kernels" in skipped(Net(), knobs, INPUTS)


def test_a_garbage_collectors_callback_is_not_taken_for_the_models_side_effect():
    pytest.importorskip("onnxruntime")

    def callback(phase, info):
        time.perf_counter()

    def allocating(model, x):
        return model.linear(x) + len([[] for _ in range(5000)])

    gc.callbacks.append(callback)
    try:
        fast = tuned(Calls(allocating).eval(), {"runtime": "onnxruntime"}, inputs=["2x4:float32"])
    finally:
        gc.callbacks.remove(callback)
    fast(torch.ones(2, 4))
    assert torchmedic.stats(fast).fast == 1 and gc.isenabled()
