import json
import subprocess
import sys
from random import Random

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from torchmedic.calls.trees import tensors
from torchmedic.catalog.operators import all_operators, build, get_operator
from torchmedic.catalog.operators.conv import _output_sides
from torchmedic.core.errors import TorchmedicError
from torchmedic.runtime.switches import onednn_off

each_operator = pytest.mark.parametrize("operator", all_operators().values(), ids=all_operators())


@each_operator
def test_samples_run_and_their_work_is_what_torch_counts(operator):
    rng = Random(0)
    for _ in range(25):
        params = operator.sample(rng)
        assert params.keys() == operator.defaults.keys()
        assert params == json.loads(json.dumps(params))
        assert len(params["input"]) in operator.ranks
        module, inputs = build(operator.name, **params)
        with onednn_off(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            output = module.eval()(*inputs)
        work = operator.work(params)
        weights = [t for t in module.state_dict().values() if t.is_floating_point()]
        read = (output, inputs[1]) if operator.name == "index_select" else inputs
        assert work.elements == sum(t.numel() for t in [*read, *weights, *tensors(output)]), params
        if not params.get("is_causal"):
            assert (work.flops or 0) == counter.get_total_flops(), params


@each_operator
def test_the_default_configuration_is_valid(operator):
    with torch.device("meta"):
        _, inputs = build(operator.name)
    assert list(inputs[0].shape) == operator.defaults["input"]
    assert operator.work(operator.defaults).elements > inputs[-1].numel()


def test_causal_attention_counts_only_the_pairs_that_it_needs():
    params = {"input": [1, 1, 3, 5], "keys": 0, "is_causal": True}
    assert get_operator("attention").work(params).flops == 4 * (1 + 2 + 3) * 5


def test_conv_samples_reach_the_awkward_corners():
    rng = Random(0)
    drawn = [get_operator("conv2d").sample(rng) for _ in range(200)]
    assert any(p["input"][1] == p["groups"] > 1 and p["stride"][1] > 1 for p in drawn)
    assert any(p["padding"][1] > p["kernel_size"][1] + p["input"][3] for p in drawn)
    assert any(p["stride"][0] != p["stride"][1] and max(p["dilation"]) > 1 for p in drawn)


def test_conv_samples_often_have_several_sizes_of_one_at_once():
    operator, rng = get_operator("conv2d"), Random(0)
    drawn = [operator.sample(rng) for _ in range(1000)]
    narrow = [p for p in drawn if p["input"][1] == 1 and _output_sides(p)[1] == 1]
    assert sum(p["stride"][0] == 1 < p["stride"][1] for p in narrow) >= 10


def test_an_unknown_parameter_is_answered_with_the_known_ones():
    with pytest.raises(TorchmedicError, match="did you mean 'kernel_size'"):
        get_operator("conv2d").workload({"kernel": 3})


def test_the_catalogue_loads_without_torch():
    code = (
        "import sys; from torchmedic.catalog.operators import all_operators; "
        "all_operators(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
