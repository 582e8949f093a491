"""What became of each layer under a recipe: its time in the executor, or why it stayed in torch."""

import time
from dataclasses import replace

from torchmedic.kernels.kernel import Kernel
from torchmedic.worker.profile.operators import OperatorProfiler, SiteInfo
from torchmedic.worker.profile.timer import PYTHON, Cost, Timings
from torchmedic.worker.profile.tracing import Site, Subject
from torchmedic.worker.settling import operator_of, time_nodes, versions_for

_MOST_CALLS = 25
_PRODUCTS = ("matmul", "packed_linear", "layers", "attention")


def time_graphs(
    subject: Subject, profiler: OperatorProfiler, timings: Timings, seconds: float
) -> Timings:
    """In place of `timings`, which are the Python's: whatever watches torch keeps graphs off.

    The time outside the graphs is charged to the model as a whole.
    """
    if not versions_for(subject.model, subject.request):
        return timings
    deadline, calls = time.perf_counter() + seconds, [time_nodes(subject.model, subject.request)]
    while len(calls) < _MOST_CALLS and time.perf_counter() < deadline:
        calls.append(time_nodes(subject.model, subject.request))
    by_node, total = sorted(calls, key=lambda call: call[1])[len(calls) // 2]

    flops: dict[str, float] = {}
    for site, info in profiler.sites.items():
        flops[site.module] = flops.get(site.module, 0) + info.flops
    costs: dict[Site, Cost] = {}
    for node, taken in by_node.items():
        layers, operator = node.kwargs.get("layers", ()), operator_of(node)
        site = Site(node.place.module, operator, node.place.line)
        if site not in costs:
            runs_a_kernel = isinstance(getattr(node.target, "__self__", None), Kernel)
            is_product = node.op in _PRODUCTS or bool(layers) or runs_a_kernel
            info = profiler.sites[site] = SiteInfo(kind="product" if is_product else "other")
            info.kernels[operator if node.op == "torch" else f"native {operator}"] = 1
            if is_product:
                names = [layer.name for layer in layers] or [site.module]
                info.calls, info.flops = 1, sum(flops.pop(name, 0) for name in names)
            costs[site] = Cost(calls=1)
        costs[site].seconds += taken
    costs[Site("", PYTHON, "")] = Cost(max(0.0, total - sum(by_node.values())), 1)
    return replace(timings, costs=costs, spans=[("", 0.0, total)])
