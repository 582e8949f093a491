"""What the rules on growth share."""

from torchmedic.core.units import MIB
from torchmedic.records.evidence import Memory

LEAST_BYTES = 32 * MIB


def working_set(memory: Memory) -> float:
    """What a sound heap may hold: the largest request's tensors, and the copies kernels make."""
    return 2 * memory.activations * max(1.0, memory.largest)


def unexplained(memory: Memory) -> float:
    held = memory.growth if memory.free is None else memory.free + (memory.caches or 0)
    return held - working_set(memory) - (memory.kept if memory.free is None else 0)
