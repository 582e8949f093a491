"""How often is the verdict wrong? Run: python benchmarks/calibration.py

Each run puts a model through the doctor's own confirmation, against itself and against a copy with
10% more work, while another process loads a core in bursts. torch.utils.benchmark then gets as
many seconds of timing for the same three, and its means are judged by the same margin.

Targets: at most 1 false verdict in 20 runs, and the slowdown found in at least 18. With --idle
--seconds 30, identical work is called `same` in at least half of the runs.
"""

import argparse
import subprocess
import sys
from collections import Counter

import torch
from torch import nn
from torch.utils import benchmark as torch_benchmark

from torchmedic.core.machine import cpu_name
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.search.budget import Costs
from torchmedic.engine.search.confirmation import confirmation_schedule
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.goal import Goal
from torchmedic.records.noise import verdict
from torchmedic.records.run import Variant
from torchmedic.workloads.workload import Workload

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


def ours(costs: Costs, repeats: tuple[int, ...], seconds: float) -> tuple[list[str], float]:
    """The verdict on each model after the first, and the seconds that were timed."""
    session = costs.session
    workloads = [Workload(f"{__file__}:build", params={"repeats": n}) for n in repeats]
    variants = [Variant({"threads": 1})] * len(repeats)
    schedule = confirmation_schedule(costs, seconds)
    results = benchmark(session, workloads, costs.info, variants, schedule)
    timings = [session.run.comparison(result.id) for result in results[1:]]
    print(*timings, f"{timings[0].launches} launches", sep="; ", file=sys.stderr)
    timed = sum(sum(launch) for result in results for launch in result.samples["blocks"])
    return [timing.verdict for timing in timings], timed


def theirs(repeats: tuple[int, ...], seconds: float) -> list[str]:
    means = []
    for count in repeats:
        model, x = build(count)
        timer = torch_benchmark.Timer("model(x)", globals={"model": model, "x": x})
        with torch.inference_mode():
            means.append(timer.blocked_autorange(min_run_time=seconds / len(repeats)).mean)
    return [verdict(means[0] / mean, means[0] / mean) for mean in means[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=60, help="for a run, with its launches")
    parser.add_argument("--idle", action="store_true", help="no bursts, and only identical work")
    options = parser.parse_args()
    repeats = REPEATS[:2] if options.idle else REPEATS
    tallies = {"torchmedic": Counter(), "torch.utils.benchmark": Counter()}
    load = subprocess.Popen([sys.executable, "-c", "" if options.idle else BURSTS])
    try:
        with Session("calibration", parse_settings(threads=1)) as session:
            info = session.describe(Workload(f"{__file__}:build", params={"repeats": REPEATS[0]}))
            costs = Costs(session, info, Goal())
            costs.launch = costs.starting(len(repeats))
            for _ in range(options.runs):
                verdicts, timed = ours(costs, repeats, options.seconds)
                found = verdicts, theirs(repeats, timed)
                for tally, (identical, *slowed) in zip(tallies.values(), found, strict=True):
                    tally["false"] += identical in ("faster", "slower")
                    tally["same"] += identical == "same"
                    tally["found"] += slowed == ["slower"]
    finally:
        load.kill()
    print(f"{cpu_name()}, torch {torch.__version__}, {options.runs} runs\n")
    print("| | false verdicts | called `same` | 10% slowdown found |\n| --- | --- | --- | --- |")
    for name, tally in tallies.items():
        found = "-" if options.idle else tally["found"]
        print(f"| {name} | {tally['false']} | {tally['same']} | {found} |")


if __name__ == "__main__":
    main()
