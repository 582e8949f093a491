"""`check`: do layouts, backends and dtypes give the same outputs and gradients?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from torchmedic.catalog.knobs import active
from torchmedic.catalog.knobs.graph import DEFAULTS
from torchmedic.catalog.operators import all_operators, get_operator
from torchmedic.catalog.recipe import Recipe, load_recipe
from torchmedic.commands.check_program import check_program, is_written_for
from torchmedic.commands.loss import loss_of_recipe
from torchmedic.commands.outputs import open_session
from torchmedic.commands.program import refuse_flags
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.bench import axes
from torchmedic.engine.brackets import settle_brackets
from torchmedic.engine.cluster.tasks import sweep_on_hosts
from torchmedic.engine.program.command import Command, checked_words, is_command
from torchmedic.engine.score.scorer import fingerprint, hold_to_score, scorer_for
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Options, PathLike, Settings, check_outputs, parse_settings
from torchmedic.engine.verify.accuracy import AccuracyCheck, AccuracyReport
from torchmedic.engine.verify.bypass import bypasses, name_the_part
from torchmedic.engine.verify.probes import collect_probes
from torchmedic.engine.verify.repro import Reducer, check_folder
from torchmedic.engine.verify.sweep import DEFAULT_BUDGET, HANG, Sweeper
from torchmedic.engine.workloads import user_workload
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Finding, Knobs, Run, Variant, format_knobs
from torchmedic.records.scores import DEFAULT_TOLERANCE, MinScore
from torchmedic.workloads.shapes import parse_input
from torchmedic.workloads.workload import Workload

# A variant, and whether it is set as users set it rather than through a recipe.
Subject = tuple[Variant, bool]

_KERNEL_KNOBS = {"graph", "layout", "prepack", "fuse", "kernels", "onednn", "fastpath"}
_LAST: Knobs = {"layout": "channels_last"}
_SWEPT: list[Knobs] = [{}, _LAST, _LAST | {"onednn": "off"}]
# Without a budget: the seconds for all references, and for shrinking one finding.
_REFERENCES, _SHRINKING = 120.0, 30.0


def check(
    target: str | Command,
    inputs: Sequence[str] = (),
    *,
    vary: axes.Given = (),
    grad: bool = False,
    recipe: PathLike | None = None,
    repro: PathLike | None = None,
    sweep: bool = False,
    tolerance: float = DEFAULT_TOLERANCE,
    metric: str | None = None,
    min_score: float | None = None,
    **options: Unpack[Options],
) -> Run:
    """Compare variants of `target` with a float64 reference. What is wrong is in `findings`.

    A list of words is a command. The arguments are the flags of `torchmedic check`.
    """
    settings = parse_settings(DEFAULT_BUDGET if sweep else None, **options)
    grid = axes.variants(axes.parse_vary(vary), settings.threads)
    folder = None if repro is None else Path(repro).expanduser()
    if folder:
        check_folder(folder)
    check_outputs(settings.outputs, () if recipe is None else (str(recipe),))
    loaded = None if recipe is None else load_recipe(Path(recipe))
    least = loss_of_recipe(loaded.verified if loaded else {}, tolerance, metric, min_score)
    if sweep and (inputs or loaded or least or settings.input_files):
        raise TorchmedicError(
            "--sweep draws its own shapes and values",
            "leave out --input, --shapes, --data, --weights, --metric and --recipe",
        )
    if settings.callers:
        raise TorchmedicError(
            "check calls the model from one thread", "leave out --callers, which is for timing"
        )
    if settings.cluster and not sweep:
        raise TorchmedicError(
            "check spreads only a --sweep over a --cluster", "add --sweep, or leave out --cluster"
        )

    def check_model(session: Session, workload: Workload, own_recipe: Recipe | None) -> None:
        session.run.summary |= {"target": workload.name, "grad": grad, "sweep": sweep}
        session.run.summary["recipe"] = None if recipe is None else str(recipe)
        if sweep:
            variants = [settings.fixed_knobs | knobs for knobs in _cross(_SWEPT, grid)]
            hang = settings.timeout if settings.timeout_given else HANG
            run_sweep = sweep_on_hosts if settings.cluster else Sweeper.run
            run_sweep(Sweeper(workload, variants, tolerance, grad, hang), session, folder)
        else:
            verified = own_recipe.verified if own_recipe else {}
            if verified.get("train"):
                workload = replace(workload, train=True)
            session.run.summary["grad"] = with_gradients = grad or workload.train
            own_least = loss_of_recipe(verified, tolerance, metric, min_score)
            accuracy = prepare(session, workload, own_recipe, own_least)
            accuracy = replace(accuracy, tolerance=tolerance, grad=with_gradients)
            examine(accuracy, grid, own_recipe, folder)
        _require_a_verdict(session.run)

    if is_command(target):
        words = checked_words(target)
        # A script of --repro would hold the recorded inputs.
        refuse_flags(settings, input=inputs, sweep=sweep, repro=repro)
        check_outputs(settings.outputs, tuple(words))
        with open_session("check", settings) as session:
            check_program(session, words, loaded, check_model)
    else:
        workload = _workload(target, inputs, settings, sweep)
        with open_session("check", settings) as session:
            workload = settle_brackets(session, workload)
            if loaded and loaded.models:
                loaded = _table_for(loaded, workload, session.describe(workload))
            check_model(session, workload, loaded)
    return session.run


def _table_for(recipe: Recipe, workload: Workload, info: ModelInfo) -> Recipe:
    """Of a program's recipe, the part for one model that is given as the target."""
    for name in recipe.models:
        if is_written_for(part := recipe.of_model(name), info):
            return part
    raise TorchmedicError(
        f"the recipe has no table for a model with the modules and shapes of {workload.name}",
        "give the command that it was written for, after --",
    )


def failed(run: Run) -> bool:
    """A recipe that no longer runs has failed its check too."""
    broken = run.summary.get("recipe") and any(result.status != "ok" for result in run.results)
    return bool(run.findings or broken)


def _require_a_verdict(run: Run) -> None:
    if not failed(run) and all(result.status != "ok" for result in run.results):
        reason = run.results[0].reason or ""
        if "unverified" in run.results[0].details:
            cause, _, advice = reason.partition("; ")
            raise TorchmedicError(cause, advice)
        hint = "give a larger --budget" if "budget" in reason else None
        raise TorchmedicError(f"nothing could be checked: {reason}", hint)


def _workload(target: str, inputs: Sequence[str], settings: Settings, sweep: bool) -> Workload:
    if not (sweep or target in all_operators()):
        return user_workload(target, inputs, settings)
    if settings.call:
        raise TorchmedicError(f"the operator {target} has no methods", "leave out --call")
    operator, given = get_operator(target), user_workload("demo", inputs, settings)
    if len(given.inputs) > 1 or settings.input_files or ".." in "".join(given.inputs):
        raise TorchmedicError(
            f"the operator {target} takes one --input of a fixed shape, and no files",
            "--sweep tries many shapes",
        )
    shapes = [list(parse_input(text).largest) for text in given.inputs]
    return operator.workload({"input": shapes[0]} if shapes else {}, settings.seed)


def _cross(usual: list[Knobs], grid: list[Knobs]) -> list[Knobs]:
    """Kernel knobs in the grid replace the usual variants; other knobs multiply them."""
    usual = [{}] if grid[0].keys() & _KERNEL_KNOBS else usual
    crossed = [active(knobs | point) for point in grid for knobs in usual]
    return [knobs for place, knobs in enumerate(crossed) if knobs not in crossed[:place]]


def _usual(info: ModelInfo) -> list[Knobs]:
    images = any(len(parse_input(text).dims) in (4, 5) for text in info.inputs)
    variants: list[Knobs] = [{}, {"onednn": "off"}]
    if images or info.has("Conv2d", "Conv3d", "ConvTranspose2d", "ConvTranspose3d"):
        variants += [_LAST, _LAST | {"onednn": "off"}]
    if info.has("Conv2d"):
        variants.append({"layout": "blocked"})
    packed: Knobs = {"prepack": "on"}
    return [*variants, packed, DEFAULTS, DEFAULTS | packed]


def _subjects(accuracy: AccuracyCheck, grid: list[Knobs], recipe: Recipe | None) -> list[Subject]:
    fixed, layers = accuracy.session.settings.fixed_knobs, accuracy.info.layers
    if recipe:
        return [(recipe.variant.plus(fixed | point), False) for point in grid]
    subjects: list[Subject] = []
    raw = replace(accuracy, workload=replace(accuracy.workload, raw=True))
    for knobs in [{}, *filter(None, _cross(_usual(accuracy.info), grid))]:
        by_hand = raw.has_backward(knobs)
        blocked = knobs.get("layout") == "blocked"
        # A blocked input cannot be cast, and few models take one without our help.
        if by_hand and not (blocked and "dtype" in knobs):
            subjects.append((Variant(fixed | knobs), True))
        if blocked or not by_hand:
            subjects.append((Variant(fixed | knobs, layers), False))
    return subjects


def prepare(
    session: Session, workload: Workload, recipe: Recipe | None, least: MinScore | None = None
) -> AccuracyCheck:
    """A check with its references. A recipe supplies the inputs and the method, if not given."""
    verified = recipe.verified if recipe else {}
    known = verified.get("inputs") if not (workload.inputs or workload.data or least) else None
    if "inputs" in verified and len(verified.get("calls", ())) == 1 and not session.settings.call:
        workload = replace(workload, call=verified["calls"][0])
    info = None
    try:
        info = session.describe(workload)
    except TorchmedicError:
        if not known:
            raise
        session.run.results.clear()
    if info is None or (known and known != info.inputs):
        workload = replace(workload, inputs=known or ())
        info = session.describe(workload)
    if recipe and not is_written_for(recipe, info):
        raise TorchmedicError(
            f"the recipe was verified on a model with other modules or parameter shapes than "
            f"{workload.name}",
            "name the model that it was written for, or run torchmedic doctor on this one",
        )
    session.run.summary |= {"inputs": info.inputs, "threads": info.threads}
    if "weights" in verified and verified["weights"] != fingerprint(session, workload):
        raise TorchmedicError(
            f"the recipe's loss was measured on other weights than those of {workload.name}, "
            "so apply() would not make the model lossy",
            "give the same --weights as then, or run torchmedic doctor on these",
        )
    budget, scorer = session.settings.budget, None
    if least:
        scorer = scorer_for(session, workload, least, budget / 5 if budget else math.inf)
        session.run.summary["scoring"] = scorer.describe()
    probes, covered = collect_probes(session, workload, info, budget / 5 if budget else _REFERENCES)
    if not probes:
        hint = "give a larger --budget" if session.patience <= 0 else "try real inputs with --data"
        raise TorchmedicError(f"{workload.name} has no reference. {session.run.notes[-1]}", hint)
    if not session.settings.timeout_given:
        # A hang should not cost ten minutes where the model takes milliseconds.
        ample = 60 + 10 * info.build_time + 200 * max(probe.seconds for probe in probes)
        session.settings = replace(session.settings, timeout=min(session.settings.timeout, ample))
    unverified = covered.explain_unverified() if covered.unverified else None
    return AccuracyCheck(
        session, workload, info, probes, thorough=True, unverified=unverified, scorer=scorer
    )


def examine(
    accuracy: AccuracyCheck, grid: list[Knobs], recipe: Recipe | None, repro: Path | None
) -> None:
    session, subjects = accuracy.session, _subjects(accuracy, grid, recipe)
    session.launcher.prepare([variant.knobs for variant, _ in subjects[:4]])
    judged: dict[str, tuple[Workload, AccuracyReport]] = {}
    for variant, raw in subjects:
        session.progress.stage(f"checking {format_knobs(variant.knobs)}")
        own = replace(accuracy, workload=replace(accuracy.workload, raw=raw))
        checked = own.judge(variant)
        own.report(checked)
        result = checked.result
        if accuracy.scorer and checked.passed and accuracy.is_lossy(variant.knobs):
            hold_to_score(accuracy.scorer, own.workload, variant, result)
        result.details |= {"raw": raw, "faults": list(map(checked.evidence, checked.faults))}
        judged[result.id] = own.workload, checked
        baseline = not recipe and variant is subjects[0][0]
        if baseline and checked.faults:
            cures = [(variant.plus(bypass), raw) for bypass in bypasses(accuracy.info).values()]
            subjects[1:1] = [cure for cure in cures if cure not in subjects]
        idle = result.details.get("knob")
        if idle and not recipe and idle not in grid[0]:
            # Nobody asked for this knob, and it has nothing to act on.
            session.run.results.remove(result)
            del judged[result.id]
    reports = [checked for _, checked in judged.values()]
    for finding in _faults(session.run):
        if "result" in finding.evidence:
            name_the_part(finding, session.run.result(finding.evidence["result"]).knobs, reports)
    if repro:
        _write_scripts(session, judged, repro)


def _faults(run: Run) -> list[Finding]:
    """A low score is no fault of a kernel's, so no script shows it and no switch cures it."""
    return [finding for finding in run.findings if finding.rule != "low-score"]


def _write_scripts(
    session: Session, judged: dict[str, tuple[Workload, AccuracyReport]], folder: Path
) -> None:
    scripts: dict[str | None, str] = {}
    for finding in _faults(session.run):
        if "result" not in finding.evidence:
            finding.evidence["no_repro"] = "the cause is in the model's own code"
            continue
        if finding.rule == "nondeterministic" and finding.module in scripts:
            finding.evidence["repro"] = scripts[finding.module]
            continue
        session.progress.stage(f"reducing the {finding.rule} at {finding.module or 'the root'}")
        workload, checked = judged[finding.evidence["result"]]
        reducer = Reducer(session, workload, checked.variant, finding, session.settings.timeout)
        reducer.reduce(session.clock() + min(_SHRINKING, session.left / 3))
        reducer.write(folder)
        if "repro" in finding.evidence:
            scripts[finding.module] = finding.evidence["repro"]
