"""What stands around the arithmetic: threads, forks, denormals and failed builds."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from native_calls import make

from torchmedic.core.errors import Unavailable
from torchmedic.kernels.native import build, library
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


def test_later_changes_to_the_layers_tensors_do_not_reach_the_kernel():
    weight, bias, x = torch.randn(16, 1), torch.randn(16), torch.randn(3, 1)
    kernel, expected = make(NativeLinear, Operation(weight, bias)), F.linear(x, weight, bias)
    weight.zero_()
    bias.zero_()
    torch.testing.assert_close(kernel.run(x), expected)


def test_many_threads_may_call_one_kernel(two_threads):
    kernel = make(Winograd4, Operation(torch.randn(32, 32, 3, 3), None, SAME))
    images = [torch.randn(1, 32, 8 + size, 30) for size in range(8)]
    expected = [kernel.run(x) for x in images]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(kernel.run, images * 10))
    assert all(map(torch.equal, outputs, expected * 10))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_its_parents_kernel():
    kernel = make(Winograd4, Operation(torch.randn(16, 16, 3, 3), None, SAME))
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
    kernel = make(NativeLinear, Operation(torch.eye(64)))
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
