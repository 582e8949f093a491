"""A run on example inputs, which shows whether the model is a pure function of them."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchmedic.calls.trees import map_tensors, tensors
from torchmedic.core.errors import Unavailable
from torchmedic.graph.trace.lookups import announced_lookups
from torchmedic.graph.trace.state import State
from torchmedic.graph.trace.watch import Watch
from torchmedic.runtime.copying import is_torch_hook
from torchmedic.runtime.runtimes.flat import Flat
from torchmedic.runtime.switches import fastpath_off


@dataclass(frozen=True)
class TrialRun:
    # The output, with an empty tensor in the place of each tensor.
    template: Any
    # For each input that holds ids, by its index, the size of the table that they look up.
    table_sizes: dict[int, int]
    # Of the copy. It has the functions that ran, and the names that they looked up.
    state: State


class _Lookups(TorchFunctionMode):
    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self._inputs = {x.data_ptr(): (index, x.numel()) for index, x in enumerate(inputs)}
        self.table_sizes: dict[int, int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding:
            index, count = self._inputs.get(args[0].data_ptr(), (0, None))
            if count == args[0].numel():
                self.table_sizes[index] = len(args[1])
        return func(*args, **(kwargs or {}))


def run_trial(flat: Flat) -> TrialRun:
    """`flat` is a copy that may be spoilt."""
    example = flat.example_inputs()
    with torch.random.fork_rng(devices=[]):
        generator = torch.get_rng_state()
        flat.nested(*flat.example_inputs())  # It may initialise something once.
        watch = Watch(State([flat.model], {}), stops=False)
        held = [*example, *flat.model.buffers(), *flat.model.parameters()]
        versions = [tensor._version for tensor in held]
        with fastpath_off():
            with announced_lookups(watch.note_lookup):
                watch.run(flat.nested, *example)
            changes = watch.state.changes()
        if watch.objection:
            raise Unavailable(f"{watch.objection.reason}, which a runtime would not repeat")
        recomputed = [
            vars(m)
            for m in flat.model.modules()
            if any(map(is_torch_hook, m._forward_pre_hooks.values()))
        ]
        changes = [
            guard for guard in changes if all(guard.owner is not each for each in recomputed)
        ]
        if watch.fault or changes or versions != [tensor._version for tensor in held]:
            raise Unavailable(
                "the model changes its state or its inputs, which a runtime would not"
            )
        output = flat.nested(*example)
        again = flat(*example)
        with _Lookups(example) as lookups:
            flat(*example)
        drew = not torch.equal(generator, torch.get_rng_state())
    pairs = zip(tensors(output), again, strict=True)
    if drew or not all(map(_agree, pairs)):
        raise Unavailable("the model draws random numbers, which a runtime would not repeat")
    template = map_tensors(lambda tensor: tensor.new_empty(0), output)
    return TrialRun(template, lookups.table_sizes, watch.state)


def _agree(pair: tuple[Tensor, Tensor]) -> bool:
    one, other = pair
    return one.shape == other.shape and bool(torch.isclose(one, other, equal_nan=True).all())
