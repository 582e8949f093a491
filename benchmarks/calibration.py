"""How often is the verdict wrong? Run: python benchmarks/calibration.py

Each run races a model against itself and against a copy with 10% more work, as the doctor's
confirmation does, while another process loads a core in bursts. torch.utils.benchmark then gets
as many seconds of timing for the same three, and its means are judged by the same 2% margin.

Targets: at most 1 false verdict in 20 runs, and the slowdown found in at least 18.
"""

import argparse
import subprocess
import sys

import torch
from torch import nn
from torch.utils import benchmark

from torchmedic.core.machine import cpu_name
from torchmedic.core.noise import verdict
from torchmedic.core.records import Variant
from torchmedic.core.workload import Workload
from torchmedic.engine.measure.interleave import Schedule, race
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings

REPEATS = (10, 10, 11)
BURSTS = """
import os, random, time
parent, block = os.getppid(), bytearray(64 << 20)
while os.getppid() == parent:
    end = time.monotonic() + random.uniform(0.05, 1)
    while time.monotonic() < end:
        bytes(block)
    time.sleep(random.uniform(0.05, 1))
"""


class Repeated(nn.Module):
    def __init__(self, repeats: int) -> None:
        super().__init__()
        self.conv, self.repeats = nn.Conv2d(32, 32, 3, padding=1), repeats

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.repeats - 1):
            self.conv(x)
        return self.conv(x)


def build(repeats: int) -> tuple[nn.Module, torch.Tensor]:
    return Repeated(repeats).eval(), torch.randn(1, 32, 32, 32)


def ours(session: Session, launches: int, seconds: float) -> list[str]:
    workloads = [Workload(f"{__file__}:build", params={"repeats": n}) for n in REPEATS]
    info = session.describe(workloads[0])
    schedule = Schedule("confirm", seconds / launches, launches, fresh=True)
    results = race(session, workloads, info, [Variant({"threads": 1})] * 3, schedule)
    return [session.run.comparison(result.id).verdict for result in results[1:]]


def theirs(seconds: float) -> list[str]:
    means = []
    for repeats in REPEATS:
        model, x = build(repeats)
        timer = benchmark.Timer("model(x)", globals={"model": model, "x": x})
        with torch.inference_mode():
            means.append(timer.blocked_autorange(min_run_time=seconds / 3).mean)
    return [verdict(means[0] / mean, means[0] / mean) for mean in means[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=9, help="of timing, per run and tool")
    options = parser.parse_args()
    tallies = {"torchmedic": [0, 0], "torch.utils.benchmark": [0, 0]}
    load = subprocess.Popen([sys.executable, "-c", BURSTS])
    try:
        with Session("calibration", parse_settings(threads=1)) as session:
            for run in range(options.runs):
                found = ours(session, options.launches, options.seconds), theirs(options.seconds)
                print(run + 1, *found, file=sys.stderr)
                for tally, (same, planted) in zip(tallies.values(), found, strict=True):
                    tally[0] += same in ("faster", "slower")
                    tally[1] += planted == "slower"
    finally:
        load.kill()
    print(f"{cpu_name()}, torch {torch.__version__}, {options.runs} runs\n")
    print("| | false verdicts | 10% slowdown found |\n| --- | --- | --- |")
    for name, (false, found) in tallies.items():
        print(f"| {name} | {false} | {found} |")


if __name__ == "__main__":
    main()
