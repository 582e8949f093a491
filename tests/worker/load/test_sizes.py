"""A size that the model refuses is found at once, with ranges that it would take."""

import pytest
import torch
import torch.nn.functional as F
from profiled import Calls, hold

from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.load.sizes import check_sizes


def skip_connection(stride):
    return Calls(lambda x: x + F.interpolate(F.max_pool2d(x, stride), scale_factor=stride))


@pytest.mark.parametrize(
    ("stride", "given", "refused", "advised"),
    [
        (4, "1x1x96..384x128..448", "1x1x97x129", "1x1x96..384/4x128..448/4"),
        (32, "1..4x1x64..200/8x64", "2x1x72x64", "1..4x1x64..192/32x64"),
        (14, "1x1x28..100x28..100", "1x1x29x29", "1x1x28..98/14x28..98/14"),
        (8, "1x1x50..100x16", "1x1x50x16", "1x1x56..96/8x16"),
    ],
)
def test_the_refused_size_is_quoted_with_ranges_that_fit(stride, given, refused, advised):
    with pytest.raises(TorchmedicError) as caught:
        check_sizes(hold(skip_connection(stride), shapes=[given]))
    assert f"--input {given} does not fit the model at {refused}: Runtime" in caught.value.message
    assert caught.value.hint.startswith(f"write --input {advised}, where /N is the step")
    check_sizes(hold(skip_connection(stride), shapes=[advised]))


def test_a_model_that_takes_any_size_or_none_is_passed_over():
    check_sizes(hold(torch.nn.Conv1d(2, 2, 3), shapes=["1x2x8..64"]))
    check_sizes(hold(torch.nn.Conv1d(3, 2, 3), shapes=["1x2x8..64"]))
