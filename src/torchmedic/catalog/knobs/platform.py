"""The settings of the process that decide what it runs on."""

import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from torchmedic.catalog.knobs import Knob
from torchmedic.core.errors import TorchmedicError, Unavailable
from torchmedic.core.machine import cpu_flags, usable_cores
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value

_ISA_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
# The CPU flag that each needs, and then what it is called in each of the variables.
_LEVELS = {
    "sse41": ("sse4_1", "SSE41", "default", "SSE4_2"),
    "avx2": ("avx2", "AVX2", "avx2", "AVX2"),
    "avx512": ("avx512bw", "AVX512_CORE", "avx512", "AVX512"),
    "avx512_bf16": ("avx512_bf16", "AVX512_CORE_BF16", "avx512", "AVX512_E3"),
    "amx": ("amx_tile", "AVX512_CORE_AMX", "avx512", "AVX512_E4"),
}


class Threads(Knob):
    """The number of threads that one operator may use."""

    name = "threads"
    forms = ("a count from 1 to 4096",)
    counts = range(1, 4097)
    process = True
    promise = 2

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        variables = {"OMP_NUM_THREADS": str(value), "MKL_NUM_THREADS": str(value)}
        # torch takes its count from MKL, which otherwise caps it at the physical cores.
        return variables if value == 1 else variables | {"MKL_DYNAMIC": "FALSE"}

    def read_back(self, value: Value) -> str | None:
        import torch

        actual = torch.get_num_threads()
        return None if actual == value else f"torch uses {actual}"

    def propose(self, info: ModelInfo) -> list[Value]:
        cores = usable_cores()
        counts = {1, cores // 2, cores // info.at_once, cores}
        return sorted(counts - {0, info.threads})


class Isa(Knob):
    """The widest x86 instruction set that oneDNN, ATen and MKL may use.

    It shows what a model does on an older CPU. MKL obeys only on Intel's.
    """

    name = "isa"
    choices = ("native", *_LEVELS)
    process = True
    in_recipes = False
    order = 110

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        flag, *names = _LEVELS[str(value)]
        # ATen takes the variable at its word, and would die of an illegal instruction.
        if flag not in cpu_flags():
            raise Unavailable(f"this CPU has no {value}")
        return dict(zip(_ISA_VARIABLES, names, strict=True))

    def read_back(self, value: Value) -> str | None:
        if value == self.default:
            capped = [name for name in _ISA_VARIABLES if name in os.environ]
            return f"{capped[0]} is set" if capped else None
        import torch

        actual = torch.backends.cpu.get_cpu_capability().lower().replace("no avx", "default")
        return None if actual == _LEVELS[str(value)][2] else f"ATen uses {actual}"


def find_interpreter(given: object, what: str) -> str:
    """Links stay as they are: following one would leave its virtual environment."""
    path = Path(str(given).strip()).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise TorchmedicError(
            f"{what} {str(given)!r} is not a program or a virtual environment",
            "give an interpreter, such as .venv/bin/python",
        )
    return str(Path(found).absolute())


class Python(Knob):
    """The interpreter that runs the model, to compare two versions of torch.

    Give current, an interpreter, or the folder of a virtual environment. It needs Python 3.11 or
    later, torch, NumPy and whatever the model imports, but not torchmedic.
    """

    name = "python"
    default = None
    choices = ("current",)
    forms = ("an interpreter's path",)
    process = True
    in_recipes = False
    order = 111

    def parse(self, value: object) -> Value:
        current = str(value).strip().lower() == "current"
        return sys.executable if current else find_interpreter(value, "python")
