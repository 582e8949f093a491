"""Cures for a slow operator, a growing `cat`, float64, a gather and scatter, and a loop."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.worker.call import Call
from torchmedic.worker.profile.batches import across
from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.cures.recording import Experiment
from torchmedic.worker.profile.operators import SiteInfo, bytes_of
from torchmedic.worker.profile.patterns.messages import MessageFinder, Messages
from torchmedic.worker.profile.timer import Cost
from torchmedic.worker.profile.tracing import OperatorCall, Site


class OneOperator(Experiment):
    """Records the first call at `site` that is as large as any, and asks `offer` for cures."""

    def __init__(
        self,
        site: Site,
        info: SiteInfo,
        cost: Cost,
        offer: Callable[[OperatorCall], Iterable[Candidate]],
    ) -> None:
        self._site, self._largest, self._offer = site, info.largest, offer
        self.in_model = cost.seconds / cost.calls * info.largest / (info.bytes / info.calls)
        self._call: OperatorCall | None = None

    def see_operator(self, call: OperatorCall) -> None:
        if call.site == self._site and bytes_of(call) >= self._largest:
            self._call, self.ready = call, True

    def candidates(self) -> Iterable[Candidate]:
        return self._offer(self._call) if self._call else []


def in_float32(call: OperatorCall) -> Iterator[Candidate]:
    narrowed = {id(t): t.float() for t in call.inputs if t.dtype == torch.float64}

    def cured() -> object:
        return call.repeat(lambda tensor: narrowed.get(id(tensor), tensor))

    if narrowed and not call.in_place:
        yield Candidate(f"{call.name} in float32", call.repeat, cured)


class GrowingCat(Experiment):
    """Follows one tensor as it grows, and writes the same pieces into room that is made once."""

    def __init__(self, site: Site, cost: Cost) -> None:
        self._site, self._cost, self._dim = site, cost, 0
        self._steps: list[list[Tensor]] = []
        self._last: Tensor | None = None

    def see_operator(self, call: OperatorCall) -> None:
        if call.site != self._site:
            return
        if self._last is None:
            self._dim = call.args[1] if call.args[1:] else 0
            self._steps.append(call.inputs)
        elif call.inputs[0] is self._last:
            self._steps.append(call.inputs[1:])
        else:
            return
        self._last = call.outputs[0]
        self.in_model = self._cost.seconds * len(self._steps) / self._cost.calls

    def candidates(self) -> Iterator[Candidate]:
        assert self._last is not None
        last, dim, steps = self._last, self._dim, self._steps

        def original() -> Tensor:
            grown = torch.cat(steps[0], dim)
            for pieces in steps[1:]:
                grown = torch.cat([grown, *pieces], dim)
            return grown

        def cured() -> Tensor:
            room, end = torch.empty_like(last), 0
            for piece in (piece for pieces in steps for piece in pieces if piece.numel()):
                room.narrow(dim, end, piece.shape[dim]).copy_(piece)
                end += piece.shape[dim]
            return room

        change = "allocate the full length once, and write each step into its slice"
        yield Candidate(change, original, cured)


class SparseProduct(Experiment):
    """Multiplies by a CSR matrix, in place of making one row for each edge and adding those up."""

    def __init__(self, in_model: float) -> None:
        self.in_model, self._finder = in_model, MessageFinder()
        self._found: tuple[Messages, Tensor, int] | None = None

    def see_operator(self, call: OperatorCall) -> None:
        if found := self._finder.follow(call):
            self._found, self.ready = (*found, len(call.outputs[0])), True

    def candidates(self) -> Iterator[Candidate]:
        assert self._found
        (table, sources, weights, _), targets, rows = self._found

        def original() -> Tensor:
            messages = math.prod((weight[:, None] for weight in weights), start=table[sources])
            return table.new_zeros(rows, table.shape[1]).index_add_(0, targets, messages)

        def cured() -> Tensor:
            values = math.prod(weights, start=table.new_ones(len(sources)))
            with warnings.catch_warnings(action="ignore"):  # torch calls CSR a beta.
                edges = torch.stack([targets, sources])
                links = torch.sparse_coo_tensor(edges, values, (rows, len(table))).to_sparse_csr()
            return links @ table

        yield Candidate("multiply by a CSR matrix of the edges", original, cured)


class Batching(Experiment):
    """Calls a module once on all the inputs that a loop gave it one at a time."""

    def __init__(self, name: str, module: nn.Module) -> None:
        self._name, self._module = name, module
        self._calls: list[Call] = []

    def see_module(self, name: str, call: Call) -> None:
        if name == self._name:
            self._calls.append(call)

    def candidates(self) -> Iterator[Candidate]:
        # A sample may or may not have a batch dimension of its own.
        yield self._candidate(torch.cat)
        yield self._candidate(torch.stack)

    def _candidate(self, join: Callable[..., Tensor]) -> Candidate:
        def original() -> list[Tensor]:
            outputs = (tensors(call.to(self._module)) for call in self._calls)
            return [join(column) for column in zip(*outputs, strict=True)]

        def cured() -> list[Tensor]:
            batch = across(lambda v: join(v) if isinstance(v[0], Tensor) else v[0], self._calls)
            return tensors(batch.to(self._module))

        change = f"call module {self._name} once, on the torch.{join.__name__} of its inputs"
        return Candidate(change, original, cured)
