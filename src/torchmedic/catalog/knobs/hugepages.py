"""Back tensors of 2 MiB and more with transparent huge pages.

A large activation is mapped afresh on each call, and every 4 KiB of it then costs a page fault.
"""

import os
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob
from torchmedic.core.errors import Unavailable
from torchmedic.core.machine import hugepage_mode
from torchmedic.core.malloc import tensors_bypass_malloc
from torchmedic.core.units import MIB
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


def _torch_asks_for_hugepages() -> bool:
    """Whether the kernel has marked the mapping of a new, large tensor as advised."""
    import torch

    if hugepage_mode() is None:
        return False
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cpu")
    address, inside = tensor.data_ptr() + 32 * MIB, False
    with open("/proc/self/smaps") as smaps:  # noqa: PTH123
        for line in smaps:
            first = line.split()[0]
            if not first.endswith(":"):
                start, end = (int(edge, 16) for edge in first.split("-"))
                inside = start <= address < end
            elif inside and first == "VmFlags:":
                return "hg" in line.split()
    return False


class HugePages(Knob):
    name = "hugepages"
    default = "off"
    choices = ("off", "on")
    process = True
    promise = 5
    changes_numbers = False

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        if hugepage_mode() in (None, "never"):
            raise Unavailable("transparent huge pages are off in this kernel")
        return {"THP_MEM_ALLOC_ENABLE": "1"}

    def read_back(self, value: Value) -> str | None:
        if os.environ.get("THP_MEM_ALLOC_ENABLE") != "1":
            return None if value == "off" else "THP_MEM_ALLOC_ENABLE is not set"
        if value == "off":
            return "THP_MEM_ALLOC_ENABLE is set in the environment"
        # Such an allocator may ask for huge pages by itself, whatever the variable says.
        if tensors_bypass_malloc():
            return "this torch has an allocator of its own, which the setting does not reach"
        return None if _torch_asks_for_hugepages() else "torch does not ask for huge pages"

    def propose(self, info: ModelInfo) -> list[Value]:
        return ["on"] if info.largest_input >= MIB else []


KNOB = HugePages()
