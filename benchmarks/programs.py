"""Whole processes on one thread: plain `python` against `torchmedic run -- python`.

    python benchmarks/programs.py                        # all of them, at full size
    python benchmarks/programs.py classify=200 train     # some, and one at another size
    python benchmarks/programs.py --scale 0.01 --pairs 1

The programs are in everyday/. They need the extras `hf` and `vision`, sentence-transformers, and
espeak-ng, which speaks the clips. The exit status is 1 if a target is missed.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent / "everyday"
RUN = [str(Path(sys.executable).with_name("torchmedic")), "run", "--"]

# Each with its size. Those that must gain are sized for a plain run within `PLAIN_SECONDS`.
MUST_GAIN = {"classify": 550, "embed": 150, "generate": 28, "transcribe": 28, "label_photos": 320}
MUST_NOT_LOSE = {"one_call": 1, "train": 2000, "no_torch": 1}
SIZES = MUST_GAIN | MUST_NOT_LOSE | {"server": 100_000}

PLAIN_SECONDS = (20, 60)
LEAST_MEAN_SPEEDUP, MOST_PEAK = 1.5, 1.1
MOST_LOST_SHARE, MOST_LOST_SECONDS = 0.03, 0.05
# From the end of the first tenth of the requests, by when every cache is full, to the highest.
MOST_GROWTH = 1.05
# A run this short is repeated more, since the loss that it may show is small.
SHORT_SECONDS, SHORT_REPEATS = 5, 4
DECIMAL = re.compile(r"-?\d+\.\d{3}\b")


@dataclass(frozen=True)
class Outcome:
    seconds: float
    peak_mib: float
    output: str


def launch(prefix: list[str], name: str, *arguments: object, online: bool = False) -> Outcome:
    """Only the warm-up may ask the hub, whose time to answer is no part of the program."""
    command = [*prefix, sys.executable, str(FOLDER / f"{name}.py"), *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    # An installed package has its bytecode, and an editable one must be allowed to get it.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if not online:
        environment["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        return Outcome(seconds, usage.ru_maxrss / 1024, output.read())


def compare_outputs(plain: str, ours: str) -> str:
    """A value that lies between two printed ones may round either way, and that is counted."""
    if plain == ours:
        return "same"
    if DECIMAL.sub("#", plain) != DECIMAL.sub("#", ours):
        return "DIFFERS"
    pairs = zip(DECIMAL.findall(plain), DECIMAL.findall(ours), strict=True)
    steps = [round(abs(float(a) - float(b)) * 1000) for a, b in pairs if a != b]
    return f"{len(steps)} rounded the other way" if max(steps) <= 1 else "DIFFERS"


def measure(name: str, size: int, pairs: int, misses: list[str]) -> float:
    """Prints the program's row, and gives its speed-up: the median over pairs of runs."""
    launch([], "inputs", name, size)
    warm_up = launch(RUN, name, 1, online=True)
    if size == 1 and name in MUST_NOT_LOSE and warm_up.seconds < SHORT_SECONDS:
        pairs *= SHORT_REPEATS
    plain, ours = [], []
    for index in range(pairs):
        sides = [([], plain), (RUN, ours)]
        for prefix, outcomes in reversed(sides) if index % 2 else sides:
            outcomes.append(launch(prefix, name, size))
    before, after = (statistics.median(each.seconds for each in side) for side in (plain, ours))
    speedup = statistics.median(a.seconds / b.seconds for a, b in zip(plain, ours, strict=True))
    peaks = [max(each.peak_mib for each in side) for side in (plain, ours)]
    verdicts = sorted({compare_outputs(plain[0].output, each.output) for each in ours})
    print(
        f"| {name} | {size} | {before:.3f} s | {after:.3f} s | {speedup:.2f}x "
        f"| {peaks[0]:.0f} MiB | {peaks[1]:.0f} MiB | {', '.join(verdicts)} |",
        flush=True,
    )
    if "DIFFERS" in verdicts:
        misses.append(f"{name} prints another output")
    if name in MUST_NOT_LOSE:
        lost = before / speedup - before
        if lost > max(MOST_LOST_SHARE * before, MOST_LOST_SECONDS):
            misses.append(f"{name} loses {lost * 1000:.0f} ms, or {lost / before:.1%}")
        return speedup
    if speedup < 1:
        misses.append(f"{name} is slower")
    if peaks[1] > MOST_PEAK * peaks[0]:
        misses.append(f"{name} has {peaks[1] / peaks[0]:.2f}x the peak memory")
    if not PLAIN_SECONDS[0] <= before <= PLAIN_SECONDS[1]:
        misses.append(f"{name} is not sized for this machine: give {name}=SIZE for 20 to 60 s")
    return speedup


def measure_server(requests: int, misses: list[str]) -> None:
    sizes = list(map(int, launch(RUN, "server", requests).output.split()))
    print(
        f"\nA threaded server under `run`, in MiB after each tenth of {requests:,} requests", end=""
    )
    print(" of varying sizes:", ", ".join(map(str, sizes)) + ".")
    if max(sizes) > MOST_GROWTH * sizes[0]:
        misses.append(f"the server grows from {sizes[0]} to {max(sizes)} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", nargs="*", metavar="NAME[=SIZE]", help=", ".join(SIZES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the default sizes")
    parser.add_argument("--pairs", type=int, default=3, help="runs of each side")
    arguments = parser.parse_args()
    sizes = {}
    for word in arguments.programs or SIZES:
        name, _, size = word.partition("=")
        if name not in SIZES:
            parser.error(f"unknown program {name!r}; choose from {', '.join(SIZES)}")
        sizes[name] = int(size) if size else max(1, round(SIZES[name] * arguments.scale))

    misses: list[str] = []
    requests = sizes.pop("server", None)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print("| program | size | plain | run | speed-up | plain peak | run peak | output |")
        print("| --- " * 8 + "|")
        speedups = {name: measure(name, sizes[name], arguments.pairs, misses) for name in sizes}
        if gains := [speedups[name] for name in MUST_GAIN if name in speedups]:
            mean = statistics.geometric_mean(gains)
            print(f"\nGeometric mean of the {len(gains)} that must gain: {mean:.2f}x")
            if mean < LEAST_MEAN_SPEEDUP:
                misses.append(f"the mean speed-up is under {LEAST_MEAN_SPEEDUP}x")
        if requests:
            measure_server(requests, misses)
    for miss in misses:
        print(f"\n**Missed**: {miss}.")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
