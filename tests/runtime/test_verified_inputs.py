import torch

from torchmedic.runtime.verified import VerifiedInputs


def test_a_list_may_be_shorter_than_the_longest_that_was_verified():
    verified = VerifiedInputs(["3x4..8:float32", "3x4..8:float32", "mask=2:bool"], ())
    image, mask = torch.zeros(3, 5), torch.ones(2, dtype=torch.bool)
    assert verified.objection([image, mask]) is None
    assert verified.objection([image, image, mask]) is None
    assert verified.objection([image, image, image, mask])
    assert verified.objection([image, image])
    assert verified.objection([torch.zeros(3, 9), mask])
