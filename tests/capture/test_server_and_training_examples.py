"""The server and the training loop of examples/, at a small size."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from torchmedic.catalog.recipe import ModelRecipe, Recipe, save_recipe
from torchmedic.commands.program import recorded
from torchmedic.core import malloc
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.run import Variant
from torchmedic.runtime.identity import identify

EXAMPLES = Path(__file__).parents[2] / "examples"
RUN = [sys.executable, "-m", "torchmedic", "run", "--quiet", "recipe.toml", "--"]
PATIENCE = 120
# Says at the end of each process whether its model was rewritten, and under which setting.
WITNESS = """
import atexit, json, os, sys

def tell():
    for name in ("__main__", "segmentation_server"):
        if model := getattr(sys.modules.get(name), "model", None):
            from torchmedic.runtime.model import runtime_of

            seen = {"rewritten": bool(runtime_of(model)), "arenas": os.getenv("MALLOC_ARENA_MAX")}
            print(json.dumps(seen), file=open("witness.jsonl", "a"), flush=True)

atexit.register(tell)
"""


@pytest.fixture
def witness(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITNESS)
    paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
    return lambda: list(map(json.loads, Path("witness.jsonl").read_text().splitlines()))


@contextmanager
def serving(command, **options):
    with subprocess.Popen([*RUN, *command], stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            yield server
        finally:
            server.send_signal(signal.SIGINT)
            try:
                server.wait(PATIENCE)
            finally:
                server.kill()


@contextmanager
def own_server():
    with serving([sys.executable, EXAMPLES / "segmentation_server.py", "--port", "0"]) as server:
        yield int(server.stdout.readline().split()[-1])


@contextmanager
def gunicorn():
    pytest.importorskip("gunicorn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", "--threads=4"]
        command += [f"--bind=fd://{listener.fileno()}", f"--pythonpath={EXAMPLES}"]
        command += ["--no-control-socket", "segmentation_server:app"]
        with serving(command, pass_fds=[listener.fileno()]):
            yield listener.getsockname()[1]


@pytest.mark.skipif(not malloc.is_glibc(), reason="arenas are glibc's")
@pytest.mark.parametrize("server", [own_server, gunicorn])
def test_the_server_gives_the_same_labels_under_run(server, witness):
    model = runpy.run_path(EXAMPLES / "segmentation_server.py")["model"]
    segment = runpy.run_path(EXAMPLES / "segmentation_client.py")["segment"]
    class_name, structure = identify(model)
    variant = Variant({"fuse": "on", "layout": "channels_last"})
    table = ModelRecipe(class_name, variant=variant, verified={"structure": structure})
    save_recipe(Recipe(Variant({"arenas": 1}), models={"UNet": table}), Path("recipe.toml"))
    with server() as port, ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(lambda seed: segment(port, 24, seed), range(16)))
    for seed, labels in enumerate(answers):
        pixels = np.random.default_rng(seed).integers(256, size=(24, 24, 3), dtype=np.uint8)
        scores = model(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)[0].detach()
        chosen = scores.gather(0, torch.from_numpy(labels).long()[None])[0]
        torch.testing.assert_close(chosen, scores.amax(0))  # Either side of a tie is right.
    assert {"rewritten": True, "arenas": "1"} in witness()


def test_the_fine_tuning_loop_is_recognised_and_learns_the_same_under_run(witness):
    pytest.importorskip("torchvision")
    command = [sys.executable, str(EXAMPLES / "finetune.py"), "--steps=3", "--batch=4", "--size=64"]
    with (
        Session("doctor", parse_settings()) as session,
        recorded(session, [*command, "--save=before.pt"]) as recording,
    ):
        [model] = recording.models
    assert model.trains
    assert session.run.summary["program"]["step"]["count"] == 3

    variant = Variant({"layout": "channels_last"})
    verified = {"structure": model.structure, "train": True}
    table = ModelRecipe(model.class_name, variant=variant, verified=verified)
    save_recipe(Recipe(models={model.name: table}), Path("recipe.toml"))
    done = subprocess.run([*RUN, *command, "--save=after.pt"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "torchmedic" not in done.stderr
    assert [seen["rewritten"] for seen in witness()] == [False, True]
    before, after = torch.load("before.pt"), torch.load("after.pt")
    torch.testing.assert_close(
        after["model"], before["model"], rtol=1e-2, atol=1e-3, check_stride=True
    )
    momenta = [state["momentum_buffer"] for state in after["optimizer"]["state"].values()]
    assert all(momentum.is_contiguous() for momentum in momenta)
