"""`torchmedic.optimize(model)` against eager PyTorch, ONNX Runtime, OpenVINO and ncnn.

FOLDER keeps the peers' exports and the timings. Delete timing-*.json to time a model again.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import contenders
import exports
import peak
import suite
import tables
import torch
from suite import WORKS, Work

ROUNDS = 10
# A turn is at least this long for torchmedic, and the others serve the same requests.
TURN_SECONDS = 0.08
# Threads spin for a while after their work, and would slow the next contender.
PAUSE_SECONDS = 0.1
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_PRELOADED = ["timm", "transformers.modeling_utils", "transformers.models.bert.modeling_bert"]


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))


def _names(work: Work, options: argparse.Namespace) -> list[str]:
    """Of the peers, only OpenVINO can be held to AVX2."""
    peers = [each for each in work.peers if each == suite.OPENVINO or not options.avx2]
    peers += [suite.COMPILE] if options.compile and work.precision == "float32" else []
    others = [suite.OTHER_CHECKOUT] if options.checkout else []
    return [suite.EAGER, *peers, *others, suite.OURS]


def _turns(work: Work, folder: Path, ours: ProcessPoolExecutor) -> list[list[int]]:
    if work.once:
        count = len(torch.load(folder / work.name / exports.REQUESTS, mmap=True))
        return [list(range(1, count))[turn::ROUNDS] for turn in range(ROUNDS)]
    calls = 1 + int(TURN_SECONDS / ours.submit(contenders.serve, [0], True).result())
    return [list(range(turn * calls, (turn + 1) * calls)) for turn in range(ROUNDS)]


def measure(work: Work, threads: int, options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in _names(work, options)}
        loading = {}
        for name, process in processes.items():
            source = options.checkout / "src" if name == suite.OTHER_CHECKOUT else None
            arguments = work.key, name, threads, options.folder, source
            loading[name] = process.submit(contenders.load, *arguments)
        results: dict[str, Any] = {
            name: loading[name].result() | {"seconds": []} for name in loading
        }
        for number, turn in enumerate(_turns(work, options.folder, processes[suite.OURS])):
            for name in list(processes)[:: -1 if number % 2 else 1]:
                time.sleep(PAUSE_SECONDS if threads > 1 else 0)
                warm_up = not work.once and len(turn) > 1
                seconds = processes[name].submit(contenders.serve, turn, warm_up).result()
                results[name]["seconds"].append(seconds)
        for name, process in processes.items():
            results[name]["growth"] = process.submit(contenders.growth).result()
    if work.is_encoder:
        with _process() as process:
            flops = process.submit(peak.request_flops, work.key, options.folder).result()
        results[suite.OURS] |= {
            "flops": flops,
            "peak": peak.core_flops(options.folder, options.avx2),
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--models", nargs="+", choices=WORKS, default=list(WORKS), metavar="NAME")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    parser.add_argument("--compile", action="store_true", help="add torch.compile")
    parser.add_argument("--checkout", type=Path, help="add another, built checkout of torchmedic")
    options = parser.parse_args()
    os.environ.update(AVX2 if options.avx2 else {}, TRANSFORMERS_VERBOSITY="error")
    multiprocessing.set_forkserver_preload(_PRELOADED)

    timings: dict[int, dict[str, Any]] = {threads: {} for threads in options.threads}
    for work in (WORKS[key] for key in options.models):
        is_prepared = options.folder / work.name / f"prepared-{work.precision}"
        if not is_prepared.exists():
            with _process() as process:
                process.submit(exports.prepare, work.key, options.folder).result()
            is_prepared.touch()
        for threads in options.threads:
            path = options.folder / f"timing-{work.key}-{threads}{'-avx2' * options.avx2}.json"
            if not path.exists():
                path.write_text(json.dumps(measure(work, threads, options)))
            timings[threads][work.key] = json.loads(path.read_text())
    print(tables.page(timings))


if __name__ == "__main__":
    main()
