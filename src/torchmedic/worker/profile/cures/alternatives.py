"""Other ways to get one operator's result, which on a CPU often take a faster kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchmedic.calls import layout
from torchmedic.worker.profile import flops
from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.tracing import OperatorCall, flat_tensors

# These walk along `dim` one value at a time, which is slow unless that is the innermost one.
_ALONG_A_DIMENSION = frozenset(
    """
    softmax log_softmax cumsum cumprod cummax cummin logcumsumexp sort argsort topk median
    kthvalue mode argmax argmin max min
    """.split()  # noqa: SIM905
)


def alternatives(call: OperatorCall) -> list[Candidate]:
    if not call.is_plain or call.in_place or not call.inputs:
        return []
    if flops.is_packed_sequence(call.name, call.args):
        return list(_without_packing(call))
    ways = (_max_for_argmax, _innermost_dimension, _contiguous_input)
    return [candidate for way in ways for candidate in way(call)]


def _max_for_argmax(call: OperatorCall) -> Iterator[Candidate]:
    if call.name in ("argmax", "argmin") and (dim := call.arguments["dim"]) is not None:
        method, keep = call.name.removeprefix("arg"), call.arguments["keepdim"]
        reduce = getattr(call.inputs[0], method)
        change = f"write .{method}({dim}{', keepdim=True' if keep else ''}).indices"
        yield Candidate(change, call.repeat, lambda: reduce(dim, keep).indices)


def _innermost_dimension(call: OperatorCall) -> Iterator[Candidate]:
    if call.name not in _ALONG_A_DIMENSION:
        return
    x, arguments = call.inputs[0], call.arguments
    dim = arguments.get("dim")
    if not isinstance(dim, int) or x.dim() < 2 or x.stride(dim) == 1:
        return

    def cured() -> list[Tensor]:
        others = {name: value for name, value in arguments.items() if name != "self"}
        result = call.function(x.movedim(dim, -1).contiguous(), **others | {"dim": -1})
        return [t.movedim(-1, dim) if t.dim() == x.dim() else t for t in flat_tensors(result)]

    yield Candidate(
        f"take it over the last dimension of .movedim({dim}, -1).contiguous()", call.repeat, cured
    )


def _is_scattered(x: Tensor) -> bool:
    """An expanded tensor is left out, since its copy would be larger than it is."""
    return not x.is_contiguous() and not layout.is_channels_last(x) and 0 not in x.stride()


def _contiguous_input(call: OperatorCall) -> Iterator[Candidate]:
    if any(map(_is_scattered, call.inputs)):

        def change(x: Tensor) -> Tensor:
            return x.contiguous() if _is_scattered(x) else x

        yield Candidate("call .contiguous() on its input", call.repeat, lambda: call.repeat(change))


def _without_packing(call: OperatorCall) -> Iterator[Candidate]:
    """oneDNN's recurrent kernels take no PackedSequence, so torch runs one step at a time."""
    data, batch_sizes, state, *settings = call.args
    bidirectional = settings[-1]
    # Time by sequence. The sequences are sorted, with the longest first.
    real = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]
    lengths = real.sum(0)

    def run(x: Tensor, part: Callable[[Tensor], Tensor]) -> Any:
        initial = [part(each) for each in state] if isinstance(state, list) else part(state)
        return call.function.overloadpacket.input(x, initial, *settings, False)

    def padded() -> Tensor:
        x: Tensor = data.new_zeros(*real.shape, data.shape[-1])
        x[real] = data
        return x

    def packed() -> tuple[Tensor, Tensor]:
        output, hidden, *_ = call.repeat()
        return output, hidden if bidirectional else hidden[-1]

    def whole_batch() -> tuple[Tensor, Tensor]:
        output = run(padded(), lambda each: each)[0]
        return output[real], output[lengths - 1, torch.arange(len(lengths))]

    def one_by_one() -> tuple[Tensor, Tensor]:
        x = padded()
        results = [
            run(x[:length, i : i + 1], lambda each, i=i: each[:, i : i + 1])  # type: ignore[misc]
            for i, length in enumerate(lengths.tolist())
        ]
        output = torch.nn.utils.rnn.pad_sequence([result[0][:, 0] for result in results])
        hidden = torch.cat([result[1] for result in results], 1)
        return output[real], hidden if bidirectional else hidden[-1]

    # The backward direction would start in the padding.
    if not bidirectional:
        change = "pass the padded batch, and read each sequence's last step from the output"
        yield Candidate(change, packed, whole_batch)
    yield Candidate("pass each sequence alone, cut to its length", packed, one_by_one)
