"""torchmedic's recipes against eager, torch.compile, ONNX Runtime, OpenVINO and ncnn, in float32.

There are four stages. Each keeps its results in FOLDER, and skips those that are there already:

  prepare   exports each model and fills torch.compile's cache; the machine may be busy
  tune      has the doctor write the recipes
  time      interleaves all contenders of a model; delete timing-*.json to time them again
  publish   prints the tables; with --docs, it puts them and the chart into that folder
"""

import argparse
import itertools
from pathlib import Path

import publish
import stages
from suite import MODELS, Files, model_named

STAGES = ("prepare", "tune", "time", "publish")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    names = [model.name for model in MODELS]
    parser.add_argument("--models", nargs="+", default=names, help="or any fixed-shape target")
    parser.add_argument("--budget", help="of each run of the doctor; by default its own choice")
    parser.add_argument(
        "--tuned-on", type=int, metavar="THREADS", help="use the recipes for this thread count"
    )
    parser.add_argument("--seconds", type=float, default=12, help="of timing for a fixed shape")
    parser.add_argument("--docs", type=Path, help="the folder that has benchmarks.md")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    models = [model_named(name) for name in options.models]
    for threads, model in itertools.product(options.threads, models):
        files, tuned_on = Files(options.folder, model), options.tuned_on or threads
        if "prepare" in options.stages:
            stages.prepare(model, files, threads)
        if "tune" in options.stages:
            stages.tune(model, files, tuned_on, options.budget)
        if "time" in options.stages:
            stages.measure(model, files, threads, tuned_on, options.seconds)
    if "publish" in options.stages:
        publish.publish(options.folder, models, options.threads, options.docs)


if __name__ == "__main__":
    main()
