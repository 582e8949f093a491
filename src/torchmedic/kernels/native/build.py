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
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "csrc"
LIBRARIES = Path(__file__).parent / "lib"
# Says why the last build failed.
FAILURE_FILE = LIBRARIES / "failure.txt"
# Never -ffast-math: NaN must survive, and that flag also changes the process's denormal mode.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=fast", "-fvisibility=hidden", "-pthread")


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


class BuildError(Exception):
    pass


@functools.cache
def _source_digest() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return hashlib.sha256(sources).hexdigest()[:12]


def library_path(instructions: InstructionSet) -> Path:
    """The name holds a digest of the source, so a library from older source is never loaded."""
    return LIBRARIES / f"{instructions.name}-{_source_digest()}.so"


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CC") or "cc")


def compile_sources(
    compiler: Sequence[str], instructions: InstructionSet, arguments: Sequence[str], output: Path
) -> None:
    sources = sorted(str(path) for path in SOURCES.glob("*.c"))
    command = [*compiler, *FLAGS, *instructions.flags, *arguments, *sources, "-o", str(output)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(
            f"the C compiler {compiler[0]!r} cannot be run ({error.strerror})"
        ) from None
    if result.returncode != 0:
        raise BuildError(f"the C compiler {compiler[0]!r} failed\n{result.stderr}")


def _build_missing() -> list[Path]:
    machine = platform.machine().lower()
    wanted = [each for each in INSTRUCTION_SETS if machine in each.machines]
    if not wanted or os.name != "posix":
        raise BuildError(f"there are none for {platform.system()} on {machine}")
    for instructions in wanted:
        path = library_path(instructions)
        if not path.exists():
            # No other process may load a half-written file.
            unfinished = path.with_suffix(f".{os.getpid()}.tmp")
            compile_sources(default_compiler(), instructions, ["-shared", "-fPIC"], unfinished)
            unfinished.replace(path)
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
