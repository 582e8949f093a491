"""The number of threads that one operator may use."""

from collections.abc import Mapping

from torchmedic.catalog.knobs import Knob, count
from torchmedic.core.machine import usable_cores
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value


class Threads(Knob):
    name = "threads"
    forms = ("a count from 1 to 4096",)
    process = True
    promise = 2

    def parse_other(self, text: str) -> Value | None:
        return count(text, most=4096)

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


KNOB = Threads()
