"""The most heap arenas that glibc makes. With one, threads reuse each other's freed memory.

By default each thread gets its own, up to eight a core, and what it frees stays there. So each
thread that has ever called the model keeps a request's worth of memory.
"""

import os
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob, count
from torchmedic.core import malloc
from torchmedic.core.errors import Unavailable
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value

_VARIABLE = "MALLOC_ARENA_MAX"


class Arenas(Knob):
    name = "arenas"
    default = "default"
    choices = ("default",)
    forms = ("a count from 1 to 4096",)
    process = True
    promise = 4
    group = "memory"
    changes_numbers = False

    def parse_other(self, text: str) -> Value | None:
        return count(text, most=4096)

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        if not malloc.is_glibc():
            raise Unavailable("this system's C library is not glibc")
        return {_VARIABLE: str(value)}

    def read_back(self, value: Value) -> str | None:
        if os.environ.get(_VARIABLE) != (None if value == self.default else str(value)):
            return f"{_VARIABLE} is {os.environ.get(_VARIABLE, 'not set')}"
        if value == self.default:
            return None
        if (found := malloc.tensor_allocator()) != "glibc":
            return f"tensors come from {found or 'an allocator that torch brings along'}"
        if value == 1 and not malloc.glibc_behaviour(malloc.LARGE_BLOCK).has_one_arena:
            return "glibc uses more than one arena"
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        return [1] if info.callers > 1 else []


KNOB = Arenas()
