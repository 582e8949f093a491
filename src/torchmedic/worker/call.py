"""One call of a model or of a layer, and what a source of such calls offers."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from torchmedic.calls.trees import leaves
from torchmedic.records.model_info import is_generating
from torchmedic.worker import privacy
from torchmedic.workloads.shapes import InputSpec

_IMMUTABLE = (bool, int, float, str, bytes, type(None))


def own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()


class Enough(BaseException):
    """Ends a call from within. No `except Exception` in the model's code can swallow it."""


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: str = "forward"
    # Makes the call in place of `to`, to watch or steer it. It gets the call without a runner.
    runner: Callable[["Call", Any], Any] | None = None

    @property
    def generates(self) -> bool:
        return is_generating(self.method)

    def entry(self, model: Any) -> Any:
        """The function to call. `forward` is entered through the module, so that hooks run."""
        return model if self.method == "forward" else getattr(model, self.method)

    def to(self, model: Any) -> Any:
        if self.runner:
            return self.runner(self._replace(runner=None), model)
        output = self.entry(model)(*self.args, **self.kwargs)
        if privacy.IS_PRIVATE:
            privacy.note_keys(output)
        return output

    def copy(self, change: Callable[[Tensor], Tensor] = own_copy) -> "Call":
        """Containers are copied too, since a model may write to a cache or a list.

        A module among the arguments, such as an assistant model, is shared.
        """
        copies: dict[int, Any] = {}
        for _, leaf in leaves(self):
            if isinstance(leaf, Tensor):
                copies[id(leaf)] = change(leaf)
            elif isinstance(leaf, nn.Module):
                copies[id(leaf)] = leaf
        return copy.deepcopy(self, copies)

    @property
    def is_flat(self) -> bool:
        """Whether a model could change nothing of it but its tensors."""
        values = (*self.args, *self.kwargs.values())
        return all(isinstance(value, (Tensor, *_IMMUTABLE)) for value in values)


class Requests:
    """`size` is one of small, odd, typical and large; `kind` is `data` or the kind of a probe."""

    # The ranges that hold every request, one for each tensor.
    specs: list[InputSpec]
    # The methods that the requests enter by.
    methods: set[str]
    has_data = False
    # Whether all requests are one and the same.
    repeats = False

    @property
    def varying(self) -> bool:
        return any(spec.varying for spec in self.specs)

    def get(self, index: int) -> Call:
        raise NotImplementedError

    def probe(self, kind: str, size: str) -> Call:
        raise NotImplementedError

    def own(self, size: str) -> Call:
        """One of the user's requests, or a random one if there are none."""
        return self.probe("data" if self.has_data else "random", size)

    def shapes_of(self, call: Call) -> list[list[int] | None]:
        """The shape that `call` has for each of `specs`; None for an input that it lacks."""
        raise NotImplementedError


def count_elements(call: Call) -> int:
    """The size of a call: that of its tensors or, if it has none, of its arrays and texts."""
    values = [leaf for _, leaf in leaves((call.args, call.kwargs))]
    if any(isinstance(value, Tensor) for value in values):
        return sum(value.numel() for value in values if isinstance(value, Tensor))
    arrays = sum(value.size for value in values if isinstance(value, np.ndarray))
    return arrays + sum(len(value) for value in values if isinstance(value, str))
