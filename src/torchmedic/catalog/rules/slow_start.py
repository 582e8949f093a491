"""Start-up does work that has a known cure.

A new model draws random weights, which its checkpoint then overwrites. Other starts read a whole
checkpoint into memory, ask the hub about files that are cached, or trace the same model each time.

Evidence: samples of the stack. Random numbers count between a model's making and its
load_state_dict, for the share of the weights that this replaces. All of it counts only before
the first call of a model.

Cost: the time in those samples. Imports are not counted, since they have no general cure.

Fix: build the model on the meta device and assign the checkpoint to it; map the checkpoint; work
offline; save what was traced or compiled.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._wording import at, costing, costliest, total
from torchmedic.records.program import Activity

_ASSIGN = "model.load_state_dict(torch.load(path, mmap=True), assign=True)"
_META = ['with torch.device("meta"):', "    model = build_model()", _ASSIGN]
# What it does, the fix, its code, and the part of the time that it spares. Pages that are mapped
# still have to be read.
_OTHERS: dict[Activity, tuple[str, str, str, float]] = {
    "unpickling": ("reads a whole checkpoint", "map the file, and copy nothing", _ASSIGN, 0.5),
    "asking the hub": (
        "asks the hub about its files",
        "once they are cached, work offline",
        "export HF_HUB_OFFLINE=1",
        1.0,
    ),
    "compiling": (
        "traces or exports a model",
        "do that once, and load the saved result",
        "torch.jit.save(traced, path)  # or: torch.export.save(exported, path)",
        0.5,
    ),
}


def check(evidence: Evidence) -> Symptoms:
    program = evidence.program
    drawn = [place for place in program.overwritten if "drawing" in place.activities]
    if drawn:
        line, load = costliest(drawn, lambda p: p.line), costliest(drawn, lambda p: p.origin)
        what = f"random weights are drawn{at(line)}, and then overwritten{at(load)}"
        fix = (
            "build the model on the meta device. What the checkpoint lacks, such as a buffer with "
            "persistent=False, must then be made afterwards"
        )
        yield costing(program, what, line, total(drawn), fix, _META)
    for activity, (does, fix, code, spared) in _OTHERS.items():
        if places := [place for place in program.doing(activity) if place.startup]:
            line = costliest(places, lambda place: place.line)
            what = f"start-up {does}{at(line)}"
            yield costing(program, what, line, total(places), fix, [code], spared=spared)
