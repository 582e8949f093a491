"""torchmedic's lossy recipes against the int8 of torch, ONNX Runtime and OpenVINO, on one thread.

There are five stages. Each keeps its results in FOLDER, and skips those that are there already:

  prepare   saves the requests, and has ONNX Runtime and NNCF quantise the model
  tune      has the doctor write a lossy recipe, and saves the best float32 variant beside it
  score     compares each contender with the model as it is, on the held-out requests
  time      interleaves all contenders of a model; it needs a quiet machine, as the doctor does
  print     prints the table
"""

import argparse
import json
import logging
import math
import sys
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import int8_contenders as contenders
import int8_suite
import torch
from int8_contenders import EAGER, HELD_OUT, OURS, OURS_IN_FLOAT, RECIPES, TIMED, TUNING
from int8_suite import TASKS, Task
from torchmedic.engine.search.proposals import MOST_LOOKS

import torchmedic
from torchmedic.catalog.knobs import active
from torchmedic.catalog.recipe import Recipe, load_recipe, save_recipe
from torchmedic.core.units import MIB
from torchmedic.engine.measure.interleave import benchmark
from torchmedic.engine.measure.schedule import Schedule
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.score.exceptions import exceptions_of
from torchmedic.engine.score.precision_search import PrecisionSearch, TooLossy
from torchmedic.engine.score.scorer import scorer_for
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.run import Variant, format_knobs
from torchmedic.records.runfile import load_run
from torchmedic.records.scores import MinScore, Place, Sample, format_score, summarise
from torchmedic.report import phrases
from torchmedic.worker.call import Call
from torchmedic.worker.verify.generation import recording, teacher_forced
from torchmedic.workloads.workload import Workload

STAGES = ("prepare", "tune", "score", "time", "print")
# The held-out requests that are timed.
TIMED_REQUESTS = 64
USUAL_KNOBS = {"kernels": "native", "fuse": "on", "prepack": "on", "threads": 1}
FITTING_SECONDS = 200


def prepare(task: Task, folder: Path) -> None:
    if not (folder / TIMED).exists():
        held_out = task.requests(True)
        torch.save([request for _, request in task.requests(False)], folder / TUNING)
        torch.save(held_out, folder / HELD_OUT)
        torch.save([request for _, request in held_out[:TIMED_REQUESTS]], folder / TIMED)
    if task.call == "forward":
        contenders.quantize_for_runtimes(task, folder)


def _run_doctor(task: Task, folder: Path, target: str) -> tuple[Variant, Variant]:
    run = torchmedic.doctor(
        target,
        data=folder / TUNING,
        call=task.call,
        allow=["lossy"],
        metric=task.metric,
        min_score=task.min_score,
        threads=1,
        recipe=folder / "doctor.toml",
        json=folder / "doctor.json",
    )
    return Variant(**run.summary["scoring"]["exact"]), load_recipe(folder / "doctor.toml").variant


def _without_idle_knobs(session: Session, workload: Workload, variant: Variant) -> Variant:
    try:
        with session.worker_with(workload, variant):
            return variant
    except Failure as failure:
        if not failure.details.get("knob"):
            raise
        return _without_idle_knobs(session, workload, variant.without(failure.details["knob"]))


def _fit_precisions(task: Task, folder: Path, target: str) -> tuple[Variant, Variant]:
    """The doctor's search among layers, without its search among knobs, which needs timing."""
    workload = Workload(target, data=str(folder / TUNING), call=task.call)
    with Session("peers", parse_settings(threads=1)) as session:
        info = session.describe(workload)
        layout = {"layout": "channels_last"} if info.has("Conv2d") else {}
        exact = _without_idle_knobs(session, workload, Variant(USUAL_KNOBS | layout, info.layers))
        scorer = scorer_for(session, workload, MinScore(task.metric, task.min_score), math.inf)
        search = PrecisionSearch(scorer, info, task.min_score)
        # Decoding is bound by reading the weights, so 8-bit inputs would gain it nothing.
        narrowest = "int8-weights" if task.call == "generate" else "int8"
        lossy = search.fit(exact.plus({"quantize": narrowest}), FITTING_SECONDS)
        for looks_left in reversed(range(MOST_LOOKS)):
            try:
                search.confirm(lossy)
                break
            except TooLossy:
                if not (looks_left and (lossy := search.widened_further(lossy, FITTING_SECONDS))):
                    raise
    return exact, lossy


def tune(task: Task, folder: Path, usual_knobs: bool) -> None:
    if not (folder / RECIPES[OURS]).exists():
        find = _fit_precisions if usual_knobs else _run_doctor
        exact, lossy = find(task, folder, f"{int8_suite.__file__}:{task.name}")
        save_recipe(Recipe(exact), folder / RECIPES[OURS_IN_FLOAT])
        save_recipe(Recipe(lossy), folder / RECIPES[OURS])


def _answer(task: Task, model: torch.nn.Module, request: dict, steps: list) -> torch.Tensor:
    """A row for each embedding, label or next token. A generation follows `steps`, or fills it."""
    call = Call((), request, task.call)
    if task.call == "generate":
        return (teacher_forced if steps else recording)(call, steps).to(model).logits
    output = call.to(model)
    return torch.as_tensor(getattr(output, "logits", output)).clone()


def _row_scores(task: Task, reference: torch.Tensor, answer: torch.Tensor) -> list[float]:
    """Written apart from torchmedic's metrics, so that the benchmark checks those too."""
    if task.metric == "cosine":
        return torch.cosine_similarity(reference.double(), answer.double()).tolist()
    return (reference.argmax(1) == answer.argmax(1)).double().tolist()


@torch.inference_mode()
def _references(task: Task, folder: Path, requests: list) -> list:
    """For each request, the answer of the model as it is, and the steps of its generation."""
    path = folder / "references.pt"
    if not path.exists():
        model, references = task.model(), []
        for _, request in requests:
            steps = []
            references.append((_answer(task, model, request, steps), steps))
        torch.save(references, path)
    return torch.load(path, mmap=True)


def score(task: Task, folder: Path, only: list[str] | None) -> None:
    """Crops of one photo, like tokens of one text, count as one sample for the interval."""
    torch.set_num_threads(1)
    requests = torch.load(folder / HELD_OUT, mmap=True)
    references = _references(task, folder, requests)
    for name in contenders.contenders_of(task):
        path = folder / f"score {name}.json"
        if path.exists() or (only and name not in only):
            continue
        print(f"scoring {name} on {task.name}", file=sys.stderr)
        model, by_source = contenders.load(task, name, folder), defaultdict(list)
        figures = {"weights": contenders.size_of_weights(model, name, folder)}
        if name not in (EAGER, OURS_IN_FLOAT):
            for (source, request), (reference, steps) in zip(requests, references, strict=True):
                with torch.inference_mode():
                    answer = _answer(task, model, request, steps)
                by_source[source] += _row_scores(task, reference, answer)
            samples = {
                Place(number, 0): Sample(sum(scores) / len(scores), len(scores))
                for number, scores in enumerate(by_source.values())
            }
            figures |= asdict(summarise(samples, task.metric != "cosine", task.min_score))
        path.write_text(json.dumps(figures))


def measure(task: Task, folder: Path, seconds: float) -> None:
    path = folder / "timing.json"
    if path.exists() and load_run(path).complete:
        return
    workloads, variants = [], []
    for name in contenders.contenders_of(task):
        params = {"task": task.name, "contender": name, "folder": str(folder)}
        target = f"{contenders.__file__}:build"
        workloads.append(Workload(target, params=params, label=name, call=task.call))
        knobs = load_recipe(folder / RECIPES[name]).variant.knobs if name in RECIPES else {}
        variants.append(Variant(active(knobs, process=True) | {"threads": 1}))
    with Session("peers", parse_settings(threads=1, json=path)) as session:
        info = session.describe(workloads[0])
        benchmark(session, workloads, info, variants, Schedule("peers", seconds))


def rows(task: Task, folder: Path) -> list[str]:
    run, lines = load_run(folder / "timing.json"), []
    for result in run.results:
        figures = json.loads((folder / f"score {result.workload}.json").read_text())
        timing, scored = run.comparison(result.id), ""
        if "mean" in figures:
            mean, low, high = (format_score(min(1, figures[k])) for k in ("mean", "low", "high"))
            scored = f"{mean} ({low} to {high})"
        cells = [
            "" if lines else task.title,
            result.workload,
            result.reason or phrases.metric(result, "latency_mean"),
            phrases.speedup(vars(timing)) if timing else "",
            f"{figures['weights'] / MIB:.0f}",
            scored,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def print_table(tasks: list[Task], root: Path) -> None:
    print("| model | contender | mean | against eager | weights, MiB | score |")
    print("| --- " * 6 + "|")
    for task in tasks:
        print("\n".join(rows(task, root / task.name)))
    print()
    for task in tasks:
        variant = load_recipe(root / task.name / RECIPES[OURS]).variant
        wider = phrases.count(len(exceptions_of(variant)), "layer")
        print(f"- {task.title}: `{format_knobs(variant.knobs)}`, with {wider} wider")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [task.name for task in TASKS]
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--usual-knobs", action="store_true", help="search only each layer's precision, untimed"
    )
    parser.add_argument("--contenders", nargs="+", help="score only these for now")
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each model")
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("torchmedic.engine.score").setLevel(logging.INFO)
    tasks = [task for task in TASKS if task.name in options.models]
    for task in tasks:
        folder = options.folder.resolve() / task.name
        folder.mkdir(parents=True, exist_ok=True)
        if "prepare" in options.stages:
            prepare(task, folder)
        if "tune" in options.stages:
            tune(task, folder, options.usual_knobs)
        if "score" in options.stages:
            score(task, folder, options.contenders)
        if "time" in options.stages:
            measure(task, folder, options.seconds)
    if "print" in options.stages:
        print_table(tasks, options.folder)


if __name__ == "__main__":
    main()
