"""Judges one variant of a model on one input: the whole output first, and then its layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import Flat, difference, flatten, snapshot
from torchmedic.calls.generators import seed_all
from torchmedic.calls.layout import is_dense
from torchmedic.calls.trees import leaves, tensors
from torchmedic.core.faults import Difference
from torchmedic.records.protocol.verify import CheckOptions, GradientReport, OutputReport, Strides
from torchmedic.runtime.context import MISMATCH
from torchmedic.worker.call import Call
from torchmedic.worker.generation import first_steps
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.repeatable import buffers_kept
from torchmedic.worker.settling import graphs_of, mismatches, settled, switches_of, versions_for
from torchmedic.worker.verify.blame import LayerCheck, innermost, new_fault
from torchmedic.worker.verify.comparison import compare
from torchmedic.worker.verify.expected import Expected, layouts_of, types_of
from torchmedic.worker.verify.gradients import GradientCheck, differentiate
from torchmedic.worker.verify.quantized import check_quantized_layers
from torchmedic.worker.verify.reference import References
from torchmedic.worker.verify.side_effects import SideEffects

# How many of the layers before an exception are remembered as its possible causes.
_RECENT = 4
# Layers are checked alone while a prompt is read and in the next steps. Later ones repeat those.
_CHECKED_STEPS = 3
# Only a NaN or an infinity in place of a number is a larger error than this.
_ANY_FINITE_ERROR = 1e30


def origins_of(model: nn.Module) -> dict[nn.Module, str]:
    """For a model whose modules each stand for their namesake."""
    return {module: name for name, module in model.named_modules()}


def _describe_strides(tensor: Tensor) -> Strides:
    if not is_dense(tensor):
        layout = "blocked" if tensor.is_mkldnn else "nested" if tensor.is_nested else "sparse"
        return {"shape": None, "strides": None, "layout": layout}
    last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
    layout = "contiguous" if tensor.is_contiguous() else "channels_last" if last else "strided"
    return {"shape": list(tensor.shape), "strides": list(tensor.stride()), "layout": layout}


def strides(named: Mapping[str, Any]) -> dict[str, Strides]:
    return {name: _describe_strides(t) for name, t in named.items() if isinstance(t, Tensor)}


@dataclass
class VariantCheck:
    """`model` is the variant; `origins` say what its modules stand for in `references.model`."""

    model: nn.Module
    origins: Mapping[nn.Module, str]
    references: References
    call: Call
    options: CheckOptions
    prepare: Callable[[Call], Call] = lambda call: call
    note: Callable[..., None] = lambda **info: None
    # Shared by the checks of one variant on several inputs.
    side_effects: SideEffects | None = None

    @property
    def _is_graph(self) -> bool:
        return bool(graphs_of(self.model))

    def _input(self) -> Call:
        seed_all()
        return self.prepare(self.call.copy())

    @contextmanager
    def _announced(self) -> Iterator[None]:
        """Keep the parent told of the innermost module that runs, in case it never returns."""
        layers, stack = set(innermost(self.origins)), [(False, "")]
        # The latest layers whose output was not contiguous, on which a `view` may then fail.
        recent: list[str] = []

        def announce(module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
            stack.append((module in layers, self.origins[module]))
            self.note(running=stack[-1][1], in_layer=stack[-1][0])
            output = call.to(forward)
            is_layer, name = stack.pop()
            layouts = {_describe_strides(tensor)["layout"] for tensor in tensors(output)}
            if is_layer and layouts - {"contiguous"}:
                recent[:] = [name, *recent[: _RECENT - 1]]
            self.note(running=stack[-1][1], in_layer=stack[-1][0], recent=recent)
            return output

        with intercepted(self.origins, announce):
            yield

    def _run(self, announced: bool) -> tuple[Call, Any, Flat]:
        """The input after the call, the output, and a snapshot of the output."""
        used = self._input()
        with self._announced() if announced else nullcontext(), buffers_kept(self.model):
            output = used.to(self.model)
            return used, output, snapshot(flatten(output))

    @torch.inference_mode()
    def outputs(self, expected: Expected) -> OutputReport:
        tolerance = self.options.tolerance
        allowed = _ANY_FINITE_ERROR if self.options.scored else tolerance or expected.allowed

        def distance(values: Flat, reference: Flat) -> Difference:
            found = compare(values, reference, allowed, expected.masks, count_masked=not tolerance)
            if self.options.scored:  # Other labels, or another number of boxes, are the metric's.
                return Difference() if found.problem else replace(found, integers=0, mismatched=0)
            return found

        # The call that counts is the one that nothing watches. A watched call goes before it,
        # which names the module in a crash. A kernel that reads stale memory may be right once.
        watched = None
        if self.options.twice:
            watched = self._run(announced=self.options.inside_graphs or not self._is_graph)[2]
        used, output, values = settled(self.model, lambda: self._run(announced=False))
        whole = distance(values, expected.outputs)
        report = OutputReport(
            whole, allowed, strides=strides({f"output{path}": v for path, v in leaves(output)})
        )
        problem = self._unlike(output, expected)
        if self.side_effects:
            problem = self.side_effects.check(self.call, used, output, values) or problem
        if watched is None and whole.exceeds(allowed) and not tolerance:
            watched = self._run(announced=True)[2]
        varies = 0.0
        if watched is not None:
            gap = difference(watched, values)
            report = replace(report, repeatable=not gap.size)
            if gap.size:
                other = distance(watched, expected.outputs)
                whole = max(whole, other, key=lambda found: found.size)
                varies = gap.size if gap.problem else distance(watched, values).size
        if problem and not whole.problem:
            whole = replace(whole, problem=problem)
        del used, output, values, watched
        report = replace(report, whole=whole)
        if self.options.layers and (faults := check_quantized_layers(self.model, self._input())):
            return replace(report, faults=faults)
        report = self._blame(report, expected, varies if varies > allowed else 0.0, bool(problem))
        if self._is_graph and whole.exceeds(allowed) and not (tolerance or report.faults):
            self._make_graphs_again()
        if differing := mismatches(self.model):
            found = replace(whole, problem=MISMATCH)
            faults = [new_fault(self.references, name, found, allowed) for name in differing]
            return replace(report, faults=faults, undecided=None)
        return report

    def _make_graphs_again(self) -> None:
        """Layers that are right alone do not excuse a graph of them, so it faces its own check."""
        for graphs in graphs_of(self.model):
            graphs.kinds.clear()
        versions_for(self.model, self._input())

    def _unlike(self, output: Any, expected: Expected) -> str | None:
        """How the output differs from the original's in more than its values."""
        if expected.types is not None and types_of(output) != expected.types:
            return f"the output's types are {types_of(output)}, not {expected.types}"
        if self.options.same_layout and layouts_of(output) != expected.layouts:
            return f"the output's dimension orders are {layouts_of(output)}, not {expected.layouts}"
        return None

    def _check_layers(
        self, modules: list[nn.Module], expected: Expected, hand_on: bool, twice: bool
    ) -> LayerCheck:
        origins = {**self.origins, self.model: ""}
        wrapper = None if self.model in self.origins else self.model
        check = LayerCheck(
            self.references, origins, self.options, expected.masks, wrapper, hand_on, twice
        )
        call = self._input()
        if call.generates and not (hand_on or twice):
            call = first_steps(call, _CHECKED_STEPS)
        with self._announced():
            check.run(self.model, call, list(dict.fromkeys(modules)))
        return check

    def _blame(
        self, report: OutputReport, expected: Expected, varies: float, certain: bool
    ) -> OutputReport:
        """Add the faults. With `certain`, the whole is wrong in a way that no rounding explains."""
        options, layers = self.options, innermost(self.origins)
        wrong = report.whole.exceeds(report.allowed)
        suspect = wrong or bool(varies)
        root = new_fault(self.references, "", report.whole, report.allowed)
        blame_root = replace(report, faults=[replace(root, wrong=wrong, varies=varies)])
        if options.tolerance and not (suspect and options.thorough):
            return blame_root if suspect else report
        if not suspect:
            if not options.layers or (self._is_graph and not options.inside_graphs):
                return report
            return replace(report, faults=self._check_layers(layers, expected, False, False).faults)
        if certain or options.tolerance or expected.agreement == "unfaithful":
            faults = self._check_layers(layers, expected, False, bool(varies)).faults
            return replace(report, faults=faults) if faults else blame_root

        # Each layer hands on its reference's output. Then the whole is right again, unless a
        # layer or the code between the layers is at fault.
        check = self._check_layers([*layers, self.model], expected, True, bool(varies))
        if in_layers := [fault for fault in check.faults if fault.module]:
            return replace(report, faults=in_layers)
        if self.model in check.random:
            return replace(report, undecided="its output depends on random numbers")
        if check.faults:
            deeper = self._check_layers([*self.origins, self.model], expected, True, bool(varies))
            return replace(report, faults=deeper.faults or check.faults)
        if varies or self.model not in check.checked:
            return blame_root
        if check.sensitive:
            why = f"its output is off by {report.whole.size:.2g}, and rounding alone may do that"
            return replace(report, undecided=why)
        if expected.agreement is not None:
            return report  # The model only amplifies rounding.
        # So far the variant has only been seen to agree with a copy of the user's model.
        if not self.references.copies_faithfully(self.call):
            return blame_root
        return replace(report, changes_answers=self._original_has_a_wrong_layer())

    def _original_has_a_wrong_layer(self) -> bool:
        original = self.references.model
        origins = origins_of(original)
        check = LayerCheck(self.references, origins, self.options)
        seed_all()
        check.run(original, self.call.copy(), innermost(origins))
        return bool(check.faults)

    def gradients(self) -> GradientReport:
        """Check each module's gradients, and then differentiate the whole for its strides."""
        check = GradientCheck(self.references, self.origins, self.note)
        check.name_kernels, check.tolerance = self.options.thorough, self.options.tolerance or 0.0
        with ExitStack() as stack:
            # A variant's switches must hold during the backward pass too.
            for context in switches_of(self.model):
                stack.enter_context(context())
            check.run(self.model, self._input())
            self.note(running=None, backward=True)
            if not check.checked:
                return GradientReport(None)
            found = differentiate(self.model, self._input(), [], hooks=True)
        return GradientReport(check.error, check.faults, strides(found))
