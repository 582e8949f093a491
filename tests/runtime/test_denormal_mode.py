import pytest
import torch

from torchmedic.runtime import denormals


def test_flushing_survives_an_openmp_that_restores_the_callers_mode(monkeypatch):
    """LLVM's libomp does so at the end of each parallel region."""
    if not torch.set_flush_denormal(False):
        pytest.skip("this CPU has no such mode")

    def parallel(task, *_):
        mode = denormals._is_flushing()
        task(None)
        torch.set_flush_denormal(mode)

    monkeypatch.setattr(denormals, "_parallel", lambda: parallel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with denormals.flush_denormals():
        assert denormals._is_flushing()
    assert not denormals._is_flushing()
