"""`torchmedic.bench`: from a study, an operator, a target or an experiment's file to a run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchmedic.catalog.operators import Operator, all_operators, show_params, show_value
from torchmedic.catalog.studies import Study, all_studies, flag_of
from torchmedic.commands import program
from torchmedic.commands.outputs import open_session
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.engine.bench import axes
from torchmedic.engine.bench.cases import try_case
from torchmedic.engine.bench.experiment import load_experiment
from torchmedic.engine.bench.sparse import require_valgrind
from torchmedic.engine.brackets import settle_brackets
from torchmedic.engine.cluster.tasks import on_hosts
from torchmedic.engine.program.command import Command, checked_words, is_command
from torchmedic.engine.session import Session
from torchmedic.engine.settings import Options, Settings, check_outputs, parse_settings
from torchmedic.engine.workloads import user_workload
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.recording import RecordedModel
from torchmedic.records.run import Knobs, Run
from torchmedic.records.summary import Summary
from torchmedic.workloads.shapes import parse_input
from torchmedic.workloads.workload import TARGET_FORMS, Workload, target_file

BUILT_IN_TARGETS = ("demo", "resnet34-trunk")
_NO_CHANNELS = ("attention", "softmax", "matmul", "linear", "layer_norm")
_SHARED_OPTIONS = Options.__annotations__
Inputs = str | Sequence[str] | Sequence[Sequence[str]]


def bench(
    what: str | os.PathLike[str] | Command,
    inputs: Inputs = (),
    *,
    vary: axes.Given = (),
    params: axes.Given = (),
    train: bool = False,
    quick: bool = False,
    **options: Any,
) -> Run:
    """Time and check a study, an operator, a target, an experiment's TOML file or a command.

    `vary` maps each knob to its values, of which the first is the baseline, and `params` does so
    for the arguments of the operator or of the target's function. `options` are named as the
    flags are: those of every measuring command, and a study's own.
    """
    if is_command(what):
        words, settings = checked_words(what), parse_settings(**_shared(options, "a command"))
        program.refuse_flags(settings, input=inputs, param=params, train=train)
        check_outputs(settings.outputs, tuple(words))
        variants = axes.variants(axes.parse_vary(vary), settings.threads)
        with open_session("bench", settings) as session:
            _bench_program(session, words, variants, quick)
        return session.run
    settings, cases, summary = plan(what, inputs, vary, params, train, quick, options)
    with open_session("bench", settings) as session:
        session.run.summary |= summary
        cases = [replace(case, workload=settle_brackets(session, case.workload)) for case in cases]
        measure_cases(session, cases)
    return session.run


def _bench_program(session: Session, words: list[str], variants: list[Knobs], quick: bool) -> None:
    """The same variants on each model that the command calls."""

    def measure(own: Session, model: RecordedModel, workload: Workload) -> None:
        own.run.summary |= {"what": model.name, "train": workload.train, "quick": quick}
        case = BenchCase(model.name, workload, variants, "fresh", seconds=1.0)
        measure_cases(own, [_quick(case) if quick else case])

    with program.recorded(session, words) as recording:
        models = program.worth_measuring(session, recording)
        program.measure_each(session, recording, models, measure)


def _quick(case: BenchCase) -> BenchCase:
    return replace(case, launches=1, seconds=0.15, reference_seconds=4)


def measure_cases(session: Session, cases: Sequence[BenchCase]) -> None:
    """A case that cannot run is recorded as such, unless none can."""
    if session.settings.cluster:
        tried = on_hosts(session, cases)
    else:
        tried = [try_case(case, session, len(cases) - n) for n, case in enumerate(cases)]
    measured = [result for results, _ in tried for result in results]
    errors = [error for _, error in tried if error]
    session.run.notes = list(dict.fromkeys(session.run.notes))
    if any(result.status == "ok" or "mismatch" in result.details for result in measured):
        return
    if session.patience <= 0 and not errors:
        raise TorchmedicError(
            f"--budget {session.settings.budget:g}s ran out before anything was measured",
            "give a larger one, or --quick",
        )
    raise errors[0] if errors else TorchmedicError(f"no variant can run: {measured[0].reason}")


def plan(
    what: str | os.PathLike[str],
    inputs: Inputs,
    vary: axes.Given,
    params: axes.Given,
    train: bool,
    quick: bool,
    options: dict[str, Any],
) -> tuple[Settings, list[BenchCase], Summary]:
    """Everything that can be settled and checked without a worker."""
    if not isinstance(what, str | os.PathLike):
        raise TorchmedicError(
            f"bench takes a name, not a {type(what).__name__}", f"give a study or {TARGET_FORMS}"
        )
    title = name = os.fspath(what)
    varied, given = axes.parse_vary(vary), axes.parse_params(params)
    if name.lower().endswith(".toml"):
        data = load_experiment(Path(name))
        name, inputs = data["target"], inputs or data.get("inputs", ())
        train = train or data.get("train", False)
        varied = axes.parse_vary(data.get("vary", {})) | varied
        given = axes.parse_params(data.get("params", {})) | given
    study = all_studies().get(name.replace("_", "-"))
    shared = _shared(options, name, study)
    own = {key: value for key, value in options.items() if key not in shared}
    variants = axes.variants(varied, shared.get("threads"))
    summary: Summary = {"what": title, "train": train, "quick": quick}
    if study:
        _refuse(f"the study {study.name}", input=inputs, param=given, train=train > study.trains)
        settings, cases = _study(study, variants, own, shared, summary)
    elif name in all_operators():
        settings = parse_settings(**shared)
        _refuse(f"the operator {name}", **_target_flags(settings))
        cases = _operator(all_operators()[name], inputs, variants, given, settings, train)
    else:
        settings = parse_settings(**shared)
        if settings.call not in (None, "forward"):
            _refuse(f"a call of {settings.call}", train=train)
        cases = _target(name, inputs, variants, given, settings, train)
    check_outputs(settings.outputs, (title, str(own.get("matrix", ""))))
    # A report tells cases apart by their labels, and a repeated one adds nothing.
    cases = list({case.label: case for case in cases}.values())
    if quick:
        cases = list(map(_quick, cases))
    return settings, cases, summary


def _target_flags(settings: Settings) -> dict[str, Any]:
    """Those that only a model as the target can take."""
    names = ("data", "shapes", "weights", "call", "callers")
    return {name: getattr(settings, name) for name in names}


def _refuse(subject: str, **flags: Any) -> None:
    for name, value in flags.items():
        if value:
            raise TorchmedicError(f"{subject} takes no {flag_of(name)}", "see bench --help")


def _shared(options: dict[str, Any], name: str, study: Study | None = None) -> dict[str, Any]:
    """The options that every measuring command takes. Any other must be the study's own."""
    owners = {option.name: one for one in all_studies().values() for option in one.options}
    for key in sorted(options.keys() - _SHARED_OPTIONS.keys()):
        if key not in owners:
            raise unknown("option", key, [*owners, *_SHARED_OPTIONS])
        if owners[key] is not study:
            raise TorchmedicError(
                f"{flag_of(key)} belongs to the study {owners[key].name}, not to {name}",
                f"leave it out, or run bench {owners[key].name}",
            )
    return {key: value for key, value in options.items() if key in _SHARED_OPTIONS}


def _study(
    study: Study,
    variants: list[Knobs],
    own: dict[str, Any],
    shared: dict[str, Any],
    summary: Summary,
) -> tuple[Settings, list[BenchCase]]:
    if study.name == "shapes" and "requests" in shared:
        own.setdefault("n", shared["requests"])
    values = study.values(own, summary["quick"])
    if threads := values.get("num_omp_threads"):
        _refuse("--num-omp-threads", threads=shared.get("threads", threads) != threads)
        shared["threads"] = threads
    defaults = {key: value for key, value in study.shared.items() if key not in variants[0]}
    settings = parse_settings(**defaults | shared)
    _refuse(f"the study {study.name}", **_target_flags(settings))
    if values.get("massif"):
        require_valgrind()
    if "model" in values:
        user_workload(values["model"], (), settings)
    summary |= {"study": study.name, "options": values}
    cases = study.cases(values | {"seed": settings.seed} | summary)
    for name in variants[0]:
        taken = any(name in knobs for knobs in cases[0].variants)
        if taken or (study.name == "sparse" and name != "threads"):
            raise TorchmedicError(f"the study {study.name} cannot --vary {name}", "leave it out")
    return settings, [
        replace(case, variants=[knobs | more for more in variants for knobs in case.variants])
        for case in cases
    ]


def _operator_shape(operator: Operator, text: str) -> list[int]:
    spec = parse_input(text)
    if spec.varying or spec.name or spec.dtype not in (None, "float32"):
        raise TorchmedicError(
            f"--input {text!r}: an operator takes a fixed shape and nothing more",
            "repeat --input for several shapes, and use --vary dtype for another type",
        )
    if len(spec.dims) not in operator.ranks:
        ranks = " to ".join(map(str, sorted({min(operator.ranks), max(operator.ranks)})))
        raise TorchmedicError(
            f"--input {text!r} has {len(spec.dims)} dimensions, and {operator.name} takes {ranks}",
            f"write it like {show_value(operator.defaults['input'])}",
        )
    return [low for low, _ in spec.dims]


def _input_sets(inputs: Inputs) -> list[Sequence[str]]:
    nested = isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], list | tuple)
    return list(inputs) if nested else [[inputs] if isinstance(inputs, str) else inputs]  # type: ignore[list-item]


def _operator(
    operator: Operator,
    inputs: Inputs,
    variants: list[Knobs],
    given: axes.Axes,
    settings: Settings,
    train: bool,
) -> list[BenchCase]:
    texts = [text for group in _input_sets(inputs) for text in group]
    texts += map(show_value, given.pop("input", []))
    shapes = [_operator_shape(operator, text) for text in texts] or [operator.defaults["input"]]
    checked = {k: [axes.checked_param(operator, k, v) for v in given[k]] for k in given}
    cases = []
    for params in axes.grid({"input": shapes} | checked, axes.MOST_CASES, "cases"):
        label = show_params(params).removeprefix("input=")
        layouts: list[Knobs] = [{"layout": "contiguous"}, {"layout": "channels_last"}]
        images = operator.name not in _NO_CHANNELS and len(params["input"]) in (4, 5)
        by_layout = images and variants == [{}]
        workload = operator.workload(params, settings.seed, train)
        cases.append(BenchCase(label, workload, layouts if by_layout else variants))
    return cases


def _target(
    name: str,
    inputs: Inputs,
    variants: list[Knobs],
    given: axes.Axes,
    settings: Settings,
    train: bool,
) -> list[BenchCase]:
    if ":" not in name and name not in BUILT_IN_TARGETS and not target_file(name):
        known = [*all_studies(), *all_operators(), *BUILT_IN_TARGETS]
        raise unknown("study, operator or target", name, known)
    cases = []
    for params in axes.grid({"": _input_sets(inputs)} | given, axes.MOST_CASES, "cases"):
        workload = user_workload(name, params.pop(""), settings)
        # Our rewrites are for inference, so training takes a layout as users set it.
        workload = replace(workload, params=params, train=train, raw=train)
        label = " ".join([*workload.inputs, show_params(params)]).strip() or name
        cases.append(BenchCase(label, workload, variants, "fresh", seconds=1.0))
    return cases
