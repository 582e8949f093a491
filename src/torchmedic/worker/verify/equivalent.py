"""`torchmedic.assert_equivalent`: the accuracy check's comparison, in the caller's own process."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.generators import Generators
from torchmedic.calls.trees import tensors
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.faults import Fault
from torchmedic.records.protocol.verify import CheckOptions
from torchmedic.worker.call import Call
from torchmedic.worker.load.requests import as_calls
from torchmedic.worker.repeatable import run_once
from torchmedic.worker.verify.confirm import confirm
from torchmedic.worker.verify.expected import Expected, ask_original, types_of
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.side_effects import SideEffects
from torchmedic.worker.verify.verdict import VariantCheck, origins_of


def assert_equivalent(
    model: nn.Module, other: nn.Module, inputs: Any, *, tolerance: float | None = None
) -> None:
    """Raise AssertionError unless `other` gives what `model` gives, within rounding.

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
        for given in (model, other):
            with suppress(NotImplementedError):  # An exported program has its mode built in.
                given.eval()
        floats = (t.dtype for t in tensors(calls[0]) if t.is_floating_point())
        references, side_effects = References(model, next(floats, None)), SideEffects(model)
        compared = 0
        for number, call in enumerate(calls):
            original = ask_original(model, call, references.dtype)
            sizes = [value.numel() for _, value in original.outputs if isinstance(value, Tensor)]
            if not sizes:
                raise TorchmedicError("the model returns no tensor, so nothing can be compared")
            compared += sum(sizes)
            if problem := _compare(references, other, call, original, tolerance, side_effects):
                raise AssertionError(f"on input {number}, {problem}" if calls[1:] else problem)
        if not compared:
            raise TorchmedicError(
                "the model's outputs are empty, so nothing was compared",
                "give an input for which the model returns something",
            )
    finally:
        generators.restore()
        for module, training in modes.items():
            module.training = training


def _outline(model: nn.Module) -> list[tuple[str, str]]:
    return [(name, type(module).__name__) for name, module in model.named_modules()]


def _compare(
    references: References,
    other: nn.Module,
    call: Call,
    original: Expected,
    tolerance: float | None,
    side_effects: SideEffects,
) -> str | None:
    expected, _ = confirm(references, call, original, float64=True)
    # Only a model of the same structure has layers that can be checked against their namesakes.
    alike = _outline(references.model) == _outline(other)
    options = CheckOptions(layers=alike, tolerance=tolerance)
    check = VariantCheck(other, origins_of(other) if alike else {}, references, call, options)
    check.side_effects = side_effects
    report = check.outputs(replace(expected, types=None))
    if report.faults:
        return _explain(report.faults[0])
    if report.undecided:
        return f"the outputs differ: {report.undecided}"
    if tolerance is None and original.types:
        with torch.inference_mode():
            _, *dtypes = types_of(run_once(other, call)[0])
        if dtypes != original.types[1:]:
            return f"the output's dtypes are {dtypes}, not {original.types[1:]}"
    return None


def _explain(fault: Fault) -> str:
    where, found = fault.where if fault.module else "the output", fault.difference
    if found.problem:
        return f"{where} differs: {found.problem}"
    if not fault.wrong:
        return f"{where} differs by {fault.varies:.2g} between two calls"
    elements = (
        f"{found.count} of {found.total} elements differ, "
        f"and {found.position} is {found.got:.6g}, not {found.expected:.6g}"
    )
    if found.error <= fault.allowed:
        return f"{where} has other integers: {elements}"
    return (
        f"{where} is off by {found.error:.2g} of its largest value, where "
        f"{fault.allowed:.2g} is allowed: {elements}"
    )
