"""Turns a lowered graph into a program, and plans when each buffer is free again.

A value lies in a slot of the executor's, in a register of Python's, or in both.
"""

import ctypes
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from torchmedic.graph import actions
from torchmedic.graph.decompose.builder import is_float, stored
from torchmedic.graph.ir import Graph, Node
from torchmedic.graph.program import Action, Growth, Program, Stage
from torchmedic.kernels.native import executor, library
from torchmedic.kernels.native.executor import FUNCTIONS, TYPES
from torchmedic.kernels.operation import NO_ACTIVATION

_IN_PYTHON = ("input", "weight", "torch", "result", "materialise")
# Their results may lie in the memory of their first operand.
_MAY_COPY = ("reshape", "arrange")
_VIEWS = ("permute", "expand", "slice", "select", "joined_part", *_MAY_COPY)
# The operand that each of these may overwrite. An elementwise function may overwrite any.
_OVERWRITTEN = {"matmul": 3, "packed_linear": 1, "layers": 1, "norm": 0, "softmax": 0}
_ON_INTEGERS = ("and", "or", "floor_divide")


@dataclass(eq=False)
class _Value:
    """A slot or a register, from the step that fills it to the last that needs it."""

    is_slot: bool
    # A value that must live as long as this one, since this one points into it.
    base: "_Value | None" = None
    has_memory: bool = False
    index: int = -1
    last_step: int = -1

    @property
    def root(self) -> "_Value":
        return self.base.root if self.base else self


@dataclass
class _Instruction:
    name: str
    node: Node
    result: _Value
    # Slots, and indices among the constants.
    operands: list[_Value | int]
    spares: list[_Value]


@dataclass
class _Stage:
    instructions: list[_Instruction] = field(default_factory=list)
    received: list[tuple[_Value, str]] = field(default_factory=list)
    sent: str = ""
    # Each with the node that it serves and the values that it reads.
    actions: list[tuple[Action, Node, list[_Value]]] = field(default_factory=list)


def _number_format(number: Any) -> tuple[str, torch.dtype]:
    return ("d", torch.float64) if isinstance(number, float) else ("q", torch.int64)


class _Scheduler:
    def __init__(self, input_count: int) -> None:
        self.stages = [_Stage()]
        self.input_count = input_count
        self.slots: dict[Node, _Value] = {}
        self.registers: dict[Node, _Value] = {}
        self.initial: list[Any] = []
        self.constants: list[Any] = []
        self.owned: list[Any] = []
        self.growths: list[Growth] = []
        self._constant_places: dict[Any, int] = {}
        self._handed_out: set[Node] = set()
        # Outputs that are allocated and not yet filled. They are all filled in one stage.
        self._unfilled: list[Node] = []

    def add(self, node: Node) -> None:
        if node.op == "materialise":
            self._materialise(node)
            return
        if node.op in ("constant", "weight"):
            return
        self.fill_outputs()
        if node.op == "input":
            self.registers[node] = _Value(is_slot=False, index=node.target)
        elif node.op == "longer":
            result = self.registers[node] = self.new_register()
            self.growths.append(Growth(result.index, node.args[0].target, node.args[1]))
        elif node.op in _IN_PYTHON:
            self._call(node)
        else:
            name, operands = self._operands(node)
            self.slots[node] = self._emit(name, node, operands)

    def _operands(self, node: Node) -> tuple[str, list[Any]]:
        activation = None
        if node.activation and node.op != "packed_linear":
            activation = self._address(library.c_activation(node.activation))
        if node.op in FUNCTIONS:
            is_real = node.meta.dtype.is_floating_point or any(map(is_float, node.args))
            if node.op == "copy" and node.meta.dtype is not torch.bool:
                is_real = node.meta.dtype.is_floating_point
            computed = torch.float32 if is_real and node.op not in _ON_INTEGERS else torch.int64
            head = FUNCTIONS.index(node.op), computed, stored(node.meta.dtype), activation
            return "elementwise", [*head, node.kwargs.get("sized_as", -1), *node.args]
        if node.op == "matmul":
            return node.op, [*node.args, activation]
        if node.op == "packed_linear":
            described = node.kwargs["layers"][0].kernel.describe(node.activation or NO_ACTIVATION)
            return node.op, [*node.args, self._address(described)]
        if node.op == "joined_matmul":
            activations = [library.c_activation(each or NO_ACTIVATION) for each in node.target]
            return node.op, [node.args[0], self._address(*activations), *node.args[1:]]
        if node.op == "joined_packed":
            pairs = zip(node.kwargs["layers"], node.target, strict=True)
            layers = [layer.kernel.describe(each or NO_ACTIVATION) for layer, each in pairs]
            return node.op, [*node.args, self._address(*layers), len(layers)]
        if node.op == "layers":
            return node.op, [*node.args, self._address(*node.target), len(node.target)]
        return node.op, list(node.args)

    def _address(self, *structures: Any) -> int:
        self.owned.append((type(structures[0]) * len(structures))(*structures))
        return ctypes.addressof(self.owned[-1])

    def _emit(self, name: str, node: Node, given: list[Any], is_send: bool = False) -> _Value:
        """A send joins the code before the stage's actions. Anything else comes after them."""
        operands = [self._operand(each) for each in given]
        if self.stages[-1].actions and not is_send:
            self.stages.append(_Stage())
        slots = {n: each for n, each in enumerate(operands) if isinstance(each, _Value)}
        may_allocate = name in ("elementwise", *_MAY_COPY) or (
            name == node.op and name not in _VIEWS
        )
        result = _Value(
            True, slots.get(0) if name in _VIEWS else None, node.is_tensor and may_allocate
        )
        spares = [slots[n] for n in slots if name == "elementwise" or n == _OVERWRITTEN.get(name)]
        self.stages[-1].instructions.append(_Instruction(name, node, result, operands, spares))
        return result

    def _operand(self, value: Any) -> _Value | int:
        if isinstance(value, _Value):
            return value
        if type(value) is not Node:
            constant = TYPES[value] if isinstance(value, torch.dtype) else value
            return self._constant((type(constant), repr(constant)), lambda: constant)
        if value.op == "constant":
            return self._constant(value, lambda: value.target.tensor)
        if value not in self.slots:
            register = self._register(value)
            if value.is_tensor:
                code, slot = "P", self._emit("receive_tensor", value, [])
                slot.base = register
            else:
                code, dtype = _number_format(value.meta)
                slot = self._emit("receive_number", value, [dtype])
            self.stages[-1].received.append((register, code))
            self.slots[value] = slot
        return self.slots[value]

    def _constant(self, key: Any, make: Callable[[], Any]) -> int:
        if key not in self._constant_places:
            self._constant_places[key] = len(self.constants)
            self.constants.append(make())
        return self._constant_places[key]

    def new_register(self, value: Any = None) -> _Value:
        self.initial.append(value)
        return _Value(is_slot=False, index=self.input_count + len(self.initial) - 1)

    def _send(self, node: Node) -> int:
        """Returns where its words start."""
        if node.is_tensor:
            name, detail, code = "send_tensor", node.meta.rank, "q" * (1 + 2 * node.meta.rank)
        else:
            name, (code, detail) = "send_number", _number_format(node.meta)
        self._emit(name, node, [node, detail], is_send=True)
        self.stages[-1].sent += code
        return len(self.stages[-1].sent) - len(code)

    def _register(self, node: Node) -> _Value:
        if node in self.registers:
            return self.registers[node]
        if node.op in ("constant", "weight"):
            register = self.new_register(node.target if node.op == "weight" else node.target.tensor)
        else:
            register, word = self.new_register(), self._send(node)
            if node.is_tensor:
                register.base = self.slots[node]
                action = actions.borrow_tensor(register.index, word, node.meta)
            else:
                action = actions.take_number(register.index, word)
            self.stages[-1].actions.append((action, node, [register]))
        self.registers[node] = register
        return register

    def _call(self, node: Node) -> None:
        sources = {source: self._register(source) for source in node.inputs}
        borrowed = [
            register.index
            for source, register in sources.items()
            if register.base or (source.op == "constant" and node.op == "torch")
        ]
        result = self.registers[node] = self.new_register()
        indices = {source: register.index for source, register in sources.items()}
        action = actions.call_torch(node, result.index, indices, borrowed)
        self.stages[-1].actions.append((action, node, [result, *sources.values()]))

    def _materialise(self, node: Node) -> None:
        (source,) = node.args
        result = self.registers[node] = self.new_register()
        if source.op in (*_IN_PYTHON, "constant"):
            is_new = source.op in ("torch", "result") and not source.base and not source.pinned
            register = self._register(source)
            may_keep = is_new and source not in self._handed_out
            action = actions.own_output(result.index, register.index, node.meta, may_keep)
            self._handed_out.add(source)
            self.stages[-1].actions.append((action, node, [register]))
        else:
            action = actions.allocate_output(result.index, self._send(source), node.meta)
            self.stages[-1].actions.append((action, node, []))
            self._unfilled.append(node)

    def fill_outputs(self) -> None:
        for node in self._unfilled:
            self._emit("copy_out", node, [node, node.args[0]])
        self._unfilled.clear()

    def output(self, value: Any) -> _Value:
        return self._register(value) if type(value) is Node else self.new_register(value)


def _find_last_steps(stages: list[_Stage], outputs: list[_Value]) -> dict[int, list[_Value]]:
    """By step: the values that it is the last to need. A stage's actions are one step."""
    steps: list[list[Any]] = []
    for stage in stages:
        first = len(steps)
        steps += [[each.result, *each.operands] for each in stage.instructions]
        steps.append([value for _, _, read in stage.actions for value in read])
        if stage.received:
            steps[first] += [register for register, _ in stage.received]
    values: dict[_Value, None] = {}
    for index, read in enumerate([*steps, outputs]):
        for value in read:
            while isinstance(value, _Value):
                values[value], value.last_step = None, index
                value = value.base
    ending = defaultdict(list)
    for value in values:
        ending[value.last_step].append(value)
    return ending


def _spare(instruction: _Instruction, step: int) -> int:
    """An operand that is needed no more, and whose memory no other operand reads in another way."""
    for spare in instruction.spares:
        others = [
            each
            for each in instruction.operands
            if isinstance(each, _Value) and each.root is spare.root
        ]
        is_alone = len(others) == 1 or (
            instruction.name == "elementwise" and set(others) == {spare}
        )
        if spare.has_memory and spare.last_step == step and is_alone:
            return spare.index
    return -1


def schedule(graph: Graph, input_count: int) -> Program:
    scheduler = _Scheduler(input_count)
    for node in graph.nodes:
        scheduler.add(node)
    scheduler.fill_outputs()
    outputs = [scheduler.output(value) for value in graph.outputs]
    ending = _find_last_steps(scheduler.stages, outputs)

    stages: list[Stage] = []
    free: list[int] = []
    # Slots that Python was the last to need. The next instruction releases them.
    overdue: list[_Value] = []
    slot_count = step = 0
    for planned in scheduler.stages:
        words, cleared = [0, len(planned.instructions)], []
        for instruction in planned.instructions:
            if not free:
                free.append(slot_count)
                slot_count += 1
            instruction.result.index = free.pop()
            operands = [
                each.index if isinstance(each, _Value) else ~each for each in instruction.operands
            ]
            done, overdue = [*overdue, *(each for each in ending[step] if each.is_slot)], []
            released = [each.index for each in done if each.has_memory]
            words += [executor.operator_address(instruction.name), instruction.result.index]
            words += [_spare(instruction, step), len(operands), *operands, len(released), *released]
            free += [each.index for each in done]
            cleared += [each.index for each in ending[step] if not each.is_slot]
            step += 1
        overdue += [each for each in ending[step] if each.is_slot]
        cleared += [each.index for each in ending[step] if not each.is_slot]
        step += 1
        stages.append(
            Stage(
                (ctypes.c_int64 * len(words))(*words) if planned.instructions else None,
                [instruction.node for instruction in planned.instructions],
                [(register.index, code == "P") for register, code in planned.received],
                struct.Struct("".join(code for _, code in planned.received)).pack,
                struct.Struct(planned.sent),
                [(action, node) for action, node, _ in planned.actions],
                cleared,
            )
        )
    constants = executor.constant_table(scheduler.constants)
    owned = [*scheduler.owned, *scheduler.constants]
    registers, places = scheduler.initial, [each.index for each in outputs]
    return Program(stages, registers, places, constants, slot_count, owned, scheduler.growths)
