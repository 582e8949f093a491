"""What `list` and `explain` show."""

import re
from collections.abc import Callable

from torchmedic.catalog.knobs import all_knobs
from torchmedic.catalog.metrics import USER_FORM, all_metrics
from torchmedic.catalog.operators import all_operators, show_params
from torchmedic.catalog.rules import all_rules, get_rule
from torchmedic.catalog.studies import all_studies, flag_of
from torchmedic.core.errors import unknown
from torchmedic.report.view import Table, Text, View


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.) ", " ".join(text.split()), maxsplit=1)[0]


def _studies() -> Table:
    rows = []
    for study in all_studies().values():
        flags = [flag_of(option.name) for option in study.options] + ["--train"] * study.trains
        rows.append([study.name, f"{study.summary}\n{' '.join(flags)}".strip()])
    return Table("Studies: torchmedic bench STUDY", [], rows)


def _operators() -> Table:
    rows = [[o.name, show_params(o.defaults), o.source] for o in all_operators().values()]
    title = "Operators: torchmedic bench OPERATOR --input SHAPE --param NAME=a,b"
    return Table(title, ["operator", "defaults", "as in"], rows)


def _knobs() -> Table:
    rows = [
        [knob.name, ", ".join(knob.choices + knob.forms), _first_sentence(knob.doc)]
        for knob in all_knobs().values()
    ]
    return Table("Knobs: torchmedic bench TARGET --vary KNOB=a,b", ["knob", "values", ""], rows)


def _rules() -> Table:
    rows = [[rule.name, rule.summary] for rule in all_rules().values()]
    return Table("Rules: torchmedic explain RULE", [], rows)


def _metrics() -> Table:
    rows = [[metric.name, _first_sentence(metric.doc)] for metric in all_metrics().values()]
    rows.append([USER_FORM, "Your own name(reference, output, request); higher is better."])
    return Table("Metrics: torchmedic doctor TARGET --metric NAME --min-score SCORE", [], rows)


def _targets() -> Table:
    rows = [
        ["file.py:name", "A module, or a function that returns one or (module, inputs)."],
        ["package.module:name", "The same, from a package that can be imported."],
        ["model.pt2", "A program from torch.export, or a TorchScript file."],
        ["torchvision:NAME", "With seeded random weights."],
        ["timm:NAME, hf:NAME", "Pretrained."],
        ["demo", "A small ResNet that needs no download."],
        ["resnet34-trunk", "ResNet-34 up to its last residual stage, on varying heights."],
    ]
    return Table("Targets: torchmedic doctor TARGET", [], rows)


_TABLES: dict[str, Callable[[], Table]] = {
    "studies": _studies,
    "operators": _operators,
    "knobs": _knobs,
    "rules": _rules,
    "metrics": _metrics,
    "targets": _targets,
}


def catalogue(kind: str | None) -> View:
    wanted = (kind or "").lower()
    names = [name for name in _TABLES if wanted in ("", name, name[:-1].replace("ie", "y"))]
    if not names:
        raise unknown("kind", kind, _TABLES)
    return View("torchmedic list", ", ".join(names).capitalize(), [_TABLES[n]() for n in names])


def page(name: str) -> View:
    rule = get_rule(name)
    paragraphs = [" ".join(text.split()) for text in rule.page.split("\n\n")[1:]]
    return View(rule.name, rule.summary, [Text("", [text]) for text in paragraphs])
