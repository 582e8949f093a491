"""The model's float type is one that this CPU has no fast kernels for.

float16 and bfloat16 are fast only with hardware support. Elsewhere torch converts each element
inside a plain loop, so a model that was halved for a GPU can be many times slower than in float32.

Evidence: whether oneDNN supports the type here, and the kernel of the slowest layer. It fires
where float32 is measurably faster, or where a 16-bit type lacks support and no benchmark says that
float32 is slower.

float64 usually comes in from NumPy, and the model is then made double to quiet a type error. In a
program, the finding names both lines, and float32 is timed on a recorded call.

Cost: a benchmark against the same model in float32.

Fix: dtype=float32, which keeps the types of the inputs and the outputs and doubles the weights'
memory. From float64 it loses precision, and needs --allow lossy.
"""

from torchmedic.catalog.rules import Evidence, Symptom, Symptoms, place
from torchmedic.catalog.rules._wording import at, costing, paying_cures
from torchmedic.records.program import Program
from torchmedic.records.run import Knobs

_FLOAT32: Knobs = {"dtype": "float32"}


def _in_program(program: Program) -> Symptoms:
    line = program.settings.get("float64")
    for model, cure in paying_cures(program, "slow-dtype"):
        what = f"{model.name} runs in float64" + (f", as set at {line}" if line else "")
        if model.replays.float64_inputs:
            what += f", on inputs of NumPy's default type{at(model.line)}"
        fix = f"keep the model in float32 and cast its inputs, which is equal to {cure.error:.0e}"
        code = ["output = model(torch.from_numpy(array).float())"]
        yield costing(
            program, what, line or model.line, model.seconds, fix, code, cure=cure, model=model.name
        )


def check(evidence: Evidence) -> Symptoms:
    yield from _in_program(evidence.program)
    seen, trial = evidence.before, evidence.trial(_FLOAT32)
    layers = [layer for layer in seen.layers if layer.gflops]
    lacking = not seen.native and seen.dtype != "float64"
    slow = lacking
    if trial:
        slow = bool(trial.lost_share) or (lacking and trial.timing.speedup > 1)
    if seen.dtype == "float32" or not layers or not slow:
        return
    worst = max(layers, key=lambda layer: layer.seconds)
    message = f"{seen.dtype} is slow here" if seen.native else f"oneDNN lacks {seen.dtype} here"
    message += f": {place(worst.module)} runs on {worst.kernel}"
    if trial:
        message += f", and float32 is {trial.timing.speedup:.1f}x as fast"
    details = {"dtype": seen.dtype, "native": seen.native, "kernel": worst.kernel}
    details["float32"] = vars(trial.timing) if trial else None
    yield Symptom(worst.module, message, details, trial.lost_share if trial else 0, 0, [_FLOAT32])
