"""What an export takes for granted, as extra outputs that the runtime computes on every call.

An export follows one run. Wherever Python looked at a tensor's value or size, the graph keeps only
what happened that time. So the graph also counts the places where a call differs from that run,
and its answer is used only if every count is zero.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchmedic.calls.trees import tensors
from torchmedic.runtime.runtimes.flat import Flat

BRANCH = "the model's Python takes another branch than the one that was exported"
INDEX = "an index is out of range"
INTEGER = "an integer is too large for the runtime"
# The order of the extra outputs.
REASONS = (INDEX, INTEGER, BRANCH)

# Functions that give Python nothing which could differ between two verified calls.
_HARMLESS = {
    *("__get__", "__set__", "__setitem__", "__hash__", "__repr__", "__format__", "__dir__"),
    *("dim", "ndimension", "size", "stride", "type", "element_size", "result_type", "get_device"),
    *("is_floating_point", "is_complex", "is_contiguous", "data_ptr", "untyped_storage"),
    # TransformerEncoder's look at its padding mask, for which there is a condition below.
    "_nested_tensor_from_mask_left_aligned",
}
_FROM_DATA = ("tensor", "as_tensor", "new_tensor")
_GROWING: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("add", "radd", "iadd"), torch.add),
    **dict.fromkeys(("sub", "rsub", "isub"), torch.sub),
    **dict.fromkeys(("mul", "rmul", "imul"), torch.mul),
    **dict.fromkeys(("pow", "ipow"), torch.pow),
    **dict.fromkeys(("lshift", "ilshift", "bitwise_left_shift"), lambda a, b: a * 2**b),
    **dict.fromkeys(("long", "to", "type", "type_as"), lambda a, *rest: a),
    **dict.fromkeys(("sum", "cumsum"), lambda a, *rest: a.abs().sum()),
}


class Conditions(TorchFunctionMode):
    """`max_integer` is for a runtime that narrows int64."""

    def __init__(self, max_integer: int | None) -> None:
        super().__init__()
        self._max_integer = max_integer
        self._violations: dict[str, list[Tensor]] = {reason: [] for reason in REASONS}

    def forbid(self, reason: str, where: Tensor) -> None:
        self._violations[reason].append(where.to(torch.float32).sum())

    def counts(self) -> list[Tensor]:
        return [sum(self._violations[reason], torch.zeros(())) for reason in REASONS]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("all", "any") and args and args[0].dtype != torch.uint8:
            # On other types, the exporter writes a graph that ONNX does not allow.
            args = (args[0].to(torch.bool), *args[1:])
        # These come first, since the function may write to its arguments.
        self._check_indices(func, name, args, kwargs)
        estimate = self._estimate(name.strip("_"), args) if self._max_integer else None
        result = func(*args, **kwargs)
        if estimate is not None and isinstance(result, Tensor) and result.dtype == torch.int64:
            self.forbid(INTEGER, estimate.abs() > (self._max_integer or 0))
        # A TorchDynamo export fails where this would be needed.
        if torch._C._is_tracing():
            self._pin_what_python_sees(name, args, kwargs, result)
        return result

    def _pin_what_python_sees(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name in ("__len__", "__iter__"):
            self._pin(args[0].shape[0])
        elif name == "unbind":
            self._pin(args[0].shape[_argument(args, kwargs, 1, "dim", 0)])
        elif name == "split" and type(args[1:] and args[1]) is int:
            length = args[0].shape[_argument(args, kwargs, 2, "dim", 0)]
            self._pin((length + args[1] - 1) // args[1])
        elif name in _FROM_DATA:
            for value in tensors([a for a in args if isinstance(a, list | tuple)]):
                self._pin(value)
        elif name == "__bool__":
            self._pin(args[0].to(torch.bool))
        elif name in ("equal", "allclose"):
            same = torch.isclose(*args, **kwargs) if name == "allclose" else args[0] == args[1]
            self._pin(same.all())
        elif name == "__contains__":
            self._pin((args[0] == args[1]).any())
        elif name not in _HARMLESS and result is not None and not tensors(result):
            for value in tensors((args, kwargs)):
                self._pin(value)

    def _pin(self, value: Any) -> None:
        """Require `value` to be what it is in this run."""
        if not isinstance(value, Tensor):
            return
        # Through a list, so that the trace holds a constant.
        constant = torch.tensor(value.tolist(), dtype=value.dtype)
        self.forbid(BRANCH, value != constant)
        for size, expected in zip(value.shape, constant.shape, strict=True):
            self.forbid(BRANCH, torch.as_tensor(size != int(expected)))

    def _check_indices(self, func: Any, name: str, args: Any, kwargs: Any) -> None:
        """torch raises for these, where a runtime may wrap around or give zeros."""
        if func is F.embedding:
            index, size, wraps = args[0], args[1].shape[0], False
        elif name in ("index_select", "gather"):
            index, wraps = _argument(args, kwargs, 2, "index"), False
            size = args[0].shape[_argument(args, kwargs, 1, "dim")]
        elif (
            name == "one_hot" and type(classes := _argument(args, kwargs, 1, "num_classes")) is int
        ):
            index, size, wraps = args[0], classes, False
        elif name == "__getitem__" and isinstance(args[1], Tensor):
            index, size, wraps = args[1], args[0].shape[0], True
        else:
            return
        if index.dtype in (torch.int64, torch.int32) and not (type(size) is int and size < 0):
            self.forbid(INDEX, (index < (-size if wraps else 0)) | (index >= size))

    def _estimate(self, name: str, args: Any) -> Tensor | None:
        """In floats, the result of an operator that can make large integers out of small ones."""
        operands = [a for a in args[:2] if isinstance(a, Tensor | int)]
        if name not in _GROWING or not args or not isinstance(args[0], Tensor):
            return None
        # Sizes are traced as tensors without dimensions.
        if all(not isinstance(a, Tensor) or a.dim() == 0 for a in operands):
            return None
        floats = [a.float() if isinstance(a, Tensor) else float(a) for a in operands]
        binary = name not in ("long", "to", "type", "type_as", "sum", "cumsum")
        if binary and (len(floats) != 2 or args[0].dtype != torch.int64):
            return None
        return _GROWING[name](*floats)


def _argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


class WithConditions(nn.Module):
    """`flat`, followed by one count for each of REASONS."""

    def __init__(self, flat: Flat, max_integer: int | None) -> None:
        super().__init__()
        self.flat, self.max_integer = flat, max_integer
        self.training = False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        conditions = Conditions(self.max_integer)

        def forbid_padding(module: nn.Module, args: Any, kwargs: Any) -> None:
            """In eager torch, this encoder gives zeros at padded positions. Its export does not."""
            padding = _argument(args, kwargs, 2, "src_key_padding_mask")
            if padding is not None and _argument(args, kwargs, 1, "mask") is None:
                conditions.forbid(BRANCH, padding != 0)

        with ExitStack() as stack, conditions:
            for module in self.flat.modules():
                if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                    hook = module.register_forward_pre_hook(forbid_padding, with_kwargs=True)
                    stack.enter_context(hook)
            outputs: tuple[Tensor, ...] = self.flat(*inputs)
        return (*outputs, *conditions.counts())
