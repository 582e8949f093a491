"""The widest x86 instruction set that oneDNN, ATen and MKL may use.

It shows what a model does on an older CPU. MKL obeys only on Intel's.
"""

import os
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob
from torchmedic.core.errors import Unavailable
from torchmedic.core.machine import cpu_flags
from torchmedic.records.run import Value

_VARIABLES = ("ONEDNN_MAX_CPU_ISA", "ATEN_CPU_CAPABILITY", "MKL_ENABLE_INSTRUCTIONS")
# The CPU flag that each needs, and then what it is called in each of the variables.
_LEVELS = {
    "sse41": ("sse4_1", "SSE41", "default", "SSE4_2"),
    "avx2": ("avx2", "AVX2", "avx2", "AVX2"),
    "avx512": ("avx512bw", "AVX512_CORE", "avx512", "AVX512"),
    "avx512_bf16": ("avx512_bf16", "AVX512_CORE_BF16", "avx512", "AVX512_E3"),
    "amx": ("amx_tile", "AVX512_CORE_AMX", "avx512", "AVX512_E4"),
}


class Isa(Knob):
    name = "isa"
    default = "native"
    choices = ("native", *_LEVELS)
    process = True
    in_recipes = False
    order = 110

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        flag, *names = _LEVELS[str(value)]
        # ATen takes the variable at its word, and would die of an illegal instruction.
        if flag not in cpu_flags():
            raise Unavailable(f"this CPU has no {value}")
        return dict(zip(_VARIABLES, names, strict=True))

    def read_back(self, value: Value) -> str | None:
        if value == self.default:
            capped = [name for name in _VARIABLES if name in os.environ]
            return f"{capped[0]} is set" if capped else None
        import torch

        actual = torch.backends.cpu.get_cpu_capability().lower().replace("no avx", "default")
        return None if actual == _LEVELS[str(value)][2] else f"ATen uses {actual}"


KNOB = Isa()
