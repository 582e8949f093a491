import json
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = """
import torch

class Net(torch.nn.Module):
    # At this density, a COO product is many times slower than a dense one on every CPU.
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(384, 384).relu().to_sparse())

    def forward(self, x):
        return self.weight @ x

def build():
    torch.manual_seed(0)
    return Net().eval(), torch.randn(384, 64)
"""
# The usual search, with the time to finish on a busy machine. A --budget would widen it.
UNHURRIED = """
from torchmedic.cli.main import main
from torchmedic.commands import tuning
tuning.USUAL_BUDGET *= 10
tuning._PRICING_SHARE /= 10
main()
"""
SCRIPT = """
import net, torch, torchmedic
model, x = net.build()
fast = torchmedic.apply(model, "torchmedic.toml")
assert model.weight.is_sparse and not fast.weight.is_sparse
torch.testing.assert_close(fast(x), model(x), rtol=1e-4, atol=1e-4)
"""


def test_the_doctor_writes_a_recipe_that_run_and_apply_deliver(cli):
    Path("net.py").write_text(MODEL)
    words = ["doctor", "net.py:build", "--threads", "1", "--json", "run.json", "--verbose"]
    done = subprocess.run([sys.executable, "-c", UNHURRIED, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "sparse-format" in done.stdout and "weights=" in done.stdout
    assert "accepted weights=" in done.stderr
    assert "torchmedic.apply(model, 'torchmedic.toml')" in done.stdout
    assert "\x1b" not in done.stdout + done.stderr
    run = json.loads(Path("run.json").read_text())
    # Noise decides whether a knob that changes nothing is left out.
    assert ("What the search left out" in done.stdout) == bool(run["summary"]["rejected"])
    [timing] = [c for c in run["comparisons"] if c["candidate"] == run["recipe"]["candidate"]]
    assert (run["complete"], timing["verdict"]) == (True, "faster")
    python = [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT]
    used = cli("run", "torchmedic.toml", "--", *python)
    assert used.returncode == 0, used.stderr


def test_run_sets_the_environment_and_gives_the_commands_status(cli):
    Path("r.toml").write_text("format = 1\n[knobs]\ncache = 0\nthreads = 3\n")
    script = 'echo "$LRU_CACHE_CAPACITY $OMP_NUM_THREADS $0"; exit 7'
    done = cli("run", "r.toml", "--", "sh", "-c", script, "--debug")
    assert (done.returncode, done.stdout) == (7, "1 3 --debug\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("doctor absent.py:build", "'absent.py' does not exist"),
        ("doctor demo --budget 2", "--budget 2s is too small"),
        ("doctor demo --budget soon", "'soon'"),
        ("doctor demo --goal latancy", "did you mean 'latency'?"),
        ("doctor demo --allow everything", "choose from lossy, pad, runtime"),
        ("doctor demo --json absent/run.json", "'absent' does not exist"),
        ("doctor demo --recipe notes.txt", "would be lost"),
        ("doctor demo --json same --recipe same", "would overwrite"),
        ("run notes.txt -- true", "not valid TOML"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(cli, words, message):
    Path("notes.txt").write_text("my notes")
    done = cli(*words.split())
    assert (done.returncode, done.stdout, done.stderr.count("error: ")) == (2, "", 1)
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert Path("notes.txt").read_text() == "my notes"


def test_the_parent_never_imports_torch():
    script = (
        "import sys, torchmedic, torchmedic.cli.app, torchmedic.catalog.knobs as knobs;"
        "torchmedic.doctor, torchmedic.check, torchmedic.bench, knobs.all_knobs();"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_env_names_the_torch_in_use(cli):
    from importlib.metadata import version

    assert version("torch") in cli("env").stdout


def test_a_command_without_the_two_dashes_is_told_where_they_go(cli):
    done = cli("doctor", "--json", "python", "--rerun", "python3", "predict.py", "--images", "a")
    assert done.returncode == 2
    assert "write: torchmedic doctor --json python --rerun -- python3 predict.py" in done.stderr
