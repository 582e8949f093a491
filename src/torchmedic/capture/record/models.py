"""Which modules count as models, and which of their methods as ways in."""

import time
import weakref
from collections import Counter
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from torchmedic.calls.trees import leaves
from torchmedic.runtime.identity import Identity, identify
from torchmedic.runtime.interception import Call

# A program may change a model's layers. Its identity is taken anew after this many times the
# CPU time that taking it cost, which leaves out the turns of other threads and processes.
_IDENTITY_LIFETIME = 100
# A method may answer from a cache at first. After this many calls without a model, it has none.
_IDLE_TRIES = 3
_MOST_LEAVES = 256
# Layers that keep their weights in no parameter; and libraries whose modules with nothing but
# buffers are losses and transforms.
_QUANTISED, _TORCH_FAMILY = "torch.ao.nn.", ("torch.", "torchvision.", "torchaudio.")

Verdict = Literal["entry", "passage", "untried"]
# As `KNOWN_ENTRIES` lists them.
Entries = set[tuple[str, ...]]
# A model, a method, and whether its hooks are skipped.
_WayIn = tuple[Identity, str, bool]


def is_model(module: nn.Module) -> bool:
    """Losses, activations and transforms of images or sound are modules too, and are none."""
    if isinstance(module, torch.jit.ScriptModule) or any(True for _ in module.parameters()):
        return True
    for layer in module.modules():
        home = type(layer).__module__
        if home.startswith(_QUANTISED) or (layer._buffers and not home.startswith(_TORCH_FAMILY)):
            return True
    return False


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def is_being_traced(call: Call) -> bool:
    """By torch.export or torch.fx, which pass placeholders for tensors."""
    values = (*call.args, *call.kwargs.values())
    return torch.compiler.is_compiling() or any(isinstance(v, torch.fx.Proxy) for v in values)


class Identities:
    def __init__(self) -> None:
        # By a module's id: its identity, and until when that is trusted.
        self._known: dict[int, tuple[Identity, float]] = {}

    def of(self, module: nn.Module) -> Identity | None:
        now, known = time.monotonic(), self._known.get(id(module))
        if known and now < known[1]:
            return known[0]
        start = time.thread_time()
        identity = identify(module) if is_model(module) else None
        if identity:
            if not known:
                weakref.finalize(module, self._known.pop, id(module), None)
            cost = time.thread_time() - start
            self._known[id(module)] = identity, now + _IDENTITY_LIFETIME * cost
        return identity


class Methods:
    """A method is an `entry`, which is recorded and replayed whole, or a `passage`, of which only
    the model calls within are. Its first call shows which, unless the entries are `known`.
    """

    def __init__(self, known: Entries | None = None) -> None:
        self._known = known
        self._verdicts: dict[tuple[type, str], Verdict] = {}
        self._idle: Counter[tuple[type, str]] = Counter()
        self._calls: Counter[_WayIn] = Counter()
        self._outside: set[_WayIn] = set()

    def verdict(self, call: Call) -> Verdict:
        if call.method == "forward" or is_library_generate(call):
            return "entry"
        if self._known is not None:
            is_entry = (type(call.module).__name__, call.method) in self._known
            return "entry" if is_entry else "passage"
        return self._verdicts.get((type(call.module), call.method), "untried")

    def is_closed(self, call: Call, identity: Identity) -> bool:
        """Whether an entry has become a passage, since an earlier call reached outside."""
        way_in = _way_in(call, identity)
        if self._known is None:
            return way_in in self._outside
        made = sum(self._calls[identity, call.method, skips] for skips in (False, True))
        return (identity.structure, call.method, str(made)) in self._known

    def is_first(self, call: Call, identity: Identity) -> bool:
        """Each recorded call must be offered once."""
        way_in = _way_in(call, identity)
        self._calls[way_in] += 1
        return self._calls[way_in] == 1

    def close(self, call: Call, identity: Identity) -> None:
        self._outside.add(_way_in(call, identity))

    def settle(self, call: Call, verdict: Verdict) -> None:
        self._verdicts[type(call.module), call.method] = verdict

    def ran_no_model(self, call: Call) -> None:
        key = type(call.module), call.method
        self._idle[key] += 1
        if self._idle[key] >= _IDLE_TRIES:
            self._verdicts.setdefault(key, "passage")


def _way_in(call: Call, identity: Identity) -> _WayIn:
    return identity, call.method, skips_hooks(call)


def skips_hooks(call: Call) -> bool:
    """`model.forward(x)` runs none of the model's own hooks, and `model(x)` runs them."""
    module, enter = call.module, type(call.module).__call__
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    is_direct = call.method == "forward" and call.function is not enter
    return has_hooks and is_direct and enter is nn.Module.__call__


def is_library_generate(call: Call) -> bool:
    """It needs no trial: only a streamer or a hook takes it outside the process."""
    return call.method == "generate" and call.function.__module__.startswith("transformers.")


def _arrays(output: Any) -> list[Tensor | np.ndarray[Any, Any]]:
    found = (leaf for _, leaf in islice(leaves(output), _MOST_LEAVES))
    return [leaf for leaf in found if isinstance(leaf, Tensor | np.ndarray)]


def has_graph(output: Any) -> bool:
    tensors = _arrays(output) if torch.is_grad_enabled() else []
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors)


def is_worth_comparing(call: Call, output: Any) -> bool:
    """Labels or text would hide small errors that the outputs of the calls within will show."""
    if call.method == "generate":
        return bool(_arrays(output))
    return any("float" in str(array.dtype) for array in _arrays(output))
