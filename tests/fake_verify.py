"""The fake worker's answers to the requests of the accuracy check."""

from torchmedic.core.protocol import verify


def count_elements(worker, sizes):
    return {"has_data": False, "elements": dict.fromkeys(sizes, 192)}


def save_reference(worker, **fields):
    return {"float64": True, "plain_error": 1e-7, "allowed": 1e-4, "useful": True, "seconds": 0}


def check_outputs(worker, **fields):
    wrong = worker.launcher.faults(worker.knobs, worker.layers)
    whole = {"error": 0.5 if wrong else 1e-7, "rms": 1e-8, "problem": None}
    faults = [whole | {"module": name, "type": "Conv2d", "allowed": 1e-4} for name in wrong]
    return {"whole": whole, "allowed": 1e-4, "faults": faults}


def check_gradients(worker, **fields):
    return {"faults": [], "strides": {}, "error": 1e-7}


ANSWERS = {
    verify.CountElements: count_elements,
    verify.SaveReference: save_reference,
    verify.CheckOutputs: check_outputs,
    verify.CheckGradients: check_gradients,
}
