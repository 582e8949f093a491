"""One request's time by module, and by operator and line."""

import inspect
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor, nn

from torchmedic.kernels.sparse import own_tensors
from torchmedic.records.observation import LayerProfile, OperatorProfile
from torchmedic.worker.profile.operator_kinds import is_fallback
from torchmedic.worker.profile.operators import OperatorProfiler, SiteInfo
from torchmedic.worker.profile.source import first_line
from torchmedic.worker.profile.subnormals import count_subnormals
from torchmedic.worker.profile.timer import PYTHON, Timings
from torchmedic.worker.profile.tracing import Site

# A module that spends this long outside all operators, and next to nothing in them, has no kernel.
_LONG_PYTHON_SECONDS, _LEAST_KERNEL_SHARE = 0.005, 0.05


def _info(profiler: OperatorProfiler, site: Site) -> SiteInfo:
    return profiler.sites.get(site) or SiteInfo(
        kind="python" if site.operator == PYTHON else "view"
    )


def _work(profiler: OperatorProfiler, timings: Timings, sites: list[Site]) -> tuple[float, float]:
    """The arithmetic and the bytes of all calls, also where only some were examined."""
    flops = size = 0.0
    for site in sites:
        info = _info(profiler, site)
        scale = timings.costs[site].calls / max(1, info.calls)
        flops, size = flops + scale * info.flops, size + scale * info.bytes
    return flops, size


def operator_groups(profiler: OperatorProfiler, timings: Timings) -> list[list[Site]]:
    """The sites that share an operator and a line. The costliest comes first, at both levels."""
    groups: defaultdict[tuple[str, str], list[Site]] = defaultdict(list)
    modules = dict(profiler.subject.model.named_modules())
    for site in sorted(timings.costs, key=lambda site: -timings.costs[site].seconds):
        groups[site.operator, _line(site, modules)].append(site)
    return sorted(groups.values(), key=lambda sites: -timings.of(sites))


def _line(site: Site, modules: Mapping[str, nn.Module]) -> str:
    """The time between operators belongs to the whole `forward`."""
    if site.operator == PYTHON and site.module in modules:
        return first_line(inspect.getattr_static(type(modules[site.module]), "forward"))
    return site.line


def by_operator(profiler: OperatorProfiler, timings: Timings) -> list[OperatorProfile]:
    modules = dict(profiler.subject.model.named_modules())
    rows = []
    for sites in operator_groups(profiler, timings):
        worst, costs = sites[0], [timings.costs[site] for site in sites]
        info, (flops, size) = _info(profiler, worst), _work(profiler, timings, sites)
        row = OperatorProfile(
            worst.operator,
            _line(worst, modules),
            worst.module,
            info.kind,
            info.kernel,
            calls=0 if worst.operator == PYTHON else sum(cost.calls for cost in costs),
            seconds=sum(cost.seconds for cost in costs),
            faults=sum(cost.faults for cost in costs),
            flops=flops,
            bytes=size,
        )
        rows.append(row)
    return rows


def by_layer(
    profiler: OperatorProfiler, timings: Timings, modules: Mapping[str, nn.Module], scan: bool
) -> list[LayerProfile]:
    """In the order in which they first ran. With `scan`, their weights are examined too."""
    own_sites: defaultdict[str, list[Site]] = defaultdict(list)
    for site in timings.costs:
        own_sites[site.module].append(site)
    # A module that never ran alone, as in a fused transformer layer, leaves its weights above it.
    weights: defaultdict[str, list[Tensor]] = defaultdict(list)
    for name, module in modules.items() if scan else ():
        while name and name not in own_sites:
            name = name.rpartition(".")[0]
        weights[name] += [tensor for _, tensor in own_tensors(module)]
    layers, total = [], timings.seconds
    for name, sites in own_sites.items():
        infos = [_info(profiler, site) for site in sites]
        seconds, (flops, _) = timings.of(sites), _work(profiler, timings, sites)
        kernel = _main_kernel(profiler, timings, sites)
        subnormal, values = count_subnormals(weights[name])
        layer = LayerProfile(
            name,
            type(modules.get(name)).__name__,
            seconds,
            seconds / total,
            kernel,
            gflops=flops / seconds / 1e9 if flops and seconds else None,
            fallback=is_fallback(kernel),
            faults=sum(timings.costs[site].faults for site in sites),
            weights=values,
            subnormal_weights=subnormal,
            outputs=sum(info.outputs for info in infos),
            subnormal_outputs=sum(info.subnormal_outputs for info in infos),
        )
        layers.append(layer)
    return layers


def _main_kernel(profiler: OperatorProfiler, timings: Timings, sites: list[Site]) -> str:
    """That of its products, if it has any: the copies around a small one may take longer."""
    products = [site for site in sites if _info(profiler, site).kind == "product"]
    seconds: defaultdict[str, float] = defaultdict(float)
    for site in products or sites:
        if kernel := _info(profiler, site).kernel:
            seconds[kernel] += timings.costs[site].seconds
    kernel = max(seconds, key=lambda name: seconds[name], default="")
    python = timings.of({site for site in sites if site.operator == PYTHON})
    in_operators = timings.of(set(sites)) - python
    if python > _LONG_PYTHON_SECONDS and in_operators < _LEAST_KERNEL_SHARE * python:
        return ""
    return kernel
