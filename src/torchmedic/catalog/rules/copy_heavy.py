"""Time goes into copying and casting tensors, which computes nothing.

The usual causes are a `cat` that rebuilds a growing tensor at each step, `contiguous` or `reshape`
after a transpose, `repeat` where a view would do, and a float64 table or NumPy array that turns all
that it meets into float64.

Evidence: the time of each operator that only moves values. It fires where they take a quarter of
the time and one line takes a tenth, or where float64 takes a tenth in a model of a narrower type.
Calls too short to be more than their overhead are left to python-bound.

Cost: the time of those operators.

Fix: no knob helps. The finding gives the line and the change. The cures for a growing `cat` and for
float64 are timed on the recorded tensors.
"""

from dataclasses import asdict

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms
from torchmedic.catalog.rules._wording import cost, costs_enough, pays, timed_fix, where
from torchmedic.records.observation import Observation, OperatorProfile

_LEAST_SHARE, _LEAST_LINE_SHARE = 0.25, 0.1
# The mean bytes that a call must read and write for the copy to outweigh the call.
_LEAST_BYTES = 32 * 1024
_CASTS = ("to", "_to_copy", "type_as")
_CHANGES = {
    ("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack"): (
        "allocate the result once and write each part into its slice, or use the parts as they are"
    ),
    ("contiguous", "clone", "reshape", "reshape_as", "flatten", "ravel"): (
        "drop the copy if the next operator takes a view, or keep one order of dimensions"
    ),
    _CASTS: "keep one dtype and layout throughout, or convert just once",
    ("repeat", "repeat_interleave", "tile"): "use expand or broadcasting, which copy nothing",
    ("pad", "constant_pad_nd"): "let the next layer pad, through its padding argument",
    ("im2col",): "use a conv or a pooling layer, or Tensor.unfold, which is a view",
}


def _fix(row: OperatorProfile, seen: Observation) -> str:
    if row.cure and row.grows and pays(row.cure):
        return timed_fix(row.cure, row.seconds, seen)
    changes = [change for names, change in _CHANGES.items() if row.operator in names]
    return f"Fix: {changes[0] if changes else 'work on a view, or copy only what changes'}."


def _copies(seen: Observation) -> Symptoms:
    rows = [r for r in seen.operators if r.kind == "copy" and r.bytes >= _LEAST_BYTES * r.calls]
    total = sum(row.seconds for row in rows)
    if not costs_enough(total, seen, _LEAST_SHARE):
        return
    worst = max(rows, key=lambda row: row.seconds)
    if not costs_enough(worst.seconds, seen, _LEAST_LINE_SHARE):
        return
    message = f"{worst.operator} {where(worst.module, worst.line)} "
    if worst.grows:
        message += f"copies a growing tensor {worst.calls} times a request, and "
    message += f"takes {cost(worst.seconds, seen)}"
    if total - worst.seconds >= _LEAST_LINE_SHARE * seen.seconds:
        message += f"; all copies take {total / seen.seconds:.0%}"
    yield Symptom(
        worst.module, message, asdict(worst), total / seen.seconds, edit=_fix(worst, seen)
    )


def _float64(seen: Observation) -> Symptoms:
    found = seen.promotion
    if not found or not costs_enough(found.seconds, seen, _LEAST_LINE_SHARE):
        return
    through = f", through {found.source}" if found.source else ""
    message = (
        f"float64 enters in {found.operator} {where(found.module, found.line)}{through}; "
        f"operators and casts in it take {cost(found.seconds, seen)}"
    )
    fix = f"Fix: make {found.source} {seen.dtype}" if found.source else f"Fix: stay in {seen.dtype}"
    fix += "." if found.source else " there."
    if found.cure and not found.cure.equal:
        fix += f" But {found.cure.change} is off by {found.cure.error:.0e}, so it may be needed."
    elif found.cure:
        fix += (
            f" On the recorded tensors, {found.cure.change} is {found.cure.speedup:.1f}x as fast "
            f"and equal to {found.cure.error:.0e}."
        )
    yield Symptom(found.module, message, asdict(found), found.seconds / seen.seconds, edit=fix)


def check(evidence: Evidence) -> Symptoms:
    seen = evidence.before
    promoted = list(_float64(seen))
    yield from promoted
    for symptom in _copies(seen):
        if not (promoted and symptom.evidence["operator"] in _CASTS):
            yield symptom
