"""What a torch function does beside giving its result. Most of it is read from its schemas."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchmedic.graph.ir import NoGraph

# What these tell of a tensor is the same in every call that a graph serves.
STATIC = {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "get_device", "requires_grad"),
    *("is_floating_point", "is_complex", "element_size", "itemsize", "result_type", "names"),
    *("is_cpu", "is_cuda", "is_mps", "is_xpu", "is_xla", "is_meta", "is_sparse", "is_sparse_csr"),
    *("is_nested", "is_mkldnn", "is_quantized", "is_inference", "promote_types", "can_cast"),
}
# These give their argument's own memory or a copy, as its strides happen to be.
VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "unflatten", "ravel", "contiguous"}
# Operators that Python spells in its own way.
_SPELLINGS = {
    **{f"__{name}__": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "matmul", "pow")},
    **{f"__{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{f"__i{name}__": f"bitwise_{name}_" for name in ("and", "or", "xor")},
    "__invert__": "bitwise_not",
    "__rsub__": "rsub",
    "__floordiv__": "floor_divide",
    "__ifloordiv__": "floor_divide_",
    "__ipow__": "pow_",
    "__idiv__": "div_",
    "__bool__": "is_nonzero",
    "data": "detach",
}
# Pure functions that have no schema of their name.
_WITHOUT_SCHEMA = {
    *("__getitem__", "__setitem__", "__rdiv__", "__rpow__", "__rmod__", "__rfloordiv__"),
    *("__rmatmul__", "__contains__", "__reversed__", "__int__", "__float__", "__index__"),
    *("float", "double", "half", "bfloat16", "long", "int", "short", "byte", "char", "bool"),
    *(
        "type",
        "T",
        "tolist",
        "new",
        "new_tensor",
        "asarray",
        "unique",
        "broadcast_shapes",
        "_assert",
    ),
}
# These have schemas, which do not show that they reach beyond their arguments' values.
_REFUSED = {
    *("backward", "grad", "retain_grad", "requires_grad_", "detach_", "is_leaf", "_version"),
    *("stride", "storage_offset", "as_strided", "as_strided_", "resize_", "resize_as_", "set_"),
    *("manual_seed", "save", "from_file", "is_set_to", "pin_memory", "output_nr"),
}
_LIBRARIES = ("aten", "torchvision", "torchaudio")
# By the operator: the positions and names of the arguments that must all be true for it to draw
# random numbers, or to update running statistics.
_DROPOUT = ((1, "p"), (2, "train"))
_RECURRENT = ((5, "dropout"), (6, "train"))
_SWITCHES = {
    **dict.fromkeys(("dropout", "feature_dropout"), _DROPOUT),
    **dict.fromkeys(("alpha_dropout", "feature_alpha_dropout"), _DROPOUT),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _RECURRENT),
    "scaled_dot_product_attention": ((4, "dropout_p"),),
    "rrelu": ((3, "training"),),
    "batch_norm": ((3, "running_mean"), (5, "training")),
    "native_batch_norm": ((3, "running_mean"), (5, "training")),
    "instance_norm": ((3, "running_mean"), (5, "use_input_stats")),
}


def name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        packet: Any = getattr(function, "overloadpacket", function)
        # Its arguments are not those of the Python function, so it keeps its namespace.
        return str(packet._qualified_op_name)
    name: str = function.__name__
    if name == "__get__":
        name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
    elif not (getattr(function, "__module__", None) or "torch").startswith("torch"):
        return f"{function.__module__}::{name}"
    return _SPELLINGS.get(name, name)


def writes_first_argument(name: str) -> bool:
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))


@functools.cache
def _objection(name: str) -> str | None:
    if name in _WITHOUT_SCHEMA:
        return None
    library, _, short = name.rpartition("::")
    library = library or "aten"
    schemas = torch._C._jit_get_schemas_for_operator(f"{library}::{short}")
    if not schemas or library not in _LIBRARIES or short in _REFUSED:
        return f"it uses {name}, which a graph cannot repeat"
    first = int(writes_first_argument(name))
    for schema in schemas:
        for argument in schema.arguments[first:]:
            is_written = argument.alias_info and argument.alias_info.is_write
            if is_written and not argument.kwarg_only and str(argument.type) == "Tensor":
                return f"{name} writes to its arguments"
    packet = getattr(getattr(torch.ops, library), short)
    if any(
        torch.Tag.nondeterministic_seeded in getattr(packet, o).tags for o in packet.overloads()
    ):
        return "it draws random numbers"
    return None


def require_repeatable(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Raises before the function runs a second time, if that would have an effect."""
    if kwargs.get("out") is not None:
        raise NoGraph(f"it passes out= to {name}")
    short = name.removeprefix("aten::").removesuffix("_")
    if short not in _SWITCHES:
        if objection := _objection(name):
            raise NoGraph(objection)
        return
    # For a packed sequence, the batch sizes come second and the other arguments one later.
    shift = _SWITCHES[short] is _RECURRENT and isinstance(args[3], list | tuple)
    given = [
        args[place + shift] if place + shift < len(args) else kwargs.get(keyword)
        for place, keyword in _SWITCHES[short]
    ]
    if all(isinstance(value, torch.Tensor) or value for value in given):
        what = "updates running statistics" if "norm" in short else "draws random numbers"
        raise NoGraph(f"it {what}")
