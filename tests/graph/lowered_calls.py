"""Traces a function, and runs its program with no check and no fall-back to hide a fault."""

import os
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from torchmedic.graph.lower import lower
from torchmedic.graph.options import Options
from torchmedic.graph.trace.objects import Flat
from torchmedic.graph.trace.record import Recording
from torchmedic.kernels.native import build, executor, library

# By the narrowest float type of a call. torch rounds each step to it, and the executor does not.
TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 8e-3, torch.float32: 2e-5}


@pytest.fixture(scope="module", autouse=True)
def chosen_library():
    """`.ci/kernels` names a sanitized one in TEST_LIBRARY. Each buffer is then allocated alone."""
    with pytest.MonkeyPatch.context() as patch:
        if name := os.environ.get("TEST_LIBRARY"):
            path = Path(name)
            [instructions] = [each for each in build.INSTRUCTION_SETS if each.name in path.name]
            patch.setattr(build, "library_path", lambda _: path)
            loaded = library.Library(instructions)
            patch.setattr(library, "load", lambda: loaded)
            patch.setattr(executor, "WORKSPACE_BYTES", 0)
            patch.setattr(executor, "spare_workspaces", [])
        yield


class _Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Lowered:
    """Numbers among the arguments are traced as symbols."""

    @torch.no_grad()
    def __init__(self, function, args, options=None):
        self.function, model = function, _Model(function).eval()
        arguments = Flat((tuple(args), {}))
        recording = Recording(_Model.forward, model, arguments)
        recording.start_watching()
        recording.run(*args)
        self.trace = recording.trace(lambda _: "", range(len(arguments.leaves)))
        self.lowered = lower(self.trace, options or Options(), weakref.WeakValueDictionary())
        self.stages = self.lowered.program.stages

    @property
    def left_to_torch(self):
        nodes = [node for stage in self.stages for _, node in stage.actions]
        return {node.name for node in nodes if node.op == "torch"}

    @property
    def operators(self):
        return {node.op for stage in self.stages for node in stage.nodes}

    @torch.no_grad()
    def __call__(self, *args):
        """None if the program declines."""
        arguments = Flat((args, {}))
        results = self.lowered.program.run(arguments.leaves)
        return None if results is None else self.trace.finish(arguments.objects, results)

    @torch.no_grad()
    def check(self, *args):
        """Whether the program answers. If so, torch does too, with the same, from the same."""
        before = [each.clone() if torch.is_tensor(each) else each for each in args]
        got = self(*args)
        torch.testing.assert_close(list(args), before, atol=0, rtol=0, equal_nan=True)
        if got is None:
            return False
        case = "\n".join(map(_describe, args))
        try:
            expected = self.function(*args)
        except Exception as error:
            raise AssertionError(
                f"torch raises {error!r}, but this was answered:\n{case}"
            ) from None
        types = {node.meta.dtype for node in self.trace.graph.nodes if node.is_tensor}
        limit = max((TOLERANCES.get(each, 0) for each in types), default=0)
        for ours, theirs in zip(*(Flat(each).leaves for each in (got, expected)), strict=True):
            assert type(ours) is type(theirs), case
            is_exact = not torch.as_tensor(theirs).is_floating_point()
            limits = dict.fromkeys(("atol", "rtol"), 0 if is_exact else limit)
            torch.testing.assert_close(
                ours, theirs, **limits, equal_nan=True, msg=lambda text: f"{text}\n{case}"
            )
        return True


def _describe(value):
    if not torch.is_tensor(value):
        return repr(value)
    return (
        f"{value.dtype} of {list(value.shape)} by {value.stride()}: {value.flatten()[:12].tolist()}"
    )
