"""What Python does between two calls into the executor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchmedic.calls.layout import is_ordinary, memory_order, shares_memory
from torchmedic.calls.signals import raise_if_signalled
from torchmedic.graph.interpreter import evaluate, flat_results
from torchmedic.graph.ir import Meta, Node
from torchmedic.graph.program import Action, Declined
from torchmedic.kernels.native.executor import tensor_at


def take_number(register: int, word: int) -> Action:
    def action(registers: list[Any], words: tuple[Any, ...]) -> None:
        registers[register] = words[word]

    return action


def borrow_tensor(register: int, word: int, meta: Meta) -> Action:
    """A tensor on the executor's memory."""
    sizes, strides, end = word + 1, word + 1 + meta.rank, word + 1 + 2 * meta.rank

    def action(registers: list[Any], words: tuple[Any, ...]) -> None:
        view = words[sizes:strides], words[strides:end]
        registers[register] = tensor_at(words[word], meta.dtype, *view)

    return action


def allocate_output(register: int, word: int, meta: Meta) -> Action:
    start, end, dtype, order = word + 1, word + 1 + meta.rank, meta.dtype, meta.order or ()
    is_contiguous = order == tuple(range(meta.rank))

    def action(registers: list[Any], words: tuple[Any, ...]) -> None:
        if is_contiguous:
            registers[register] = torch.empty(words[start:end], dtype=dtype)
        else:
            registers[register] = torch.empty_permuted(words[start:end], order, dtype=dtype)

    return action


def own_output(register: int, source: int, meta: Meta, may_keep: bool) -> Action:
    """For an output that Python holds. It is copied unless it is new, and laid out right."""

    def action(registers: list[Any], words: tuple[Any, ...]) -> None:
        tensor = registers[source]
        if meta.order is None:
            tensor = tensor if may_keep else tensor.clone()
        elif not (may_keep and tensor.dtype == meta.dtype and memory_order(tensor) == meta.order):
            tensor = torch.empty_permuted(tensor.shape, meta.order, dtype=meta.dtype).copy_(tensor)
        registers[register] = tensor

    return action


def _is_as_traced(value: Any, meta: Any) -> bool:
    """The Python was told types and ranks as constants."""
    if not isinstance(meta, Meta):
        return type(value) is type(meta)
    if not isinstance(value, Tensor) or value.dtype is not meta.dtype or value.dim() != meta.rank:
        return False
    return meta.order is None or is_ordinary(value)


def call_torch(
    node: Node, register: int, sources: dict[Node, int], borrowed: Sequence[int]
) -> Action:
    """`borrowed` are the registers whose memory the result must not share."""

    def owning(value: Any, registers: list[Any]) -> Any:
        if isinstance(value, Tensor):
            for each in borrowed:
                if shares_memory(value, registers[each]):
                    return value.clone()
        return value

    def action(registers: list[Any], words: tuple[Any, ...]) -> None:
        try:
            result = evaluate(node, lambda source: registers[sources[source]])
        except Exception as error:  # The model's own Python raises it again, or catches it.
            raise_if_signalled(error)
            raise Declined from None
        if type(node.meta) is list:
            result = [owning(each, registers) for each in flat_results(result)]
            if len(result) != len(node.meta) or not all(map(_is_as_traced, result, node.meta)):
                raise Declined
        elif _is_as_traced(result, node.meta):
            result = owning(result, registers)
        else:
            raise Declined
        registers[register] = result

    return action
