"""What `torchmedic run` does to the models within one process."""

import json
import os
import subprocess
import sys

import pytest
import scenarios
import torch
from served import FAST, Net, image, is_rewritten, write_recipe
from torch import nn

import torchmedic


@pytest.fixture(scope="module", params=["exact", "lossy"])
def failures(request, tmp_path_factory):
    """All scenarios share a process, since each start imports torch."""
    folder = tmp_path_factory.mktemp("scenarios")
    knobs = FAST if request.param == "exact" else {"dtype": "bfloat16"}
    stack = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    write_recipe(folder / "recipe.toml", Net(), stack, knobs=knobs)
    script = [sys.executable, scenarios.__file__, request.param]
    command = [sys.executable, "-m", "torchmedic", "run", "recipe.toml", "--", *script]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "torchmedic" not in done.stderr, done.stderr
    return json.loads((folder / "failures.json").read_text())


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_a_program_keeps_its_meaning(failures, name):
    assert name not in failures, failures[name]


def test_apply_picks_the_models_table(tmp_path):
    path = write_recipe(tmp_path / "recipe.toml", Net(width=5), Net())
    text = path.read_text().replace("[models.Net.knobs]", '[models.Net.knobs]\ndtype = "bfloat16"')
    path.write_text(text)
    narrow, wide = (torchmedic.apply(Net(width), path) for width in (5, 8))
    assert is_rewritten(wide)
    assert (narrow.head.bias.dtype, wide.head.bias.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(wide(image()), Net().encode(image()))
    with pytest.raises(torchmedic.TorchmedicError, match="a Net with other modules"):
        torchmedic.apply(Net(width=6), path)
    with pytest.raises(torchmedic.TorchmedicError, match=r"no table for a Linear\n.*its Net"):
        torchmedic.apply(Net().head, path)
