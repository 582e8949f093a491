import random

import pytest
import torch
from nets import FAST, assert_served, left_to_torch, randomised, residual_net, tuned
from torch import nn

from torchmedic.graph.passes.tile import Tiled


def local_layer(rng):
    size, stride = rng.randint(1, 5), rng.choice([1, 1, 2, 3])
    mode = rng.choice(["zeros", "zeros", "reflect", "replicate", "circular"])
    return rng.choice(
        [
            nn.Conv2d(
                2,
                2,
                (size, 1),
                (stride, 1),
                (rng.randint(0, 4), 0),
                rng.randint(1, 2),
                padding_mode=mode,
            ),
            nn.Conv2d(2, 2, (size, 1), padding="same"),
            nn.MaxPool2d((size, 1), (stride, 1), (size // 2, 0), ceil_mode=rng.random() < 0.5),
            nn.AvgPool2d(
                (size, 1), (stride, 1), (size // 2, 0), rng.random() < 0.5, rng.random() < 0.5
            ),
            nn.BatchNorm2d(2),
            nn.SiLU(inplace=True),
            nn.InstanceNorm2d(2),
        ]
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(40))
def test_strips_give_the_whole_result_for_any_chain(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    first = nn.Conv2d(2, 2, (3, 1), padding=(1, 0)), nn.ReLU()
    model = randomised(nn.Sequential(*first, *(local_layer(rng) for _ in range(4))))
    fast = tuned(model, {"tile": rng.choice([16, 61, 256])})
    x = torch.randn(2, 2, rng.randint(500, 1200), 2)
    assert_served(model, fast, x)
    assert_served(model, fast, x[:, :, : rng.randint(300, 500)].contiguous())
    assert "tiled" in left_to_torch(fast)


def test_no_layer_sees_more_than_a_strip_and_its_halo(monkeypatch):
    def noting(tiled, body, *rest):
        build(tiled, lambda x: heights.append(x.shape[2]) or body(x), *rest)

    build, heights = Tiled.__init__, []
    monkeypatch.setattr(Tiled, "__init__", noting)
    model = residual_net()
    fast = tuned(model, FAST | {"tile": 256})
    assert_served(model, fast, torch.randn(1, 3, 4001, 16))
    assert 0 < max(heights) <= 1.5 * 256 + 32
    assert left_to_torch(fast) == {"tiled"}


def test_sequences_are_tiled_along_their_length():
    model = nn.Sequential(nn.Conv1d(2, 4, 5, 2, 2), nn.GELU(), nn.Conv1d(4, 2, 3)).eval()
    assert_served(model, tuned(model, FAST | {"tile": 64}), torch.randn(2, 2, 501))
