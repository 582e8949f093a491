"""What this machine and its torch offer."""

from torchmedic.catalog.knobs import all_knobs
from torchmedic.core.errors import Unavailable
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.protocol.load import InspectTorch
from torchmedic.records.run import Run


def inspect_machine() -> Run:
    with Session("env", parse_settings()) as session:
        try:
            with session.worker({}, fresh=True) as process:
                session.run.summary["torch"] = session.call(process, InspectTorch())
        except Failure as failure:
            raise failure.as_error("torch does not load: ") from failure
    missing = session.run.summary["unavailable"] = {}
    for knob in all_knobs().values():
        for value in knob.choices[1:]:
            try:
                knob.environment(value, {})
            except Unavailable as error:
                reasons = filter(None, [error.message, error.hint])
                missing[f"{knob.name}={value}"] = "; ".join(reasons)
    return session.run
