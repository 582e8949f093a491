"""No `hf:` target fetches or runs code, whatever its config asks for."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# Stands in for the package through which transformers gets code from the hub.
MOCK_KERNELS = """
from pathlib import Path
from unittest.mock import MagicMock

def get_kernel(name, **options):
    Path("requested").write_text(name)
    raise FileNotFoundError(name)

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    if name.startswith("use_"):
        return lambda *args, **kwargs: lambda decorated: decorated
    return MagicMock()
"""
LOAD = """
import json, sys
import transformers.modeling_utils  # As a fork server does, before any target is known.
from torchmedic.worker.load.hubs import LOADERS

remarks = [LOADERS["hf"](folder, True).remark for folder in sys.argv[1:]]
print(json.dumps(remarks))
try:  # The way that quantisers and some models take.
    transformers.integrations.hub_kernels.get_kernel("kernels-community/quantization-eetq")
except (FileNotFoundError, AttributeError):
    pass
"""
TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
HUB_KERNEL = "kernels-community/flash-attn2"


def saved(model, folder, change):
    model.save_pretrained(folder)
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    change(config)
    path.write_text(json.dumps(config))
    return folder


def test_a_config_that_names_hub_kernels_gets_the_built_in_ones():
    transformers = pytest.importorskip("transformers", minversion="5")
    version = getattr(transformers.utils.import_utils, "KERNELS_MIN_VERSION", "0.10.0")
    Path("kernels.py").write_text(MOCK_KERNELS)
    Path(f"kernels-{version}.dist-info").mkdir()
    Path(f"kernels-{version}.dist-info/METADATA").write_text(f"Name: kernels\nVersion: {version}")
    bert = transformers.BertModel(transformers.BertConfig(**TOWER, vocab_size=9))
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(text_config=TOWER | {"vocab_size": 9}, vision_config=TOWER)
    )
    towers = {"vision_config": HUB_KERNEL}
    folders = [
        saved(bert, "named", lambda c: c.update(attn_implementation=HUB_KERNEL)),
        saved(bert, "fallback", lambda c: c.update(attn_implementation="flash_attention_2")),
        saved(clip, "tower", lambda c: c.update(attn_implementation=towers)),
        saved(bert, "eager", lambda c: c.update(attn_implementation="eager")),
    ]
    done = subprocess.run([sys.executable, "-c", LOAD, *folders], capture_output=True, text=True)
    assert not Path("requested").exists()
    assert done.returncode == 0, done.stderr
    remarks = json.loads(done.stdout)
    assert ["own kernels ran instead" in remark for remark in remarks] == [True, True, True, False]
