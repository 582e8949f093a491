"""Target: `torchmedic --help` takes under a fifth of the time of importing torch."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = {
    "torchmedic --help": [Path(sys.executable).with_name("torchmedic"), "--help"],
    "import torch": [sys.executable, "-c", "import torch"],
}

if __name__ == "__main__":
    times: dict[str, list[float]] = {name: [] for name in COMMANDS}
    for _ in range(5):
        for name, command in COMMANDS.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            times[name].append(time.perf_counter() - start)
    ours, theirs = (statistics.median(seconds) for seconds in times.values())
    print(f"torchmedic --help {ours:.2f} s, import torch {theirs:.2f} s: {ours / theirs:.2f} of it")
