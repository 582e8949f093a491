"""What this machine and its torch offer."""

from torchmedic.catalog.knobs import all_knobs
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records.protocol.load import InspectTorch


def inspect_machine(session: Session) -> None:
    try:
        with session.worker({}, fresh=True) as process:
            session.run.summary["torch"] = session.call(process, InspectTorch())
    except Failure as failure:
        raise TorchmedicError(f"torch does not load: {failure.reason}") from failure
    missing = session.run.summary["unavailable"] = {}
    for knob in all_knobs().values():
        for value in set(knob.choices) - {knob.default}:
            try:
                knob.environment(value, {})
            except Unavailable as error:
                missing[f"{knob.name}={value}"] = "; ".join(
                    filter(None, [error.message, error.hint])
                )
