"""A size that the model refuses is found at the first look."""

from unittest import mock

import pytest
import torch.nn.functional as F
from profiled import Calls

from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.load import inspection, variant
from torchmedic.worker.load.hubs import Target
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload


def look(stride, shape):
    model = Calls(lambda x: x + F.interpolate(F.max_pool2d(x, stride), scale_factor=stride))
    with mock.patch.object(variant, "load_target", lambda workload: Target(model)):
        return inspection.describe(State(None), Workload("net.py:build", [shape]), {})


@pytest.mark.parametrize(
    ("stride", "given", "refused", "fitting"),
    [
        (4, "1x1x96..384x128..448", "1x1x97x129", "1x1x96..384/4x128..448/4"),
        (32, "1..4x1x64..200/8x64", "3x1x72x64", "1..4x1x64..192/32x64"),
        (14, "1x1x28..100x28..100", "1x1x29x29", "1x1x28..98/14x28..98/14"),
        (8, "1x1x50..100x16", "1x1x50x16", "1x1x56..96/8x16"),
    ],
)
def test_the_refused_size_is_quoted_and_a_step_mends_it(stride, given, refused, fitting):
    with pytest.raises(TorchmedicError, match="give it a step") as caught:
        look(stride, given)
    assert f"--input {given} does not fit the model at {refused}: Runtime" in caught.value.message
    assert look(stride, fitting).varying
