"""Compiles csrc/ into one library for each instruction set of this kind of CPU.

The wheel's build hook runs this file before torch is installed, so it needs only the standard
library. In a checkout, or after installing a compiler: python -m torchmedic.kernels.native.build
"""

import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "csrc"
LIBRARIES = Path(__file__).parent / "lib"
# Says why the last build failed.
FAILURE_FILE = LIBRARIES / "failure.txt"
# Never -ffast-math: NaN must survive, and that flag also changes the process's denormal mode.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread", "-fPIC")


class InstructionSet(NamedTuple):
    """`lanes` and `panel` are LANES and PANEL of the C source."""

    name: str
    machines: tuple[str, ...]
    flags: tuple[str, ...]
    lanes: int
    panel: int


_X86 = ("x86_64", "amd64")
_AVX512_FLAGS = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma")
AVX512 = InstructionSet("avx512", _X86, _AVX512_FLAGS, 16, 64)
AVX2 = InstructionSet("avx2", _X86, ("-mavx2", "-mfma", "-mf16c"), 8, 16)
NEON = InstructionSet("neon", ("aarch64", "arm64"), (), 4, 16)
INSTRUCTION_SETS = (AVX512, AVX2, NEON)


class Microkernel(NamedTuple):
    """A file of csrc/microkernels/, which explains how it needs its weights packed."""

    name: str
    instruction_sets: tuple[InstructionSet, ...]
    # Those in which it was timed on real hardware, and not only checked under emulation.
    timed_in: tuple[InstructionSet, ...] = ()
    step_words: int = 1
    sums_in_16_bits: bool = False
    transposes_squares: bool = False


_AVX = (AVX512, AVX2)
# The fastest first. A precision gets the first that has it, was compiled and runs on this CPU.
MICROKERNELS = (
    Microkernel("vpdpbusd", _AVX, timed_in=_AVX),
    Microkernel("vpmaddubsw", _AVX, timed_in=_AVX, step_words=2, sums_in_16_bits=True),
    Microkernel("vdpbf16ps", (AVX512,), timed_in=(AVX512,)),
    Microkernel("smmla", (NEON,), step_words=2, transposes_squares=True),
    Microkernel("bfmmla", (NEON,), step_words=2, transposes_squares=True),
    Microkernel("sdot", (NEON,)),
    Microkernel("smull", (NEON,)),
    Microkernel("fma", INSTRUCTION_SETS, timed_in=_AVX),
)


class BuildError(Exception):
    pass


@functools.cache
def _source_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.[ch]")))
    return hashlib.sha256(sources).hexdigest()


def library_path(instructions: InstructionSet) -> Path:
    """The name holds a digest, so a library from other source or flags is never loaded."""
    digest = hashlib.sha256(repr((_source_digest(), FLAGS, instructions.flags)).encode())
    return LIBRARIES / f"{instructions.name}-{digest.hexdigest()[:12]}.so"


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def _run(compiler: Sequence[str], *arguments: str | Path) -> str:
    try:
        result = subprocess.run(
            [*compiler, *arguments], capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(
            f"the C compiler {compiler[0]!r} cannot be run ({error.strerror})"
        ) from None
    if result.returncode != 0:
        raise BuildError(f"the C compiler {compiler[0]!r} failed\n{result.stderr}")
    return result.stdout


def compile_library(
    compiler: Sequence[str], instructions: InstructionSet, output: Path, linker: Sequence[str] = ()
) -> dict[str, BaseException]:
    """A microkernel that does not compile is left out. Returns those, with the reasons."""
    optional = {
        each.name: SOURCES / "microkernels" / f"{each.name}.c"
        for each in MICROKERNELS
        if instructions in each.instruction_sets
    }
    command = [*compiler, *FLAGS, *instructions.flags, "-c"]
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        folder = Path(scratch)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = {
                source: pool.submit(_run, command, source, "-o", folder / f"{index:03}.o")
                for index, source in enumerate([*sorted(SOURCES.glob("*.c")), *optional.values()])
            }
        errors = {name: jobs.pop(source).exception() for name, source in optional.items()}
        for job in jobs.values():
            job.result()
        objects = sorted(folder.glob("*.o"))
        _run(linker or compiler, "-shared", "-pthread", *objects, "-lm", "-o", folder / output.name)
        # No other process may load a half-written file.
        (folder / output.name).replace(output)
    return {name: error for name, error in errors.items() if error}


def instruction_sets_of(machine: str) -> list[InstructionSet]:
    found = [each for each in INSTRUCTION_SETS if machine.lower() in each.machines]
    if not found or os.name != "posix":
        raise BuildError(f"there are none for {platform.system()} on {machine}")
    return found


def _build_missing() -> list[Path]:
    wanted, compiler = instruction_sets_of(platform.machine()), default_compiler()
    # `CC` may hold flags, and a newer compiler may know more instructions.
    identity = shlex.join(compiler) + "\n" + _run(compiler, "--version")
    noted = LIBRARIES / "compiler.txt"
    if not noted.exists() or noted.read_text(encoding="utf-8") != identity:
        noted.unlink(missing_ok=True)
    for instructions in wanted:
        path = library_path(instructions)
        if not (path.exists() and noted.exists()):
            for name, error in compile_library(compiler, instructions, path).items():
                print(f"warning: {name} is left out: {error}", file=sys.stderr)
    noted.write_text(identity, encoding="utf-8")
    return [library_path(instructions) for instructions in wanted]


def build() -> list[Path]:
    """Bring the libraries up to date. A failure is also written down, for `load` to report."""
    LIBRARIES.mkdir(exist_ok=True)
    try:
        current = _build_missing()
    except BuildError as error:
        FAILURE_FILE.write_text(str(error), encoding="utf-8")
        raise
    for stale in {*LIBRARIES.glob("*.so"), FAILURE_FILE} - set(current):
        stale.unlink(missing_ok=True)
    return current


if __name__ == "__main__":
    try:
        print(*build(), sep="\n")
    except (BuildError, OSError) as error:
        sys.exit(f"error: the native kernels were not built: {error}")
