import pickle
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from nets import assert_same, skipped, tuned
from torch import nn

Pair = namedtuple("Pair", "scores extras")
INPUTS = ["1x3x4..40x8:float32", "gain=1:float32"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x, gain=None):
        maps = self.conv(x).relu() * (1 if gain is None else gain)
        return Pair(maps.mean((2, 3)), {"maps": maps, "version": 2})


def ran_in_torch(call):
    with torch.profiler.profile() as profile:
        call()
    return any(event.name == "aten::conv2d" for event in profile.events())


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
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
    assert not ran_in_torch(lambda: fast(images[0], gain))
    assert_same(model, pickle.loads(pickle.dumps(fast)), images[1], gain)
    with pytest.warns(UserWarning, match="outside"):
        assert ran_in_torch(lambda: fast(torch.randn(2, 3, 5, 5)))
    assert sys.modules.get("openvino_telemetry") is None


def test_inductor_is_a_drop_in():
    model = nn.Sequential(nn.Linear(4, 3)).eval()
    fast = tuned(model, {"runtime": "inductor"}, inputs=["2..9x4:float32"])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(model, fast, torch.randn(7, 4))
        with torch.inference_mode():
            assert_same(model, fast, torch.randn(3, 4))


def test_a_runtime_refuses_what_it_cannot_build():
    assert "needs the shapes" in skipped(Net(), {"runtime": "openvino"})
    knobs = {"runtime": "openvino", "prepack": "on"}
    assert "cannot be used with prepack" in skipped(Net(), knobs, INPUTS)
