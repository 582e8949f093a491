"""Which microkernels get into a library, and which of them a CPU is given."""

import shutil
import sys

import pytest
import torch
from native_builds import build_names, open_build
from native_calls import make

from torchmedic.core.machine import cpu_flags
from torchmedic.kernels.native import build, library
from torchmedic.kernels.native.library import CKernel
from torchmedic.kernels.native.quantized import LINEAR_KERNELS
from torchmedic.kernels.operation import Operation

pytestmark = pytest.mark.skipif(not library.is_available(), reason="needs the native kernels")
on_x86 = pytest.mark.skipif(
    build.AVX2 not in library.usable_instruction_sets(), reason="needs AVX2"
)


def chosen():
    kernels = CKernel.INT4, CKernel.INT8, CKernel.INT8_WEIGHTS, CKernel.BFLOAT16
    return [library.microkernel_for(kernel)[0].name for kernel in kernels]


@pytest.fixture
def small_source(tmp_path, monkeypatch):
    """Source that compiles at once, with two microkernels, in a folder of its own."""
    (tmp_path / "csrc" / "microkernels").mkdir(parents=True)
    (tmp_path / "csrc" / "main.c").write_text("int main_part;\n")
    (tmp_path / "csrc" / "microkernels" / "known.c").write_text("int known_part;\n")
    (tmp_path / "csrc" / "microkernels" / "future.c").write_text('__asm__("no_such_thing");\n')
    table = [build.Microkernel(name, build.INSTRUCTION_SETS) for name in ("future", "known")]
    monkeypatch.setattr(build, "MICROKERNELS", table)
    monkeypatch.setattr(build, "SOURCES", tmp_path / "csrc")
    monkeypatch.setattr(build, "LIBRARIES", tmp_path / "lib")
    monkeypatch.setattr(build, "FAILURE_FILE", tmp_path / "lib" / "failure.txt")
    monkeypatch.setattr(build, "_source_digest", build._source_digest.__wrapped__)
    monkeypatch.setenv("CC", "cc")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    return tmp_path / "csrc"


def test_a_microkernel_that_the_assembler_does_not_know_is_left_out_alone(small_source, capsys):
    contents = build.build()[0].read_bytes()
    assert b"main_part" in contents and b"known_part" in contents
    warnings = capsys.readouterr().err
    assert "future is left out" in warnings and "known is left out" not in warnings


def test_other_source_that_does_not_compile_fails_the_build(small_source):
    (small_source / "main.c").write_text("not C")
    with pytest.raises(build.BuildError, match=r"main\.c"):
        build.build()


def test_a_library_is_built_anew_for_other_flags_and_only_then(small_source, monkeypatch):
    first = build.build()[0]
    written = first.stat().st_mtime_ns
    assert build.build()[0].stat().st_mtime_ns == written

    monkeypatch.setenv("CC", "cc -Dmain_part=renamed_part")
    assert b"renamed_part" in build.build()[0].read_bytes()
    monkeypatch.setenv("CC", "cc")
    assert b"renamed_part" not in build.build()[0].read_bytes()

    monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-O1"))
    assert build.build()[0] != first and not first.exists()


def test_a_precision_whose_microkernels_were_all_left_out_is_declined(monkeypatch):
    monkeypatch.setattr(build, "MICROKERNELS", build.MICROKERNELS[-1:])
    operation = Operation(torch.ones(8, 8))
    assert LINEAR_KERNELS["bfloat16"].supports(operation)
    assert not LINEAR_KERNELS["int8"].supports(operation)


@on_x86
@pytest.mark.parametrize("cap", ["AVX2", "avx512_core"])
def test_a_cap_on_onednn_holds_for_the_microkernels(cap, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert chosen() == ["vpmaddubsw"] * 3 + ["fma"]
    assert "int8 by vpmaddubsw, timed on real hardware" in library.status()


@on_x86
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_the_cpu_is_asked_for_what_linux_says_it_has(monkeypatch):
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    for instructions in library.usable_instruction_sets():
        loaded, flags = library.Library(instructions), cpu_flags()
        vnni = "avx512_vnni" if instructions == build.AVX512 else "avx_vnni"
        # An old kernel may not know a flag, so only one direction holds.
        assert loaded.find_microkernel("tm_vpdpbusd_int8") or vnni not in flags
        if instructions == build.AVX512:
            assert loaded.find_microkernel("tm_vdpbf16ps_bfloat16") or "avx512_bf16" not in flags


@pytest.mark.skipif("neon-qemu" not in build_names(), reason="needs qemu; see .ci/kernels")
@pytest.mark.parametrize(
    ("cpu", "integers", "halves"),
    [("cortex-a72", "smull", "fma"), ("neoverse-n1", "sdot", "fma"), ("max", "smmla", "bfmmla")],
)
def test_each_cpu_from_arm_gets_its_own(cpu, integers, halves, tmp_path_factory, monkeypatch):
    with open_build("neon-qemu", tmp_path_factory.mktemp("build"), cpu) as loaded:
        monkeypatch.setattr(library, "load", lambda: loaded)
        assert chosen() == [integers] * 3 + [halves]
        assert f"int8 by {integers}, checked only under emulation" in library.status()
        for kind in LINEAR_KERNELS.values():
            kernel, x = make(kind, Operation(torch.randn(20, 40) / 6)), torch.randn(3, 40)
            assert (kernel.run(x) - kernel.exact_product(x)).abs().max() < 1e-5
