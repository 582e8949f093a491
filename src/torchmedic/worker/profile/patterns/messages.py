"""Rows that are gathered, perhaps scaled, and added up by index, which is a sparse product."""

import math
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.records.observation import OperatorProfile
from torchmedic.worker.profile.cures.compare import Candidate
from torchmedic.worker.profile.cures.recording import Experiment
from torchmedic.worker.profile.memory_tracker import owner
from torchmedic.worker.profile.timer import Timings
from torchmedic.worker.profile.tracing import OperatorCall, Site

_GATHERS = ("index", "index_select", "gather")


class Messages(NamedTuple):
    """One row for each edge: `table[sources]`, times `weights`. The first of `sites` gathers."""

    table: Tensor
    sources: Tensor
    weights: tuple[Tensor, ...]
    sites: tuple[Site, ...]


def _row_index(call: OperatorCall) -> Tensor | None:
    """The index of an operator on whole rows of a matrix, also where it is expanded to them."""
    if call.inputs[0].dim() != 2 or call.inputs[1].dtype != torch.int64:
        return None
    where, index = call.args[1], call.inputs[1]
    if isinstance(where, list | tuple):
        return index if len(where) == 1 == index.dim() else None
    if where not in (0, -2):
        return None
    if index.dim() == 1:
        return index
    return index[:, 0] if not index.stride(1) or (index == index[:, :1]).all() else None


def _adds_up(call: OperatorCall) -> bool:
    name, setting = call.name.strip("_"), call.args[-1]
    if name == "scatter_reduce":
        return bool(call.args[4] == "sum")
    return name in ("scatter_add", "index_add") or (name == "index_put" and setting is True)


class MessageFinder:
    def __init__(self) -> None:
        self.sites: dict[Site, None] = {}
        self._made = WeakIdKeyDictionary()

    def see(self, call: OperatorCall, computes: bool) -> None:
        if computes and (found := self.follow(call)):
            self.sites |= dict.fromkeys((*found[0].sites, call.site))

    def found(self, timings: Timings) -> OperatorProfile | None:
        if not self.sites:
            return None
        module, operator, line = next(iter(self.sites))
        calls = sum(timings.costs[s].calls for s in self.sites if s[1:] == (operator, line))
        return OperatorProfile(operator, line, module, calls=calls, seconds=timings.of(self.sites))

    def follow(self, call: OperatorCall) -> tuple[Messages, Tensor] | None:
        """Where `call` adds messages up: those, and the row that each goes to."""
        if not call.is_plain or len(call.inputs) < 2:
            if call.in_place and call.inputs:
                self._made.pop(owner(call.inputs[0]), None)
            return None
        first, last, output = call.inputs[0], call.inputs[-1], call.outputs[0]
        made: Messages | None = None
        if _adds_up(call):
            rows, targets = self._messages(last), _row_index(call)
            return (rows, targets) if rows and targets is not None else None
        if call.name in _GATHERS and (sources := _row_index(call)) is not None:
            made = Messages(first, sources, (), (call.site,))
        elif call.name in ("mul", "mul_"):
            for rows, weight in (self._messages(first), last), (self._messages(last), first):
                if rows and weight.shape == (len(rows.sources), 1):
                    weights, sites = (*rows.weights, weight[:, 0]), (*rows.sites, call.site)
                    made = rows._replace(weights=weights, sites=sites)
        self._made[owner(output)] = made
        return None

    def _messages(self, tensor: Tensor) -> Messages | None:
        made: Messages | None = self._made.get(owner(tensor))
        return made if made and tensor.shape == (len(made.sources), made.table.shape[1]) else None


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
