"""Build a workload's model under a variant's knobs."""

import time
from contextlib import suppress
from mmap import PAGESIZE

import torch
from torch import nn

from torchmedic.catalog.knobs import active, get_knob, require_in_effect
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.records.protocol.load import Build, Load, Rewrite
from torchmedic.records.recording import RECORDED
from torchmedic.records.run import Variant
from torchmedic.runtime.copying import with_same_tensors
from torchmedic.runtime.model import Runtime, runtime_of
from torchmedic.runtime.structure import set_eval
from torchmedic.runtime.training import tune_for_training
from torchmedic.runtime.tuning import Tuning, tune
from torchmedic.worker import memory
from torchmedic.worker.handlers import handles
from torchmedic.worker.load import raw
from torchmedic.worker.load.requests import make_requests
from torchmedic.worker.load.targets import load_target
from torchmedic.worker.load.training import TrainingStep
from torchmedic.worker.repeatable import buffers_kept
from torchmedic.worker.settling import UNCHECKED, mismatches, refusals, versions_for
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload


@handles(Build)
def build(state: State, workload: Workload) -> None:
    state.workload = workload
    target = load_target(state.workload)
    if elsewhere := {str(p.device) for p in target.model.parameters() if not p.is_cpu}:
        raise TorchmedicError(f"the model has weights on {elsewhere.pop()}", "build it on the CPU")
    state.remarks = [target.remark] if target.remark else []
    state.requests = make_requests(state.workload, target)
    state.in_training = [name for name, module in target.model.named_modules() if module.training]
    state.original = _set_mode(target.model, workload)
    state.hold(state.original)
    state.prepare = lambda call: call


def _set_mode(model: nn.Module, workload: Workload) -> nn.Module:
    if not workload.train:
        return set_eval(model)
    if workload.target.startswith(RECORDED):
        return model
    # A model that is fine-tuned may keep some modules in eval mode on purpose.
    return model if workload.tunes_for_training and model.training else model.train()


@handles(Rewrite)
def rewrite(state: State, variant: Variant) -> None:
    knobs = variant.knobs
    require_in_effect(knobs)
    if state.workload.raw:
        raw.require_effect(state.original, state.requests.specs, knobs, state.workload.train)
        state.hold(raw.build(state.original, variant))
        if state.workload.train:
            state.model.train()
        state.prepare = lambda call: raw.convert_input(call, knobs.get("layout"))
    elif active(knobs, process=False):
        state.hold(tuned(state, variant))
    else:
        return
    runtime = runtime_of(state.model)
    assert runtime
    for knob, reason in (runtime.skipped or _make_graphs(state, runtime, variant)).items():
        error = Unavailable(f"{knob}={knobs[knob]} has no effect: {reason}")
        error.knob = knob
        raise error


def _make_graphs(state: State, runtime: Runtime, variant: Variant) -> dict[str, str]:
    """That is part of the set-up. Gives a knob that is left without effect, and the reason."""
    if not runtime.wants_graphs:
        return {}
    with buffers_kept(state.model):
        versions = versions_for(state.model, state.prepare(state.requests.own("typical")))
    # A graph that is wrong is for the accuracy check to name.
    if (versions or mismatches(state.model)) and not runtime.context.off:
        return {}
    why = runtime.context.off or refusals(state.model).get("", "no part of it can be traced")
    knobs = map(get_knob, active(variant.knobs, process=False))
    idle = [knob.name for knob in knobs if knob.group == "layers" or knob.precisions]
    return dict.fromkeys(idle[:1], f"the model has no graph, because {why}")


def apply_empty_recipe(state: State) -> None:
    """A variant without rewrites is timed as the user's own model, but `apply` gives a copy."""
    # For a model that cannot be copied, `apply` too returns the original.
    with suppress(Unavailable):
        state.hold(tuned(state, Variant()))


def tuned(state: State, variant: Variant) -> nn.Module:
    if state.workload.train:
        model = with_same_tensors(state.original)
        tune_for_training(model, variant)
        return model
    # `run` converts nothing of a program's model.
    converts = not state.workload.target.startswith(RECORDED)
    # Another method gives `forward` shapes of its own making.
    specs = state.requests.specs if state.requests.methods == {"forward"} else []
    tuning = Tuning(variant, list(map(str, specs)), policy=UNCHECKED, converts=converts)
    return tune(state.original, tuning)


def _read_weights(model: nn.Module) -> None:
    """Weights that are mapped from a file would otherwise count as growth when first used."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.layout == torch.strided and type(tensor.data) is torch.Tensor and tensor.numel():
            torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[::PAGESIZE].max()


@handles(Load)
def load(state: State, workload: Workload, variant: Variant) -> float:
    build(state, workload)
    start = time.perf_counter()
    rewrite(state, variant)
    setup = time.perf_counter() - start
    del state.original
    _read_weights(state.model)
    if workload.raw:
        raw.set_for_good(state.model)
    if state.workload.train:
        state.model = TrainingStep(state.model, state.requests.methods, of_inputs=workload.raw)
    memory.begin(state)
    return setup
