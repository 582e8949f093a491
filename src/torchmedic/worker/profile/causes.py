"""Joins the patterns to their times, and has the cures run for those that cost enough."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.records.observation import Cure, Observation
from torchmedic.worker.profile import tables
from torchmedic.worker.profile.cures.alternatives import alternatives
from torchmedic.worker.profile.cures.recording import (
    Experiment,
    Offer,
    OneOperator,
    run_experiments,
)
from torchmedic.worker.profile.memory_tracker import MemoryTracker
from torchmedic.worker.profile.operators import OperatorProfiler
from torchmedic.worker.profile.patterns.attention import AttentionFinder, describe
from torchmedic.worker.profile.patterns.fused_attention import FusedAttention
from torchmedic.worker.profile.patterns.growth import GrowingCat, GrowthFinder
from torchmedic.worker.profile.patterns.layout_drops import LayoutDrops
from torchmedic.worker.profile.patterns.loops import Batching
from torchmedic.worker.profile.patterns.messages import MessageFinder, SparseProduct
from torchmedic.worker.profile.patterns.promotion import PromotionFinder, in_float32
from torchmedic.worker.profile.patterns.recomputed import RecomputedFinder
from torchmedic.worker.profile.patterns.views import ViewFinder
from torchmedic.worker.profile.timer import Timings
from torchmedic.worker.profile.tracing import Finder, Site

# No rule reports less than this share of the time, so no cure for less is worth a call.
_LEAST_SHARE = 0.1
# An operator nearer than this to its least possible time has little to gain from another kernel.
_LEAST_SLOWNESS = 3


class Causes:
    """Give `finders` to the profiler of the user's own model; call `see_output`, then `add_to`."""

    def __init__(self, modules: Mapping[str, nn.Module], weights: Iterable[Tensor]) -> None:
        self._modules = modules
        self._attention, self._growth = AttentionFinder(), GrowthFinder()
        self._recomputed, self._promotion = RecomputedFinder(weights), PromotionFinder(modules)
        self._messages, self._drops, self._views = MessageFinder(), LayoutDrops(), ViewFinder()
        self.finders: list[Finder] = [self._attention, self._growth, self._recomputed]
        self.finders += [self._promotion, self._messages, self._drops, self._views]

    def see_output(self, output: Any, memory: MemoryTracker) -> None:
        self._pinned = self._views.pinned(output, memory)
        self._attention.forget_returned(tensors(output))

    def add_to(
        self, seen: Observation, profiler: OperatorProfiler, timings: Timings, seconds: float
    ) -> Observation:
        """The cures get `seconds`, after part of one more call. Most models need none."""
        least = _LEAST_SHARE * timings.seconds
        groups = tables.operator_groups(profiler, timings)
        chains = self._attention.by_line(timings)
        attention = [describe(group, timings, self._modules) for group in chains]
        promotion = self._promotion.found(timings) if seen.dtype != "float64" else None
        loop, messages = profiler.loops.found(timings), self._messages.found(timings)

        def on_largest_call(site: Site, offer: Offer) -> OneOperator:
            info, cost = profiler.sites[site], timings.costs[site]
            in_model = cost.seconds / cost.calls * info.largest / (info.bytes / info.calls)
            return OneOperator(site, info.largest, in_model, offer)

        experiments: dict[object, Experiment] = {}
        for found, group in zip(attention, chains, strict=True):
            if found.seconds >= least:
                first = group[0].first
                rounds = sum(chain.sites == group[0].sites for chain in group)
                experiments[found] = FusedAttention(first, timings.of(group[0].sites) / rounds)
        for row, (site, *_) in zip(seen.operators, groups, strict=True):
            if site not in profiler.sites or row.seconds < least:
                continue
            if self._growth.grows(site):
                experiments[site] = GrowingCat(site, timings.costs[site])
            elif profiler.sites[site].has_alternative and seen.slowness(row) >= _LEAST_SLOWNESS:
                experiments[site] = on_largest_call(site, alternatives)
        # A cast goes away with the cure, so it cannot show what the cure gains or changes.
        widened = [site for site in self._promotion.sites if profiler.sites[site].kind != "copy"]
        if promotion and widened and promotion.seconds >= least:
            site = max(widened, key=lambda site: timings.of({site}))
            experiments[promotion] = on_largest_call(site, in_float32)
        if loop and loop.body and loop.tiny.independent and loop.tiny.seconds >= least:
            experiments[loop] = Batching(loop.body, self._modules[loop.body])
        if messages and messages.seconds >= least:
            experiments[messages] = SparseProduct(messages.seconds / messages.calls)
        run_experiments(profiler.subject, list(experiments.values()), seconds)

        def cure(key: object) -> Cure | None:
            return experiments[key].cure if key in experiments else None

        return replace(
            seen,
            pinned=self._pinned,
            drops=self._drops.seconds(),
            operators=[
                replace(row, grows=self._growth.grows(group[0]), cure=cure(group[0]))
                for row, group in zip(seen.operators, groups, strict=True)
            ],
            attention=[replace(found, cure=cure(found)) for found in attention],
            messages=replace(messages, cure=cure(messages)) if messages else None,
            recomputed=self._recomputed.found(timings, self._modules),
            promotion=replace(promotion, cure=cure(promotion)) if promotion else None,
            tiny=replace(loop.tiny, cure=cure(loop)) if loop else None,
        )
