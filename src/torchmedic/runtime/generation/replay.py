"""Hands the cache from one step's graph straight to the next, and grows it in place.

This is for steps between which none of the program's code runs. Nothing can then change what the
guards have seen, or look at the cache, until `settle` has made that what torch would have made.
"""

import sys
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from torchmedic.graph.program import Growth
from torchmedic.graph.trace.objects import Flat
from torchmedic.runtime.context import ModuleCall
from torchmedic.runtime.model import Runtime
from torchmedic.runtime.serving.kinds import Kind
from torchmedic.runtime.serving.version import Version

# A cache that is full gets room for a quarter as many tokens again, and at least for so many.
_MIN_ROOM = 64


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )


def is_direct(runtime: Runtime, call: ModuleCall, caller: Any) -> bool:
    """Whether nothing stands between the frame `caller` and the graph that now serves its call."""
    frame = sys._getframe()
    while frame is not caller:
        name = str(frame.f_globals.get("__name__"))
        if not (name == torch_module.__name__ or name.startswith("torchmedic.")):
            return False
        frame = frame.f_back  # type: ignore[assignment]
    is_wrapped = runtime.contexts or runtime.wrappers or runtime.root_site.wrappers
    return call.module is runtime.root and not (is_wrapped or has_hooks(call.module))


class Replay:
    def __init__(
        self, runtime: Runtime, kind: Kind, version: Version, arguments: Flat, results: list[Any]
    ) -> None:
        """Of a step that the graph has served."""
        self._context, self._kind, self._version = runtime.context, kind, version
        self._arguments, self._results = arguments, results
        self._program = version.lowered.program
        # By a growth's register: the tensor whose start the cache is. None until it is needed.
        self._rooms: dict[int, Tensor | None] = {}
        self._has_moved = False

    def connect(self, inputs: dict[str, Any], given: list[str], logits: Tensor) -> bool:
        """Finds where the next step's leaves come from. `given` names those that the loop makes."""
        after = Flat(self._arguments.objects[0])
        results = {id(each): index for index, each in enumerate(self._results)}
        positions = {id(each): position for position, each in enumerate(after.leaves)}
        # Equal numbers are one object, so nothing would show which result has gone where.
        if not all(isinstance(each, Tensor) for each in self._results) or id(logits) not in results:
            return False
        if after.key != self._arguments.key or self._version.trace.stores:
            return False
        self._objects, self._leaves, self._logits = after.objects, after.leaves, results[id(logits)]
        self._given = {name: positions[id(inputs[name])] for name in given}
        self._carried = {positions[each]: results[each] for each in positions.keys() & results}
        del self._arguments
        for register, position, _ in self._program.growths:
            index = self._carried.get(position)
            if index is not None and self._program.outputs[index] == register:
                self._rooms[register] = None
        return not (torch.is_grad_enabled() or self._version.enters_inference_mode)

    def step(self, inputs: dict[str, Any]) -> Tensor | None:
        """The logits, or None if the model has to be called after all."""
        start, leaves, version = perf_counter(), self._leaves, self._version
        for position, index in self._carried.items():
            leaves[position] = self._results[index]
        for name, position in self._given.items():
            leaves[position] = inputs[name]
        if not version.lowered.weights.hold() or version.is_due(leaves):
            return None
        results = self._program.run(leaves, self._context.seconds, self._lengthen)
        if results is None:
            return None
        self._results = results
        if self._has_moved:  # The cache would keep its old memory alive.
            version.trace.finish(self._objects, results)
            self._has_moved = False
        self._kind.used += perf_counter() - start
        self._context.counts.whole += 1
        logits: Tensor = results[self._logits]
        return logits

    def _lengthen(self, growth: Growth, old: Tensor) -> Tensor:
        if growth.register not in self._rooms:
            return growth.allocate(old)
        room, length = self._rooms[growth.register], old.size(growth.dim)
        if room is None or room.size(growth.dim) == length:
            room = self._rooms[growth.register] = growth.allocate(old, max(_MIN_ROOM, length // 4))
            self._has_moved = True
        return room.narrow(growth.dim, 0, length + 1)

    def settle(self) -> None:
        """Store in the cache what the last step has left, in tensors of their own."""
        for index, register in enumerate(self._program.outputs):
            if self._rooms.get(register) is not None:
                own = self._results[index].clone(memory_format=torch.contiguous_format)
                self._results[index] = own
        self._version.trace.finish(self._objects, self._results)
