"""A cache that grows by one token is built in the tensor that is returned."""

import pytest
import torch
from torch import nn

import torchmedic
from torchmedic.runtime.model import runtime_of


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, cache, x):
        cache = torch.cat([cache, self.project(x)], dim=-2)
        return cache, cache.float().sum(-2)


def operators(model):
    versions = [v for graphs in runtime_of(model).all_graphs() for v in graphs.versions]
    return {node.op for v in versions for stage in v.lowered.program.stages for node in stage.nodes}


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_step_gives_a_contiguous_cache_of_its_own(dtype):
    torch.manual_seed(0)
    model = torchmedic.optimize(Step().to(dtype).eval())
    cache = torch.randn(2, 3, 4, 8, dtype=dtype)
    for _ in range(5):
        x, before = torch.randn(2, 3, 1, 8, dtype=dtype), cache.clone()
        grown, total = model(cache, x)
        assert grown.is_contiguous()
        assert torch.equal(grown[:, :, :-1], before)
        new = nn.functional.linear(x, model.project.weight, model.project.bias)
        torch.testing.assert_close(grown[:, :, -1:], new)
        torch.testing.assert_close(total, grown.float().sum(-2))
        cache.zero_()
        assert torch.equal(grown[:, :, :-1], before)
        cache = grown
    assert "append" in operators(model)
    assert torchmedic.stats(model).whole == 5


@torch.no_grad()
def test_a_cache_that_does_not_fit_raises_what_torch_raises():
    model = torchmedic.optimize(Step().eval())
    model(torch.randn(2, 3, 4, 8), torch.randn(2, 3, 1, 8))
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(torch.randn(2, 5, 4, 8), torch.randn(2, 3, 1, 8))
