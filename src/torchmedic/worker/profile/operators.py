"""One call, operator by operator: arithmetic, kernels, subnormals and live tensors."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchmedic.records.observation import OperatorKind
from torchmedic.worker.call import Call
from torchmedic.worker.profile import flops, onednn_log
from torchmedic.worker.profile.cures.alternatives import alternatives
from torchmedic.worker.profile.memory_tracker import MemoryTracker
from torchmedic.worker.profile.operator_kinds import kernel_of, kind_of
from torchmedic.worker.profile.patterns.loops import LEAST_REPEATS, LoopFinder
from torchmedic.worker.profile.subnormals import count_subnormals
from torchmedic.worker.profile.tracing import Finder, OperatorCall, OperatorTracer, Site, Subject

# Once the time is up, this many calls of a site stand for the rest.
_ENOUGH_CALLS = 2 * LEAST_REPEATS


@dataclass
class SiteInfo:
    """Totals over the `calls` of one site that were examined."""

    calls: int = 0
    kind: OperatorKind = "view"
    flops: float = 0
    bytes: int = 0
    # The most bytes in one call.
    largest: int = 0
    outputs: int = 0
    subnormal_outputs: int = 0
    # The bytes that went through each kernel.
    kernels: Counter[str] = field(default_factory=Counter)
    has_alternative: bool = False

    @property
    def kernel(self) -> str:
        return self.kernels.most_common(1)[0][0] if self.kernels else ""


class OperatorProfiler(OperatorTracer):
    """It takes much longer than the model, so nothing is timed here but oneDNN's own figures."""

    def __init__(self, subject: Subject, finders: Sequence[Finder], sample: bool) -> None:
        super().__init__(subject)
        self.sites: dict[Site, SiteInfo] = {}
        self.memory, self.loops = MemoryTracker(), LoopFinder()
        # For each module, the columns that its first product multiplied a matrix with.
        self.columns: dict[str, int] = {}
        self.events: list[onednn_log.Event] = []
        self._finders, self._sample = [*finders, self.loops], sample
        self._read_log: Callable[[], list[onednn_log.Event]] = list
        self._log_is_behind = False
        self._deadline = math.inf

    def profile(self, seconds: float) -> Any:
        """Run the request and return its output. After `seconds`, loops are no longer followed."""
        self._deadline = time.perf_counter() + seconds
        with onednn_log.listening() as self._read_log:
            output = self.trace()
            self.events += self._read_log()
        return output

    def on_module(self, name: str, forward: Callable[..., Any], call: Call) -> Any:
        self.loops.enter(name, self.running[-2], self.line())
        return call.to(forward)

    def on_operator(self, site: Site, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        info = self.sites.get(site) or self.sites.setdefault(site, SiteInfo())
        if info.calls >= _ENOUGH_CALLS and time.perf_counter() > self._deadline:
            self._log_is_behind = True
            return function(*args, **kwargs)
        if self._log_is_behind:
            self.events += self._read_log()
            self._log_is_behind = False
        result = function(*args, **kwargs)
        events = self._read_log()
        self.events += events
        info.calls += 1
        call = OperatorCall(site, function, args, kwargs, result)
        if not call.outputs:
            return result
        made = self.memory.add(call)
        unwritten = "empty" in call.name or call.name == "resize_"
        computes = (made or call.in_place) and not unwritten
        for finder in self._finders:
            finder.see(call, computes)
        if computes:
            self._count(call, info, [event for event in events if event.action == "exec"])
        return result

    def _count(self, call: OperatorCall, info: SiteInfo, executed: list[onednn_log.Event]) -> None:
        arithmetic, size = flops.count(call.name, call.args, call.outputs[0]), call.size
        subnormal, examined = count_subnormals(call.outputs[:1], self._sample)
        info.kind = kind_of(call, arithmetic)
        info.flops += arithmetic
        info.bytes += size
        info.outputs += examined
        info.subnormal_outputs += subnormal
        info.kernels[kernel_of(call, executed)] += size
        if size > info.largest:
            info.largest, info.has_alternative = size, bool(alternatives(call))
        pair = flops.operands(call.name, call.args)
        if arithmetic and pair and not flops.is_conv(call.name):
            left, right = pair
            dense = right if flops.stored_values(left) is not left else left
            self.columns.setdefault(call.site.module, dense.numel() // left.shape[-1])
