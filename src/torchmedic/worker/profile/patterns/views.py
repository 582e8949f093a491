"""Outputs that are small views of large tensors."""

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchmedic.calls.layout import is_dense
from torchmedic.calls.trees import leaves
from torchmedic.records.observation import PinnedOutput
from torchmedic.worker.profile.memory_tracker import MemoryTracker, owner, size_of
from torchmedic.worker.profile.tracing import OperatorCall, Site


class ViewFinder:
    def __init__(self) -> None:
        # For each view, the site that last made it smaller.
        self._cut_at = WeakIdKeyDictionary()

    def see(self, call: OperatorCall, computes: bool) -> None:
        if computes or not call.inputs or not call.is_plain:
            return
        base = call.inputs[0]
        for output in call.outputs:
            if output.numel() < base.numel():
                self._cut_at[output] = call.site
            elif base in self._cut_at:
                self._cut_at[output] = self._cut_at[base]

    def pinned(self, output: Any, memory: MemoryTracker) -> PinnedOutput | None:
        """The output that holds the most beyond its size. Others may use the rest of its memory."""
        sharing: defaultdict[int, list[tuple[str, Tensor]]] = defaultdict(list)
        for path, leaf in leaves(output):
            if is_dense(leaf) and memory.made(leaf):
                sharing[id(owner(leaf))].append((path, leaf))
        found = []
        for views in sharing.values():
            path, first = views[0]
            size, held = sum(view.nbytes for _, view in views), size_of([first])
            if held > size:
                site = self._cut_at.get(first, Site("", "", ""))
                found.append(PinnedOutput(site.module, site.line, path, size, held))
        return max(found, key=lambda each: each.held - each.size, default=None)
