"""Saves the real runs that tests/data lacks: `python tests/save_runs.py`.

A run that is there stands for a release whose files must keep opening, so it is never replaced.
Their times come from a busy machine, and say nothing about torch.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from torchmedic.records.runfile import FORMAT

MODEL = """
import torch
from torch import nn

def build():
    layers = [nn.Conv1d(16, 64, 5), nn.BatchNorm1d(64), nn.ReLU(), nn.Conv1d(64, 8, 3)]
    layers[0].weight.data[:4] = 1e-42
    return nn.Sequential(*layers).eval()

def half():
    return build().half()

class Unsteady(nn.Module):
    def forward(self, x):
        return x if x.is_contiguous() else x * float("inf")

def faulty():
    return nn.Sequential(nn.Conv2d(3, 4, 3), Unsteady()).eval()

if __name__ == "__main__":
    torch.save(build().state_dict() | {"best": torch.tensor(float("inf"))}, "weights.pt")
"""
PROGRAM = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(),
    nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10),
).eval()
for _ in range(60):
    model(torch.randn(1, 3, 64, 64))
"""
COMMANDS = {
    "scan": "scan weights.pt",
    "check": "check net.py:faulty --input 1x3x8x8 --vary layout=contiguous,channels_last "
    "--threads 1",
    "bench": "bench net.py:build --input 1x16x500..2000 --vary cache=default,16 --requests 40 "
    "--quick --threads 1",
    "bench-sparse": "bench sparse --quick --density 0.01,0.1,0.6",
    "doctor": "doctor net.py:half --input 1x16x500..2000 --requests 40 --budget 150s --threads 1",
    "doctor-memory": "doctor net.py:build --input 1x16x500..4000 --goal memory --requests 100 "
    "--budget 4m --threads 1",
    "doctor-program": "doctor --budget 150s --threads 1 --requests 40 --no-rerun --allow lossy "
    f"--metric cosine --min-score 0.99 -- {sys.executable} predict.py",
}


def scrub(value):
    """Without the host's name and the folders of this machine."""
    if isinstance(value, dict):
        return {key: "host" if key == "host" else scrub(item) for key, item in value.items()}
    if isinstance(value, list):
        return [scrub(item) for item in value]
    return re.sub(r"(?<![\w/])(/[\w.+-]+)+/", "", value) if isinstance(value, str) else value


def save(name, folder):
    path = Path(__file__).parent / "data" / f"format{FORMAT}-{name}.json"
    if not path.exists():
        command, *flags = COMMANDS[name].split()
        words = [command, "--json", f"{name}.json", *flags]
        subprocess.run([sys.executable, "-m", "torchmedic", *words], cwd=folder, check=False)
        data = json.loads(Path(folder, f"{name}.json").read_text())
        assert data["complete"]
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(scrub(data)) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "net.py").write_text(MODEL)
        Path(folder, "predict.py").write_text(PROGRAM)
        subprocess.run([sys.executable, "net.py"], cwd=folder, check=True)
        for name in sys.argv[1:] or COMMANDS:
            save(name, folder)
