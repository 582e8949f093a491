"""What stands around the arithmetic: odd tensors, threads, forks, denormals and failed builds."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.native import build, library
from torchmedic.kernels.native.conv import NativeConv
from torchmedic.kernels.native.linear import NativeLinear
from torchmedic.kernels.native.winograd import Winograd4
from torchmedic.kernels.operation import Geometry, Operation
from torchmedic.runtime.denormals import flush_denormals

pytestmark = pytest.mark.skipif(not library.is_available(), reason="the kernels are not built")
SAME = Geometry((1, 1), (1, 1), (1, 1), 1)


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_views_of_any_strides_are_read_as_torch_reads_them():
    weight = torch.randn(8, 8, 3, 3)
    conv = NativeConv(Operation(weight, None, SAME))
    linear = NativeLinear(Operation(weight[:, :, 0, 0]))
    big = torch.randn(2, 17, 17, 17)
    views = [
        big[:, 1:9, 3:11, 5:13],
        big[:, 1::2, ::3, 1::2],
        big[:, :8, :8, :8].transpose(1, 3),
        big[:1, :1, :1, :1].expand(2, 8, 5, 8),
    ]
    for x in views:
        torch.testing.assert_close(conv.run(x), F.conv2d(x, weight, padding=1), atol=1e-4, rtol=0)
        torch.testing.assert_close(linear.run(x), x @ weight[:, :, 0, 0].T, atol=1e-4, rtol=0)


def test_tensors_whose_memory_is_not_their_value_are_declined():
    kernel = NativeLinear(Operation(torch.randn(4, 4)))
    x = torch.randn(3, 4)
    negated = torch.complex(x, x).conj().imag
    nested = torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged)
    for odd in (negated, nested, x.clone().requires_grad_(), torch.tensor(1.0), x.numpy()):
        assert kernel.run(odd) is None

    results = []
    torch.vmap(lambda row: results.append(kernel.run(row)) or row)(x)
    assert results == [None]


def test_an_image_smaller_than_the_window_is_declined():
    kernel = NativeConv(Operation(torch.randn(8, 8, 3, 3), None, SAME._replace(padding=(0, 0))))
    assert kernel.run(torch.randn(1, 8, 2, 9)) is None


def test_a_residual_that_is_the_input_is_not_overwritten():
    weight = torch.randn(16, 16, 3, 3)
    x = torch.randn(1, 16, 40, 40).contiguous(memory_format=torch.channels_last)
    expected = F.conv2d(x, weight, padding=1) + x
    output = NativeConv(Operation(weight, None, SAME)).run(x, x[:], may_overwrite_residual=True)
    torch.testing.assert_close(output, expected, atol=1e-3, rtol=0)


def test_later_changes_to_the_layers_tensors_do_not_reach_the_kernel():
    weight, bias, x = torch.randn(16, 1), torch.randn(16), torch.randn(3, 1)
    kernel, expected = NativeLinear(Operation(weight, bias)), F.linear(x, weight, bias)
    weight.zero_()
    bias.zero_()
    torch.testing.assert_close(kernel.run(x), expected)


def test_many_threads_may_call_one_kernel(two_threads):
    kernel = Winograd4(Operation(torch.randn(32, 32, 3, 3), None, SAME))
    images = [torch.randn(1, 32, 8 + size, 30) for size in range(8)]
    expected = [kernel.run(x) for x in images]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(kernel.run, images * 10))
    assert all(map(torch.equal, outputs, expected * 10))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_its_parents_kernel():
    kernel = Winograd4(Operation(torch.randn(16, 16, 3, 3), None, SAME))
    x = torch.randn(1, 16, 9, 9)
    expected = kernel.run(x)
    child = os.fork()
    if child == 0:
        try:
            # torch's own pool does not survive a fork once it has started.
            torch.set_num_threads(1)
            os._exit(0 if torch.equal(kernel.run(x), expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_denormals_are_flushed_on_every_thread_when_asked(two_threads):
    kernel = NativeLinear(Operation(torch.eye(64)))
    subnormal = torch.ones(512, 64, dtype=torch.int32).view(torch.float32)
    assert kernel.run(subnormal).view(torch.int32).all()
    with flush_denormals():
        assert not kernel.run(subnormal).view(torch.int32).any()


def test_a_failed_build_is_the_reason_why_the_library_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "LIBRARIES", tmp_path)
    monkeypatch.setattr(build, "FAILURE_FILE", tmp_path / "failure.txt")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(build.BuildError):
        build.build()
    with pytest.raises(Unavailable, match=r"not built: .*'no-such-compiler' cannot be run"):
        library.load.__wrapped__()
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    assert "no-such-compiler" in library.status() and build.__name__ in library.status()


def test_a_library_built_from_other_source_is_not_loaded(tmp_path, monkeypatch):
    shutil.copytree(build.SOURCES, tmp_path / "csrc")
    with (tmp_path / "csrc" / "kernels.h").open("a") as header:
        header.write("\n")
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    monkeypatch.setattr(build, "_source_digest", build._source_digest.__wrapped__)
    with pytest.raises(Unavailable, match="not built"):
        library.load.__wrapped__()
