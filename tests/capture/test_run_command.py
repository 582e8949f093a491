"""`torchmedic run` as a command: its children, its last word, and the Python that it starts."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
import served
from served import Net, write_recipe

from torchmedic.catalog.recipe import load_recipe
from torchmedic.core.errors import TorchmedicError

RUN = [sys.executable, "-m", "torchmedic", "run", "--quiet", "recipe.toml", "--"]

POOLS = """
import json, multiprocessing, sys
assert "torch" not in sys.modules or __name__ != "__main__"
import torch, torchmedic
from served import Net, image, is_rewritten

def describe(model):
    early = is_rewritten(model)
    answer = model.encode(image()).sum().item()
    return early, torchmedic.stats(model).fast, round(answer, 3)

def preloaded(_):
    return describe(MODEL)

if __name__ == "__main__":
    MODEL, found = Net().eval(), {}
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found["fork"] = pool.apply(preloaded, [0])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found["spawn"] = pool.apply(describe, [MODEL])
    print(json.dumps(found))
"""

APPLICATION = """
import json, torch, torchmedic
from served import Net, image, is_rewritten

model = Net().eval()

def application(environ, respond):
    early = is_rewritten(model)
    with torch.no_grad():
        answer = model(image()).sum().item()
    respond("200 OK", [])
    return [json.dumps([early, torchmedic.stats(model).fast, round(answer, 3)]).encode()]
"""


@pytest.fixture(autouse=True)
def recipe(in_scratch_folder, monkeypatch, tmp_path):
    folders = [str(Path(served.__file__).parent), os.environ.get("PYTHONPATH")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, folders)))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    yield write_recipe(Path("recipe.toml"), Net())
    assert not list(Path("temporary").glob("torchmedic*"))


def run(*words):
    return subprocess.run([*RUN, *words], capture_output=True, text=True)


def answer():
    return pytest.approx(Net().encode(served.image()).sum().item(), abs=1e-3)


@pytest.mark.parametrize("version", [2, 3])
def test_a_model_that_the_recipe_does_not_name_gets_the_defaults_from_format_3_on(recipe, version):
    recipe.write_text(recipe.read_text().replace("format = 2", f"format = {version}"))
    script = """
import torch, served
from torchmedic.runtime.model import runtime_of
named, other = served.Net().eval(), torch.nn.Linear(2, 2)
named(served.image()), other(torch.ones(2))
print(runtime_of(named).follows_a_recipe, served.is_rewritten(other))
"""
    done = run(sys.executable, "-c", script)
    assert (done.stdout, done.stderr) == (f"True {version == 3}\n", "")


def test_forked_and_spawned_children_get_the_recipe():
    Path("pools.py").write_text(POOLS)
    done = run(sys.executable, "pools.py")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {"fork": [False, 1, answer()], "spawn": [False, 1, answer()]}


@pytest.mark.parametrize("preload", [False, True])
def test_gunicorns_workers_get_the_recipe(preload):
    pytest.importorskip("gunicorn")
    Path("app.py").write_text(APPLICATION)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = [sys.executable, "-m", "gunicorn", "app", "--timeout", "120"]
        words += ["--bind", f"fd://{listener.fileno()}", *["--preload"] * preload]
        with subprocess.Popen(
            [*RUN, *words], pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                address = f"http://127.0.0.1:{listener.getsockname()[1]}"
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                reply = json.load(opener.open(address, timeout=120))
            finally:
                server.terminate()
                errors = server.stderr.read()
    assert reply == [False, 1, answer()]
    assert server.returncode == 0 and "torchmedic:" not in errors


def test_a_model_of_another_structure_is_named_at_exit():
    write_recipe(Path("recipe.toml"), Net(width=5))
    done = run(sys.executable, "-c", "from served import *; Net().encode(image())")
    assert done.returncode == 0
    assert "matched nothing: the program's Net has other layers" in done.stderr


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ([sys.executable, "-c", "raise SystemExit(3)"], 3),
        ([sys.executable, "-I", "-c", "pass"], 0),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL),
    ],
)
def test_a_recipe_that_matched_nothing_says_so_once(words, status):
    done = run(*words)
    assert (done.returncode, done.stdout) == (status, "")
    assert done.stderr.count("matched nothing: no Python that torchmedic reached imported") == 1


def test_a_command_that_cannot_start_gets_only_its_error():
    done = run("no-such-program")
    assert done.returncode == 2 and "cannot run" in done.stderr and "matched" not in done.stderr


def test_the_command_keeps_the_process_and_has_no_child_of_ours():
    script = "import os, psutil; print(os.getpid(), psutil.Process().children())"
    pipe = subprocess.PIPE
    with subprocess.Popen([*RUN, sys.executable, "-c", script], stdout=pipe, stderr=pipe) as done:
        assert done.communicate()[0].decode() == f"{done.pid} []\n"


def test_the_users_own_sitecustomize_runs_and_torch_is_not_imported(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MINE = 7")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.environ["PYTHONPATH"], "site"]))
    script = (
        "import sys; print(sys.modules['sitecustomize'].MINE, 'torch' in sys.modules, sys.path)"
    )
    plain = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert plain.stdout.startswith("7 False")
    assert run(sys.executable, "-c", script).stdout == plain.stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 2", "format = 1", r"\[models\] needs the line format = 3"),
        ("[knobs]", '[knobs]\nfuse = "on"', "fuse in .* does not say which model"),
        ("[models.Net.knobs]", "[models.Net.knobs]\nthreads = 1", "whole process"),
        ('class = "Net"', "", "needs a class"),
        ('class = "Net"', 'clas = "Net"', "did you mean 'class'"),
        ('calls = ["forward", "encode"]', 'calls = "encode"', "a list of method names"),
    ],
)
def test_a_damaged_table_is_named(recipe, old, new, message):
    assert old in recipe.read_text()
    recipe.write_text(recipe.read_text().replace(old, new))
    with pytest.raises(TorchmedicError, match=message):
        load_recipe(recipe)
