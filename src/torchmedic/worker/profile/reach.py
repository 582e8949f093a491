"""What a recipe did to each layer: which ones run on our own kernels, and why others on none."""

from dataclasses import replace

from torch import nn

from torchmedic.records.observation import LayerProfile
from torchmedic.runtime.layers import LAYERS
from torchmedic.runtime.native.modules import has_kernel
from torchmedic.runtime.plan import Plan
from torchmedic.worker.profile.operators import OperatorProfiler, SiteInfo
from torchmedic.worker.profile.timer import PYTHON, Timings

# What `fuse` would absorb into the layer before it.
_FUSIBLE = ("torch.nn.modules.batchnorm", "torch.nn.modules.activation")
_AROUND_A_KERNEL = (PYTHON, "new_empty", "new_empty_strided", "contiguous", "clone")


def name_native_kernels(plan: Plan, profiler: OperatorProfiler, timings: Timings) -> Timings:
    """torch does not see a native kernel run, so its time would pass for Python's."""
    native = {
        layer.name: layer.kernel.name
        for layer in plan.packed_layers()
        if layer.kernel.family == "native"
    }
    # A pool or a norm that its kernel declined has run one of torch's operators.
    on_torch = {site.module for site in timings.costs if site.operator not in _AROUND_A_KERNEL}
    others = {name: module for module, name in plan.names.items() if has_kernel(module)}
    if "native" in plan.families:
        native |= dict.fromkeys(others.keys() - on_torch, "native")
    costs = {}
    for site, cost in timings.costs.items():
        if site.operator == PYTHON and site.module in native:
            site = site._replace(operator=native[site.module])
            multiplies = isinstance(others.get(site.module), nn.ConvTranspose2d | None)
            profiler.sites[site] = SiteInfo(kind="product" if multiplies else "other")
            profiler.sites[site].kernels[f"native {site.operator}"] = 1
        costs[site] = cost
    return replace(timings, costs=costs)


def unreached(plan: Plan, layers: list[LayerProfile]) -> dict[str, str]:
    """To the passes' own reasons, add those for the layers that no pass looks at."""
    modules = {name: module for module, name in plan.names.items()}
    found = dict(plan.reasons)
    for row in layers:
        if row.module in modules and (reason := _reason(plan, modules[row.module], row)):
            found[row.module] = reason
    return found


def _reason(plan: Plan, module: nn.Module, row: LayerProfile) -> str | None:
    if row.gflops and plan.swapped and not isinstance(module, LAYERS):
        if any(inner in plan.inside_builtin for inner in module.children()):
            return f"torch's {row.type} reads its layers' weights directly"
        if any(True for _ in module.parameters(recurse=False)):
            return f"only plain conv and linear layers get other kernels, and it is a {row.type}"
    block = row.module.rpartition(".")[0]
    if type(module).__module__ in _FUSIBLE and block in plan.unfused:
        return f"the block around it is not fused: {plan.unfused[block]}"
    return None
