"""One call, operator by operator: arithmetic, kernels, layouts, subnormals and live tensors."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.rewrite import layout, private
from torchmedic.rewrite.nested import tensors
from torchmedic.worker.profile import flops
from torchmedic.worker.profile.onednn_log import Event

# The integer type of the same width, and the exponent's bits. float16 is absent, since CPUs widen
# it before they compute, and its subnormals are then normal.
_BITS = {
    torch.float64: (torch.int64, 0x7FF << 52),
    torch.float32: (torch.int32, 0xFF << 23),
    torch.bfloat16: (torch.int16, 0xFF << 7),
}
_CHUNK = 2**18


def count_subnormals(values: Iterable[Tensor]) -> tuple[int, int]:
    """The subnormal values and all float values. Comparing floats would fail while flushing."""
    some = total = 0
    for tensor in values:
        if tensor.dtype not in _BITS or tensor.is_nested or tensor.is_mkldnn:
            continue
        integer, exponent = _BITS[tensor.dtype]
        bits = flops.stored_values(tensor.detach()).reshape(-1).view(integer)
        total += bits.numel()
        for chunk in bits.split(_CHUNK):
            nonzero = torch.count_nonzero(chunk & torch.iinfo(integer).max)
            some += int(nonzero - torch.count_nonzero(chunk & exponent))
    return some, total


def blocks(tensor: Tensor) -> list[tuple[Any, int]]:
    """The objects that own a tensor's memory, with their bytes."""
    if tensor.is_mkldnn:
        return [(tensor, tensor.numel() * tensor.element_size())]
    parts = [tensor]
    if tensor.is_sparse:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [(part.untyped_storage(), part.untyped_storage().nbytes()) for part in parts]


def size_of(values: Iterable[Tensor]) -> int:
    """Shared memory counts once."""
    owners = {id(owner): (owner, size) for tensor in values for owner, size in blocks(tensor)}
    return sum(size for _, size in owners.values())


class Ledger(private.OperatorWatch):
    """Follows the memory of each tensor that an operator makes until it is freed."""

    def __init__(self, running: Callable[[], str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.running = running
        # The live bytes that each module made.
        self.live: Counter[str] = Counter()
        self.peak, self.peak_module = 0, ""
        self._known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs, module = tensors((args, kwargs)), self.running()
        theirs = {id(owner): owner for tensor in inputs for owner, _ in blocks(tensor)}
        made = False
        for owner, size in (block for tensor in tensors(result) for block in blocks(tensor)):
            if id(owner) not in theirs and id(owner) not in self._known:
                made = True
                self._known.add(id(owner))
                self.live[module] += size
                weakref.finalize(owner, self._free, id(owner), module, size)
        if made and self.live.total() > self.peak:
            self.peak, self.peak_module = self.live.total(), module
        if outputs := tensors(result):
            name = func.overloadpacket.__name__
            self.saw(name, args, inputs, outputs[0], made or name.endswith("_"))
        return result

    def _free(self, key: int, module: str, size: int) -> None:
        self._known.discard(key)
        self.live[module] -= size

    def saw(self, name: str, args: Any, inputs: list[Tensor], output: Tensor, new: bool) -> None:
        """An operator ran. Its output is `new` unless it is only a view."""


@dataclass
class Tally:
    flops: float = 0
    outputs: int = 0
    subnormal_outputs: int = 0
    # The arithmetic done on each kernel.
    kernels: Counter[str] = field(default_factory=Counter)


class Census(Ledger):
    def __init__(self, running: Callable[[], str], events: Callable[[], list[Event]]) -> None:
        super().__init__(running)
        self.events = events
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        # For each module that dropped channels-last, the shapes that convs then got.
        self.drops: defaultdict[str, list[torch.Size]] = defaultdict(list)
        # For each module, the columns that its first product multiplied a matrix with.
        self.columns: dict[str, int] = {}
        self._dropped_by = WeakIdKeyDictionary()

    def saw(self, name: str, args: Any, inputs: list[Tensor], output: Tensor, new: bool) -> None:
        module, ran = self.running(), [e for e in self.events() if e.action == "exec"]
        tally = self.tallies[module]
        self._follow_layout(name, args, inputs, output)
        if not new or "empty" in name or name == "resize_":
            return
        some, total = count_subnormals([output])
        tally.subnormal_outputs += some
        tally.outputs += total
        work = flops.count(name, args, output)
        tally.flops += work
        tally.kernels[_kernel(name, args, inputs, ran)] += int(work) + 1
        if work and not flops.is_conv(name) and (pair := flops.operands(name, args)):
            left, right = pair
            dense = right if flops.stored_values(left) is not left else left
            self.columns.setdefault(module, dense.numel() // left.shape[-1])

    def _follow_layout(self, name: str, args: Any, inputs: list[Tensor], output: Tensor) -> None:
        """A tensor bears the name of the module where its line last was channels-last."""
        if output.is_nested or any(tensor.is_nested for tensor in inputs):
            return
        if flops.is_conv(name) and (pair := flops.operands(name, args)):
            x = pair[0]
            if x in self._dropped_by and _is_plainly_contiguous(x):
                self.drops[self._dropped_by[x]].append(x.shape)
        elif not layout.is_channels_last(output):
            earlier = (self._dropped_by[t] for t in inputs if t in self._dropped_by)
            here = any(layout.is_channels_last(t) and not t.requires_grad for t in inputs)
            if (culprit := self.running() if here else next(earlier, None)) is not None:
                self._dropped_by[output] = culprit


def _is_plainly_contiguous(x: Tensor) -> bool:
    dense = x.layout == torch.strided and x.dim() in layout.FORMATS
    return dense and x.is_contiguous() and not x.movedim(1, -1).is_contiguous()


def _kernel(name: str, args: Any, inputs: list[Tensor], ran: list[Event]) -> str:
    if computed := [event for event in ran if event.primitive != "reorder"] or ran:
        event = max(computed, key=lambda event: event.seconds)
        return f"oneDNN {'reorder' if event.primitive == 'reorder' else event.kernel}"
    if flops.is_conv(name):
        return f"torch {private.conv_backend(name, args)}"
    sparse = [t for t in inputs if flops.stored_values(t) is not t]
    return f"torch {name.strip('_')}" + (f" {format_of(sparse[0])}" if sparse else "")


def is_fallback(kernel: str) -> bool:
    return kernel.startswith(("oneDNN ref", "oneDNN gemm:ref", "torch slow"))


def format_of(tensor: Tensor) -> str:
    return (
        str(tensor.layout)
        .removeprefix("torch.")
        .removeprefix("sparse_")
        .replace("strided", "dense")
    )
