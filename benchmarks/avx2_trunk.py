"""ResNet-34's trunk on one thread, held to AVX2: the native kernels against the first release.

    git worktree add ../release 9b5e712
    python benchmarks/avx2_trunk.py ../release/src

Each version runs its fullest exact recipe in a process of its own, and they take turns on requests.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
SHARED_KNOBS = {"fuse": "on", "prepack": "on", "layout": "channels_last"}
WIDTH = 320
INPUTS = f"1x3x200..8000x{WIDTH}:float32"
REQUESTS = 20
# This process's tuned model.
models = []


def load(source: Path, knobs: dict[str, str], usual_height: int) -> None:
    sys.path.insert(0, str(source))
    import tomli_w
    import torch
    import torchvision

    import torchmedic

    assert Path(torchmedic.__file__).is_relative_to(source)
    torch.set_num_threads(1)
    trunk = torch.nn.Sequential(*list(torchvision.models.resnet34().children())[:-2]).eval()

    # The doctor would record each conv's usual input, by which kernels are chosen.
    names, layers = {module: name for name, module in trunk.named_modules()}, {}

    def record(conv, inputs):
        layers[names[conv]] = {"shape": list(inputs[0].shape)}

    hooks = [m.register_forward_pre_hook(record) for m in names if type(m) is torch.nn.Conv2d]
    with torch.no_grad():
        trunk(torch.randn(1, 3, usual_height, WIDTH))
    for hook in hooks:
        hook.remove()

    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, "recipe.toml")
        tables = {"knobs": knobs, "layers": layers, "verified": {"inputs": [INPUTS]}}
        recipe.write_text(tomli_w.dumps({"format": 1, **tables}))
        models.append(torchmedic.apply(trunk, recipe))
    serve(usual_height)


def serve(height: int) -> float:
    """The seconds of CPU time that one request takes."""
    import torch

    x = torch.randn(1, 3, height, WIDTH)
    with torch.inference_mode():
        start = time.process_time()
        models[0](x)
        return time.process_time() - start


def main() -> None:
    # The workers import this file too, and must find no torchmedic loaded yet.
    from torchmedic.workloads.heights import long_tailed_heights

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release", type=Path, help="the release's src folder")
    versions = [
        (parser.parse_args().release.resolve(), SHARED_KNOBS | {"winograd": "on"}),
        (Path(__file__).resolve().parents[1] / "src", SHARED_KNOBS | {"kernels": "native"}),
    ]
    os.environ.update(AVX2)
    heights, spawn = long_tailed_heights(REQUESTS), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as old, ProcessPoolExecutor(1, spawn) as new:
        for worker, (source, knobs) in zip((old, new), versions, strict=True):
            worker.submit(load, source, knobs, sum(heights) // REQUESTS).result()
        rounds = [[worker.submit(serve, h).result() for worker in (old, new)] for h in heights]
    before, after = (sum(seconds) / REQUESTS for seconds in zip(*rounds, strict=True))
    print(f"release {before * 1e3:.0f} ms, native {after * 1e3:.0f} ms: {before / after:.2f}x")


if __name__ == "__main__":
    main()
