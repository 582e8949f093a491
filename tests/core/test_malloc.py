"""The allocator's settings are read back by their effect, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from torchmedic.catalog.knobs import environment
from torchmedic.core import malloc
from torchmedic.core.errors import Unavailable

pytestmark = pytest.mark.skipif(not malloc.is_glibc(), reason="needs glibc")

# torch takes seconds to import. This allocates a tensor's memory by the same call.
READ_BACK = """
import ctypes, json, mmap, sys, types

class Tensor:
    def __init__(self, size, **options):
        self.address = ctypes.c_void_p()
        if "own-allocator" in sys.argv:
            self.memory = mmap.mmap(-1, size)
            self.address.value = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        else:
            ctypes.CDLL(None).posix_memalign(ctypes.byref(self.address), 64, size)

    def data_ptr(self):
        return self.address.value

sys.modules["torch"] = types.SimpleNamespace(empty=Tensor, uint8=None)
from torchmedic.catalog.knobs.heap import Allocator, HugePages
from torchmedic.worker.measure.heap import heap_peak
from torchmedic.worker.memory import live

found = {"in effect": [name for name in Allocator.choices if Allocator().read_back(name) is None]}
found["live"] = live()
if "own-allocator" in sys.argv:
    found |= {"hugepages": HugePages().read_back("on"), "heap peak": heap_peak(list)[1]}
print(json.dumps(found))
"""


def read_back(variables, *words, python=sys.executable):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "LD_PRELOAD"))}
    clean["PYTHONPATH"] = str(Path(malloc.__file__).parents[2])
    command = [python, "-c", READ_BACK, *words]
    done = subprocess.run(command, env=clean | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def variables_of(allocator):
    try:
        return environment({"allocator": allocator}, {})
    except Unavailable as error:
        pytest.skip(error.message)


# In Debian's own Python, the address of malloc is a stub in the executable.
@pytest.mark.parametrize("python", [sys.executable, "/usr/bin/python3"], ids=["ours", "system"])
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc", "mimalloc"])
def test_a_preloaded_allocator_is_recognised(allocator, python):
    if not shutil.which(python) or subprocess.run([python, "-c", "import tomllib"]).returncode:
        pytest.skip("there is no such Python, or it is too old")
    found = read_back(variables_of(allocator), python=python)
    assert found == {"in effect": [allocator], "live": None}


@pytest.mark.parametrize("tuning", ["glibc-tuned", "glibc-lean"])
def test_a_tuning_of_glibc_is_told_from_the_other_and_from_none(tuning):
    assert read_back(variables_of(tuning))["in effect"] == ["system", tuning]


def test_a_preload_that_failed_leaves_glibc_and_its_counters():
    found = read_back({"LD_PRELOAD": "libjemalloc-absent.so"})
    assert found["in effect"] == ["system"]
    assert (found["live"] is not None) == malloc.counts_past_4_gib()


def test_variables_that_glibc_ignores_do_not_count():
    overruled = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=65536"}
    assert read_back(variables_of("glibc-tuned") | overruled)["in effect"] == ["system"]


@pytest.mark.parametrize("allocator", ["glibc-tuned", "jemalloc"])
def test_nothing_is_claimed_for_a_torch_with_its_own_allocator(allocator):
    found = read_back(variables_of(allocator) | {"THP_MEM_ALLOC_ENABLE": "1"}, "own-allocator")
    assert "allocator of its own" in found.pop("hugepages")
    assert found == {"in effect": ["system"], "live": None, "heap peak": None}
