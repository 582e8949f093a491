"""Takes back what passes did to a model that was tuned in place."""

from typing import Any

import torch
from torch import nn

from torchmedic.runtime.guards import MISSING

_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")


class Undo:
    """Made before the passes run."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        for weight in model.parameters():
            if weight.is_inference() and type(weight) is nn.Parameter:
                _make_ordinary(weight)
        tables = [vars(m) for m in modules] + [vars(m)[name] for m in modules for name in _TABLES]
        # TorchScript's tables are not dicts, and no pass changes them.
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        self._classes = {module: type(module) for module in modules}
        self._weights = [(p, p.data, p.requires_grad) for p in model.parameters()]
        # A table, a key in it, and its values before and after the passes.
        self._changes: list[tuple[dict[Any, Any], Any, Any, Any]] | None = None
        self._versions: list[int] = []

    def seal(self) -> None:
        """Keep only what the passes changed, so that the user's own later changes stay."""
        self._changes = [
            (table, key, before.get(key, MISSING), table.get(key, MISSING))
            for table, before in self._tables
            for key in before | table
            if table.get(key, MISSING) is not before.get(key, MISSING)
        ]
        self._tables = []
        self._classes = {m: kind for m, kind in self._classes.items() if type(m) is not kind}
        self._versions = [_version(weight) for weight, _, _ in self._weights]

    def restore(self, keep_replaced: bool = False) -> None:
        """With `keep_replaced`, what the user has put in place of a pass's own value stays."""
        if self._changes is None:
            self.seal()
        for table, key, value, ours in self._changes or []:
            if keep_replaced and table.get(key, MISSING) is not ours:
                continue
            if value is MISSING:
                table.pop(key, None)
            else:
                table[key] = value
        for module, kind in self._classes.items():
            module.__class__ = kind
        for (weight, data, trained), version in zip(self._weights, self._versions, strict=True):
            # A weight that the user has written to since keeps its new values.
            weight.data = data if _version(weight) == version else weight.data.to(data.dtype)
            if not weight.is_inference():
                weight.requires_grad_(trained)
        # torch.export puts a module's attributes back as it found them, so this may run again.
        self._weights, self._versions = [], []


def _make_ordinary(weight: nn.Parameter) -> None:
    """A parameter that was made in inference mode counts no writes, and can take no other data."""
    with torch.inference_mode(False):
        ordinary = nn.Parameter(weight.detach().clone(), weight.requires_grad)
    vars(ordinary).update(vars(weight))
    torch.utils.swap_tensors(weight, ordinary)


def _version(weight: nn.Parameter) -> int:
    return 0 if weight.is_inference() else weight._version
