"""The accuracy check tells a faulty int8 kernel from the loss that int8 must have."""

import inprocess
import pytest
from inprocess import accuracy_check_for
from nets import FAST

from torchmedic.kernels.native import library
from torchmedic.kernels.native.quantized import QuantizedKernel
from torchmedic.records.run import Variant

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
NATIVE = FAST | {"kernels": "native"}


@pytest.fixture
def session():
    with inprocess.session() as opened:
        yield opened


@pytest.mark.parametrize("precision", ["int8", "int8-weights", "bfloat16"])
def test_rounding_is_no_fault(session, precision):
    variant = Variant(NATIVE | {"quantize": precision})
    checked = accuracy_check_for(session, "wide_enough_for_int8", tolerance=0.1).admit(variant)
    assert checked.passed and checked.variant == variant
    assert checked.result.value("error") > 1e-4 and not session.run.findings


@pytest.mark.parametrize("others", [{}, NATIVE], ids=str)
def test_a_faulty_kernel_is_found_far_within_the_tolerance(session, monkeypatch, others):
    describe = QuantizedKernel.describe

    def with_another_bias(kernel, activation):
        layer = describe(kernel, activation)
        kernel.other_bias = vars(kernel).get("other_bias", kernel.bias + 0.002)
        layer.bias = kernel.other_bias.data_ptr()
        return layer

    monkeypatch.setattr(QuantizedKernel, "describe", with_another_bias)
    accuracy = accuracy_check_for(session, "wide_enough_for_int8", tolerance=0.1)
    checked = accuracy.judge(Variant(others | {"quantize": "int8"}))
    accuracy.report(checked)
    assert not checked.passed and checked.result.value("error") < 0.1
    assert {finding.rule for finding in session.run.findings} == {"wrong-result"}
    assert "the int8 kernel of module" in checked.reason and "is faulty" in checked.reason
