import pytest
from torch import nn

from torchmedic.core.errors import TorchmedicError
from torchmedic.worker.load.requests import Drawn
from torchmedic.workloads.shapes import parse_input


@pytest.mark.parametrize("text", ["1x3x96..384/32x64", "1 x 3 x 96 .. 384 / 32 x 64"])
def test_a_range_with_a_step_admits_only_its_steps(text):
    spec = parse_input(text)
    assert str(spec) == "1x3x96..384/32x64"
    assert [n for n in range(500) if spec.admits((1, 3, n, 64))] == list(range(96, 385, 32))


def test_a_step_of_one_is_no_step():
    assert parse_input("1x8..64/1") == parse_input("1x8..64")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1x100..384/32", "for multiples of 32, write 128..384/32"),
        ("1x96..384/0", "at least 1"),
        ("1x96/32", "is not a size"),
    ],
)
def test_a_bad_step_is_explained(text, message):
    with pytest.raises(TorchmedicError, match=message):
        parse_input(text)


def test_requests_and_probes_keep_to_the_step():
    requests = Drawn([parse_input("1x33..129/32:float32")], None, nn.Identity(), seed=0)
    assert {requests.get(index).args[0].shape[1] for index in range(50)} == {33, 65, 97, 129}
    names = "small", "odd", "typical", "large"
    assert [requests.probe("random", name).args[0].shape[1] for name in names] == [33, 65, 65, 129]
