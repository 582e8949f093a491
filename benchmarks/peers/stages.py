"""The stages that run models. Each does only what the folder still lacks."""

import math
import sys
from pathlib import Path

import contenders
import torch
from suite import Files, Model
from torchmedic.runtime.entry import recast

import torchmedic
from torchmedic.calls.trees import tensors
from torchmedic.catalog.knobs import active
from torchmedic.catalog.recipe import load_recipe
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.protocol.load import Load
from torchmedic.records.run import Metric, Variant
from torchmedic.records.runfile import load_run
from torchmedic.workloads.workload import Workload


def _session(files: Files, threads: int, json: Path | None = None) -> Session:
    session = Session("peers", parse_settings(threads=threads, json=json, timeout="15m"))
    session.launcher.base_environment["TORCHINDUCTOR_CACHE_DIR"] = str(files.compile_cache(threads))
    return session


def _workload(
    model: Model, files: Files, inputs: list[str], label: str, contender: str, report: Path
) -> Workload:
    params = {"target": model.target, "inputs": model.inputs, "method": model.call}
    params |= {"contender": contender, "folder": str(files.folder), "report": str(report)}
    source = f"{contenders.__file__}:build"
    return Workload(source, inputs, model.log, params=params, label=label, call=model.call)


def prepare(model: Model, files: Files, threads: int) -> None:
    """Export the model, compute it in float64, and fill torch.compile's cache. Nothing is timed."""
    if not files.reference.exists():
        print(f"exporting {model.name}", file=sys.stderr)
        module, specs, call = contenders.load(model.target, model.inputs, model.call)
        with torch.no_grad():
            if {"ONNX Runtime", "OpenVINO"} & {*model.peers}:
                contenders.onnx_file(module, specs, files.folder)
            if "ncnn" in model.peers:
                contenders.ncnn_files(module, specs, files.folder)
            exact = recast(call, torch.float32, torch.float64).to(module.double())
        torch.save(tensors(exact), files.reference)

    answer = files.compile_cache(threads) / "answer.pt"
    if "torch.compile" in model.peers and not answer.exists():
        print(f"compiling {model.name}, threads={threads}", file=sys.stderr)
        answer.parent.mkdir(exist_ok=True)
        with _session(files, threads) as session:
            inputs = session.describe(model.workload).inputs
            workload = _workload(model, files, inputs, "torch.compile", "torch.compile", answer)
            variant = Variant({"threads": threads})
            with session.worker(variant.knobs, fresh=True) as process:
                session.call(process, Load(workload, variant))


def tune(model: Model, files: Files, threads: int, budget: str | None) -> None:
    """Have the doctor write torchmedic's recipes."""
    for goal in model.goals.values():
        path = files.recipe(goal, threads)
        if not path.exists():
            print(f"tuning {model.name} for {goal}, threads={threads}", file=sys.stderr)
            outputs = {"recipe": path, "json": path.with_suffix(".json")}
            options = {"call": model.call, "threads": threads, "budget": budget}
            torchmedic.doctor(model.target, model.inputs, goal=goal, **options, **outputs)


def _error(outputs: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    """The worst element, relative to the output's largest."""
    return max(
        float((got - want).abs().max() / want.abs().max())
        for got, want in zip(outputs, exact, strict=True)
    )


def measure(model: Model, files: Files, threads: int, tuned_on: int, seconds: float) -> None:
    """Interleave all contenders in one launch, with the recipes for `tuned_on` threads."""
    path = files.timing(threads)
    if path.exists() and load_run(path).complete:
        return
    print(f"timing {model.name}, threads={threads}", file=sys.stderr)
    recipes = {label: files.recipe(goal, tuned_on) for label, goal in model.goals.items()}
    knobs = {label: load_recipe(recipe).variant.knobs for label, recipe in recipes.items()}
    entries = {peer: peer for peer in model.peers} | recipes
    with _session(files, threads, path) as session:
        session.run.summary |= {"recipes": knobs, "tuned_on": tuned_on}
        info = session.describe(model.workload)
        workloads, variants = [], []
        for number, (label, contender) in enumerate(entries.items()):
            report = session.folder / f"{number}.pt"
            workloads.append(_workload(model, files, info.inputs, label, str(contender), report))
            process_knobs = active(knobs.get(label, {}), process=True)
            variants.append(Variant(process_knobs | {"threads": threads}))
        limit = math.inf if model.requests else seconds
        schedule = Schedule("peers", limit, fresh=True, requests=model.requests)
        exact = torch.load(files.reference)
        for result in benchmark(session, workloads, info, variants, schedule):
            if result.status == "ok":
                error = _error(torch.load(result.params["report"]), exact)
                result.metrics["error"] = Metric(error, "")
