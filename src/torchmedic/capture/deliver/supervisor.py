"""Notices, while a model is rewritten, whatever the program does that needs the original."""

import functools
import threading
import traceback
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchmedic.capture.deliver.modes import mode_readers
from torchmedic.capture.outermost import show_to_recorder
from torchmedic.rewrite.copying import shares_storage, trial_copy
from torchmedic.rewrite.guards import Guards
from torchmedic.rewrite.nested import tensors
from torchmedic.rewrite.plan import Plan
from torchmedic.rewrite.tuning import plan_of, restore
from torchmedic.rewrite.weights import is_sparse

if TYPE_CHECKING:
    from torchmedic.capture.deliver.delivery import Delivery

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
                vars(module).update(_StandIns(self, module).methods())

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

    def __call__(
        self, module: nn.Module, method: str, enter: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """`enter(args, kwargs)` makes the call on the rewritten model."""
        run = functools.partial(self.supervise, module, method, enter, args, kwargs)
        return show_to_recorder(module, method, run, args, kwargs)

    def supervise(
        self, module: nn.Module, method: str, enter: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if self.active:
            self._check_model()
        self.delivery.note_call()
        gradients = self.delivery.gradients
        with_gradients = torch.is_grad_enabled()
        if self.active and method == "forward" and gradients.must_learn(module, args, kwargs):
            with self.delivery.lock:
                self.delivery.pause()
                original = functools.partial(_call_original, module, args, kwargs)
                return gradients.learn(module, original, args, kwargs)
        caller = threading.get_ident()
        with self._idle:
            admitted = self.active
            if admitted:
                self._callers.add(caller)
        if admitted:
            try:
                if with_gradients and method == "forward":
                    return gradients.defer(module, enter, args, kwargs)
                output = enter(args, kwargs)
            finally:
                with self._idle:
                    self._callers.discard(caller)
                    if not self.active:
                        self._idle.notify_all()
            if not with_gradients or not any(t.grad_fn for t in tensors(output)):
                return output
            self.delivery.end(f"{method}() is called with gradients on")
        with self.delivery.lock:  # Another thread may still be rewriting or restoring.
            function = getattr(module, method)
        return function(*args, **kwargs)

    def _check_model(self) -> None:
        if not self._unwritten.hold():
            self.delivery.end("the program has written to its weights")
        elif torch.jit.is_tracing() or torch.compiler.is_compiling():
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
        restore(self.model)
        for weight, flag in flags:  # The program may have frozen some since the rewrite.
            weight.requires_grad_(flag)

    def give_back(self) -> None:
        """The program applies a recipe itself."""
        self.delivery.ended = True
        self.delivery.pause()

    def __deepcopy__(self, memo: Any) -> None:
        """Only `trial_copy` copies a rewritten model, and it removes all that is ours."""


class _StandIns:
    """Methods that stand in front of those of nn.Module, on one module."""

    def __init__(self, supervisor: Supervisor, module: nn.Module) -> None:
        self.supervisor, self.module = supervisor, module

    @property
    def delivery(self) -> "Delivery":
        return self.supervisor.delivery

    def methods(self) -> dict[str, Any]:
        return {
            "_apply": self.convert,
            "_load_from_state_dict": self.load,
            "_save_to_state_dict": self.save,
            "__reduce_ex__": self.reduce,
            "__prepare_scriptable__": self.script,
        }

    def convert(self, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # `to("cpu")` and `float()` before each call are common, and change nothing.
        probes = [torch.zeros(2, 2, 2, 2, dtype=dtype) for dtype in self._dtypes]
        if any(function(probe) is not probe for probe in probes):
            self.delivery.end("the program has converted it")
        elif any(probe.is_shared() for probe in probes):
            self.delivery.pause()
        else:
            return self.module
        return self.module._apply(function, *args, **kwargs)

    @functools.cached_property
    def _dtypes(self) -> set[torch.dtype]:
        """The types of the module's tensors, as the program knows them."""
        cast = self.supervisor.plan.entry.cast
        held = {tensor.dtype for tensor in (*self.module.parameters(), *self.module.buffers())}
        if cast and cast.outer:
            return {cast.outer if dtype == cast.inner else dtype for dtype in held}
        return held

    def load(self, *args: Any, **kwargs: Any) -> None:
        self.delivery.end("the program has loaded weights into it")
        self.module._load_from_state_dict(*args, **kwargs)

    def save(self, *args: Any, **kwargs: Any) -> None:
        if self.supervisor.has_rewritten_weights:
            self.delivery.pause_for_saving()
        type(self.module)._save_to_state_dict(self.module, *args, **kwargs)

    def reduce(self, protocol: int) -> Any:
        """A pickle or a copy holds the original, which is rewritten where it is next called."""
        callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
        if trial_copy.__code__ not in callers:
            self.delivery.pause_for_saving()
        return type(self.module).__reduce_ex__(self.module, protocol)

    def script(self) -> nn.Module:
        self.delivery.pause_for_saving()
        prepare = getattr(self.module, "__prepare_scriptable__", None)
        return prepare() if prepare else self.module


def _addresses(model: nn.Module) -> list[int]:
    """Changes if any weight is replaced by one of another type or layout."""
    return [
        tensor.data_ptr() if type(tensor.data) is Tensor and not is_sparse(tensor) else id(tensor)
        for tensor in (*model.parameters(), *model.buffers())
    ]


def _call_original(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Read from the class, `forward` is the function itself, and rewrites nothing."""
    if "forward" in vars(module):
        return module.forward(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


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
