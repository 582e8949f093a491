"""A model's arithmetic, and the most that a core can do."""

import subprocess
from pathlib import Path

import exports
import torch
from suite import WORKS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def core_flops(folder: Path, avx2: bool) -> float:
    program, flags = folder / "peak", ["-mavx2", "-mfma"] if avx2 else ["-march=native"]
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O3", "-ffp-contract=fast", *flags, source, "-o", program], check=True)
    return 2 * float(subprocess.run([program], check=True, capture_output=True).stdout)


@torch.no_grad()
def request_flops(key: str, root: Path) -> float:
    """Of a mean request, as the model is written. Fused attention would not be counted."""
    work = WORKS[key]
    model, requests = exports.build(work), torch.load(root / work.name / exports.REQUESTS)
    flops = {}
    for shape, request in {each[0].shape: each for each in requests}.items():
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            model(*request)
        flops[shape] = counter.get_total_flops()
    return sum(flops[each[0].shape] for each in requests) / len(requests)
