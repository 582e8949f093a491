"""`torchmedic.assert_equivalent`: the gate's comparison, in the caller's own process."""

from typing import Any

import torch
from torch import nn

from torchmedic.core.errors import TorchmedicError
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.plan import Origin
from torchmedic.rewrite.structure import structure_hash
from torchmedic.worker.load.requests import Call, as_calls
from torchmedic.worker.verify.blame import Fault
from torchmedic.worker.verify.difference import allowed_error
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.repeatable import Generators, buffers_kept, copy_call, seed_all
from torchmedic.worker.verify.verdict import VariantCheck


def assert_equivalent(
    model: nn.Module, other: nn.Module, inputs: Any, *, tolerance: float | None = None
) -> None:
    """Raise AssertionError unless `other` gives what `model` gives in float64, within rounding.

    `inputs` is a tensor, a tuple of arguments, a dict of keyword arguments, or a list of those.
    `tolerance` replaces the allowed error, relative to the largest output, for a lossy `other`.
    """
    __tracebackhide__ = True
    for given in (model, other):
        if not isinstance(given, nn.Module):
            kind = type(given).__name__
            raise TorchmedicError(f"assert_equivalent() takes two nn.Modules, not a {kind}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise TorchmedicError(f"tolerance {tolerance} is out of range", "give between 0 and 1")
    calls, generators = as_calls(inputs), Generators()
    modes = {module: module.training for given in (model, other) for module in given.modules()}
    try:
        for module in modes:
            module.training = False
        floats = (t.dtype for t in tensors(calls[0]) if t.is_floating_point())
        references = References(model, next(floats, None))
        for number, call in enumerate(calls):
            if problem := _compare(references, other, call, tolerance):
                raise AssertionError(f"on input {number}, {problem}" if calls[1:] else problem)
    finally:
        generators.restore()
        for module, training in modes.items():
            module.training = training


def _compare(
    references: References, other: nn.Module, call: Call, tolerance: float | None
) -> str | None:
    model = references.model
    # Only a model of the same structure has layers that can be checked against their namesakes.
    alike = structure_hash(model) == structure_hash(other)
    origins = {module: Origin(name) for name, module in other.named_modules()} if alike else {}
    with torch.inference_mode():
        seed_all()
        expected, plain_error = references.expect(Origin(""), call, float64=True)
        with buffers_kept(model), buffers_kept(other):
            theirs, ours = (
                [t.dtype for t in tensors(copy_call(call).to(m))] for m in (model, other)
            )
    if not theirs:
        raise TorchmedicError("the model returns no tensor, so nothing can be compared")
    allowed = allowed_error(references.dtype, plain_error or 0)
    if tolerance is None and allowed >= 1:
        raise TorchmedicError(
            f"rounding alone changes the output by {plain_error:.2g}, so anything would pass",
            "give other inputs, or a tolerance",
        )
    trial = VariantCheck(other, origins, references, call, tolerance=tolerance)
    report = trial.outputs(expected, allowed, layers=alike)
    if report["faults"]:
        return _explain(report["faults"][0])
    if ours != theirs and tolerance is None:
        return f"the output's dtypes are {ours}, not {theirs}"
    return f"the outputs differ, and {report['unjudged']}" if "unjudged" in report else None


def _explain(fault: Fault) -> str:
    where = f"module {fault['module']} ({fault['type']})" if fault["module"] else "the output"
    if fault["problem"]:
        return f"{where} differs: {fault['problem']}"
    if not fault["wrong"]:
        return f"{where} differs by {fault['varies']:.2g} between two calls"
    return (
        f"{where} is off by {fault['error']:.2g} of its largest value, where "
        f"{fault['allowed']:.2g} is allowed: {fault['count']} of {fault['total']} elements differ, "
        f"and output{fault['output']}{fault['index']} is {fault['got']:.6g}, "
        f"not {fault['expected']:.6g}"
    )
