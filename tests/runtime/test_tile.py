import random

import pytest
import torch
from nets import FAST, assert_same, randomised, residual_net, tuned
from torch import nn
from torchmedic.runtime.passes.tile import Tiled

from torchmedic.runtime.tuning import plan_of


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
@pytest.mark.parametrize("seed", range(120))
def test_strips_give_the_whole_result_for_any_chain(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    first = nn.Conv2d(2, 2, (3, 1), padding=(1, 0)), nn.ReLU()
    model = randomised(nn.Sequential(*first, *(local_layer(rng) for _ in range(4)))).double()
    fast = tuned(model, {"tile": rng.choice([16, 61, 256])})
    x = torch.randn(2, 2, rng.randint(500, 1200), 2, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(fast(x.clone()), model(x), rtol=0, atol=1e-10)


def test_no_layer_sees_more_than_a_strip_and_its_halo():
    model, x = residual_net(), torch.randn(1, 3, 4001, 16)
    fast = tuned(model, FAST | {"tile": 256})
    with torch.profiler.profile(record_shapes=True) as profile:
        fast(x)
    heights = {e.input_shapes[0][2] for e in profile.events() if "_convolution_pointwise" in e.name}
    assert 0 < max(heights) <= 1.5 * 256 + 32
    assert_same(model, fast, x)


def test_a_chain_can_be_spelled_out_over_the_users_own_modules():
    model, x = residual_net(), torch.randn(1, 3, 700, 16)
    plan = plan_of(tuned(model, FAST | {"tile": 256}))
    chain, origin = next(item for item in plan.origins.items() if isinstance(item[0], Tiled))
    with torch.no_grad():
        torch.testing.assert_close(chain(x), origin.twin(model)(x), rtol=0, atol=1e-5)


def test_sequences_are_tiled_along_their_length():
    model = nn.Sequential(nn.Conv1d(2, 4, 5, 2, 2), nn.GELU(), nn.Conv1d(4, 2, 3)).eval()
    assert_same(model, tuned(model, FAST | {"tile": 64}), torch.randn(2, 2, 501))
