import json
import math
from dataclasses import fields
from pathlib import Path

import jsonschema
import pytest
from runs import run_of, timed

from torchmedic import TorchmedicError
from torchmedic.core.records import Comparison, Finding, Metric, Result, Run
from torchmedic.core.runfile import load_run, save_run, schema, to_data

PATH = Path("run.json")


def sample():
    return run_of(timed("r0", [[0.2]]), timed("r1", [[0.1]], {"threads": 1}))


def test_the_schema_is_valid_and_describes_every_field():
    jsonschema.Draft202012Validator.check_schema(schema())
    parts = schema()["$defs"] | {"run": schema()}
    for kind in (Run, Result, Comparison, Finding):
        assert {f.name for f in fields(kind)} <= parts[kind.__name__.lower()]["properties"].keys()


def test_infinity_and_nan_come_back_as_numbers_and_names_like_them_as_text():
    run = sample()
    run.results[0].metrics["error"] = Metric(math.inf, "")
    run.findings = [Finding("wrong-result", "inf", {}, "nan", {"got": [1.0, -math.inf]})]
    run.summary = {"worst": math.nan}
    save_run(run, PATH)
    json.loads(PATH.read_text(), parse_constant=pytest.fail)
    loaded = load_run(PATH)
    assert (loaded.results, loaded.findings) == (run.results, run.findings)
    assert math.isnan(loaded.summary["worst"])


def test_keys_that_a_later_version_adds_are_ignored():
    data = to_data(sample()) | {"later": 1}
    data["results"][0]["later"] = 1
    PATH.write_text(json.dumps(data), encoding="utf-16")
    assert load_run(PATH) == sample()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this version reads 1"),
        ('"format": 1,', "", "'format' is a required property"),
        ('"status": "ok"', '"status": "fine"', r"at results\[0\].status, 'fine' is not one of"),
        ('"value": 0.2', '"value": "fast"', r"results\[0\].metrics.latency_mean.value"),
        ('"candidate": "r1"', '"candidate": "r9"', "a result 'r9' that it lacks"),
        ('"notes": []}', '"notes": [', "it is not JSON"),
    ],
)
def test_a_damaged_run_is_refused_with_the_place_at_fault(old, new, cause):
    PATH.write_text(json.dumps(to_data(sample())).replace(old, new))
    with pytest.raises(TorchmedicError, match=cause):
        load_run(PATH)
