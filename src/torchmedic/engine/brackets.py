"""`--input [3x480x640]` is a list of one tensor, or for a model that takes no list, one shape.

The first release read it as a shape, and commands that were written for that keep working.
"""

from dataclasses import replace

from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.records.protocol.load import InspectModel
from torchmedic.workloads.shapes import parse_inputs
from torchmedic.workloads.workload import Workload

_NOTE = "The model takes no list, so the brackets of --input were read as part of one shape."


def settle_brackets(session: Session, workload: Workload) -> Workload:
    """Where neither reading fits, the list stays, and its error is the one that the user gets."""
    specs = parse_inputs(workload.inputs)
    if {spec.in_list for spec in specs if spec.in_list} != {"first"} or _runs(session, workload):
        return workload
    as_shapes = replace(workload, inputs=[str(replace(spec, in_list=None)) for spec in specs])
    if not _runs(session, as_shapes):
        return workload
    if _NOTE not in session.run.notes:
        session.run.notes.append(_NOTE)
    return as_shapes


def _runs(session: Session, workload: Workload) -> bool:
    knobs = session.settings.fixed_knobs
    try:
        with session.worker(knobs) as process:
            session.call(process, InspectModel(workload, knobs))
    except Failure:
        return False
    return True
