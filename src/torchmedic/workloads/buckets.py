"""The sizes that the `bucket` knob pads to."""


def _up_to_multiple(size: int, step: int) -> int:
    return -(-size // step) * step


def padded_size(size: int, scheme: str) -> int:
    """`scheme` is a checked value of the knob. A size that is aligned stays as it is."""
    kind, _, rest = scheme.partition(":")
    if kind == "pow2":
        return 1 << (size - 1).bit_length()
    if kind == "multiple":
        return _up_to_multiple(size, int(rest))
    if kind == "edges":
        return min((edge for edge in map(int, rest.split("/")) if edge >= size), default=size)
    if kind == "tiered":
        least = int(rest)
        tiers = [(3 * least, least // 4), (6 * least, least // 2), (12 * least, least)]
        step = next((step for limit, step in tiers if size < limit), 2 * least)
        return _up_to_multiple(size, max(1, step))
    return size
