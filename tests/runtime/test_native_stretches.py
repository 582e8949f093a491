"""Runs of native layers in one workspace, and the layers that have one native kernel."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from nets import FAST, assert_same, operators_run, randomised, residual_net, tuned
from torch import nn
from torchmedic.runtime.native.stretches import layer_by_layer
from torchmedic.runtime.precision import set_precision

from torchmedic.kernels.native import library, workspace
from torchmedic.runtime.tuning import plan_of

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
NATIVE = FAST | {"kernels": "native"}


class SmallUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.pool = nn.Conv2d(3, 16, 3, padding=1), nn.MaxPool2d(2)
        self.low, self.grow = nn.Conv2d(16, 20, 3, padding=1), nn.ConvTranspose2d(20, 5, 2, 2)
        self.head = nn.Conv2d(21, 2, 1)

    def forward(self, x):
        skip = self.first(x).relu()
        low = self.low(self.pool(skip)).relu()
        return self.head(torch.cat([skip, self.grow(low)], dim=1)), F.adaptive_avg_pool2d(low, 1)


class RandomGraph(nn.Module):
    """Each step takes any earlier images, so their lives overlap in every way."""

    def __init__(self, rng):
        super().__init__()
        widths, self.steps, self.convs = [8], [], nn.ModuleList()
        for _ in range(12):
            source, other = rng.randrange(len(widths)), rng.randrange(len(widths))
            kind = rng.choice(["plain", "add", "add", "cat"])
            width = widths[other] if kind == "add" else rng.choice([4, 8, 17])
            self.convs.append(nn.Conv2d(widths[source], width, 3, padding=1))
            self.steps.append((kind, source, other))
            widths.append(width + widths[other] if kind == "cat" else width)
        self.returned = (rng.randrange(1, 12), 12)

    def forward(self, x):
        images = [x]
        for conv, (kind, source, other) in zip(self.convs, self.steps):  # noqa: B905
            image = conv(images[source])
            if kind == "add":
                image = image + images[other]
            elif kind == "cat":
                image = torch.cat((image, images[other]), 1)
            images.append(image)
        return [images[index] for index in self.returned]


def allocations(call):
    with torch.profiler.profile() as profile:
        call()
    return sum(event.name == "aten::new_empty_strided" for event in profile.events())


def test_random_graphs_give_the_same_bits_as_their_layers_one_by_one():
    rng, saved = random.Random(0), 0
    for _ in range(20):
        model = RandomGraph(rng).eval()
        fast = tuned(model, NATIVE)
        for size in ((1, 8, 9, 5), (2, 8, 3, 20)):
            x = torch.randn(size).contiguous(memory_format=torch.channels_last)
            assert_same(model, fast, x)
            with layer_by_layer():
                separate = fast(x)
            assert all(map(torch.equal, fast(x), separate))
        saved += allocations(lambda fast=fast, x=x: fast(x)) < 12
    assert saved > 10


def test_a_u_net_allocates_only_its_outputs():
    model, x = SmallUNet().eval(), torch.randn(2, 3, 12, 20)
    fast = tuned(model, NATIVE)
    assert_same(model, fast, x)
    assert allocations(lambda: fast(x)) == 2
    with layer_by_layer():
        assert_same(model, fast, x)
        assert not [name for name in operators_run(lambda: fast(x)) if "conv" in name]


def test_sizes_that_do_not_fit_raise_as_in_torch():
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        tuned(SmallUNet().eval(), NATIVE)(torch.randn(1, 3, 13, 20))


def test_results_outlive_later_calls_from_any_thread_and_mode():
    fast = tuned(SmallUNet().eval(), NATIVE)
    images = [torch.randn(1, 3, 8 * size, 30) for size in range(1, 7)]
    with torch.inference_mode():
        expected = [fast(x)[0] for x in images]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: fast(x)[0], images * 10))
    assert all(map(torch.equal, outputs, expected * 10))


def test_one_workspace_serves_all_sizes_and_a_huge_one_is_not_kept(monkeypatch):
    monkeypatch.setattr(workspace, "_spare", [])
    monkeypatch.setattr(workspace, "_MAX_KEPT_FLOATS", 100_000)
    fast = tuned(SmallUNet().eval(), NATIVE)
    for height in (10, 20, 4):
        fast(torch.randn(1, 3, height, 20))
    assert len(workspace._spare) == 1
    fast(torch.randn(1, 3, 400, 20))
    assert not workspace._spare


def test_a_layer_that_gets_another_kernel_later_runs_on_it():
    model, x = residual_net(32), torch.randn(1, 3, 32, 32)
    fast = tuned(model, NATIVE | {"quantize": "int8"})
    plan = plan_of(fast)
    for module in list(plan.precisions):
        set_precision(plan, plan.names[module], "float32")
    assert_same(model, fast, x)


@pytest.mark.parametrize(
    "settings", [{"padding": 1}, {"output_padding": 1}, {"dilation": 2}, {"groups": 2}, {}], ids=str
)
def test_any_transposed_conv_stays_right(settings):
    grow = nn.ConvTranspose2d(8, 6, 2, 2, bias=False, **settings)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), grow).eval()
    assert_same(model, tuned(model, NATIVE), torch.randn(2, 3, 5, 6))


def test_later_changes_to_a_norm_or_a_transposed_conv_are_followed():
    layers = nn.Conv2d(3, 8, 1), nn.ReLU(), nn.ConvTranspose2d(8, 6, 2, 2), nn.LayerNorm(12)
    model, x = randomised(nn.Sequential(*layers)), torch.randn(2, 3, 5, 6)
    fast = pickle.loads(pickle.dumps(tuned(model, NATIVE)))
    assert_same(model, fast, x)
    assert not [name for name in operators_run(lambda: fast(x)) if "norm" in name]
    for changed in (model, fast):
        with torch.no_grad():
            changed[2].weight.neg_()
            changed[3].bias.add_(1)
        changed[3].eps = 0.5
    assert_same(model, fast, x)
