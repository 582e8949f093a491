"""Finds the knob values that findings would advise, but that would do nothing to this model."""

from collections.abc import Sequence

from torchmedic.catalog.knobs import environment
from torchmedic.core.errors import Unavailable
from torchmedic.engine.session import Session
from torchmedic.records.run import Finding, format_knobs


def find_idle_knobs(session: Session, findings: Sequence[Finding]) -> dict[str, str]:
    """The reason for each such value, by its text."""
    idle, results = {}, session.run.results
    working = {setting for r in results if r.status == "ok" for setting in r.knobs.items()}
    for result in results:
        name = result.details.get("knob")
        if name in result.knobs and (name, result.knobs[name]) not in working:
            text = format_knobs({name: result.knobs[name]})
            idle[text] = (result.reason or "").removeprefix(f"{text} has no effect: ")
    for fix in (fix for finding in findings for fix in finding.evidence["proposed"]):
        for name, value in fix.items():
            try:
                environment({name: value}, session.launcher.base_environment)
            except Unavailable as error:
                idle[format_knobs({name: value})] = error.message
    return idle
