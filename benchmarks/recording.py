"""Target: recording costs at most 10% of a program's time. recording.py [PAIRS]

Each program runs plain and recorded in turns, on one thread. The figure is CPU time, of the whole
process with its imports, and so includes the thread that samples the stack.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchmedic.engine.program.running import record
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings

EXAMPLES = Path(__file__).parents[1] / "examples"
# The cost is mostly for each call, so the shortest calls are the worst case.
SHORT_CALLS = """
import torch
net = torch.nn.GRU(4, 48, batch_first=True).eval()
with torch.no_grad():
    for series in torch.randn(5000, 1, 36, 4):
        net(series)
"""
SHORT_STEPS = """
import torch
from torch import nn
hidden = [layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.Tanh())]
net = nn.Sequential(nn.Linear(17, 128), *hidden, nn.Linear(128, 1))
optimizer = torch.optim.Adam(net.parameters())
for _ in range(3000):
    optimizer.zero_grad()
    net(torch.randn(64, 17)).square().mean().backward()
    optimizer.step()
"""


def cpu_seconds(run: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(name: str, words: list[str], pairs: int) -> None:
    with Session("doctor", parse_settings()) as session, Path(os.devnull).open("wb") as nowhere:
        plain = partial(subprocess.run, words, stdout=nowhere, stderr=nowhere, check=True)
        recorded = partial(record, session, words, stdout=nowhere, stderr=nowhere)
        times = [(cpu_seconds(plain), cpu_seconds(recorded)) for _ in range(pairs)]
    costs = [after / before - 1 for before, after in times]
    print(
        f"{name}: {statistics.median(before for before, _ in times):.1f} s, and recording adds "
        f"{statistics.median(costs):.0%} ({min(costs):.0%} to {max(costs):.0%})",
        flush=True,
    )


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    pairs = int(sys.argv[1]) if sys.argv[1:] else 5
    for script, *arguments in ["predict.py", "200"], ["finetune.py", "--steps", "10"]:
        compare(script, [sys.executable, str(EXAMPLES / script), *arguments], pairs)
    with tempfile.TemporaryDirectory() as folder:
        for name, source in {"short calls": SHORT_CALLS, "short steps": SHORT_STEPS}.items():
            Path(folder, "job.py").write_text(source)
            compare(name, [sys.executable, str(Path(folder, "job.py"))], pairs)
