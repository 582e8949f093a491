"""Without a recipe, graphs reach children, gunicorn's workers and a notebook."""

import json
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

RUN = [sys.executable, "-m", "torchmedic", "run"]
# A model gets a graph once it has used enough time, however busy the machine is.
WORK = """
import torch, torchmedic
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))).eval()

@torch.no_grad()
def work(model):
    x = torch.ones(8)
    expected = model(x)
    served = torchmedic.stats(model).whole
    for _ in range(100_000):
        is_right = torch.allclose(model(x), expected, atol=1e-5)
        if not is_right or torchmedic.stats(model).whole > served:
            return is_right
"""
CHILDREN = """
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from work import model, work

def inherited(_):
    return work(model)

if __name__ == "__main__":
    with ThreadPoolExecutor(1) as pool:
        print(pool.submit(work, model).result())
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply(inherited, [0]))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(work, [model]))
"""
APPLICATION = """
import json
from work import model, work

def application(environ, respond):
    respond("200 OK", [])
    return [json.dumps(work(model)).encode()]
"""


@pytest.fixture(autouse=True)
def program(in_scratch_folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    Path("work.py").write_text(WORK)


def test_threads_and_children_get_graphs_and_stderr_says_so():
    Path("children.py").write_text(CHILDREN)
    command = [*RUN, "--", sys.executable, "children.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "True\n" * 3), done.stderr
    first, *_, last = done.stderr.splitlines()
    assert "Sequential runs as a graph" in first and "calls served" in last


def test_gunicorns_workers_get_graphs_and_quiet_says_nothing():
    pytest.importorskip("gunicorn")
    Path("app.py").write_text(APPLICATION)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*RUN, "--quiet", "--", sys.executable, "-m", "gunicorn", "app", "--preload"]
        command += ["--timeout", "600", "--threads", "2", "--bind", f"fd://{listener.fileno()}"]
        with subprocess.Popen(
            command, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                address = f"http://127.0.0.1:{listener.getsockname()[1]}"
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                reply = json.load(opener.open(address, timeout=600))
            finally:
                server.terminate()
                errors = server.stderr.read()
    assert reply is True and server.returncode == 0 and "torchmedic:" not in errors


def test_the_extension_speeds_up_a_model_that_a_notebook_has_made_already(monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(Path.cwd()))
    kernel, client = manager.start_new_kernel(startup_timeout=600)
    try:
        for cell in WORK, "%load_ext torchmedic", "assert work(model)":
            reply = client.execute_interactive(cell, timeout=600)["content"]
            assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
