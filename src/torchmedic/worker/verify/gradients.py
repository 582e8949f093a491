"""Gradients, module by module.

A whole model's gradients cannot be compared: honest rounding flips a ReLU here and there, and each
flip changes all that lies before it. So each module's own code is differentiated alone, with its
children replaced by the outputs that they gave.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.difference import (
    allowed_error,
    dense,
    difference,
    largest,
)
from torchmedic.calls.generators import Generators
from torchmedic.calls.layout import is_dense
from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.faults import Difference, Fault
from torchmedic.worker.call import Call, own_copy
from torchmedic.worker.hooks import intercepted
from torchmedic.worker.profile.onednn_log import watch_kernels
from torchmedic.worker.repeatable import buffers_kept
from torchmedic.worker.verify.blame import new_fault
from torchmedic.worker.verify.reference import (
    References,
    plain_kernels,
    plain_tensor,
    without_hooks,
)

# The name of each child that a module called, and what that child returned, in order.
Replies = list[tuple[str, Any]]
# A gradient that should be 0 holds rounding errors, up to this share of the module's largest.
_NOISE = 1e-5


def _weighted_sum(output: Tensor, number: int) -> Tensor:
    """The weights are the same in every dtype, and are laid out as `output` is.

    They are the gradient that reaches `output`. Their mean keeps sums from cancelling.
    """
    generator = torch.Generator().manual_seed(number)
    values = (torch.randn(output.shape, generator=generator) + 0.5).bfloat16()
    output = output.to_dense() if output.is_mkldnn else output
    return (output * torch.empty_like(output).copy_(values)).sum().real


@contextmanager
def _trainable(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    weights = {name: p for name, p in module.named_parameters() if p.is_floating_point()}
    frozen = [weight for weight in weights.values() if not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield dict(weights)
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def differentiate(
    module: nn.Module,
    call: Call,
    replies: Replies,
    convert: Callable[[Tensor], Tensor] = own_copy,
    hooks: bool = False,
) -> dict[str, Tensor]:
    """The gradients of the inputs, the weights and the `replies`, which stand in for children."""
    sources: dict[str, Tensor] = {}
    sinks: list[Tensor] = []
    pending = iter(replies)

    def source(label: str) -> Callable[[Tensor], Tensor]:
        def make(tensor: Tensor) -> Tensor:
            tensor = convert(tensor)
            if not tensor.is_floating_point() or not (tensor.is_mkldnn or is_dense(tensor)):
                return tensor
            taken = sum(name.startswith(label) for name in sources)
            sources[f"{label} {taken}" if taken else label] = tensor.requires_grad_()
            return tensor.clone()  # The module may write to it.

        return make

    def reply(child: nn.Module, forward: Callable[..., Any], given: Call) -> Any:
        sinks.extend(tensor.clone() for tensor in tensors(given) if tensor.requires_grad)
        name, output = next(pending)
        return map_tensors(source(f"output of {name}"), output)

    children = {module.get_submodule(name) for name, _ in replies}
    with torch.enable_grad(), _trainable(module) as weights, buffers_kept(module):
        with intercepted(children, reply):
            output = call.copy(source("input")).to(module if hooks else without_hooks(module))
        sinks += [tensor for tensor in tensors(output) if tensor.requires_grad]
        sources |= weights
        if not (sinks and sources):
            return {}
        losses = [_weighted_sum(sink, number) for number, sink in enumerate(sinks)]
        found = torch.autograd.grad(losses, list(sources.values()), allow_unused=True)
    return {name: grad for name, grad in zip(sources, found, strict=True) if grad is not None}


@contextmanager
def _in_the_state_of(module: nn.Module, twin: nn.Module) -> Iterator[None]:
    """A module that trains has by now changed its buffers, such as those of spectral norm."""
    with buffers_kept(twin):
        theirs = dict(twin.named_buffers(recurse=False)) if module.training else {}
        for name, buffer in module.named_buffers(recurse=False):
            if name in theirs and theirs[name].shape == buffer.shape:
                theirs[name].copy_(buffer.detach())
        yield


@dataclass
class GradientCheck:
    """After `run`, `faults` lists the modules with a wrong gradient, and `error` is the worst."""

    references: References
    origins: Mapping[nn.Module, str]
    note: Callable[..., None]
    name_kernels: bool = False
    tolerance: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    error: float = 0.0
    checked: int = 0
    _stack: list[list[tuple[nn.Module, Any]]] = field(default_factory=lambda: [[]])
    _busy: bool = False

    def run(self, model: nn.Module, call: Call) -> None:
        # With gradients on, as in training, torch's layers keep off their inference paths.
        with intercepted(self.origins, self._intercept), buffers_kept(model), _trainable(model):
            call.to(model)

    def _intercept(self, module: nn.Module, forward: Callable[..., Any], call: Call) -> Any:
        if self._busy:
            return call.to(forward)
        before = call.copy()
        self._stack.append([])
        output = call.to(forward)
        names = {child: name for name, child in module.named_modules() if name}
        replies = [(names[child], reply) for child, reply in self._stack.pop() if child in names]
        self._stack[-1].append((module, map_tensors(own_copy, output)))
        if type(module) is not nn.Sequential:
            self._busy = True
            self._check(module, before, replies)
            self._busy = False
        return output

    def _reference(
        self, module: nn.Module, call: Call, replies: Replies, exact: bool
    ) -> dict[str, Tensor] | None:
        dtype, generators = self.references.compute_dtype(exact), Generators()
        try:
            with plain_kernels():
                twin = self.references.twin(self.origins[module], exact)
                with _in_the_state_of(module, twin):
                    found = differentiate(twin, call, replies, lambda t: plain_tensor(t, dtype))
        except Exception:  # It has no derivative, or no kernel in this type.
            return None
        return None if generators.drawn() else found

    def _check(self, module: nn.Module, call: Call, replies: Replies) -> None:
        origin = self.origins[module]
        plain = self._reference(module, call, replies, False)
        if not plain:
            return
        exact = self._reference(module, call, replies, True) or plain
        self.note(running=origin, backward=True)
        got = differentiate(module, call, replies)
        self.checked += 1
        worst: tuple[float, str, Difference, float] | None = None
        noise = _NOISE * max(largest(dense(gradient)) for gradient in exact.values())
        for name, expected in exact.items():
            reference = [("", dense(expected))]
            rounded = dense(plain[name]).to(self.references.dtype)
            plain_error = difference([("", rounded)], reference).error
            allowed = max(self.tolerance, allowed_error(self.references.dtype, plain_error))
            ours = dense(got[name]) if name in got else torch.zeros_like(rounded)
            if max(largest(ours), largest(dense(expected))) <= noise:
                continue
            found = difference([("", ours)], reference, allowed)
            if allowed < 1:  # Else rounding is all that there is to compare.
                self.error = max(self.error, found.error)
                if found.error > allowed and (not worst or found.error > worst[0]):
                    worst = found.error, name, found, allowed
        if worst:
            with watch_kernels(self.name_kernels) as kernels:
                differentiate(module, call, replies)
            fault = new_fault(self.references, origin, worst[2], worst[3])
            self.faults.append(replace(fault, gradient=worst[1], kernel=", ".join(kernels) or None))
        self.note(running=None, backward=False)
