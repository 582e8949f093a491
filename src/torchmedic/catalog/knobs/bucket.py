"""The knob that pads varying sizes."""

from torchmedic.catalog.knobs import Knob, count
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.run import Value
from torchmedic.workloads.shapes import parse_input


class Bucket(Knob):
    """Pad each varying dimension with zeros up to one of a few sizes, and crop the outputs back.

    pow2 pads to a power of two, multiple:N to a multiple of N, edges:a/b/c to the next of those
    sizes, and tiered:MIN in steps that widen from MIN/4 to twice MIN. Fewer shapes mean fewer
    oneDNN kernels to keep. The model sees the padding, so this needs --allow pad and is judged
    against --tolerance.
    """

    name = "bucket"
    choices = ("off", "pow2")
    forms = ("multiple:N", "tiered:MIN", "edges:a/b/c")
    order = 5
    allow = "pad"
    promise = 3
    group = "memory"

    def parse_other(self, text: str) -> Value | None:
        kind, _, rest = (part.strip() for part in text.partition(":"))
        sizes = [count(part.strip()) or 0 for part in rest.split("/")]
        if all(sizes) and (kind == "edges" or (kind in ("multiple", "tiered") and not sizes[1:])):
            return f"{kind}:{'/'.join(map(str, sorted(set(sizes))))}"
        return None

    def propose(self, info: ModelInfo) -> list[Value]:
        dims = [dim for text in info.inputs for dim in parse_input(text).dims if dim[0] < dim[1]]
        if not dims or info.methods != ["forward"]:
            return []
        low, high = max(dims, key=lambda dim: dim[1] - dim[0])
        # At most about 16 sizes, in steps that suit the strides of most models.
        step = 1 << ((high - low) // 16).bit_length()
        fine = f"tiered:{low}" if low >= 32 and high > 16 * low else f"multiple:{step}"
        return [fine, "pow2"] if high > 2 * low else [fine]
