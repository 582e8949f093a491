"""Joins the patterns to their times, and has the cures run for those that cost enough."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from torchmedic.records.observation import Attention, Cure, Observation, OperatorProfile, Promotion
from torchmedic.worker.profile import tables
from torchmedic.worker.profile.cures.alternatives import alternatives
from torchmedic.worker.profile.cures.attention import FusedAttention
from torchmedic.worker.profile.cures.recording import Experiment, run_experiments
from torchmedic.worker.profile.experiments import (
    Batching,
    GrowingCat,
    OneOperator,
    SparseProduct,
    in_float32,
)
from torchmedic.worker.profile.operators import OperatorProfiler
from torchmedic.worker.profile.patterns import Finder
from torchmedic.worker.profile.patterns.attention import AttentionFinder, AttentionSteps
from torchmedic.worker.profile.patterns.growth import GrowthFinder
from torchmedic.worker.profile.patterns.messages import MessageFinder
from torchmedic.worker.profile.patterns.promotion import PromotionFinder
from torchmedic.worker.profile.patterns.recomputed import RecomputedFinder
from torchmedic.worker.profile.timer import Timings
from torchmedic.worker.profile.tracing import Site

# No rule reports less than this share of the time, so no cure for less is worth a call.
_LEAST_SHARE = 0.1
# An operator nearer than this to its least possible time has little to gain from another kernel.
_LEAST_SLOWNESS = 3


class Causes:
    """Give `finders` to the profiler of the user's own model, and then call `add_to`."""

    def __init__(self, modules: Mapping[str, nn.Module], weights: Iterable[Tensor]) -> None:
        self._modules = modules
        self.attention, self._growth = AttentionFinder(), GrowthFinder()
        self._recomputed, self._promotion = RecomputedFinder(weights), PromotionFinder(modules)
        self._messages = MessageFinder()
        self.finders: list[Finder] = [
            self.attention,
            self._growth,
            self._recomputed,
            self._promotion,
            self._messages,
        ]

    def add_to(
        self, seen: Observation, profiler: OperatorProfiler, timings: Timings, seconds: float
    ) -> Observation:
        """The cures get `seconds`, after part of one more call. Most models need none."""
        least = _LEAST_SHARE * timings.seconds
        groups = tables.operator_groups(profiler, timings)
        chains = self.attention.by_line(timings)
        attention = [self._describe(group, timings) for group in chains]
        promotion = self._promoted(timings) if seen.dtype != "float64" else None
        loop, messages = profiler.loops.found(timings), self._sent(timings)

        experiments: dict[object, Experiment] = {}
        for found, group in zip(attention, chains, strict=True):
            if found.seconds >= least:
                first = group[0].first
                rounds = sum(chain.sites == group[0].sites for chain in group)
                experiments[found] = FusedAttention(first, timings.of(group[0].sites) / rounds)
        for row, (site, *_) in zip(seen.operators, groups, strict=True):
            if site not in profiler.sites or row.seconds < least:
                continue
            info, cost = profiler.sites[site], timings.costs[site]
            if self._growth.grows(site):
                experiments[site] = GrowingCat(site, cost)
            elif info.has_alternative and seen.slowness(row) >= _LEAST_SLOWNESS:
                experiments[site] = OneOperator(site, info, cost, alternatives)
        # A cast goes away with the cure, so it cannot show what the cure gains or changes.
        widened = [site for site in self._promotion.sites if profiler.sites[site].kind != "copy"]
        if promotion and widened and promotion.seconds >= least:
            site = max(widened, key=lambda site: timings.of({site}))
            info, cost = profiler.sites[site], timings.costs[site]
            experiments[promotion] = OneOperator(site, info, cost, in_float32)
        if loop and loop.body and loop.tiny.independent and loop.tiny.seconds >= least:
            experiments[loop] = Batching(loop.body, self._modules[loop.body])
        if messages and messages.seconds >= least:
            experiments[messages] = SparseProduct(messages.seconds / messages.calls)
        run_experiments(profiler.subject, list(experiments.values()), seconds)

        def cure(key: object) -> Cure | None:
            return experiments[key].cure if key in experiments else None

        return replace(
            seen,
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

    def _describe(self, chains: list[AttentionSteps], timings: Timings) -> Attention:
        softmax = chains[0].softmax
        assert softmax
        sites: set[Site] = set().union(*(chain.sites for chain in chains))
        return Attention(
            softmax.module,
            softmax.line,
            timings.of(sites),
            modules=len({chain.first.module for chain in chains}),
            builtin=isinstance(self._modules.get(softmax.module), nn.MultiheadAttention),
        )

    def _sent(self, timings: Timings) -> OperatorProfile | None:
        sites = list(self._messages.sites)
        if not sites:
            return None
        module, operator, line = sites[0]
        calls = sum(timings.costs[site].calls for site in sites if site[1:] == (operator, line))
        return OperatorProfile(operator, line, module, calls=calls, seconds=timings.of(set(sites)))

    def _promoted(self, timings: Timings) -> Promotion | None:
        finder = self._promotion
        if finder.origin is None:
            return None
        module, operator, line = finder.origin
        return Promotion(module, line, timings.of(finder.sites), operator, finder.source)
