"""Notices, while a model is rewritten, whatever the program does that needs the original."""

import functools
import threading
import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.capture.inject.modes import mode_readers
from torchmedic.capture.inject.stand_ins import StandIns
from torchmedic.capture.outermost import show_to_recorder
from torchmedic.runtime.copying import shares_storage
from torchmedic.runtime.forward import Forward, Method
from torchmedic.runtime.guards import Guards
from torchmedic.runtime.plan import Plan
from torchmedic.runtime.tuning import plan_of
from torchmedic.runtime.weights import is_sparse

if TYPE_CHECKING:
    from torchmedic.capture.inject.delivery import Delivery

# How long restoring waits for the calls of other threads, one of which may be waiting for us.
_MAX_WAIT_SECONDS = 30
_mode = attrgetter("training")
# The supervisor of each parameter of a rewritten model, by the parameter's id.
_supervisors: "weakref.WeakValueDictionary[int, Supervisor]" = weakref.WeakValueDictionary()


def supervisor_of(model: nn.Module) -> "Supervisor | None":
    plan = plan_of(model)
    supervisor = plan.entry.supervisor if plan else None
    return supervisor if isinstance(supervisor, Supervisor) else None


class Supervisor:
    """Each call from outside the model passes through it. It ends with `restore`."""

    def __init__(self, delivery: "Delivery") -> None:
        self.delivery, self.model = delivery, delivery.model
        # Calls are admitted only between the end of the rewrite and the start of `restore`.
        self.active = False
        self.reset_locks()
        self._addresses = _addresses(self.model)
        self.has_rewritten_weights = False
        self._mode_readers: list[nn.Module] = []
        self._modes: list[bool] = []
        self._weights: list[nn.Parameter] = []
        self._unwritten = Guards()

    @property
    def plan(self) -> Plan:
        plan = plan_of(self.model)
        assert plan
        return plan

    def protect(self) -> None:
        for module in self.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module).update(StandIns(self, module).methods())

    def activate(self) -> None:
        moved = _addresses(self.model) != self._addresses
        self.has_rewritten_weights = moved or self.plan.rewrote_weights
        self._mode_readers = [m for m in mode_readers(self.model) if hasattr(m, "training")]
        self._modes = list(map(_mode, self._mode_readers))
        self._weights = shares_storage(self.model)
        for weight in self._weights:
            self._unwritten.writes_to(weight)
            _supervisors[id(weight)] = self
        _intercept_data()
        self.active = True

    def reset_locks(self) -> None:
        self._idle = threading.Condition(threading.Lock())
        self._callers: set[int] = set()

    def __call__(self, fast: Forward | Method, method: str, args: Any, kwargs: Any) -> Any:
        run = functools.partial(self.supervise, fast, method, args, kwargs)
        return show_to_recorder(fast.module, method, run, args, kwargs)

    def supervise(self, fast: Forward | Method, method: str, args: Any, kwargs: Any) -> Any:
        """Make a call on the fast layers if that keeps its meaning, and else on the original."""
        module, gradients = fast.module, self.delivery.gradients
        if self.active:
            self._check_model()
        self.delivery.note_call()
        if self.active and method == "forward" and gradients.must_learn(module, args, kwargs):
            with self.delivery.lock:
                self.delivery.pause()
                original = functools.partial(fast.__wrapped__, *args, **kwargs)
                return gradients.learn(module, original, args, kwargs)
        if not self._admit():
            return self._call_while_inactive(fast, method, args, kwargs)
        try:
            if not torch.is_grad_enabled():
                return fast.enter(args, kwargs)
            if isinstance(fast, Forward):
                return gradients.defer(fast, args, kwargs)
            output = fast.enter(args, kwargs)
        finally:
            self._release()
        if not any(tensor.grad_fn for tensor in tensors(output)):
            return output
        self.delivery.end(f"{method}() is called with gradients on")
        return fast.__wrapped__(*args, **kwargs)

    def _admit(self) -> bool:
        with self._idle:
            if self.active:
                self._callers.add(threading.get_ident())
            return self.active

    def _release(self) -> None:
        with self._idle:
            self._callers.discard(threading.get_ident())
            if not self.active:
                self._idle.notify_all()

    def _call_while_inactive(
        self, fast: Forward | Method, method: str, args: Any, kwargs: Any
    ) -> Any:
        with self.delivery.lock:  # Another thread may still be rewriting or restoring.
            is_active = self.active
        if is_active:
            return self.supervise(fast, method, args, kwargs)
        if method in vars(fast.module):  # It may be the program's own wrapper around `fast`.
            return fast.__wrapped__(*args, **kwargs)
        # Through the class's descriptor, which rewrites a model that was only paused.
        return getattr(fast.module, method)(*args, **kwargs)

    def _check_model(self) -> None:
        if not self._unwritten.hold():
            self.delivery.end("the program has written to its weights")
        elif torch.compiler.is_compiling() or torch._C._is_tracing():
            self.delivery.end("the program traces or exports it")
        elif list(map(_mode, self._mode_readers)) != self._modes:
            modes = zip(self._mode_readers, self._modes, strict=True)
            if any(module.training and not before for module, before in modes):
                self.delivery.end("the program has put it in training mode")
            else:
                self.delivery.pause()

    def restore(self) -> None:
        """The caller holds the delivery's lock."""
        with self._idle:
            self.active = False
            me = {threading.get_ident()}
            self._idle.wait_for(lambda: self._callers <= me, _MAX_WAIT_SECONDS)
        for weight in self._weights:
            _supervisors.pop(id(weight), None)
        flags = [(weight, weight.requires_grad) for weight in self._weights]
        assert self.plan.undo
        self.plan.undo.restore(keep_replaced=True)
        for weight, flag in flags:  # The program may have frozen some since the rewrite.
            weight.requires_grad_(flag)

    def give_back(self) -> None:
        """The program applies a recipe itself."""
        self.delivery.ended = True
        self.delivery.pause()

    def __deepcopy__(self, memo: Any) -> None:
        """Only `trial_copy` copies a rewritten model, and it removes all that is ours."""


def _addresses(model: nn.Module) -> list[int]:
    """Changes if any weight is replaced by one of another type or layout."""
    return [
        tensor.data_ptr() if type(tensor.data) is Tensor and not is_sparse(tensor) else id(tensor)
        for tensor in (*model.parameters(), *model.buffers())
    ]


@functools.cache
def _intercept_data() -> None:
    """torch does not count a write through `weight.data`, so a packed copy would go stale."""
    plain: Any = Tensor.data

    def read(weight: nn.Parameter) -> Any:
        return weight.detach() if id(weight) in _supervisors else plain.__get__(weight)

    def write(weight: nn.Parameter, value: Tensor) -> None:
        if supervisor := _supervisors.get(id(weight)):
            supervisor.delivery.end("the program has written to its weights")
        plain.__set__(weight, value)

    nn.Parameter.data = property(read, write)  # type: ignore[assignment]
