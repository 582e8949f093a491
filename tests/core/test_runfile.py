import json
import math
from pathlib import Path

import jsonschema
import pytest
from runs import run_of, timed

from torchmedic import TorchmedicError
from torchmedic.records.run import Finding, Metric
from torchmedic.records.runfile import load_run, save_run, to_data
from torchmedic.records.runschema import SCHEMA_FILE, schema

PATH = Path("run.json")


def sample():
    return run_of(timed("r0", [[0.2]]), timed("r1", [[0.1]], {"threads": 1}))


def keys_of(document):
    """How the types are spelled differs between versions of pydantic."""
    parts = document["$defs"] | {"run": document}
    return {name: (set(part["properties"]), part.get("required")) for name, part in parts.items()}


def test_the_installed_schema_is_that_of_the_records():
    """After a change to the records, run: make schema."""
    jsonschema.Draft202012Validator.check_schema(schema())
    assert keys_of(json.loads(SCHEMA_FILE.read_text())) == keys_of(schema())


def test_infinity_and_nan_come_back_as_numbers_and_names_like_them_as_text():
    run = sample()
    run.results[0].metrics["error"] = Metric(math.inf, "")
    run.findings = [Finding("wrong-result", "inf", {}, "nan", {"got": [1.0, -math.inf]})]
    run.summary = {"worst": math.nan}
    save_run(run, PATH)
    json.loads(PATH.read_text(), parse_constant=pytest.fail)
    jsonschema.validate(json.loads(PATH.read_text()), schema())
    loaded = load_run(PATH)
    assert (loaded.results, loaded.findings) == (run.results, run.findings)
    assert math.isnan(loaded.summary["worst"])


def test_a_file_name_that_is_not_unicode_comes_back():
    run = sample()
    run.results[0].workload = run.summary["target"] = "caf\udce9.py:build"
    save_run(run, PATH)
    assert load_run(PATH) == run


def test_keys_that_a_later_version_adds_are_ignored():
    data = to_data(sample()) | {"later": 1}
    data["results"][0]["later"] = 1
    PATH.write_text(json.dumps(data), encoding="utf-16")
    assert load_run(PATH) == sample()


def test_a_summary_keeps_the_keys_and_values_of_another_release():
    summary = {"later": {"a": [1]}, "outcome": "undreamt-of", "rejected": [{"knobs": {}}]}
    PATH.write_text(json.dumps(to_data(sample()) | {"summary": summary}))
    assert load_run(PATH).summary == summary


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "has format 2, and this version reads 1"),
        ('"format": 1,', "", "at format, Field required"),
        ('"status": "ok"', '"status": "fine"', "at results.0.status, Input should be 'ok'"),
        ('"status": "ok",', "", "at results.0, .*'status' is missing"),
        ('"speedup": 2.0', '"speedup": 0', "at comparisons.0.speedup, .*greater than 0"),
        ('"value": 0.2', '"value": "fast"', "at results.0.metrics.latency_mean.value"),
        ('"candidate": "r1"', '"candidate": "r9"', "a result 'r9' that it lacks"),
        ('"notes": []}', '"notes": [', "it is not JSON"),
    ],
)
def test_a_damaged_run_is_refused_with_the_place_at_fault(old, new, cause):
    PATH.write_text(json.dumps(to_data(sample())).replace(old, new))
    with pytest.raises(TorchmedicError, match=cause):
        load_run(PATH)
