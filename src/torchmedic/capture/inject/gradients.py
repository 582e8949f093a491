"""Calls that are made with gradients on. Most only lack `torch.no_grad()`, and take none.

The first such call runs on the original, which shows the outputs that require gradients. Later
ones run on the fast layers, and those outputs get a node that stands for the whole call. If a
backward pass reaches it, the model is restored and the call is computed again.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.runtime.copying import is_torch_hook
from torchmedic.runtime.forward import Forward

if TYPE_CHECKING:
    from torchmedic.capture.inject.delivery import Delivery

_TAKES_GRADIENTS = "the program takes gradients through it"
_IMMUTABLE = (Tensor, bool, int, float, str, type(None))
# For each tensor of an output, whether it requires gradients.
Pattern = list[bool]


class Gradients:
    def __init__(self, delivery: "Delivery") -> None:
        self.delivery = delivery
        self._patterns: dict[Any, Pattern] = {}
        # Why no call of this model can be computed again.
        self.standing_obstacle: str | None = None

    def must_learn(self, module: nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether this call must run on the original, through `learn`."""
        if not torch.is_grad_enabled():
            return False
        if not self.standing_obstacle and not _sources(module, args, kwargs):
            return False
        pattern = self._patterns.get(_kind_of_call(module, args, kwargs))
        if pattern is None:
            return True
        return any(pattern) and bool(self.standing_obstacle or _obstacle(module, args, kwargs))

    def learn(self, module: nn.Module, original: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        obstacle = _obstacle(module, args, kwargs) or self.standing_obstacle
        kind = _kind_of_call(module, args, kwargs)
        held = _held_tensors(module, args, kwargs)
        before = list(map(id, held)), _versions(held)
        output = original()
        pattern = [tensor.requires_grad for tensor in _floats(output)]
        held_after = _held_tensors(module, args, kwargs)
        if (list(map(id, held_after)), _versions(held_after)) != before:
            obstacle = obstacle or "it keeps or changes tensors"
        if obstacle and any(pattern):
            self.delivery.end(
                f"it is called with gradients on, and {obstacle}; if the program takes no "
                "gradients, call it under torch.no_grad()"
            )
            return output
        self._patterns[kind] = pattern
        for tensor in _floats(output):
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(lambda _: self.delivery.end(_TAKES_GRADIENTS))
        return output

    def defer(self, fast: Forward, args: Any, kwargs: Any) -> Any:
        """Make a call of a kind that has been learned, on the fast layers and with no graph."""
        module = fast.module
        sources = _sources(module, args, kwargs)
        pattern = self._patterns.get(_kind_of_call(module, args, kwargs), []) if sources else []
        if not any(pattern):
            with torch.set_grad_enabled(not sources):
                return fast.enter(args, kwargs)
        call = _DeferredCall(self.delivery, fast, args, kwargs)
        with torch.no_grad():
            output = fast.enter(args, kwargs)
        floats = _floats(output)
        if all(pattern):  # Their number may vary, as with one output for each image.
            pattern = [True] * len(floats)
        if len(pattern) != len(floats):
            self.delivery.end("it is called with gradients on, and its outputs differ by call")
            torch.set_rng_state(call.random_state)
            return fast.as_written(*args, **kwargs)
        call.places = [place for place, wanted in enumerate(pattern) if wanted]
        wanted = [floats[place] for place in call.places]
        linked = dict(zip(map(id, wanted), _Recompute.apply(call, wanted, *sources), strict=True))
        return map_tensors(lambda tensor: linked.get(id(tensor), tensor), output)


class _DeferredCall:
    """All that it takes to make a call again."""

    def __init__(self, delivery: "Delivery", fast: Forward, args: Any, kwargs: Any) -> None:
        self.delivery, self.original = delivery, fast.as_written
        self.inputs = tensors((args, kwargs))
        self.arguments = map_tensors(Tensor.detach, (args, kwargs))
        self.versions = _versions(self.inputs)
        self.random_state = torch.get_rng_state()
        self.modes = [(part, part.training) for part in fast.module.modules()]
        self.places: list[int] = []

    def gradients(self, sources: list[Tensor], incoming: tuple[Tensor, ...]) -> tuple[Any, ...]:
        self.delivery.end(_TAKES_GRADIENTS)
        if _versions(self.inputs) != self.versions:
            raise RuntimeError("an input needed for gradient computation was modified in place")
        copies = tensors(self.arguments)
        inputs = [c for c, t in zip(copies, self.inputs, strict=True) if t.requires_grad]
        for tensor in inputs:
            tensor.requires_grad_(True)
        args, kwargs = self.arguments
        modes_now = [(part, part.training) for part, _ in self.modes]
        with torch.enable_grad(), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(self.random_state)
            _set_modes(self.modes)
            try:
                floats = _floats(self.original(*args, **kwargs))
            finally:
                _set_modes(modes_now)
        outputs = [floats[place] for place in self.places]
        targets = [*inputs, *sources[len(inputs) :]]
        return torch.autograd.grad(outputs, targets, incoming, allow_unused=True)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _DeferredCall, outputs: list[Tensor], *sources: Tensor) -> Any:
        ctx.call, ctx.sources = call, list(sources)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        return None, None, *ctx.call.gradients(ctx.sources, incoming)


def _set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for module, mode in modes:
        module.training = mode


def _sources(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    """What gradients could flow to: inputs, and then weights."""
    return [t for t in (*tensors((args, kwargs)), *module.parameters()) if t.requires_grad]


def _floats(output: Any) -> list[Tensor]:
    return [t for t in tensors(output) if t.is_floating_point() or t.is_complex()]


def _kind_of_call(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What may decide which outputs there are, and which of them require gradients."""
    switches = [v if v is None or type(v) is bool else type(v) for v in (*args, *kwargs.values())]
    weights = [weight.requires_grad for weight in module.parameters()]
    inputs = any(tensor.requires_grad for tensor in tensors((args, kwargs)))
    return id(module), *kwargs, *switches, *weights, inputs


def _obstacle(module: nn.Module, args: Any, kwargs: Any) -> str | None:
    """Why the call could not be computed again later, or should not wait for that."""
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if not _is_plain_data((args, kwargs)):
        return "it is given an object that it may change"
    if any(t.requires_grad and t.is_leaf for t in tensors((args, kwargs))):
        return "an input requires them"
    for part in module.modules():
        hooks = [*part._backward_hooks.values(), *part._backward_pre_hooks.values()]
        hooks += [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
        if part is not module and not all(map(is_torch_hook, hooks)):
            return "it has hooks"
    return None


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _IMMUTABLE)


def _held_tensors(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    """The inputs, the buffers, and the tensors that modules keep in attributes."""
    held = [*tensors((args, kwargs)), *module.buffers()]
    for part in module.modules():
        # Weight norm and pruning keep the weight that they compute on each call.
        if not any(map(is_torch_hook, part._forward_pre_hooks.values())):
            kept = [v for v in vars(part).values() if isinstance(v, Tensor | list | tuple | dict)]
            held += tensors(kept)
    return held


def _versions(given: list[Tensor]) -> list[int]:
    return [0 if tensor.is_inference() else tensor._version for tensor in given]
