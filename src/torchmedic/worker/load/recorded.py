"""A model of a recorded program, with the calls that the program made."""

import os
import random
import sys
import time
from pathlib import Path

import torch
from torch import nn

from torchmedic.capture.record import pickling
from torchmedic.capture.record.digest import digest, mismatch
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.channel import decode
from torchmedic.records.recording import BUILD_IT_INSTEAD, RECORDED, Manifest, RecordedCall
from torchmedic.worker.call import Call
from torchmedic.worker.failures import summarise
from torchmedic.worker.load.hubs import Target
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload

# Calls are reproduced for this long. The second shows state that the first has left behind.
_REPRODUCING_SECONDS, _FEWEST_REPRODUCED = 2.0, 2


def _manifest(workload: Workload) -> Manifest:
    manifest: Manifest = decode(Path(workload.target.removeprefix(RECORDED)).read_bytes())
    return manifest


def _load_call(recorded: RecordedCall) -> Call:
    assert recorded.sample
    args, kwargs = pickling.load(recorded.sample.arguments)
    return Call(args, kwargs, recorded.method)


def calls_in_order(workload: Workload) -> list[Call]:
    """As the program made them."""
    return [_load_call(recorded) for recorded in _manifest(workload).calls]


def load_recorded(workload: Workload) -> Target:
    manifest = _manifest(workload)
    sys.path[:] = dict.fromkeys([*manifest.model.path, *sys.path])
    if Path(manifest.model.folder).is_dir():
        os.chdir(manifest.model.folder)
    try:
        model: nn.Module = pickling.load(manifest.model.file)
        calls = [_load_call(recorded) for recorded in manifest.calls]
    except (Exception, SystemExit) as error:
        raise TorchmedicError(
            f"{workload.name} does not load in another process: {summarise(error)}",
            BUILD_IT_INSTEAD,
        ) from error
    # A short benchmark serves only the first calls, and a program may sort its work by size.
    random.Random(workload.seed).shuffle(calls)
    return Target(model, examples=calls)


def reproduce(state: State) -> None:
    """Raise the user's error unless the model gives here what it gave in the program."""
    manifest, start = _manifest(state.workload), time.monotonic()
    exact = [call for call in manifest.calls if call.sample and call.sample.exact]
    for number, recorded in enumerate(exact):
        if number >= _FEWEST_REPRODUCED and time.monotonic() - start > _REPRODUCING_SECONDS:
            break
        difference, drew_random_numbers = _replay(state, recorded)
        if difference and drew_random_numbers and manifest.threaded:
            state.remarks.append(
                "The program's threads draw random numbers side by side, so its recorded outputs "
                "could not be reproduced."
            )
            return
        if difference:
            raise _not_reproduced(state, recorded, number, difference)


def _replay(state: State, recorded: RecordedCall) -> tuple[str | None, bool]:
    assert recorded.sample
    call = _load_call(recorded)
    expected, generators = pickling.load(recorded.sample.output)
    generators.restore()
    try:
        with torch.set_grad_enabled(recorded.grad):
            output = call.to(state.original)
    except Exception as error:
        raise TorchmedicError(
            f"in a worker, which has none of the program's connections and may write no file, "
            f"a recorded call of {state.workload.name} raises {summarise(error)}",
            BUILD_IT_INSTEAD,
        ) from error
    return mismatch(digest(output), expected), generators.drawn()


def _not_reproduced(
    state: State, recorded: RecordedCall, number: int, difference: str
) -> TorchmedicError:
    name = state.workload.name
    if recorded.training and not state.workload.train:
        return TorchmedicError(
            f"the program calls {name} in training mode, where dropout or batch statistics "
            "change its answers",
            "call model.eval() in the program, which torchmedic never does for you",
        )
    cause = "it depends on something outside itself that the program has set"
    if number:
        cause = "it keeps state between calls, or the program changes it between them"
    return TorchmedicError(
        f"{name} does not reproduce its recorded outputs in another process: the output of "
        f"saved call {number + 1} {difference}. Most likely {cause}",
        BUILD_IT_INSTEAD,
    )
