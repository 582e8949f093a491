"""How many kernels oneDNN and ideep keep, each built for one layer and one input shape.

With varying shapes the default of 1024 pins a fragmented heap. A capacity below the model's
number of distinct layers rebuilds kernels on every request.
"""

import os
from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob, count
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value

_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


class Cache(Knob):
    name = "cache"
    default = "default"
    choices = ("default",)
    forms = ("a capacity of 0 or more",)
    process = True
    promise = 4
    group = "memory"
    changes_numbers = False

    def parse_other(self, text: str) -> Value | None:
        return count(text, least=0)

    def environment(self, value: Value, base: Mapping[str, str]) -> dict[str, str]:
        # ideep segfaults at a capacity of 0.
        return dict(zip(_VARIABLES, (str(value), str(max(1, int(value)))), strict=True))

    def read_back(self, value: Value) -> str | None:
        # torch exports no getter for either cache, and both read only the environment.
        wanted = {} if value == self.default else self.environment(value, {})
        for name in _VARIABLES:
            if os.environ.get(name) != wanted.get(name):
                return f"{name} is {os.environ.get(name, 'not set')}"
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        return [16, 128] if info.varying else []


KNOB = Cache()
