"""The fake worker's answers to the requests of the accuracy check."""

from torchmedic.core.faults import Difference, Fault
from torchmedic.records.protocol import verify
from torchmedic.workloads.shapes import parse_input


def plan_probes(worker):
    inputs = [verify.ProbeInput(kind) for kind in ("random", "flat", "offset")]
    if worker.launcher.info.varying:
        inputs[2:2] = [verify.ProbeInput("random", size) for size in ("large", "odd")]
    return verify.ProbePlan([verify.PlannedProbe(probe, share=1.0) for probe in inputs], 0)


def run_original(worker, probe, path, plain):
    shapes = [list(parse_input(text).largest) for text in worker.launcher.info.inputs]
    output = verify.OutputSummary(floating=True, empty=False, uniform=False, checksum=probe.name)
    return verify.OriginalRun(False, False, shapes, {"": output}, file_size=1000)


def check_outputs(worker, **fields):
    wrong = worker.launcher.faults(worker.knobs, worker.layers)
    whole = Difference(error=0.5 if wrong else 1e-7, rms=1e-8)
    return verify.OutputReport(whole, 1e-4, [Fault(name, "Conv2d", whole, 1e-4) for name in wrong])


ANSWERS = {
    verify.PlanProbes: plan_probes,
    verify.RunOriginal: run_original,
    verify.ConfirmReference: lambda worker, **fields: verify.SecondReference(
        "agrees", float64=True
    ),
    verify.FindDropout: lambda worker, **fields: None,
    verify.CheckOutputs: check_outputs,
    verify.CheckGradients: lambda worker, **fields: verify.GradientReport(error=1e-7),
}
