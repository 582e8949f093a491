"""The report of `check`: each variant's verdict, and each finding with its evidence."""

from collections import Counter
from typing import Any

from torchmedic.records.run import Finding, Result, Run, format_knobs
from torchmedic.records.scores import format_score
from torchmedic.report import phrases
from torchmedic.report.coverage import describe_coverage
from torchmedic.report.generation import same_tokens
from torchmedic.report.scores import describe_score
from torchmedic.report.view import Block, Table, Text, View

_MOST_FINDINGS = 8
# Words in an exception, and what usually cures it.
_CURES = {
    "mkldnn": "few operators take oneDNN tensors; layout=blocked in a recipe converts around them",
    "view size is not compatible": "use .reshape(...) in place of .view(...)",
    "contiguous": "call .contiguous() on the tensor first",
    "not implemented for": "this operator lacks the type, so keep its layer in float32",
    "same dtype": "create that tensor in the input's dtype",
    "should be the same": "create that tensor in the input's dtype",
    "expected scalar type": "create that tensor in the input's dtype",
}


def view(run: Run) -> View:
    summary = run.summary
    blocks: list[Block] = [_sweep(run) if summary.get("sweep") else _variants(run)]
    blocks.append(Text("", _scores(run)))
    blocks += [_finding(finding) for finding in run.findings[:_MOST_FINDINGS]]
    more = len(run.findings) - _MOST_FINDINGS
    notes = [f"--json FILE saves {more} more findings."] if more > 0 else []
    other_text = [result for result in run.results if _texts_that_differ(result)]
    notes += [same_tokens(result, _label(run, result)) for result in other_text]
    blocks += [_not_judged(run), Text("", notes + describe_coverage(run) + run.notes)]
    return View(phrases.title(run), _conclusion(run), blocks)


def _scores(run: Run) -> list[str]:
    scoring = run.summary.get("scoring")
    if not scoring:
        return []
    lines = [
        f"{_label(run, result)}: {describe_score(scoring, result.details['score'])}"
        for result in run.results
        if "score" in result.details
    ]
    if lines and scoring["scored_calls"] < scoring["real_calls"]:
        lines.append(f"Scored on {scoring['scored_calls']} of {scoring['real_calls']} calls.")
    return lines or ["Nothing was scored, since no lossy variant ran and passed."]


def _conclusion(run: Run) -> str:
    judged = [result for result in run.results if result.status == "ok"]
    if run.findings:
        rules = Counter(finding.rule for finding in run.findings)
        counts = ", ".join(f"{count} {rule}" for rule, count in rules.items())
        return f"{phrases.count(rules.total(), 'finding')}: {counts}."
    if run.summary.get("coverage", {}).get("unverified"):
        return "Not verified: comparing this model's outputs proves nothing."
    if run.summary.get("recipe"):
        holds = judged and len(judged) == len(run.results)
        verdict = "still gives right results" if holds else "could not be verified"
        if holds and (scores := [r.details["score"] for r in judged if "score" in r.details]):
            verdict = "still reaches its score"
            if any(score["needed"] for score in scores):
                verdict += ", but on too few samples to trust that"
        if holds and any(result.details.get("changes_answers") for result in judged):
            verdict += ", which are not the answers of the model as it is"
        return f"The recipe {run.summary['recipe']} {verdict}."
    what = phrases.count(len(judged), "variant")
    if run.summary.get("sweep"):
        # On a cluster, a variant has a result from each host.
        tried: Counter[str] = Counter()
        for result in judged:
            tried[format_knobs(result.knobs)] += int(result.value("configurations") or 0)
        most, what = max(tried.values(), default=0), phrases.count(len(tried), "variant")
        what = f"{phrases.count(most, 'configuration')} under {what}"
    rest = len(run.results) - len(judged)
    return f"No wrong result in {what}{f'; {rest} more could not run' if rest else ''}."


def _label(run: Run, result: Result) -> str:
    label = phrases.own_knobs(run, result)
    label += f" on {result.host}" if len(run.summary.get("hosts", ())) > 1 else ""
    by_hand = result.details.get("raw") and "layout" in result.knobs
    return f"{label}, set by hand" if by_hand else label


def _texts_that_differ(result: Result) -> int:
    tokens = result.details.get("tokens")
    return int(tokens["calls"] - tokens["same_text"]) if tokens else 0


def _verdict(run: Run, result: Result) -> str:
    if faults := result.details.get("faults"):
        wrong = any(fault.get("wrong", True) for fault in faults)
        return f"{'WRONG' if wrong else 'VARIES'} at {faults[0]['module'] or 'the root'}"
    if "unverified" in result.details:
        return "not verified"
    if score := result.details.get("score"):
        verdict = "scores" if result.details["passed"] else "LOW SCORE:"
        doubt = ", from too few" if score["needed"] else ""
        return f"{verdict} {format_score(score['mean'])}{doubt}"
    words = {"crashed": "CRASHED", "timeout": "HUNG", "failed": "raised", "skipped": "skipped"}
    probes = result.details.get("probes", [])
    amplified = any(float(probe["error"]) > probe["allowed"] for probe in probes)
    flushed = max((probe.get("flushed", 0) for probe in probes), default=0)
    integers = result.details.get("integers", {})
    right = "right in each layer" if amplified or integers.get("mismatched") else "right"
    if any("result" not in finding.evidence for finding in run.findings):
        right = "same as the model"  # It has the fault that is in the model's own code.
    if integers:
        agreeing = integers["total"] - integers["mismatched"]
        right += f", {agreeing:,} of {integers['total']:,} integers agree"
    if "tokens" in result.details:
        right += ", with other tokens" if _texts_that_differ(result) else ", same tokens"
    if any(probe.get("reordered") for probe in probes):
        right += ", ties reordered"
    return words.get(result.status, f"{right}, {flushed} flushed" if flushed else right)


def _strides(result: Result) -> str:
    outputs = list(result.details.get("strides", {}).values())
    if not outputs:
        return "-"
    first, more = outputs[0], f" and {len(outputs) - 1} more" if outputs[1:] else ""
    numbers = f" {tuple(first['strides'])}" if first["strides"] else ""
    return f"{first['layout']}{numbers}{more}"


def _variants(run: Run) -> Table:
    metrics = {"error": "error", "rms": "RMS"}
    metrics |= {"gradient_error": "gradients"} if run.summary.get("grad") else {}
    rows = [
        [
            _label(run, result),
            _verdict(run, result),
            *(phrases.error(result.value(name)) for name in metrics),
            _strides(result),
        ]
        for result in run.results
    ]
    return Table("", ["variant", "verdict", *metrics.values(), "output strides"], rows)


def _sweep(run: Run) -> Table:
    names = ["configurations", "wrong", "crashes", "exceptions"]
    rows = [
        [_label(run, result), *(f"{result.value(name) or 0:.0f}" for name in names)]
        for result in run.results
    ]
    return Table("", ["variant", *names], rows)


def _worst(evidence: dict[str, Any]) -> str:
    got, expected = float(evidence["got"]), float(evidence["expected"])
    output = f" of output{evidence['output']}" if evidence.get("output") else ""
    output += ", a masked position" if evidence.get("masked") else ""
    call = f", in call {evidence['call']} of the module" if evidence.get("call", 1) > 1 else ""
    return (
        f"{evidence['count']} of {evidence['total']}; the worst, {evidence['index']}{output}, "
        f"is {got:.6g} and should be {expected:.6g}{call}"
    )


def _finding(finding: Finding) -> Table:
    evidence, rows = finding.evidence, [["what", finding.message]]
    if finding.rule in ("wrong-result", "precision-loss") and evidence.get("got") is not None:
        rows.append(["elements", _worst(evidence)])
    params = " ".join(f"{k}={v}" for k, v in evidence.get("params", {}).items())
    script = evidence.get("repro")
    if script and "repro_outcome" in evidence:
        script += f" (run once to confirm: it {evidence['repro_outcome']})"
    if evidence.get("repro_holds_data"):
        script = f"{script}; random values hide the fault, so its .pt file HOLDS YOUR DATA"
    for label, text in [
        ("kernel", evidence.get("kernel")),
        ("also under", "; ".join(map(format_knobs, evidence.get("also", [])))),
        ("example", params),
        ("smallest", evidence.get("smallest")),
        ("script", script),
        ("no script", evidence.get("no_repro")),
    ]:
        rows += [[label, text]] if text else []
    return Table(finding.rule, [], rows)


def _why_not(result: Result) -> tuple[str, ...]:
    details, reason = result.details, result.reason or ""
    if result.status == "skipped":
        return () if "unverified" in details else (reason,)
    if result.status != "failed":
        raised = list(details.get("exceptions", {}).items())[:2]
        return tuple(f"{phrases.count(times, 'time')}: {text}" for text, times in raised)
    where = details.get("module") or details.get("running")
    place = f"in module {where}: " if where else ""
    place = f"in the backward pass, {place}" if details.get("backward") else place
    cures = (cure for words, cure in _CURES.items() if words in reason.lower())
    cure, line = next(cures, details.get("hint")), details.get("line")
    reason = reason if len(reason) < 200 else reason.partition(". ")[0]
    return place + reason, *([f"at {line}"] if line else []), *([f"cure: {cure}"] if cure else [])


def _not_judged(run: Run) -> Table:
    labels: dict[tuple[str, ...], list[str]] = {}
    for result in run.results:
        if lines := _why_not(result):
            labels.setdefault(lines, []).append(_label(run, result))
    rows = [["\n".join(names), "\n".join(lines)] for lines, names in labels.items()]
    return Table("Could not run, which is not a wrong result", [], rows)
