"""torchmedic's recipes against eager, torch.compile, ONNX Runtime, OpenVINO and ncnn, in float32.

    python benchmarks/peers/run.py FOLDER [--threads 1 2] [--models NAME...]

The doctor first writes any recipe that FOLDER lacks. All contenders of a model are then
interleaved in one benchmark, one launch each. The runs are saved in FOLDER, and the tables printed.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

import contenders
import torch

import torchmedic
from torchmedic.catalog.knobs import active
from torchmedic.catalog.recipe import load_recipe
from torchmedic.core.heights import long_tailed_heights
from torchmedic.core.machine import cpu_name
from torchmedic.core.records import Metric, Result, Run, Variant, format_knobs
from torchmedic.core.runfile import load_run
from torchmedic.core.units import MIB
from torchmedic.core.workload import Workload
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.report import phrases
from torchmedic.rewrite.entry import recast
from torchmedic.rewrite.nested import tensors

REQUESTS = 50
OWN_MODELS = Path(__file__).with_name("models.py")


@dataclass
class Model:
    target: str
    inputs: list[str] = field(default_factory=list)
    # The shapes of each request, where they are not drawn from `inputs`.
    log: list = field(default_factory=list)
    peers: tuple[str, ...] = tuple(contenders.PEERS)
    # Whether to compare memory, and the recipe of `--goal memory`, too.
    about_memory: bool = False


MODELS = {
    "resnet34-trunk": Model(
        "resnet34-trunk",
        log=[[(1, 3, height, 320)] for height in long_tailed_heights(REQUESTS)],
        about_memory=True,
    ),
    "unet": Model(f"{OWN_MODELS}:unet", ["1x3x96..384/8x128..448/8"]),
    "resnet50": Model("torchvision:resnet50"),
    "mobilenet_v2": Model("torchvision:mobilenet_v2"),
    "minilm": Model("hf:sentence-transformers/all-MiniLM-L6-v2"),
    # A loop of decoding steps cannot be exported.
    "smollm2": Model(f"{OWN_MODELS}:smollm2", peers=("eager",)),
}


def model_named(name: str) -> Model:
    return MODELS.get(name) or Model(name)


def recipes(folder: Path, name: str, threads: int, options: argparse.Namespace) -> dict[str, Path]:
    model = model_named(name)
    # By each row's label: the end of its file's name, and the doctor's arguments.
    doctors = {"torchmedic": ("", {})}
    if model.about_memory:
        doctors["torchmedic --goal memory"] = "-memory", {"goal": "memory"}
    if "OpenVINO" in model.peers and not options.no_runtime:
        arguments = {"allow": ("runtime",), "budget": options.runtime_budget}
        doctors["torchmedic --allow runtime"] = "-runtime", arguments

    paths = {}
    for label, (suffix, arguments) in doctors.items():
        paths[label] = path = folder / f"{name}-{threads}{suffix}.toml"
        if not path.exists():
            print(f"doctor: {path.name}", file=sys.stderr)
            files = {"recipe": path, "json": path.with_suffix(".doctor.json")}
            torchmedic.doctor(
                model.target, inputs=model.inputs, threads=threads, **arguments, **files
            )
    return paths


def errors(model: Model, reports: list[Path]) -> list[float]:
    """Each contender's worst element against float64, relative to the output's largest."""
    module, _, call = contenders.load(model.target, model.inputs)
    with torch.no_grad():
        exact = tensors(recast(call, torch.float32, torch.float64).to(module.double()))
    return [
        max(
            float((got - want).abs().max() / want.abs().max())
            for got, want in zip(torch.load(report)["outputs"], exact, strict=True)
        )
        for report in reports
    ]


def measure(model: Model, threads: int, ours: dict[str, Path], seconds: float, path: Path) -> None:
    with Session("peers", parse_settings(threads=threads, json=path, timeout="15m")) as session:
        # An empty cache, so that the set-up time is that of a first start.
        session.launcher.base_environment["TORCHINDUCTOR_CACHE_DIR"] = str(session.folder / "cache")
        info = session.describe(Workload(model.target, model.inputs))
        entries = {name: name for name in model.peers} | {k: str(v) for k, v in ours.items()}
        workloads, variants = [], []
        for number, (label, contender) in enumerate(entries.items()):
            params = {"target": model.target, "inputs": model.inputs, "contender": contender}
            params["report"] = str(session.folder / f"{number}.pt")
            source = f"{contenders.__file__}:build"
            workloads.append(Workload(source, info.inputs, model.log, params=params, label=label))
            knobs = load_recipe(ours[label]).variant.knobs if label in ours else {}
            variants.append(Variant(active(knobs, process=True) | {"threads": threads}))
            session.run.summary[label] = knobs
        replay = Schedule("peers", float("inf"), fresh=True, requests=REQUESTS)
        schedule = replay if info.varying else Schedule("peers", seconds, fresh=True)
        results = [
            r for r in benchmark(session, workloads, info, variants, schedule) if r.status == "ok"
        ]
        reports = [Path(result.params["report"]) for result in results]
        for result, report, error in zip(results, reports, errors(model, reports), strict=True):
            result.metrics["setup_time"] = Metric(torch.load(report)["seconds"], "s")
            result.metrics["error"] = Metric(error, "")


def row(run: Run, name: str, result: Result) -> str:
    if result.status != "ok":
        return f"| {name} | {result.workload} | {result.status}: {result.reason} | | | | | |"
    timing = run.comparison(result.id)
    cells = [
        phrases.metric(result, "latency_mean"),
        phrases.speedup(vars(timing)) if timing else "",
        *(f"{result.value(size) / MIB:.0f}" for size in ("rss_growth", "rss_peak")),
        f"{result.value('setup_time'):.1f} s",
        phrases.error(result.value("error")),
    ]
    return f"| {name} | {result.workload} | {' | '.join(cells)} |"


def report(runs: dict[str, Run], threads: int) -> None:
    print(f"\n{cpu_name()}, torch {torch.__version__}, {phrases.count(threads, 'thread')}\n")
    print("| model | contender | mean | against eager | growth, MiB | peak, MiB | set-up | error |")
    print("| --- " * 8 + "|")
    for name, run in runs.items():
        print("\n".join(row(run, "" if i else name, r) for i, r in enumerate(run.results)))
    print()
    against: dict[str, list[float]] = {"eager": [], "torch.compile": []}
    for name, run in runs.items():
        done = {result.workload: result for result in run.results if result.status == "ok"}
        mean = {label: result.value("latency_mean") for label, result in done.items()}
        peers = done.keys() & contenders.PEERS.keys()
        leanest = max(1, min(done[peer].value("rss_growth") for peer in peers))
        for label in sorted(done.keys() - peers):
            speed = min(mean[peer] for peer in peers) / mean[label]
            growth = f", {done[label].value('rss_growth') / leanest:.2f} of the leanest's growth"
            knobs = format_knobs(run.summary[label])
            growth = growth if model_named(name).about_memory else ""
            print(f"- {name}, {label}: {speed:.2f}x the fastest peer{growth}; `{knobs}`")
        for peer in against.keys() & peers if "torchmedic" in mean else ():
            against[peer].append(mean[peer] / mean["torchmedic"])
    for peer, ratios in against.items():
        if ratios:
            gain = statistics.geometric_mean(ratios)
            print(f"- torchmedic against {peer}: {gain:.2f}x, the geometric mean of {len(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument(
        "--models", nargs="+", default=list(MODELS), help="or any fixed-shape target"
    )
    parser.add_argument("--seconds", type=float, default=25, help="of timing for a fixed shape")
    parser.add_argument("--runtime-budget", default="5m")
    parser.add_argument("--no-runtime", action="store_true", help="skip --allow runtime")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for threads in options.threads:
        runs = {}
        for name in options.models:
            path = options.folder / f"{name}-{threads}.json"
            if not (path.exists() and load_run(path).complete):
                ours = recipes(options.folder, name, threads, options)
                print(f"timing: {path.name}", file=sys.stderr)
                measure(model_named(name), threads, ours, options.seconds, path)
            runs[name] = load_run(path)
        report(runs, threads)


if __name__ == "__main__":
    main()
