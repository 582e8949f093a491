"""A lowered graph as it runs: lists of instructions in C, with calls of torch between them."""

import ctypes
import struct
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchmedic.graph.ir import Node
from torchmedic.kernels.native import executor, library

# Gets the call's Python values, and the words that the executor has sent.
Action = Callable[[list[Any], tuple[Any, ...]], None]


class Declined(Exception):
    """The graph does not serve this call."""


class Growth(NamedTuple):
    """The register of a tensor that is one longer along `dim` than the input at `position`."""

    register: int
    position: int
    dim: int

    def allocate(self, old: Tensor, extra: int = 1) -> Tensor:
        shape = list(old.shape)
        shape[self.dim] += extra
        return old.new_empty(shape)


@dataclass
class Stage:
    """One call into C, if it has code, and what Python does after it."""

    code: Any = None
    # The node of each instruction.
    nodes: list[Node] = field(default_factory=list)
    # The registers that the executor gets, and whether each is a tensor.
    received: list[tuple[int, bool]] = field(default_factory=list)
    pack: Callable[..., bytes] = struct.Struct("").pack
    sent: struct.Struct = field(default_factory=lambda: struct.Struct(""))
    actions: list[tuple[Action, Node]] = field(default_factory=list)
    # Registers that nothing needs after this stage.
    cleared: list[int] = field(default_factory=list)


@dataclass
class Program:
    """It holds no state of a call, so many threads may run it at once."""

    stages: list[Stage]
    # The registers that follow the inputs, with the constants in place.
    registers: list[Any]
    outputs: list[int]
    constants: Any
    slot_count: int
    # What the constants point into.
    owned: list[Any]
    growths: list[Growth]

    def __post_init__(self) -> None:
        self._library = library.load()
        self._sent_words = max((stage.sent.size // 8 for stage in self.stages), default=0)

    def run(
        self,
        inputs: Sequence[Any],
        seconds: "Counter[Node] | None" = None,
        lengthen: Callable[[Growth, Tensor], Tensor] = Growth.allocate,
    ) -> list[Any] | None:
        """The outputs, or None if a check fails or an operator does not take its operands.

        Nothing has changed then. `seconds` gets the time of each node. What `lengthen` gives may
        begin with the input's own memory, which is then not copied.
        """
        registers = [*inputs, *self.registers]
        for growth in self.growths:
            registers[growth.register] = lengthen(growth, inputs[growth.position])
        workspace = executor.take_workspace(self.slot_count, self._sent_words)
        workspace.frame.constants = ctypes.addressof(self.constants)
        try:
            for stage in self.stages:
                words = self._execute(stage, registers, workspace, seconds) if stage.code else ()
                for action, node in stage.actions:
                    if seconds is None:
                        action(registers, words)
                        continue
                    start = time.perf_counter()
                    action(registers, words)
                    seconds[node] += time.perf_counter() - start  # type: ignore[assignment]
                for register in stage.cleared:
                    registers[register] = None
        except Declined:
            return None
        finally:
            self._library.end_call(workspace.address)
            workspace.frame.times = None
            executor.spare_workspaces.append(workspace)
        return [registers[output] for output in self.outputs]

    def _execute(
        self, stage: Stage, registers: list[Any], workspace: Any, seconds: Any
    ) -> tuple[Any, ...]:
        try:
            received = stage.pack(
                *[
                    id(registers[n]) if is_tensor else registers[n]
                    for n, is_tensor in stage.received
                ]
            )
        except struct.error:  # An integer has more than 64 bits.
            raise Declined from None
        if seconds is not None:
            times = (ctypes.c_int64 * len(stage.nodes))()
            workspace.frame.times = ctypes.addressof(times)
        if self._library.execute(workspace.address, stage.code, received, workspace.sent):
            raise Declined
        if seconds is not None:
            for node, nanoseconds in zip(stage.nodes, times, strict=True):
                seconds[node] += nanoseconds * 1e-9
        return stage.sent.unpack_from(workspace.sent)
